//! Measures and erases named volumes. A container may have left anything in them: links that lead
//! out, folders that their owner may not enter, and nesting deep enough to overflow a stack.

use std::fs::{self, Permissions};
use std::io::{self, ErrorKind};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use super::layout::Layout;
use crate::disk;

/// Each volume's name and the disk space that it takes, by name.
pub(super) fn list(layout: &Layout, identity: &str) -> io::Result<Vec<(String, u64)>> {
    let volumes = match fs::read_dir(layout.volumes().join(identity)) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
        volumes => volumes?,
    };
    let mut listed = Vec::new();
    for entry in volumes {
        let entry = entry?;
        let bytes = disk::usage(&entry.path());
        listed.push((entry.file_name().to_string_lossy().into_owned(), bytes));
    }
    listed.sort();
    Ok(listed)
}

/// Frees the volume's name at once. The caller then runs the slow deletion that this returns.
pub(super) fn detach(
    layout: &Layout,
    identity: &str,
    name: &str,
) -> io::Result<impl FnOnce() -> io::Result<()> + use<>> {
    let volume = layout.volume(identity, name);
    let doomed = layout.unfinished_volumes().join(uuid::Uuid::new_v4().to_string());
    move_folder(&volume, &doomed)?;
    Ok(move || erase(&doomed))
}

/// Removes a folder that no container uses. Each folder in it is first moved to the top, so that
/// neither paths nor the stack grow with its depth.
pub(super) fn erase(top: &Path) -> io::Result<()> {
    let mut moved = Vec::new();
    let empty = |folder: &Path, moved: &mut Vec<_>| -> io::Result<()> {
        for entry in fs::read_dir(folder)?.collect::<io::Result<Vec<_>>>()? {
            if entry.file_type()?.is_dir() {
                let place = top.join(uuid::Uuid::new_v4().to_string());
                move_folder(&entry.path(), &place)?;
                moved.push(place);
            } else {
                fs::remove_file(entry.path())?;
            }
        }
        Ok(())
    };
    empty(top, &mut moved)?;
    while let Some(folder) = moved.pop() {
        empty(&folder, &mut moved)?;
        fs::remove_dir(folder)?;
    }
    fs::remove_dir(top)
}

/// Moving a folder writes its `..`, which takes a permission that a container may have removed.
fn move_folder(from: &Path, to: &Path) -> io::Result<()> {
    fs::set_permissions(from, Permissions::from_mode(0o700))?;
    fs::rename(from, to)
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use cap_std::ambient_authority;
    use cap_std::fs::Dir;

    use super::*;

    #[test]
    fn a_volume_of_any_depth_is_measured_and_erased_without_following_its_links() {
        let (state, outside) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
        let layout = Layout::at(state.path()).unwrap();
        let volume = layout.volumes().join("me/data");
        fs::create_dir_all(&volume).unwrap();
        fs::create_dir_all(layout.unfinished_volumes()).unwrap();
        fs::write(outside.path().join("kept"), vec![1; 32 << 20]).unwrap();
        symlink(outside.path(), volume.join("out")).unwrap();
        fs::write(volume.join("file"), vec![1; 8 << 20]).unwrap();
        fs::hard_link(volume.join("file"), volume.join("again")).unwrap();
        let mut deepest = Dir::open_ambient_dir(&volume, ambient_authority()).unwrap();
        for _ in 0..3000 {
            deepest.create_dir("d").unwrap();
            deepest = deepest.open_dir("d").unwrap();
        }

        let [(name, bytes)] = &list(&layout, "me").unwrap()[..] else { panic!("one volume") };
        assert!(name == "data" && (8 << 20..24 << 20).contains(bytes), "{name} {bytes}");
        let finish = detach(&layout, "me", "data").unwrap();
        assert_eq!(list(&layout, "me").unwrap(), []);
        finish().unwrap();
        assert_eq!(fs::read_dir(layout.unfinished_volumes()).unwrap().count(), 0);
        assert!(outside.path().join("kept").exists());
    }
}
