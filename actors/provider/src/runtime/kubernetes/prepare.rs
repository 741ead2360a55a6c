//! `purser prepare-pod`, which the first init container of each pod runs from Purser's own image.

use std::fs::{self, OpenOptions};
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;

use purser_wire::payload::pod::{CERTIFICATE, KEY, PROXY, SERVER_NAME};
use purser_wire::payload::sandbox::Network;

use super::{Error, firewall};

/// The kubelet copies this file into the pod's status, where the provider reads it.
const TERMINATION_MESSAGE: &str = "/dev/termination-log";

/// Installs the pod's firewall, and writes the proxy's binary and a new TLS key to a shared folder.
pub fn prepare_pod(proxy: &[u8], network: &Network) -> Result<(), Error> {
    let failed = |action| move |error| Error::Prepare(action, error);
    firewall::install(network).map_err(failed("set up the pod's network with nftables"))?;
    write(PROXY, 0o555, proxy).map_err(failed("copy the proxy"))?;
    write_certificate().map_err(failed("make the proxy's certificate"))
}

fn write_certificate() -> io::Result<()> {
    let made = rcgen::generate_simple_self_signed([SERVER_NAME.to_owned()]);
    let made = made.map_err(io::Error::other)?;
    write(KEY, 0o400, &made.signing_key.serialize_der())?;
    write(CERTIFICATE, 0o444, made.cert.der())?;
    fs::write(TERMINATION_MESSAGE, made.cert.pem())
}

fn write(path: &str, mode: u32, content: &[u8]) -> io::Result<()> {
    OpenOptions::new().write(true).create_new(true).mode(mode).open(path)?.write_all(content)
}
