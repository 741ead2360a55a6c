//! A connection to an administrator's server, with as much TLS as its URL asks for.

use std::io;

use rustls::pki_types::ServerName;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;

use super::backend::{Socket, not_postgres};
use super::binding::Binding;
use super::handshake;
use crate::base::config::{DatabaseUrl, SslMode};
use crate::resources::provider::tls;

pub(super) async fn connect(url: &DatabaseUrl) -> io::Result<(Box<dyn Socket>, Binding)> {
    let mut binding = Binding { mode: url.channel_binding, certificate: None };
    let mut socket = TcpStream::connect((&*url.host, url.port)).await?;
    socket.set_nodelay(true)?;
    if url.ssl_mode == SslMode::Disable {
        return Ok((Box::new(socket), binding));
    }
    socket.write_all(&handshake::ssl_request()).await?;
    // Read exactly one byte, so that no unencrypted data can be taken for part of the TLS session.
    match socket.read_u8().await? {
        b'S' => {}
        b'N' if url.ssl_mode == SslMode::Prefer => return Ok((Box::new(socket), binding)),
        b'N' => return Err(io::Error::other("the server offers no TLS, which `sslmode` asks for")),
        _ => return Err(not_postgres()),
    }
    let name = ServerName::try_from(url.host.clone()).map_err(io::Error::other)?;
    let url = url.clone();
    let connector = tokio::task::spawn_blocking(move || connector(&url)).await??;
    let socket = connector.connect(name, socket).await?;
    binding.certificate = socket.get_ref().1.peer_certificates().and_then(|it| it.first().cloned());
    Ok((Box::new(socket), binding))
}

/// Blocks, because it reads the certificate files.
fn connector(url: &DatabaseUrl) -> io::Result<TlsConnector> {
    let roots = url.root_certificates.as_deref();
    match url.ssl_mode {
        SslMode::VerifyFull => tls::connector(roots),
        _ => tls::connector_for_any_name(roots),
    }
}
