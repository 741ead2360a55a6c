//! The daemon as a client of a Postgres server: logging in, and the administrator's few queries.

use std::io;

use bytes::{Buf, Bytes, BytesMut};
use postgres_protocol::authentication::md5_hash;
use postgres_protocol::authentication::sasl::ScramSha256;
use secrecy::{ExposeSecret, SecretString};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use super::binding::Binding;
use super::error::{DatabaseError, Refusal};
use super::handshake::{BackendKey, Startup, packet};

/// The size limit of one message from the server, and of its whole greeting.
const MAX_READ: usize = 256 << 10;

pub(super) trait Socket: AsyncRead + AsyncWrite + Unpin + Send {}

impl<T: AsyncRead + AsyncWrite + Unpin + Send> Socket for T {}

pub(super) struct Login<'a> {
    pub(super) user: &'a str,
    pub(super) database: &'a str,
    pub(super) password: Option<&'a SecretString>,
    pub(super) startup: &'a Startup,
}

/// A session that is ready for a query. Nothing has been read beyond its greeting.
pub(super) struct Backend {
    pub(super) socket: Box<dyn Socket>,
    pub(super) key: Option<BackendKey>,
    /// The server's messages after AuthenticationOk, up to and including ReadyForQuery.
    pub(super) greeting: BytesMut,
}

impl Backend {
    pub(super) async fn log_in(
        socket: Box<dyn Socket>,
        binding: &Binding,
        login: &Login<'_>,
    ) -> Result<Self, DatabaseError> {
        let mut backend = Self { socket, key: None, greeting: BytesMut::new() };
        backend.send(&login.startup.packet(login.user, login.database)).await?;
        backend.authenticate(binding, login).await?;
        while backend.greeting.len() < MAX_READ {
            let (tag, body) = backend.receive().await?;
            backend.greeting.extend(packet(&[tag], &body));
            match tag {
                b'K' => backend.key = body[..].try_into().ok(),
                b'Z' => return Ok(backend),
                _ => {}
            }
        }
        Err(not_postgres().into())
    }

    async fn authenticate(
        &mut self,
        binding: &Binding,
        login: &Login<'_>,
    ) -> Result<(), DatabaseError> {
        let password = || {
            let why = "the server wants a password; set `password_key` under `[database]`";
            let password = login.password.map(|password| password.expose_secret().as_bytes());
            password.ok_or_else(|| DatabaseError::Login(why.into()))
        };
        let mut challenge = self.challenge().await?;
        if let (10, offered) = challenge {
            self.scram(binding, &offered, password()?).await?;
            challenge = self.challenge().await?;
        } else {
            binding.allow_unbound()?;
        }
        loop {
            let answer = match challenge {
                (0, _) => return Ok(()),
                (3, _) => [password()?, b"\0"].concat(),
                (5, salt) => {
                    let salt = salt[..].try_into().map_err(|_| not_postgres())?;
                    (md5_hash(login.user.as_bytes(), password()?, salt) + "\0").into()
                }
                _ => {
                    let why =
                        "the server wants a login method that Purser lacks; allow scram-sha-256";
                    return Err(DatabaseError::Login(why.into()));
                }
            };
            self.send(&packet(b"p", &answer)).await?;
            challenge = self.challenge().await?;
        }
    }

    async fn scram(
        &mut self,
        binding: &Binding,
        offered: &[u8],
        password: &[u8],
    ) -> Result<(), DatabaseError> {
        let failed = |error: io::Error| DatabaseError::Login(error.to_string());
        let (mechanism, binding) = binding.choose(offered)?;
        let mut scram = ScramSha256::new(password, binding);
        let length = (scram.message().len() as u32).to_be_bytes();
        let first = [mechanism.as_bytes(), b"\0", &length, scram.message()].concat();
        self.send(&packet(b"p", &first)).await?;
        let (11, salted) = self.challenge().await? else { return Err(not_postgres().into()) };
        // Deriving the key is slow by design.
        let derive = tokio::task::spawn_blocking(move || scram.update(&salted).map(|()| scram));
        let mut scram = derive.await.map_err(io::Error::from)?.map_err(failed)?;
        self.send(&packet(b"p", scram.message())).await?;
        let (12, proof) = self.challenge().await? else { return Err(not_postgres().into()) };
        scram.finish(&proof).map_err(failed)
    }

    /// The code and the data of the next Authentication message.
    async fn challenge(&mut self) -> Result<(u32, Bytes), DatabaseError> {
        match self.receive().await? {
            (b'R', mut body) if body.len() >= 4 => Ok((body.get_u32(), body)),
            _ => Err(not_postgres().into()),
        }
    }

    /// Runs `sql`, and returns the rows as text. After an error the session cannot be used again.
    pub(super) async fn query(&mut self, sql: &str) -> Result<Vec<Vec<String>>, DatabaseError> {
        self.send(&packet(b"Q", &[sql.as_bytes(), b"\0"].concat())).await?;
        let mut rows = Vec::new();
        loop {
            match self.receive().await? {
                (b'D', row) => rows.push(columns(&row).ok_or_else(not_postgres)?),
                (b'Z', _) => return Ok(rows),
                _ => {}
            }
        }
    }

    pub(super) async fn send(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.socket.write_all(bytes).await?;
        self.socket.flush().await
    }

    async fn receive(&mut self) -> Result<(u8, Bytes), DatabaseError> {
        let mut header = [0; 5];
        self.socket.read_exact(&mut header).await?;
        let [tag, length @ ..] = header;
        let length = (u32::from_be_bytes(length) as usize).checked_sub(4);
        let mut body = vec![0; length.filter(|&it| it <= MAX_READ).ok_or_else(not_postgres)?];
        self.socket.read_exact(&mut body).await?;
        match tag {
            b'E' => Err(DatabaseError::Refused(Refusal(body.into()))),
            _ => Ok((tag, body.into())),
        }
    }
}

/// A NULL, whose length is -1, reads as empty.
fn columns(mut row: &[u8]) -> Option<Vec<String>> {
    let count = row.try_get_u16().ok()?;
    let column = |_| {
        let length = row.try_get_i32().ok()?.try_into().unwrap_or(0);
        Some(String::from_utf8_lossy(row.split_off(..length)?).into())
    };
    (0..count).map(column).collect()
}

pub(super) fn not_postgres() -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, "the server does not answer as PostgreSQL does")
}
