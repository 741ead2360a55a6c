//! The protocol's nine file requests, called *asks*, and their answers.
//!
//! A path is relative to the mount, with `/` between its components. The empty one is the root.

use bytes::{Buf, BufMut, Bytes};

use super::{FileKind, Time, put_text, take_text, text};
use crate::payload::{tagged, untag};

/// A file request. The variants are in the order of their tags.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Ask {
    /// Answered with the bytes read, which are fewer than `length` at the end of the file.
    Read {
        path: String,
        offset: u64,
        length: u32,
    },
    /// Creates the file if it is missing.
    Write {
        path: String,
        offset: u64,
        bytes: Bytes,
    },
    /// Answered with [`encode_entries`].
    List {
        path: String,
    },
    /// Removes a file or an empty folder.
    Remove {
        path: String,
    },
    /// Replaces a file at `to`, if there is one.
    Rename {
        from: String,
        to: String,
    },
    /// Makes one folder, without its parents.
    Mkdir {
        path: String,
    },
    /// Answered with a [`Stat`].
    Stat {
        path: String,
    },
    Truncate {
        path: String,
        size: u64,
    },
    /// Changes the attributes that are given.
    Setattr {
        path: String,
        set: Setattr,
    },
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Setattr {
    pub mode: Option<u32>,
    pub uid: Option<u32>,
    pub gid: Option<u32>,
    pub atime: Option<Time>,
    pub mtime: Option<Time>,
}

/// The body of the answer to a stat.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Stat {
    pub kind: FileKind,
    pub size: u64,
    pub mode: u32,
    pub uid: u32,
    pub gid: u32,
    pub atime: Time,
    pub mtime: Time,
    pub ctime: Time,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Refused {
    Missing,
    ReadOnly,
    /// Any other error, as text.
    Failed(String),
}

impl Ask {
    /// `[tag][ask]`. `None` if a path is too long for its length field.
    pub fn encode(&self) -> Option<Bytes> {
        let mut out = Vec::new();
        let mut start = |tag, path| {
            out.put_u8(tag);
            put_text(&mut out, path)
        };
        match self {
            Self::Read { path, offset, length } => {
                start(0, path)?;
                out.put_u64(*offset);
                out.put_u32(*length);
            }
            Self::Write { path, offset, bytes } => {
                start(1, path)?;
                out.put_u64(*offset);
                out.put_slice(bytes);
            }
            Self::List { path } => return Some(tagged(2, path.as_bytes())),
            Self::Remove { path } => return Some(tagged(3, path.as_bytes())),
            Self::Rename { from, to } => {
                start(4, from)?;
                out.put_slice(to.as_bytes());
            }
            Self::Mkdir { path } => return Some(tagged(5, path.as_bytes())),
            Self::Stat { path } => return Some(tagged(6, path.as_bytes())),
            Self::Truncate { path, size } => {
                out.put_u8(7);
                out.put_u64(*size);
                out.put_slice(path.as_bytes());
            }
            Self::Setattr { path, set } => {
                out.put_u8(8);
                set.put(&mut out);
                out.put_slice(path.as_bytes());
            }
        }
        Some(out.into())
    }

    /// Reads what follows the tag. On `None`, finish the channel with no answer.
    pub fn decode(tag: u8, mut body: Bytes) -> Option<Self> {
        Some(match tag {
            0 => Self::Read {
                path: take_text(&mut body)?,
                offset: body.try_get_u64().ok()?,
                length: body.try_get_u32().ok()?,
            },
            1 => Self::Write {
                path: take_text(&mut body)?,
                offset: body.try_get_u64().ok()?,
                bytes: body,
            },
            2 => Self::List { path: text(body)? },
            3 => Self::Remove { path: text(body)? },
            4 => Self::Rename { from: take_text(&mut body)?, to: text(body)? },
            5 => Self::Mkdir { path: text(body)? },
            6 => Self::Stat { path: text(body)? },
            7 => Self::Truncate { size: body.try_get_u64().ok()?, path: text(body)? },
            8 => Self::Setattr { set: Setattr::take(&mut body)?, path: text(body)? },
            _ => return None,
        })
    }

