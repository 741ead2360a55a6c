//! `purser cp`.

use std::io::{self, IsTerminal};
use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};
use purser_copy::CopyError;
use purser_wire::payload::exec::{Command, CopyEnd};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::unix::pipe::{Receiver, Sender};
use tokio::task::spawn_blocking;

use super::inside::Inside;
use super::{UsageError, output};

/// How many bytes are shown of the messages from the container's end of the copy.
const MAX_REPORT: usize = 64 << 10;

#[derive(clap::Args)]
pub(super) struct Args {
    /// A path, AGENT:PATH or AGENT/TOOL:PATH, or `-` for a tar archive on standard input
    source: PathBuf,
    /// The same, with `-` for a tar archive on standard output
    destination: PathBuf,
    /// If the source is a symbolic link, copy what it points to
    #[arg(long, short = 'L')]
    follow_link: bool,
}

pub(super) async fn run(args: Args, config: Option<&Path>) -> Result<()> {
    let Args { source, destination, follow_link: follow } = args;
    match (in_container(&source), in_container(&destination)) {
        (None, Some((name, path))) => {
            let is_archive = source == Path::new("-");
            let end = CopyEnd::Unpack { path, source: (!is_archive).then(|| source.clone()) };
            let inside = Inside::enter(name, config).await?;
            if is_archive {
                return run_end(inside, end, tokio::io::stdin(), tokio::io::sink()).await;
            }
            let (reader, writer) = large_pipe()?;
            let packed = spawn_blocking(move || purser_copy::pack(&source, follow, writer));
            let archive = Receiver::from_owned_fd(reader.into())?;
            let unpacked = run_end(inside, end, archive, tokio::io::sink()).await;
            match packed.await? {
                // The container's end has stopped reading, and `unpacked` holds the reason.
                Err(CopyError::Io { error, .. }) if error.kind() == io::ErrorKind::BrokenPipe => {}
                packed => packed?.iter().for_each(|path| output::note(purser_copy::left_out(path))),
            }
            unpacked
        }
        (Some((name, path)), None) => {
            let end = CopyEnd::Pack { path: path.clone(), follow };
            let is_archive = destination == Path::new("-");
            let advice = "redirect standard output, which would get a tar archive";
            ensure!(!is_archive || !io::stdout().is_terminal(), UsageError(advice.into()));
            let inside = Inside::enter(name, config).await?;
            if is_archive {
                return run_end(inside, end, tokio::io::empty(), tokio::io::stdout()).await;
            }
            let (reader, writer) = large_pipe()?;
            let unpacked = spawn_blocking(move || purser_copy::unpack(reader, Some(&path), &destination));
            let archive = Sender::from_owned_fd(writer.into())?;
            let packed = run_end(inside, end, tokio::io::empty(), archive).await;
            let unpacked = unpacked.await?;
            match packed {
                Err(error) if !error.is::<output::Closed>() => Err(error),
                _ => Ok(unpacked?),
            }
        }
        _ => bail!(UsageError(
            "one path must be in a container, as AGENT:PATH, and the other here; start a local path that has a `:` with `./`".into()
        )),
    }
}

/// A pipe that holds several of the archive's pieces, so that its two ends seldom wait for each other.
fn large_pipe() -> io::Result<(io::PipeReader, io::PipeWriter)> {
    let (reader, writer) = io::pipe()?;
    rustix::pipe::fcntl_setpipe_size(&reader, 1 << 20).ok();
    Ok((reader, writer))
}

/// The container's name, and the path in it.
fn in_container(path: &Path) -> Option<(String, PathBuf)> {
    let (name, path) = path.to_str().filter(|it| !it.starts_with(['/', '.']))?.split_once(':')?;
    Some((name.to_owned(), if path.is_empty() { "." } else { path }.into()))
}

async fn run_end(
    inside: Inside,
    end: CopyEnd,
    input: impl AsyncRead,
    output: impl AsyncWrite + Unpin,
) -> Result<()> {
    let mut report = io::Cursor::new(vec![0; MAX_REPORT].into_boxed_slice());
    let status = inside.run(Command::Copy(end), None, input, output, &mut report).await?;
    let report = String::from_utf8_lossy(&report.get_ref()[..report.position() as usize]);
    ensure!(
        status == 0,
        "in the container: {}",
        if report.is_empty() { "the copy was ended" } else { &report }
    );
    report.lines().for_each(output::note);
    Ok(())
}
