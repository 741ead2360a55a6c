//! Extension: *ops*, which real programs need beyond the protocol's nine asks, with errors by number.
//!
//! An [`Op`] and its [`Outcome`] are encoded with postcard, so an op's first byte is the index of
//! its variant: add new variants at the end. File contents follow the postcard value unencoded.

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::{EXTENDED, Time};

/// A path relative to the mount, as in the nine asks, except that it need not be UTF-8.
pub type Path = Vec<u8>;

/// An open file. It lasts until it is closed or its serve scope ends.
pub type Handle = u64;

/// The [`Attributes::id`] of the served folder.
pub const ROOT_ID: u64 = 1;

/// What was done, or a Linux error number.
pub type Outcome = Result<Done, i32>;

/// An extended ask. No op follows a symbolic link.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Op {
    /// Gives [`Done::Attributes`].
    Stat(Target),
    /// Gives [`Done::Entries`]: the next ones whose names sort after `after`.
    List { path: Path, after: Vec<u8> },
    /// Gives [`Done::Opened`], for a regular file.
    Open { path: Path, access: Access },
    /// Gives [`Done::Opened`].
    Create { path: Path, access: Access, mode: u32, exclusive: bool, truncate: bool },
    /// Also drops the locks that were taken through the handle.
    Close(Handle),
    /// Gives [`Done::Data`], which is short only at the file's end.
    Read { handle: Handle, offset: u64, length: u32 },
    /// Writes all of `data`; without an offset, at the file's end.
    Write {
        handle: Handle,
        offset: Option<u64>,
        #[serde(skip)]
        data: Bytes,
    },
    /// Gives the new [`Done::Attributes`].
    Change(Target, Change),
    /// Makes a folder, an empty file, a FIFO or a socket, by the type in `mode`. Gives
    /// [`Done::Attributes`].
    Make { path: Path, mode: u32 },
    /// Gives [`Done::Attributes`].
    Symlink { path: Path, target: Vec<u8> },
    /// Gives [`Done::Data`].
    ReadLink(Path),
    /// Makes a hard link. Gives [`Done::Attributes`].
    Link { from: Path, to: Path },
    /// `unlink`, or `rmdir` for a folder.
    Remove { path: Path, folder: bool },
    /// `flags` are those of `renameat2`.
    Rename { from: Path, to: Path, flags: u32 },
    /// `fsync`, or `fdatasync`.
    Sync { target: Target, data_only: bool },
    /// Gives [`Done::Space`].
    Space,
    /// `mask` is that of `access`.
    Access { path: Path, mask: u32 },
    /// Locks or unlocks a range for `owner`. It never waits: a conflict gives `EAGAIN`.
    Lock { handle: Handle, owner: u64, lock: Lock },
    /// Gives [`Done::Conflict`].
    TestLock { handle: Handle, owner: u64, lock: Lock },
    /// `flock`, which never waits either.
    Flock { handle: Handle, kind: LockKind },
    /// `mode` is that of `fallocate`.
    Allocate { handle: Handle, offset: u64, length: u64, mode: u32 },
    /// Gives [`Done::Entries`] as the first page of [`Self::List`] would, but each has only an id
    /// and a type. The proxy that serves the folder may not support this op.
    Names(Path),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Target {
    Path(Path),
    /// An open file, even if it was renamed or removed.
    Handle(Handle),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Access {
    Read,
    Write,
    ReadWrite,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Change {
    pub size: Option<u64>,
    pub mode: Option<u32>,
    pub atime: Option<When>,
    pub mtime: Option<When>,
}

/// A new time for a file.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum When {
    /// The current time, by the server's clock.
    Now,
    At(Time),
}

/// A lock on a range of bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Lock {
    pub kind: LockKind,
    pub start: u64,
    /// How many bytes. Zero means to the end of the file, however it grows.
    pub length: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum LockKind {
    Shared,
    Exclusive,
    Unlocked,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Done {
    Nothing,
    Attributes(Attributes),
    Entries {
        entries: Vec<(Vec<u8>, Attributes)>,
        more: bool,
    },
    Opened(Handle, Attributes),
    Data {
        #[serde(skip)]
        data: Bytes,
    },
    Space(Space),
    Conflict(Option<Lock>),
}

/// The result of `stat`, without the owner: a mount shows every file as owned by its program's
/// user.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Attributes {
    /// All names of one file have the same id, and no two files have the same id at the same time.
    pub id: u64,
    /// The type and the permissions.
    pub mode: u32,
    pub links: u32,
    pub size: u64,
    pub blocks: u64,
    pub atime: Time,
    pub mtime: Time,
    pub ctime: Time,
}

/// The result of `statfs`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Space {
    pub block_size: u32,
    pub blocks: u64,
    pub free_blocks: u64,
    pub available_blocks: u64,
    pub files: u64,
    pub free_files: u64,
}

