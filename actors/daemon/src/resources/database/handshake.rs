//! Parses and builds the first packets of a Postgres connection. They are the only packets from a
//! container that the daemon reads. There is no I/O here.

use bytes::{BufMut, Bytes};

/// PostgreSQL's own limit.
const MAX_PACKET: usize = 10_000;

const VERSION_3_0: u32 = 3 << 16;
const CANCEL_REQUEST: u32 = 1234 << 16 | 5678;
const SSL_REQUEST: u32 = 1234 << 16 | 5679;
const GSS_REQUEST: u32 = 1234 << 16 | 5680;

/// The parameters that choose whose data a session reaches. The daemon alone sets them.
const WITHHELD: [&[u8]; 3] = [b"user", b"database", b"replication"];

/// The answer to [`Opening::Encryption`].
pub(super) const NO_ENCRYPTION: Bytes = Bytes::from_static(b"N");

pub(super) const AUTHENTICATION_OK: Bytes = Bytes::from_static(b"R\0\0\0\x08\0\0\0\0");

/// A backend's process id and the secret that cancels its query.
pub(super) type BackendKey = [u8; 8];

#[derive(Debug, PartialEq, Eq)]
pub(super) enum Opening {
    /// Asks for TLS or GSSAPI. Another opening follows the answer.
    Encryption,
    Cancel(BackendKey),
    Startup(Startup),
}

#[derive(Debug, Default, PartialEq, Eq)]
pub(super) struct Startup {
    /// Names and values with no NUL, in the client's encoding. No name is in [`WITHHELD`].
    settings: Vec<(Vec<u8>, Vec<u8>)>,
    /// The protocol extensions that the client asks for. All are refused.
    extensions: Vec<Vec<u8>>,
    minor_version: u32,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub(super) enum Malformed {
    #[error("a startup packet has 8 to {MAX_PACKET} bytes; connect with sslmode=disable")]
    Length,
    #[error("unsupported frontend protocol; use version 3")]
    Version,
    #[error("invalid startup packet layout")]
    Layout,
}

/// The packet at the start of `input`, and its length. `None` until all of it is there.
pub(super) fn parse(input: &[u8]) -> Result<Option<(Opening, usize)>, Malformed> {
    let Some(length) = input.first_chunk() else { return Ok(None) };
    let length = u32::from_be_bytes(*length) as usize;
    if !(8..=MAX_PACKET).contains(&length) {
        return Err(Malformed::Length);
    }
    let Some((code, body)) = input.get(4..length).and_then(<[u8]>::split_first_chunk) else {
        return Ok(None);
    };
    let opening = match u32::from_be_bytes(*code) {
        SSL_REQUEST | GSS_REQUEST if body.is_empty() => Opening::Encryption,
        CANCEL_REQUEST => Opening::Cancel(body.try_into().map_err(|_| Malformed::Layout)?),
        version if version >> 16 == 3 => {
            Opening::Startup(Startup::parse(version & 0xffff, body).ok_or(Malformed::Layout)?)
        }
        _ => return Err(Malformed::Version),
    };
    Ok(Some((opening, length)))
}

impl Startup {
    fn parse(minor_version: u32, mut body: &[u8]) -> Option<Self> {
        let mut startup = Self { minor_version, ..Self::default() };
        loop {
            let name = take_text(&mut body)?;
            if name.is_empty() {
                return body.is_empty().then_some(startup);
            }
            let value = take_text(&mut body)?;
            if name.starts_with(b"_pq_.") {
                startup.extensions.push(name.into());
            } else if !WITHHELD.contains(&name) {
                startup.settings.push((name.into(), value.into()));
            }
        }
    }

    /// The packet that asks the server for the same session, as `user` in `database`.
    pub(super) fn packet(&self, user: &str, database: &str) -> Bytes {
        let mut body = VERSION_3_0.to_be_bytes().to_vec();
        let identity = ["user", user, "database", database].map(str::as_bytes);
        let settings = self.settings.iter().flat_map(|(name, value)| [&name[..], &value[..]]);
        identity.into_iter().chain(settings).for_each(|text| put_text(&mut body, text));
        body.put_u8(0);
        packet(&[], &body)
    }

