//! The state folder: private to its owner, and used by one process at a time.

use std::fs::{self, DirBuilder, File, TryLockError};
use std::os::unix::fs::DirBuilderExt;
use std::path::Path;

use super::StoreError;

/// Held for as long as the store is open. The kernel drops it when its process dies.
pub struct FolderLock(#[expect(dead_code, reason = "released by its drop")] File);

impl FolderLock {
    /// Makes the folder if it is missing, and locks it.
    pub fn take(folder: &Path) -> Result<Self, StoreError> {
        if !folder.exists() {
            let make = DirBuilder::new().recursive(true).mode(0o700).create(folder);
            // The default folder sits beside the config, which is often in a repository.
            make.and_then(|()| fs::write(folder.join(".gitignore"), "*\n"))
                .map_err(StoreError::io("create", folder))?;
        }
        let path = folder.join("lock");
        let file = super::schema::private_file(&path)?;
        match file.try_lock() {
            Ok(()) => Ok(Self(file)),
            Err(TryLockError::WouldBlock) => Err(StoreError::InUse(folder.to_owned())),
            Err(TryLockError::Error(error)) => Err(StoreError::io("lock", &path)(error)),
        }
    }
}
