//! A TCP server on loopback, and clients that time it.
//!
//! `tcp serve PORT`, or `tcp download|connections|round-trip PORT`, which prints one figure.

use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};

/// How long a client works.
const TIME: Duration = Duration::from_millis(500);

const BUFFER: usize = 256 << 10;
const DOWNLOAD_MIB: usize = 1024;

/// The server answers this byte with a download, and any other with itself.
const DOWNLOAD: u8 = b'd';

fn main() -> Result<()> {
    let arguments = Vec::from_iter(std::env::args().skip(1));
    let [work, port] = &arguments[..] else { bail!("usage: tcp WORK PORT") };
    let port = port.parse()?;
    let figure = match &**work {
        "serve" => return serve(port),
        "download" => download(port)?,
        "connections" => {
            let times = repeat(|| exchange(&mut connect(port)?))?;
            times.len() as f64 / times.iter().sum::<f64>()
        }
        "round-trip" => {
            let mut stream = connect(port)?;
            let mut times = repeat(|| exchange(&mut stream))?;
            times.sort_by(f64::total_cmp);
            times[times.len() / 2] * 1e6
        }
        _ => bail!("no work {work}"),
    };
    println!("{figure}");
    Ok(())
}

/// Serves one connection at a time, so that it costs as little as a server can.
fn serve(port: u16) -> Result<()> {
    let data = vec![b'x'; BUFFER];
    for stream in TcpListener::bind((Ipv4Addr::LOCALHOST, port))?.incoming() {
        answer(stream?, &data)?;
    }
    Ok(())
}

fn answer(mut stream: TcpStream, data: &[u8]) -> io::Result<()> {
    stream.set_nodelay(true)?;
    let mut request = [0];
    while stream.read(&mut request)? == 1 {
        if request == [DOWNLOAD] {
            return (0..(DOWNLOAD_MIB << 20) / BUFFER).try_for_each(|_| stream.write_all(data));
        }
        stream.write_all(&request)?;
    }
    Ok(())
}

fn connect(port: u16) -> io::Result<TcpStream> {
    let stream = TcpStream::connect((Ipv4Addr::LOCALHOST, port))?;
    stream.set_nodelay(true)?;
    Ok(stream)
}

fn exchange(stream: &mut TcpStream) -> Result<()> {
    let mut answer = [0];
    stream.write_all(b"e")?;
    stream.read_exact(&mut answer)?;
    ensure!(answer == *b"e", "the server answered {answer:?}");
    Ok(())
}

/// The seconds that each turn took.
fn repeat(mut turn: impl FnMut() -> Result<()>) -> Result<Vec<f64>> {
    let (mut times, first) = (Vec::new(), Instant::now());
    while first.elapsed() < TIME {
        let start = Instant::now();
        turn()?;
        times.push(start.elapsed().as_secs_f64());
    }
    Ok(times)
}

/// MiB a second.
fn download(port: u16) -> Result<f64> {
    let (mut stream, mut buffer, mut total) = (connect(port)?, vec![0; BUFFER], 0);
    let start = Instant::now();
    stream.write_all(&[DOWNLOAD])?;
    while let count @ 1.. = stream.read(&mut buffer)? {
        total += count;
    }
    ensure!(total == DOWNLOAD_MIB << 20, "the download ended after {total} bytes");
    Ok(DOWNLOAD_MIB as f64 / start.elapsed().as_secs_f64())
}
