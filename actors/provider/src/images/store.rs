//! Images on disk.
//!
//! ```text
//! blobs/HEX    indexes, manifests and configurations, and the packed layers of local images
//! layers/HEX   unpacked layers, by chain id; a runtime may keep HEX.ANYTHING, which goes with its layer
//! packages/HEX installed packages, by the digest of their record in `blobs`
//! pins/HEX     the digest that a tag, a package or an archive was found to have
//! tmp/         unfinished entries
//! ```
//!
//! An entry is made in `tmp`, verified, synced, and only then renamed to its name.

use std::fs::{self, DirBuilder, File, Permissions};
use std::io::{self, Read, Write};
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::{self, Arc, PoisonError};

use indexmap::IndexMap;
use purser_wire::payload::json;
use serde::{Deserialize, Serialize};
use sha2::{Digest as _, Sha256};
use tempfile::{NamedTempFile, TempDir, TempPath};
use tokio::sync::{Mutex, OwnedMutexGuard};

use super::ImageError;
use super::digest::Digest;
use super::job::WeakMap;
use super::limits::ensure_room;
use super::rate_limit::RateLimits;
use super::readers::BUFFER;
use crate::atomic_file;

/// How many broken downloads are kept for a later pull to finish.
const MAX_UNFINISHED: usize = 3;

pub(super) struct Store {
    /// `false` for a runtime that pulls images itself. The store then has only JSON documents.
    pub(super) keeps_layers: bool,
    folder: PathBuf,
    locks: WeakMap<Mutex<()>>,
    pub(super) rate_limits: Arc<RateLimits>,
    /// Broken downloads, the oldest first.
    unfinished: sync::Mutex<IndexMap<String, BlobWriter>>,
    /// Its shared lock keeps another process from emptying `tmp`.
    _in_use: File,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Pin {
    pub(super) source: String,
    pub(super) stamp: String,
    pub(super) digest: Digest,
    /// The digest that it had before, to which a failed upgrade goes back.
    pub(super) earlier: Option<Digest>,
}

impl Store {
    pub(super) fn open(folder: &Path, keeps_layers: bool) -> Result<Self, ImageError> {
        let open = || {
            let folder = std::path::absolute(folder)?;
            let make = |path: &Path| DirBuilder::new().recursive(true).mode(0o700).create(path);
            make(&folder)?;
            // Layers hold setuid programs, which no other user of the host may reach.
            fs::set_permissions(&folder, Permissions::from_mode(0o700))?;
            let in_use = File::open(&folder)?;
            if in_use.try_lock().is_ok() && folder.join("tmp").exists() {
                remove_tree(&folder.join("tmp"))?;
            }
            in_use.lock_shared()?;
            for part in ["blobs", "layers", "packages", "pins", "tmp"] {
                make(&folder.join(part))?;
            }
            Ok(Self {
                keeps_layers,
                folder,
                locks: WeakMap::default(),
                rate_limits: Arc::default(),
                unfinished: sync::Mutex::default(),
                _in_use: in_use,
            })
        };
        open().map_err(ImageError::storing(folder))
    }

    /// Waits until no other request works on `what`. That request may have done the work.
    pub(super) async fn lock(&self, what: &str) -> OwnedMutexGuard<()> {
        self.locks.get(what).lock_owned().await
    }

    pub(super) fn blob(&self, digest: Digest) -> PathBuf {
        self.folder.join("blobs").join(digest.hex())
    }

    pub(super) fn layer(&self, chain_id: Digest) -> PathBuf {
        self.folder.join("layers").join(chain_id.hex())
    }

    pub(super) fn package(&self, record: Digest) -> PathBuf {
        self.folder.join("packages").join(record.hex())
    }

    pub(super) fn new_blob(&self) -> Result<BlobWriter, ImageError> {
        let file = NamedTempFile::new_in(self.folder.join("tmp")).map_err(self.failed())?;
        Ok(BlobWriter { file, hasher: Sha256::new(), size: 0 })
    }

    pub(super) fn keep_unfinished(&self, key: String, blob: BlobWriter) {
        let mut unfinished = self.unfinished();
        unfinished.insert(key, blob);
        if unfinished.len() > MAX_UNFINISHED {
            unfinished.shift_remove_index(0);
        }
    }

    pub(super) fn take_unfinished(&self, key: &str) -> Option<BlobWriter> {
        self.unfinished().shift_remove(key)
    }

    pub(super) fn unfinished(&self) -> sync::MutexGuard<'_, IndexMap<String, BlobWriter>> {
        self.unfinished.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn keep_blob(&self, blob: &Blob) -> Result<(), ImageError> {
        File::open(&blob.path).and_then(|file| file.sync_all()).map_err(self.failed())?;
        match fs::hard_link(&blob.path, self.blob(blob.digest)) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(()),
            linked => linked.map_err(self.failed()),
        }
    }

    pub(super) fn keep_bytes(&self, content: &[u8]) -> Result<Digest, ImageError> {
        let digest = Digest::of(content);
        self.write_whole(&self.blob(digest), content).map_err(self.failed())?;
        Ok(digest)
    }

    pub(super) fn new_layer(&self) -> Result<TempDir, ImageError> {
        TempDir::new_in(self.folder.join("tmp")).map_err(self.failed())
    }

