use std::fs;
use std::os::unix::fs::{FileTypeExt, MetadataExt};

use rustix::process::{Gid, Uid, geteuid};
use tar::EntryType::*;
use tempfile::TempDir;

use super::*;

/// A layer, written without the checks of `tar::Builder`.
#[derive(Default)]
struct Tar(Vec<u8>);

impl Tar {
    fn raw(mut self, kind: EntryType, path: &str, mode: u32, link: &str, content: &[u8]) -> Self {
        let mut header = tar::Header::new_ustar();
        header.as_old_mut().name[..path.len()].copy_from_slice(path.as_bytes());
        header.set_link_name_literal(link).unwrap();
        header.set_entry_type(kind);
        header.set_mode(mode);
        header.set_uid(12);
        header.set_gid(34);
        header.set_mtime(1_000_000);
        header.set_size(content.len() as u64);
        header.set_cksum();
        self.0.extend([header.as_bytes(), content].concat());
        self.0.resize(self.0.len().next_multiple_of(512), 0);
        self
    }

    fn file(self, path: &str, content: &str) -> Self {
        self.raw(Regular, path, 0o644, "", content.as_bytes())
    }

    fn folder(self, path: &str, mode: u32) -> Self {
        self.raw(Directory, path, mode, "", b"")
    }

    fn link(self, kind: EntryType, path: &str, target: &str) -> Self {
        self.raw(kind, path, 0o777, target, b"")
    }
}

fn tar() -> Tar {
    Tar::default()
}

/// A stack of layers, beside a folder that none of them may touch.
struct Stack {
    home: TempDir,
    layers: Vec<PathBuf>,
}

impl Stack {
    fn new() -> Self {
        let home = TempDir::new().unwrap();
        fs::create_dir(home.path().join("outside")).unwrap();
        fs::write(home.path().join("outside/file"), "untouched").unwrap();
        Self { home, layers: Vec::new() }
    }

    fn try_add(&mut self, layer: Tar, budget: &Budget) -> io::Result<PathBuf> {
        let target = TempDir::new_in(&self.home)?.keep();
        let unpacked = unpack(&layer.0[..], &target, self.layers.clone(), budget);
        assert_eq!(fs::read_dir(self.outside()).unwrap().count(), 1);
        let file = Path::new(&self.outside()).join("file");
        assert_eq!((read(&file).as_str(), state(&file).nlink()), ("untouched", 1));
        assert_ne!(state(&file).mode() & 0o777, 0o777);
        unpacked?;
        self.layers.push(target.clone());
        Ok(target)
    }

    fn add(&mut self, layer: Tar) -> PathBuf {
        self.try_add(layer, &Budget::default()).unwrap()
    }

    fn refusal(&mut self, layer: Tar) -> String {
        self.try_add(layer, &Budget::default()).unwrap_err().to_string()
    }

    fn outside(&self) -> String {
        format!("{}/outside", self.home.path().display())
    }
}

fn read(path: impl AsRef<Path>) -> String {
    fs::read_to_string(path).unwrap()
}

fn state(path: impl AsRef<Path>) -> fs::Metadata {
    fs::symlink_metadata(path).unwrap()
}

fn attribute(path: &Path, name: &str) -> Option<Vec<u8>> {
    let mut value = [0; 16];
    rustix::fs::lgetxattr(path, name, &mut value).ok().map(|length| value[..length].to_vec())
}

fn expected_owner() -> (u32, u32) {
    if geteuid().is_root() {
        (12, 34)
    } else {
        (geteuid().as_raw(), rustix::process::getegid().as_raw())
    }
}

/// Runs a test as this user and, if that is root, again on a thread that runs as `nobody`.
fn as_each_user(test: fn()) {
    test();
    if geteuid().is_root() {
        let as_nobody = move || {
            rustix::thread::set_thread_gid(Gid::from_raw(65534)).unwrap();
            rustix::thread::set_thread_uid(Uid::from_raw(65534)).unwrap();
            test();
        };
        std::thread::spawn(as_nobody).join().unwrap();
    }
}

