//! Writes a file so that a crash leaves either its old content or all of the new.

use std::io::{self, Write};
use std::path::Path;

use tempfile::NamedTempFile;

/// `scratch` is a folder on the same filesystem as `path`. The file gets mode 0600.
pub(crate) fn write(scratch: &Path, path: &Path, content: impl AsRef<[u8]>) -> io::Result<()> {
    let mut file = NamedTempFile::new_in(scratch)?;
    file.write_all(content.as_ref())?;
    file.as_file().sync_all()?;
    Ok(file.persist(path).map(drop)?)
}
