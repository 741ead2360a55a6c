//! The three kinds of root.

use std::fs;

use purser_provider::runtime::Root;
use purser_wire::payload::run::Exit;
use rustix::fs::{CWD, FileType, Mode, XattrFlags, mknodat, setxattr};

use crate::rig::{Rig, attempts, is_root};

#[actix_rt::test]
async fn higher_layers_replace_and_remove_and_writes_reach_none() {
    let rig = Rig::new();
    for file in ["image/a", "image/gone", "image/opaque/old", "top/a", "top/opaque/new"] {
        rig.write(file, &format!("{file}\n"));
    }
    mknodat(CWD, rig.path("top/gone"), FileType::CharacterDevice, Mode::empty(), 0).unwrap();
    let mark = if is_root() { "trusted.overlay.opaque" } else { "user.overlay.opaque" };
    setxattr(rig.path("top/opaque"), mark, b"y", XattrFlags::empty()).unwrap();

    let layers = ["top", "image", "top"].map(|layer| rig.path(layer)).into();
    let job = rig.job("cat /a; ls /opaque; test ! -e /gone && echo changed >/a");
    assert_eq!(job.with(|spec| spec.root = Root::Layers(layers)).lines().await, ["top/a", "new"]);
    assert_eq!(rig.read("top/a"), "top/a\n");
}

#[actix_rt::test]
async fn a_folder_of_the_image_can_be_replaced_unless_the_disk_is_an_old_tmpfs() {
    let rig = Rig::new();
    rig.write("image/cache/old", "");
    let job = rig.job("rm -r /cache && mkdir /cache && touch /cache/new && ls /cache");
    let in_tmpfs = tempfile::tempdir_in("/dev/shm").unwrap();
    if is_root() || setxattr(in_tmpfs.path(), "user.mark", b"y", XattrFlags::empty()).is_ok() {
        assert_eq!(job.lines().await, ["new"]);
    } else {
        assert_eq!(job.exit().await, Exit::Status(1));
        assert!(job.log().contains("Input/output error"));
    }
}

#[actix_rt::test]
async fn hundreds_of_layers_mount() {
    let rig = Rig::new();
    let mut layers = vec![rig.path("image")];
    for number in 0..300 {
        rig.write(&format!("layer{number}/files/{number}"), "");
        layers.push(rig.path(&format!("layer{number}")));
    }
    let job = rig.job("ls /files | wc -l").with(|spec| spec.root = Root::Layers(layers));
    assert_eq!(job.lines().await, ["300"]);
}

#[actix_rt::test]
async fn an_images_links_do_not_redirect_the_system_folders() {
    let rig = Rig::new();
    rig.write("outside/ptmx", "kept");
    for name in ["dev", "proc", "sys", "tmp", "etc/hosts"] {
        rig.link(&format!("image/{name}"), rig.path("outside"));
    }
    assert_eq!(rig.job("stat -c %a /tmp").lines().await, ["1777"]);
    assert_eq!(fs::read_dir(rig.path("outside")).unwrap().count(), 1);
    assert_eq!(rig.read("outside/ptmx"), "kept");
}

#[actix_rt::test]
async fn a_root_folder_hides_the_state_folder_in_it() {
    let rig = Rig::with(|folder, settings| settings.state_dir = folder.join("image/srv/state"));
    rig.write("image/srv/other", "");
    let job = rig.job("ls /srv").with(|spec| spec.root = Root::Folder(rig.path("image")));
    assert_eq!(job.lines().await, ["other"]);
}

#[actix_rt::test]
async fn the_host_image_has_usr_purser_and_a_home_and_nothing_private() {
    let rig = Rig::new();
    let allowed = [
        "/usr/bin/env true",
        "test -s /etc/ld.so.cache",
        "test -x /opt/purser/bin/purser && echo $PURSER_BOOT | grep PATH=/opt/purser/bin:",
        "touch /root/a",
    ];
    let refused = ["touch /usr/a", "ls /etc/shadow", "ls /etc/ssl/private", "ls /home/* /var/lib"];
    let job = rig.job(&attempts(&[allowed, refused].concat())).with(|spec| spec.root = Root::Host);
    assert_eq!(job.lines().await, allowed);

    let job = rig.job("stat -c %u /home/1234").user("1234").with(|spec| spec.root = Root::Host);
    assert_eq!(job.lines().await, [if is_root() { "1234" } else { "0" }]);
}