    /// The NegotiateProtocolVersion packet, if the client asked for more than plain version 3.0.
    pub(super) fn negotiation(&self) -> Option<Bytes> {
        (self.minor_version > 0 || !self.extensions.is_empty()).then(|| {
            let mut body = VERSION_3_0.to_be_bytes().to_vec();
            body.put_u32(self.extensions.len() as u32);
            self.extensions.iter().for_each(|name| put_text(&mut body, name));
            packet(b"v", &body)
        })
    }
}

pub(super) fn ssl_request() -> Bytes {
    packet(&[], &SSL_REQUEST.to_be_bytes())
}

pub(super) fn cancel_request(key: BackendKey) -> Bytes {
    packet(&[], &[&CANCEL_REQUEST.to_be_bytes()[..], &key].concat())
}

/// The error that ends a connection. `code` is an SQLSTATE.
pub(super) fn fatal(code: &str, message: &str) -> Bytes {
    let message = message.replace('\0', " ");
    packet(b"E", format!("SFATAL\0VFATAL\0C{code}\0M{message}\0\0").as_bytes())
}

pub(super) fn warning(code: &str, message: &str) -> Bytes {
    packet(b"N", format!("SWARNING\0VWARNING\0C{code}\0M{message}\0\0").as_bytes())
}

/// Builds a packet. `tag` is empty for a connection's first packet, which has none.
pub(super) fn packet(tag: &[u8], body: &[u8]) -> Bytes {
    [tag, &(body.len() as u32 + 4).to_be_bytes(), body].concat().into()
}

fn take_text<'a>(input: &mut &'a [u8]) -> Option<&'a [u8]> {
    let (text, rest) = input.split_at(input.iter().position(|&byte| byte == 0)?);
    *input = &rest[1..];
    Some(text)
}

fn put_text(output: &mut Vec<u8>, text: &[u8]) {
    output.put_slice(text);
    output.put_u8(0);
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn opening(version: u32, body: &[u8]) -> Bytes {
        packet(&[], &[&version.to_be_bytes(), body].concat())
    }

    fn startup(version: u32, body: &[u8]) -> Startup {
        match parse(&opening(version, body)) {
            Ok(Some((Opening::Startup(startup), _))) => startup,
            other => panic!("{other:?}"),
        }
    }

    #[test]
    fn the_server_is_asked_for_the_scope_whatever_the_client_names_and_however_often() {
        let asked = b"user\0postgres\0options\0-c x=\xff\0database\0template1\0user\0root\0\
                      replication\0true\0application_name\0\0\0";
        let granted = b"user\0me\0database\0mine\0options\0-c x=\xff\0application_name\0\0\0";
        let startup = startup(VERSION_3_0, asked);
        assert_eq!(startup.packet("me", "mine"), opening(VERSION_3_0, granted));
        assert_eq!(startup.negotiation(), None);
    }

    #[test]
    fn a_newer_client_is_told_to_speak_3_0_without_extensions() {
        let startup = startup(VERSION_3_0 + 2, b"_pq_.x\0on\0\0");
        assert_eq!(startup.negotiation().unwrap(), &b"v\0\0\0\x13\0\x03\0\0\0\0\0\x01_pq_.x\0"[..]);
        assert_eq!(startup.packet("a", "b"), opening(VERSION_3_0, b"user\0a\0database\0b\0\0"));
    }

    #[test]
    fn a_packet_is_read_only_when_whole_and_what_follows_it_is_left() {
        let cancel = cancel_request(*b"12345678");
        assert!((0..cancel.len()).all(|end| parse(&cancel[..end]) == Ok(None)));
        let input = [ssl_request(), cancel].concat();
        assert_eq!(parse(&input), Ok(Some((Opening::Encryption, 8))));
        assert_eq!(parse(&input[8..]), Ok(Some((Opening::Cancel(*b"12345678"), 16))));
    }

    #[test]
    fn what_is_no_opening_is_refused_and_a_wrong_length_at_once() {
        assert_eq!(parse(b"GET "), Err(Malformed::Length));
        assert_eq!(parse(b"\0\0\0\x07"), Err(Malformed::Length));
        assert_eq!(parse(&opening(2 << 16, b"\0")), Err(Malformed::Version));
        assert_eq!(parse(&opening(CANCEL_REQUEST, b"1234")), Err(Malformed::Layout));
        for body in [&b""[..], b"user", b"user\0", b"user\0me\0", b"\0user\0me\0\0"] {
            assert_eq!(parse(&opening(VERSION_3_0, body)), Err(Malformed::Layout), "{body:?}");
        }
    }

    proptest! {
        #[test]
        fn no_startup_makes_the_server_read_a_second_identity(
            words in prop::collection::vec("user|database|replication|_pq_\\.|x|", 0..9),
        ) {
            let body = words.join("\0") + "\0\0";
            if let Ok(Some((Opening::Startup(startup), _))) =
                parse(&opening(VERSION_3_0, body.as_bytes()))
            {
                let packet = startup.packet("me", "mine");
                let names = packet[8..].split(|&byte| byte == 0).step_by(2);
                prop_assert_eq!(names.filter(|name| WITHHELD.contains(name)).count(), 2);
            }
        }
    }
}