impl Op {
    /// `[tag][op]`.
    pub fn encode(&self) -> Bytes {
        encode(vec![EXTENDED], self, if let Self::Write { data, .. } = self { data } else { &[] })
    }

    /// Reads what follows the tag. On `None`, finish the channel with no answer.
    pub fn decode(body: &Bytes) -> Option<Self> {
        let (mut op, rest) = postcard::take_from_bytes(body).ok()?;
        if let Self::Write { data, .. } = &mut op {
            *data = body.slice_ref(rest);
        }
        Some(op)
    }

    /// As [`Ask::about_file`](super::ask::Ask::about_file).
    pub fn about_file(mut self, name: &str) -> Option<Self> {
        match &mut self {
            Self::Stat(Target::Path(path))
            | Self::Change(Target::Path(path), _)
            | Self::Open { path, .. }
            | Self::Access { path, .. }
                if path.is_empty() =>
            {
                path.extend(name.bytes())
            }
            Self::Stat(Target::Handle(_))
            | Self::Change(Target::Handle(_), _)
            | Self::Sync { target: Target::Handle(_), .. }
            | Self::Close(_)
            | Self::Read { .. }
            | Self::Write { .. }
            | Self::Space
            | Self::Lock { .. }
            | Self::TestLock { .. }
            | Self::Flock { .. }
            | Self::Allocate { .. } => {}
            _ => return None,
        }
        Some(self)
    }
}

/// The answer to an op.
pub fn encode_outcome(outcome: &Outcome) -> Bytes {
    encode(Vec::new(), outcome, if let Ok(Done::Data { data }) = outcome { data } else { &[] })
}

pub fn decode_outcome(answer: &Bytes) -> Option<Outcome> {
    let (mut outcome, rest) = postcard::take_from_bytes(answer).ok()?;
    if let Ok(Done::Data { data }) = &mut outcome {
        *data = answer.slice_ref(rest);
    }
    Some(outcome)
}

fn encode(start: Vec<u8>, value: &impl Serialize, contents: &[u8]) -> Bytes {
    let mut out = postcard::to_extend(value, start).expect("payload types serialize");
    out.extend_from_slice(contents);
    out.into()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::super::ask::Ask;
    use super::*;

    #[test]
    fn an_op_starts_with_its_code_and_ends_with_the_contents() {
        let write = Op::Write { handle: 3, offset: Some(300), data: "hi".into() };
        assert_eq!(write.encode(), &b"\x85\x06\x03\x01\xac\x02hi"[..]);
        assert_eq!(Op::decode(&write.encode().slice(1..)), Some(write));

        let read = Ok(Done::Data { data: "hi".into() });
        assert_eq!(encode_outcome(&read), "\0\x04hi");
        assert_eq!(decode_outcome(&encode_outcome(&read)), Some(read));
    }

    #[test]
    fn a_file_mount_reaches_its_file_and_nothing_beside_it() {
        let open = |path: &str| Op::Open { path: path.into(), access: Access::Read };
        assert_eq!(open("").about_file("f"), Some(open("f")));
        assert_eq!(open("sibling").about_file("f"), None);
        assert_eq!(Op::List { path: vec![], after: vec![] }.about_file("f"), None);
        assert_eq!(Op::Link { from: vec![], to: "copy".into() }.about_file("f"), None);
    }

    proptest! {
        #![proptest_config(ProptestConfig::with_cases(1000))]

        /// The bytes are mostly small, because large ones are rarely valid lengths or codes.
        #[test]
        fn any_bytes_are_refused_or_are_an_ask_that_survives_encoding(
            tag in 0u8..10,
            body in prop::collection::vec(prop_oneof![4 => 0u8..3, 2 => 0u8..24, 1 => any::<u8>()], 0..48),
        ) {
            let body = Bytes::from(body);
            if let Some(ask) = Ask::decode(tag, body.clone()) {
                prop_assert_eq!(Ask::decode(tag, ask.encode().unwrap().slice(1..)), Some(ask));
            }
            if let Some(op) = Op::decode(&body) {
                prop_assert_eq!(Op::decode(&op.encode().slice(1..)), Some(op));
            }
        }
    }
}
