//! Plain requests to the daemon's own address.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::process::Command;

use super::commands::Access;
use super::{DEADLINE, Purser, Running};

/// The daemon's address, and the token of its metrics.
pub(crate) struct Monitor {
    address: String,
    pub(crate) token: String,
}

const CERTIFY: &str = "new='openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes'
    $new -subj /CN=authority -keyout authority.key -out authority.pem
    $new -subj /CN=api -CA authority.pem -CAkey authority.key -keyout key.pem -out cert.pem \
        -addext basicConstraints=CA:FALSE -addext subjectAltName=$0";

impl Purser {
    /// Writes `cert.pem` and `key.pem` for these names, and `authority.pem`, which the daemon trusts.
    pub(crate) fn certify(&self, names: &str) {
        let mut command = Command::new("sh");
        command.args(["-ec", CERTIFY, names]).current_dir(self.path(""));
        Running::spawn(command).ok();
        if super::cluster::is_in_use() {
            self.write(
                "authority.pem",
                &(self.read("authority.pem") + &super::cluster::authority()),
            );
        }
    }

    /// The whole response to a POST to an agent's endpoint that claims a body of `length` bytes.
    pub(crate) fn post(&self, agent: &str, length: usize, body: &str) -> String {
        let mut response = String::new();
        self.start_post(agent, length, body).read_to_string(&mut response).unwrap();
        response
    }

    /// Sends that POST, and reads nothing.
    pub(crate) fn start_post(&self, agent: &str, length: usize, body: &str) -> TcpStream {
        let Access { url, token } = self.access(agent);
        let (host, path) = url.trim_start_matches("http://").split_once('/').unwrap();
        let head =
            format!("Host: {host}\r\nAuthorization: Bearer {token}\r\nContent-Length: {length}");
        let mut stream = TcpStream::connect(host).unwrap();
        stream.set_read_timeout(Some(DEADLINE)).unwrap();
        write!(stream, "POST /{path} HTTP/1.0\r\n{head}\r\n\r\n{body}").unwrap();
        stream
    }

    #[track_caller]
    pub(crate) fn monitor(&self) -> Monitor {
        let access = self.run(&["url", "--metrics", "--json"]).json();
        let Access { url, token } = serde_json::from_value(access).unwrap();
        let address = url.strip_prefix("http://").and_then(|url| url.strip_suffix("/metrics"));
        Monitor { address: address.unwrap().to_owned(), token }
    }
}

impl Monitor {
    /// The status and the body.
    pub(crate) fn get(&self, path: &str, token: Option<&str>) -> (u16, String) {
        let mut stream = TcpStream::connect(&self.address).unwrap();
        stream.set_read_timeout(Some(DEADLINE)).unwrap();
        let token = token.map(|it| format!("Authorization: Bearer {it}\r\n")).unwrap_or_default();
        let head = format!("GET {path} HTTP/1.0\r\nHost: {}\r\n{token}\r\n", self.address);
        stream.write_all(head.as_bytes()).unwrap();
        let mut response = String::new();
        stream.read_to_string(&mut response).unwrap();
        let (head, body) = response.split_once("\r\n\r\n").unwrap();
        (head.split(' ').nth(1).unwrap().parse().unwrap(), body.to_owned())
    }

    /// The present value of one series, written as the page has it.
    #[track_caller]
    pub(crate) fn metric(&self, series: &str) -> Option<f64> {
        let (status, page) = self.get("/metrics", Some(&self.token));
        assert_eq!(status, 200, "{page}");
        page.lines().find_map(|line| line.strip_prefix(series)?.strip_prefix(' ')?.parse().ok())
    }
}