#[test]
fn a_file_keeps_its_content_mode_and_time_and_under_root_its_owner() {
    as_each_user(|| {
        let mut stack = Stack::new();
        let layer = stack.add(tar().raw(Regular, "./bin/su", 0o4755, "", b"code"));
        let su = state(layer.join("bin/su"));
        assert_eq!(read(layer.join("bin/su")), "code");
        assert_eq!((su.mode() & 0o7777, su.mtime()), (0o4755, 1_000_000));
        assert_eq!((su.uid(), su.gid()), expected_owner());
        assert_eq!(state(&layer).mode() & 0o7777, 0o755);
    });
}

#[test]
fn a_path_with_dot_dot_is_refused() {
    let mut stack = Stack::new();
    for layer in [
        tar().file("../outside/file", "x"),
        tar().file("a/../../outside/new", "x"),
        tar().link(Link, "a", "../outside/file"),
    ] {
        assert!(stack.refusal(layer).contains("may not contain `..`"));
    }
}

#[test]
fn an_absolute_path_starts_at_the_layers_root() {
    let mut stack = Stack::new();
    let path = format!("{}/file", stack.outside());
    assert_eq!(read(stack.add(tar().file(&path, "inside")).join(&path[1..])), "inside");
}

#[test]
fn a_symlink_on_the_way_is_followed_as_if_the_image_were_the_root() {
    let mut stack = Stack::new();
    let outside = stack.outside();
    let links = tar().link(Symlink, "absolute", &outside).link(Symlink, "up", "../outside");
    let first = stack.add(links.file("absolute/file", "1").file("up/file", "2"));
    assert_eq!(read(first.join(&outside[1..]).join("file")), "1");
    assert_eq!(read(first.join("outside/file")), "2");

    let second = stack.add(tar().file("up/new", "3").file("absolute/.wh.file", ""));
    assert_eq!(read(second.join("outside/new")), "3");
    assert!(!second.join("up").exists());
}

#[test]
fn an_entry_replaces_a_symlink_and_does_not_write_through_it() {
    let mut stack = Stack::new();
    let outside = stack.outside();
    let links = tar().link(Symlink, "a", &format!("{outside}/file")).link(Symlink, "b", &outside);
    let layer = stack.add(links.file("a", "new").folder("b", 0o777).file("b/file", "new"));
    assert!(state(layer.join("a")).is_file() && state(layer.join("b")).is_dir());
}

#[test]
fn a_hard_link_reaches_no_file_outside_the_image() {
    let mut stack = Stack::new();
    let (outside, file) = (stack.outside(), format!("{}/file", stack.outside()));
    for layer in [
        tar().link(Link, "a", &file),
        tar().link(Symlink, "out", &outside).link(Link, "a", "out/file"),
    ] {
        assert!(stack.refusal(layer).contains("a file that the image lacks"));
    }
    let layer = stack.add(tar().link(Symlink, "out", &file).link(Link, "a", "out"));
    assert!(state(layer.join("a")).is_symlink());
}

#[test]
fn a_hard_link_into_a_lower_layer_cannot_change_that_layer() {
    let mut stack = Stack::new();
    let lower = stack.add(tar().file("old", "old"));
    let links = tar().link(Link, "kept", "old").link(Link, "changed", "old");
    let upper = stack.add(links.file("changed", "new"));
    assert_eq!((read(upper.join("kept")), read(lower.join("old"))), ("old".into(), "old".into()));
    assert_eq!(state(lower.join("old")).mode() & 0o777, 0o644);
}

#[test]
fn a_loop_of_symlinks_is_refused() {
    let layer = tar().link(Symlink, "a", "b").link(Symlink, "b", "a").file("a/file", "");
    assert!(Stack::new().refusal(layer).contains("Too many levels of symbolic links"));
}

#[test]
fn whiteouts_and_opaque_folders_take_the_form_that_overlayfs_reads() {
    as_each_user(|| {
        let mut stack = Stack::new();
        stack.add(tar().file("gone", "").file("emptied/old", "").file("remade/old", ""));
        let layer = tar().file(".wh.gone", "").file("emptied/.wh..wh..opq", "");
        let layer = stack.add(layer.file(".wh.remade", "").file("remade/new", ""));
        let gone = state(layer.join("gone"));
        assert!(gone.file_type().is_char_device() && gone.rdev() == 0);
        let name =
            if geteuid().is_root() { "trusted.overlay.opaque" } else { "user.overlay.opaque" };
        for folder in ["emptied", "remade"] {
            assert_eq!(attribute(&layer.join(folder), name), Some(b"y".to_vec()));
        }
        assert_eq!(fs::read_dir(layer.join("emptied")).unwrap().count(), 0);
    });
}