    /// Rewrites a file mount's ask for the folder that holds the file `name`. `None` if it is
    /// about anything but the file's own contents and attributes.
    pub fn about_file(mut self, name: &str) -> Option<Self> {
        match &mut self {
            Self::Read { path, .. }
            | Self::Write { path, .. }
            | Self::Stat { path }
            | Self::Truncate { path, .. }
            | Self::Setattr { path, .. }
                if path.is_empty() =>
            {
                path.push_str(name)
            }
            _ => return None,
        }
        Some(self)
    }

    /// Whether the answer carries a body, as opposed to an ack. The two kinds use different error
    /// codes.
    pub fn is_query(&self) -> bool {
        matches!(self, Self::Read { .. } | Self::List { .. } | Self::Stat { .. })
    }

    /// The answer to this ask.
    pub fn encode_answer(&self, answer: Result<Bytes, Refused>) -> Bytes {
        match (answer, self.is_query()) {
            (Ok(body), _) => tagged(0, &body),
            (Err(Refused::Missing), true) => tagged(1, &[]),
            (Err(Refused::Missing), false) => tagged(1, b"no such file or folder"),
            (Err(Refused::ReadOnly), _) => tagged(2, &[]),
            (Err(Refused::Failed(why)), true) => tagged(2, why.as_bytes()),
            (Err(Refused::Failed(why)), false) => tagged(1, why.as_bytes()),
        }
    }

    pub fn decode_answer(&self, answer: &Bytes) -> Result<Bytes, Refused> {
        match (untag(answer).unwrap_or((u8::MAX, Bytes::new())), self.is_query()) {
            ((0, body), _) => Ok(body),
            ((1, _), true) => Err(Refused::Missing),
            ((2, _), false) => Err(Refused::ReadOnly),
            ((_, why), _) => Err(Refused::Failed(String::from_utf8_lossy(&why).into_owned())),
        }
    }
}

impl Setattr {
    fn put(&self, out: &mut Vec<u8>) {
        let (numbers, times) = ([self.mode, self.uid, self.gid], [self.atime, self.mtime]);
        let given = numbers.iter().map(Option::is_some).chain(times.iter().map(Option::is_some));
        out.put_u8(given.zip(0..).map(|(is_given, bit)| u8::from(is_given) << bit).sum());
        numbers.into_iter().for_each(|number| out.put_u32(number.unwrap_or_default()));
        times.into_iter().for_each(|time| put_time(out, time.unwrap_or_default()));
    }

    fn take(body: &mut Bytes) -> Option<Self> {
        let set = body.try_get_u8().ok()?;
        let has = |bit: u8| set & bit != 0;
        Some(Self {
            mode: has(1).then_some(body.try_get_u32().ok()?),
            uid: has(2).then_some(body.try_get_u32().ok()?),
            gid: has(4).then_some(body.try_get_u32().ok()?),
            atime: has(8).then_some(take_time(body)?),
            mtime: has(16).then_some(take_time(body)?),
        })
    }
}

impl Stat {
    /// Encodes the 57 bytes of the answer's body.
    pub fn encode(&self) -> Bytes {
        let mut out = vec![self.kind as u8];
        out.put_u64(self.size);
        [self.mode, self.uid, self.gid].into_iter().for_each(|number| out.put_u32(number));
        [self.atime, self.mtime, self.ctime].into_iter().for_each(|time| put_time(&mut out, time));
        out.into()
    }

    pub fn decode(mut body: Bytes) -> Option<Self> {
        Some(Self {
            kind: take_kind(&mut body)?,
            size: body.try_get_u64().ok()?,
            mode: body.try_get_u32().ok()?,
            uid: body.try_get_u32().ok()?,
            gid: body.try_get_u32().ok()?,
            atime: take_time(&mut body)?,
            mtime: take_time(&mut body)?,
            ctime: take_time(&mut body)?,
        })
    }
}

/// The body of the answer to a list. `None` if it does not fit its length fields.
pub fn encode_entries(entries: &[(FileKind, String)]) -> Option<Bytes> {
    let mut out = Vec::new();
    out.put_u32(entries.len().try_into().ok()?);
    for (kind, name) in entries {
        out.put_u8(*kind as u8);
        put_text(&mut out, name)?;
    }
    Some(out.into())
}

pub fn decode_entries(mut body: Bytes) -> Option<Vec<(FileKind, String)>> {
    let count = body.try_get_u32().ok()?;
    (0..count).map(|_| Some((take_kind(&mut body)?, take_text(&mut body)?))).collect()
}

