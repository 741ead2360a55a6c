//! Encryption at rest: XChaCha20-Poly1305, under a key kept in a file of its own as 64 hex digits.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::Path;

use chacha20poly1305::aead::{Aead, Payload};
use chacha20poly1305::{KeyInit, XChaCha20Poly1305};
use secrecy::SecretString;
use secrecy::zeroize::Zeroizing;

use super::StoreError;

const KEY_LEN: usize = 32;
const NONCE_LEN: usize = 24;

pub(super) struct Cipher(XChaCha20Poly1305);

impl Cipher {
    /// `None` if there is no such file.
    pub(super) fn read(key_file: &Path) -> Result<Option<Self>, StoreError> {
        let digits = match fs::read(key_file) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            read => Zeroizing::new(read.map_err(StoreError::io("read", key_file))?),
        };
        let mut key = Zeroizing::new([0; KEY_LEN]);
        hex::decode_to_slice(digits.trim_ascii(), &mut *key).map_err(|_| StoreError::WrongKey {
            path: key_file.to_owned(),
            problem: "does not hold 64 hex digits",
        })?;
        Ok(Some(Self(XChaCha20Poly1305::new((&*key).into()))))
    }

    pub(super) fn read_or_create(key_file: &Path) -> Result<Self, StoreError> {
        if let Some(cipher) = Self::read(key_file)? {
            return Ok(cipher);
        }
        let key = Zeroizing::new(random::<KEY_LEN>());
        write_durably(key_file, &Zeroizing::new(hex::encode(*key)))
            .map_err(StoreError::io("create", key_file))?;
        Ok(Self(XChaCha20Poly1305::new((&*key).into())))
    }

    /// Encrypts `text`. `place` is authenticated with it, so a value that is copied to another row
    /// does not decrypt.
    pub(super) fn seal(&self, place: &str, text: &str) -> Vec<u8> {
        self.seal_bytes(place, text.as_bytes())
    }

    pub(super) fn seal_bytes(&self, place: &str, msg: &[u8]) -> Vec<u8> {
        let nonce = random::<NONCE_LEN>();
        let payload = Payload { msg, aad: place.as_bytes() };
        let mut sealed = self
            .0
            .encrypt(&nonce.into(), payload)
            .expect("a value is far below the cipher's limit");
        sealed.reserve_exact(NONCE_LEN);
        sealed.splice(..0, nonce);
        sealed
    }

    pub(super) fn unseal(&self, place: &str, sealed: &[u8]) -> Result<SecretString, StoreError> {
        let text = String::from_utf8(self.unseal_bytes(place, sealed)?);
        text.map(Into::into).map_err(|_| StoreError::Tampered(place.to_owned()))
    }

    pub(super) fn unseal_bytes(&self, place: &str, sealed: &[u8]) -> Result<Vec<u8>, StoreError> {
        let open = || {
            let (nonce, msg) = sealed.split_first_chunk::<NONCE_LEN>()?;
            self.0.decrypt(nonce.into(), Payload { msg, aad: place.as_bytes() }).ok()
        };
        open().ok_or_else(|| StoreError::Tampered(place.to_owned()))
    }
}

pub(crate) fn random<const N: usize>() -> [u8; N] {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes).expect("the kernel gives random bytes");
    bytes
}

/// Writes a file atomically and syncs it. A key must be on disk before anything is encrypted with
/// it.
fn write_durably(path: &Path, text: &str) -> io::Result<()> {
    let folder = path.parent().unwrap_or(path);
    fs::create_dir_all(folder)?;
    let mut file = tempfile::NamedTempFile::new_in(folder)?;
    writeln!(file, "{text}")?;
    file.as_file().sync_all()?;
    file.persist_noclobber(path)?;
    File::open(folder)?.sync_all()
}