#[test]
fn a_whiteout_spares_its_own_layer_and_must_name_a_file() {
    let mut stack = Stack::new();
    stack.add(tar().file("a", "old"));
    assert_eq!(read(stack.add(tar().file("a", "new").file(".wh.a", "")).join("a")), "new");
    assert!(stack.refusal(tar().file(".wh...", "")).contains("names no file"));
}

#[test]
fn an_opaque_root_hides_every_layer_below() {
    let mut stack = Stack::new();
    stack.add(tar().file("old", ""));
    let shown = [stack.add(tar().file(".wh..wh..opq", "")), stack.add(tar().file("new", ""))];
    assert_eq!(visible(stack.layers), shown);
}

#[test]
fn a_layers_own_devices_and_overlay_attributes_are_dropped() {
    let mut stack = Stack::new();
    let records =
        "41 SCHILY.xattr.trusted.overlay.opaque=y\n38 SCHILY.xattr.user.overlay.opaque=y\n";
    let layer = tar().raw(XHeader, "pax", 0, "", records.as_bytes()).folder("marked", 0o755);
    let layer =
        stack.add(layer.raw(Char, "null", 0o666, "", b"").raw(Block, "disk", 0o666, "", b""));
    assert_eq!(fs::read_dir(&layer).unwrap().count(), 1);
    for name in ["trusted.overlay.opaque", "user.overlay.opaque"] {
        assert_eq!(attribute(&layer.join("marked"), name), None);
    }
}

#[test]
fn a_parent_that_a_layer_leaves_out_keeps_the_mode_and_owner_from_below() {
    as_each_user(|| {
        let mut stack = Stack::new();
        stack.add(tar().folder("tmp", 0o1777).folder("gone", 0o700));
        stack.add(tar().file(".wh.gone", ""));
        let layer = stack.add(tar().file("tmp/a", "").file("gone/a", ""));
        let tmp = state(layer.join("tmp"));
        assert_eq!((tmp.mode() & 0o7777, (tmp.uid(), tmp.gid())), (0o1777, expected_owner()));
        assert_eq!(state(layer.join("gone")).mode() & 0o7777, 0o755);
    });
}

#[test]
fn a_read_only_folder_can_be_filled_and_deleted() {
    as_each_user(|| {
        let mut stack = Stack::new();
        let layer = stack.add(tar().folder("./", 0o555).folder("ro", 0o555).file("ro/a/b", "b"));
        assert_eq!(read(layer.join("ro/a/b")), "b");
        fs::remove_dir_all(layer).unwrap();
    });
}

#[test]
fn a_layer_past_a_limit_is_refused() {
    let refusal = |layer| {
        let mut stack = Stack::new();
        stack.try_add(layer, &Budget::new(8, 3)).unwrap_err().to_string()
    };
    assert!(refusal(tar().file("a", "12345").file("b", "12345")).contains("more than 8 B"));
    assert!(refusal(tar().file("a/b/c/d", "")).contains("more than 3 entries"));
    let long_name = |name: &[u8]| tar().raw(GNULongName, "long", 0, "", name).file("a", "");
    assert!(refusal(long_name(&vec![b'a'; 2 << 20])).contains("over 1 MiB"));
    assert!(refusal(long_name("a/".repeat(300).as_bytes())).contains("folders deep"));
}

#[test]
fn a_file_that_would_fill_the_disk_is_refused_before_any_of_it_is_written() {
    let mut header = tar::Header::new_gnu();
    header.set_path("endless").unwrap();
    header.set_size(1 << 60);
    header.set_cksum();
    let target = TempDir::new().unwrap();
    let unlimited = Budget::new(u64::MAX, u64::MAX);
    let error = unpack(&header.as_bytes()[..], target.path(), vec![], &unlimited).unwrap_err();
    assert_eq!(error.kind(), io::ErrorKind::StorageFull, "{error}");
    assert_eq!(fs::read_dir(&target).unwrap().count(), 0);
}
