use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use tar::{Builder, EntryType, Header};

use super::*;

fn copy(from: &Path, source: &str, to: &str) -> Result<(), CopyError> {
    let (source, mut archive) = (from.join(source), Vec::new());
    pack(&source, false, &mut archive)?;
    unpack(&archive[..], Some(&source), &from.join(to))
}

/// Each entry is a name, a kind, and a link's target or a file's text.
fn archive(entries: &[(&str, EntryType, &str)]) -> Vec<u8> {
    let mut archive = Builder::new(Vec::new());
    for (name, kind, text) in entries {
        let mut header = Header::new_gnu();
        header.as_old_mut().name[..name.len()].copy_from_slice(name.as_bytes());
        let data = if kind.is_file() { text.as_bytes() } else { &[] };
        header.set_link_name_literal(text).unwrap();
        header.set_entry_type(*kind);
        header.set_size(data.len() as u64);
        header.set_mode(0o6755);
        header.set_mtime(0);
        header.set_cksum();
        archive.append(&header, data).unwrap();
    }
    archive.into_inner().unwrap()
}

#[test]
fn a_copy_goes_where_docker_cp_puts_it() {
    for (source, to, copied) in [
        ("src/a", "new", "new"),
        ("src/a", "old", "old"),
        ("src/a", "folder", "folder/a"),
        ("src", "new", "new/a"),
        ("src/", "new/", "new/a"),
        ("src", "folder", "folder/src/a"),
        ("src/.", "folder", "folder/a"),
    ] {
        let root = tempfile::tempdir().unwrap();
        let root = root.path();
        ["src", "folder"].iter().for_each(|it| fs::create_dir(root.join(it)).unwrap());
        fs::write(root.join("src/a"), "text").unwrap();
        fs::write(root.join("old"), "an older text").unwrap();
        assert!(matches!(copy(root, "src", "old"), Err(CopyError::FolderOverFile(_))));
        assert!(matches!(copy(root, "src/a", "none/"), Err(CopyError::NoFolder(_))));
        copy(root, source, to).unwrap();
        assert_eq!(fs::read_to_string(root.join(copied)).unwrap(), "text", "{source} to {to}");
    }
}

#[test]
fn an_archive_reaches_nothing_outside_the_copy() {
    use EntryType::*;
    let root = tempfile::tempdir().unwrap();
    let (root, absolute) = (root.path(), root.path().to_str().unwrap());
    fs::write(root.join("mine"), "mine").unwrap();
    let top = ("out", Directory, "");
    let archives: [&[_]; _] = [
        &[("mine", Regular, "theirs")],
        &[top, ("mine", Regular, "theirs")],
        &[top, ("out/../mine", Regular, "theirs")],
        &[top, ("out/up", Symlink, ".."), ("out/up/mine", Regular, "theirs")],
        &[top, ("out/up", Symlink, absolute), ("out/up/mine", Regular, "theirs")],
        &[top, ("out/it", Symlink, "../mine"), ("out/it", Regular, "theirs")],
        &[top, ("out/it", Link, "../mine"), ("out/it", Regular, "theirs")],
        &[("out", Symlink, "."), ("out/mine", Regular, "theirs")],
    ];
    for entries in archives {
        unpack(&archive(entries)[..], Some("/out".as_ref()), root).ok();
        assert_eq!(fs::read_to_string(root.join("mine")).unwrap(), "mine", "{entries:?}");
        let out = root.join("out");
        fs::remove_file(&out).or_else(|_| fs::remove_dir_all(&out)).unwrap();
    }
}

#[test]
fn a_file_is_replaced_only_by_a_whole_one_which_gets_no_set_user_id_bit() {
    let root = tempfile::tempdir().unwrap();
    let file = root.path().join("file");
    fs::write(&file, "old").unwrap();
    let archive = archive(&[("file", EntryType::Regular, "a new text")]);
    assert!(unpack(&archive[..515], Some("file".as_ref()), &file).is_err());
    assert_eq!(fs::read_to_string(&file).unwrap(), "old");
    assert_eq!(fs::read_dir(root.path()).unwrap().count(), 1);

    unpack(&archive[..], Some("file".as_ref()), &file).unwrap();
    assert_eq!(file.metadata().unwrap().permissions().mode() & 0o7777, 0o755);
}

#[test]
fn a_file_does_not_take_the_place_of_a_link_or_a_socket() {
    let root = tempfile::tempdir().unwrap();
    let root = root.path();
    fs::write(root.join("file"), "text").unwrap();
    std::os::unix::fs::symlink("elsewhere", root.join("link")).unwrap();
    std::os::unix::net::UnixDatagram::bind(root.join("socket")).unwrap();
    for name in ["link", "socket"] {
        assert!(copy(root, "file", name).unwrap_err().to_string().contains(name));
        assert!(!root.join(name).symlink_metadata().unwrap().is_file());
    }
    copy(root, "link", "link").unwrap();
}

#[test]
fn only_the_users_own_archive_may_have_a_hard_link() {
    let root = tempfile::tempdir().unwrap();
    let root = root.path();
    fs::write(root.join("mine"), "mine").unwrap();
    let link = ("out", EntryType::Link, "mine");
    let contents = archive(&[(".", EntryType::Directory, ""), link]);
    for (source, archive) in [("/out", &archive(&[link])), ("/folder/.", &contents)] {
        let unpacked = unpack(&archive[..], Some(source.as_ref()), root);
        assert!(matches!(unpacked, Err(CopyError::Outside(_))), "{source}");
    }
    unpack(&contents[..], None, root).unwrap();
    assert_eq!(fs::read_to_string(root.join("out")).unwrap(), "mine");
}
