//! Writes a file or a folder as an archive.

use std::fs::{self, File, Metadata};
use std::io::{self, BufWriter, Read, Write};
use std::mem::ManuallyDrop;
use std::path::{Path, PathBuf};

use tar::{Builder, Header};

use crate::{BUFFER, CopyError, failed, name_of};

/// Links are packed as links, except for `source` itself with `follow`. Returns the sockets, pipes
/// and devices that were left out. After an error the archive has no end mark.
pub fn pack(source: &Path, follow: bool, to: impl Write) -> Result<Vec<PathBuf>, CopyError> {
    let mut buffer = BufWriter::with_capacity(BUFFER, to);
    // Dropping the builder would write the end mark.
    let mut archive = ManuallyDrop::new(Builder::new(&mut buffer));
    let (mut left_out, mut stack) =
        (Vec::new(), vec![(source.to_owned(), name_of(source).to_owned())]);
    while let Some((path, name)) = stack.pop() {
        let found =
            if follow && path == source { path.metadata() } else { path.symlink_metadata() };
        let found = found.map_err(failed("read", &path))?;
        if !append(&mut archive, &path, &name, &found).map_err(failed("copy", &path))? {
            left_out.push(path);
        } else if found.is_dir() {
            for entry in fs::read_dir(&path).map_err(failed("list", &path))? {
                let entry = entry.map_err(failed("list", &path))?;
                stack.push((entry.path(), name.join(entry.file_name())));
            }
        }
    }
    archive.finish().and_then(|()| buffer.flush()).map_err(failed("copy", source))?;
    Ok(left_out)
}

/// Returns `false` for a kind of file that is not copied.
fn append(
    archive: &mut Builder<impl Write>,
    path: &Path,
    name: &Path,
    found: &Metadata,
) -> io::Result<bool> {
    let mut header = Header::new_gnu();
    header.set_metadata(found);
    if found.is_symlink() {
        archive.append_link(&mut header, name, fs::read_link(path)?)?;
    } else if found.is_dir() {
        archive.append_data(&mut header, name, io::empty())?;
    } else if found.is_file() {
        archive.append_data(&mut header, name, Exactly(File::open(path)?.take(found.len())))?;
    } else {
        return Ok(false);
    }
    Ok(true)
}

/// The header has the file's length, so a file that is shortened meanwhile must be an error.
struct Exactly(io::Take<File>);

impl Read for Exactly {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        match self.0.read(buffer)? {
            0 if self.0.limit() > 0 && !buffer.is_empty() => {
                Err(io::Error::other("it is shorter than its size says"))
            }
            count => Ok(count),
        }
    }
}