fn take_kind(body: &mut Bytes) -> Option<FileKind> {
    [FileKind::File, FileKind::Directory].get(usize::from(body.try_get_u8().ok()?)).copied()
}

/// The field is unsigned, so a time before 1970 is sent as zero.
fn put_time(out: &mut Vec<u8>, time: Time) {
    out.put_i64(time.secs.max(0));
    out.put_u32(time.nanos);
}

fn take_time(body: &mut Bytes) -> Option<Time> {
    let secs = body.try_get_u64().ok()?.try_into().unwrap_or(i64::MAX);
    Some(Time { secs, nanos: body.try_get_u32().ok()? })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::payload::fuse::on_run;

    const TIME: Time = Time { secs: 1, nanos: 2 };

    #[test]
    fn each_ask_has_the_protocols_layout() {
        let path = || "a".to_owned();
        let set = Setattr { mode: Some(0o600), mtime: Some(TIME), ..Setattr::default() };
        let setattr = [&b"\x08\x11\0\0\x01\x80"[..], &[0; 27], b"\x01\0\0\0\x02a"].concat();
        let asks: [(Ask, &[u8]); 9] = [
            (
                Ask::Read { path: path(), offset: 2, length: 3 },
                b"\0\0\x01a\0\0\0\0\0\0\0\x02\0\0\0\x03",
            ),
            (
                Ask::Write { path: path(), offset: 2, bytes: "xy".into() },
                b"\x01\0\x01a\0\0\0\0\0\0\0\x02xy",
            ),
            (Ask::List { path: path() }, b"\x02a"),
            (Ask::Remove { path: path() }, b"\x03a"),
            (Ask::Rename { from: path(), to: "b/c".into() }, b"\x04\0\x01ab/c"),
            (Ask::Mkdir { path: path() }, b"\x05a"),
            (Ask::Stat { path: path() }, b"\x06a"),
            (Ask::Truncate { path: path(), size: 2 }, b"\x07\0\0\0\0\0\0\0\x02a"),
            (Ask::Setattr { path: path(), set }, &setattr),
        ];
        for (ask, bytes) in asks {
            assert_eq!(ask.encode().unwrap(), bytes);
            assert_eq!(Ask::decode(bytes[0], Bytes::copy_from_slice(&bytes[1..])), Some(ask));
        }
    }

    #[test]
    fn on_a_run_the_mounts_id_comes_before_the_ask() {
        let ask = Ask::Read { path: "a.txt".into(), offset: 0, length: 16 }.encode().unwrap();
        let expected = b"\x06\0\x02m1\0\x05a.txt\0\0\0\0\0\0\0\0\0\0\0\x10";
        assert_eq!(on_run(6, "m1", &ask[1..]).unwrap(), &expected[..]);
    }

    #[test]
    fn the_error_byte_is_2_for_a_query_and_1_for_a_change() {
        let failed = || Err(Refused::Failed("no".into()));
        assert_eq!(Ask::Stat { path: "a".into() }.encode_answer(failed()), "\x02no");
        assert_eq!(Ask::Mkdir { path: "a".into() }.encode_answer(failed()), "\x01no");
    }

    #[test]
    fn a_stat_is_57_bytes_and_a_listing_counts_its_entries() {
        let (kind, [atime, mtime, ctime]) = (FileKind::Directory, [TIME; 3]);
        let stat = Stat { kind, size: 3, mode: 4, uid: 5, gid: 6, atime, mtime, ctime };
        assert_eq!((stat.encode().len(), Stat::decode(stat.encode())), (57, Some(stat)));
        assert_eq!(encode_entries(&[(kind, "d".into())]).unwrap(), "\0\0\0\x01\x01\0\x01d");
        assert_eq!(decode_entries(Bytes::from_static(b"\xff\xff\xff\xff\0\0\x09a")), None);
    }

    #[test]
    fn a_file_mount_reaches_its_file_and_nothing_beside_it() {
        let stat = |path: &str| Ask::Stat { path: path.into() };
        assert_eq!(stat("").about_file("f"), Some(stat("f")));
        assert_eq!(stat("sibling").about_file("f"), None);
        assert_eq!(Ask::Remove { path: String::new() }.about_file("f"), None);
    }
}