    pub(super) fn keep_layer(&self, unpacked: TempDir, at: &Path) -> Result<(), ImageError> {
        // One sync of the file system costs far less than one for each file.
        let synced = File::open(&unpacked).and_then(|folder| Ok(rustix::fs::syncfs(folder)?));
        match synced.and_then(|()| fs::rename(&unpacked, at)) {
            Ok(()) => drop(unpacked.keep()),
            Err(error) if error.kind() == io::ErrorKind::DirectoryNotEmpty => {}
            Err(error) => return Err(self.failed()(error)),
        }
        Ok(())
    }

    /// The digest that `source` had, if it was last read with this stamp.
    pub(super) fn pinned(&self, source: &str, stamp: &str) -> Option<Digest> {
        self.read_pin(source).filter(|pin| pin.stamp == stamp).map(|pin| pin.digest)
    }

    pub(super) fn read_pin(&self, source: &str) -> Option<Pin> {
        serde_json::from_slice(&fs::read(self.pin_file(source)).ok()?).ok()
    }

    pub(super) fn pins(&self) -> Result<Vec<Pin>, ImageError> {
        let files = self.entries("pins").and_then(|files| files.iter().map(fs::read).collect());
        let files: Vec<_> = files.map_err(self.failed())?;
        Ok(files.iter().flat_map(|file| serde_json::from_slice(file)).collect())
    }

    /// Moves entries out of the store, each atomically, and returns the folder that now holds them.
    pub(super) fn set_aside(&self, picks: impl Fn(&Path) -> bool) -> Result<TempDir, ImageError> {
        let aside = self.new_layer()?;
        for part in ["pins", "blobs", "layers", "packages"] {
            let entries = self.entries(part).map_err(self.failed())?;
            let picked = entries.iter().filter(|entry| picks(&entry.with_extension("")));
            for (number, entry) in picked.enumerate() {
                let place = aside.path().join(format!("{part}-{number}"));
                fs::rename(entry, place).map_err(self.failed())?;
            }
        }
        Ok(aside)
    }

    /// The digest of every blob.
    pub(super) fn blobs(&self) -> Result<Vec<Digest>, ImageError> {
        let digest =
            |path: &PathBuf| format!("sha256:{}", path.file_name()?.to_str()?).parse().ok();
        Ok(self.entries("blobs").map_err(self.failed())?.iter().filter_map(digest).collect())
    }

    fn entries(&self, part: &str) -> io::Result<Vec<PathBuf>> {
        fs::read_dir(self.folder.join(part))?.map(|entry| Ok(entry?.path())).collect()
    }

    pub(super) fn pin(&self, source: &str, stamp: &str, digest: Digest) -> Result<(), ImageError> {
        let old = self.read_pin(source);
        let earlier =
            old.and_then(|it| if it.digest == digest { it.earlier } else { Some(it.digest) });
        let pin = Pin { source: source.to_owned(), stamp: stamp.to_owned(), digest, earlier };
        self.write_whole(&self.pin_file(source), &json(&pin)).map_err(self.failed())
    }

    pub(super) fn pin_file(&self, source: &str) -> PathBuf {
        self.folder.join("pins").join(Digest::of(source).hex())
    }

    fn write_whole(&self, path: &Path, content: &[u8]) -> io::Result<()> {
        atomic_file::write(&self.folder.join("tmp"), path, content)
    }

    fn failed(&self) -> impl Fn(io::Error) -> ImageError {
        ImageError::storing(&self.folder)
    }
}

/// Removes a folder, even if an install script has removed the owner's permissions on parts of it.
pub(super) fn remove_tree(folder: &Path) -> io::Result<()> {
    fs::remove_dir_all(folder).or_else(|_| {
        let mut folders = vec![folder.to_owned()];
        while let Some(folder) = folders.pop() {
            fs::set_permissions(&folder, Permissions::from_mode(0o700))?;
            let entries = fs::read_dir(folder)?.flatten();
            let below = entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()));
            folders.extend(below.map(|entry| entry.path()));
        }
        fs::remove_dir_all(folder)
    })
}

/// A file in `tmp` whose digest is known. It is deleted when this is dropped.
pub(super) struct Blob {
    pub(super) path: TempPath,
    pub(super) digest: Digest,
    pub(super) size: u64,
}

pub(super) struct BlobWriter {
    file: NamedTempFile,
    hasher: Sha256,
    size: u64,
}

impl BlobWriter {
    pub(super) fn write(&mut self, piece: &[u8]) -> Result<(), ImageError> {
        self.hasher.update(piece);
        self.size += piece.len() as u64;
        ensure_room(self.file.path(), piece.len() as u64)
            .and_then(|()| self.file.as_file().write_all(piece))
            .map_err(ImageError::storing(self.file.path()))
    }

    /// Writes all of `source`. `name` identifies it in errors.
    pub(super) fn copy(mut self, mut source: impl Read, name: &Path) -> Result<Blob, ImageError> {
        let mut buffer = vec![0; BUFFER];
        loop {
            match source.read(&mut buffer).map_err(ImageError::reading(name))? {
                0 => return Ok(self.finish()),
                count => self.write(&buffer[..count])?,
            }
        }
    }

    pub(super) fn size(&self) -> u64 {
        self.size
    }

    pub(super) fn finish(self) -> Blob {
        Blob { path: self.file.into_temp_path(), digest: self.hasher.into(), size: self.size }
    }
}
