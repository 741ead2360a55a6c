//! Volumes that hold Purser's own files.

use std::fs;

use purser_wire::payload::run::Exit;

use crate::rig::{Rig, attempts};

#[actix_rt::test]
async fn a_project_folder_is_writable_but_for_the_config_and_the_state() {
    let rig = Rig::new();
    rig.write("project/src/a", "");
    rig.write("project/notes", "");
    let allowed = ["cat /w/purser.toml", "echo b >/w/src/b", "echo more >/w/notes"];
    let refused = [
        "ls /w/.purser/*",
        "touch /w/.purser/a",
        "mv /w/.purser /w/src/state",
        "echo >>/w/purser.toml",
        "rm /w/purser.toml",
        "ln /w/purser.toml /w/src/config",
    ];
    let job = rig.job(&attempts(&[&allowed[..], &refused].concat())).volume("project", "/w");
    assert_eq!(job.in_memory("/w/.login").lines().await, allowed);
    assert_eq!([rig.read("project/src/b"), rig.read("project/notes")], ["b\n", "more\n"]);
    assert_eq!(rig.read("project/purser.toml"), "config");
}

#[actix_rt::test]
async fn the_config_stays_read_only_after_an_editor_replaces_it() {
    let rig = Rig::new();
    let job = rig.job("echo ready; cat <&3; cat /w/purser.toml; ! echo >>/w/purser.toml");
    let job = job.volume("project", "/w");
    let mut started = job.ready().await;
    rig.write("project/saved", "edited");
    fs::rename(rig.path("project/saved"), rig.path("project/purser.toml")).unwrap();
    drop(started.link);

    assert_eq!(started.handle.ended().await, Exit::Status(0));
    assert!(job.log().contains("edited"));
    assert_eq!(rig.read("project/purser.toml"), "edited");
}

#[actix_rt::test]
async fn no_folder_or_link_on_the_way_to_the_config_can_be_replaced() {
    let rig = Rig::with(|folder, settings| settings.read_only = vec![folder.join("etc/link")]);
    rig.link("etc/link", "../project/purser.toml");
    let script = attempts(&[
        "touch /w/new",
        "mv /w/project /w/moved",
        "mv /w/etc /w/moved",
        "ln -sf /w/new /w/etc/link",
        "echo >>/w/project/purser.toml",
        "ls /w/project/.purser/*",
    ]);
    assert_eq!(rig.job(&script).volume("", "/w").lines().await, ["touch /w/new"]);
}

#[actix_rt::test]
async fn a_read_only_volume_hides_the_state_too() {
    let rig = Rig::new();
    let job = rig.job("find /w -type f").volume("project", "/w:ro");
    assert_eq!(job.lines().await, ["/w/purser.toml"]);
}

#[actix_rt::test]
async fn the_config_as_a_volume_of_its_own_is_read_only() {
    let rig = Rig::new();
    let job = rig.job(&attempts(&["cat /c", "echo >>/c"])).volume("project/purser.toml", "/c");
    assert_eq!(job.lines().await, ["cat /c"]);
}

#[actix_rt::test]
async fn a_volume_in_the_state_folder_or_around_a_key_file_is_refused() {
    let rig = Rig::with(|folder, settings| settings.hidden.push(folder.join("keys/vault.key")));
    rig.write("keys/vault.key", "key");
    rig.link("alias", "project/.purser/volumes");
    for inside in ["project/.purser", "alias", "keys/vault.key"] {
        rig.job("").volume(inside, "/v:ro").is_refused("no container may see").await;
    }
    rig.job("").volume("keys", "/v:ro").is_refused("move that file elsewhere").await;
}
