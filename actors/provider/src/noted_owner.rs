//! Records the owner that a file has in its image. When an ordinary user unpacks an image, that
//! user owns every file on disk.

use std::path::Path;

use rustix::fs::{XattrFlags, lgetxattr, lremovexattr, lsetxattr};

/// overlayfs hides attributes that start with `user.overlay.` from the container.
const ATTRIBUTE: &str = "user.overlay.purser.owner";

/// The user and the group. `None` for root.
pub(crate) fn read(file: &Path) -> Option<(u32, u32)> {
    let mut value = [0; 21];
    let length = lgetxattr(file, ATTRIBUTE, &mut value).ok()?;
    let (uid, gid) = str::from_utf8(&value[..length]).ok()?.split_once(':')?;
    uid.parse().ok().zip(gid.parse().ok())
}

/// The file must be writable. One that takes no attributes, such as a link, stays root's.
pub(crate) fn write(file: &Path, (uid, gid): (u32, u32)) {
    let _ = match (uid, gid) {
        (0, 0) => lremovexattr(file, ATTRIBUTE),
        _ => lsetxattr(file, ATTRIBUTE, format!("{uid}:{gid}").as_bytes(), XattrFlags::empty()),
    };
}
