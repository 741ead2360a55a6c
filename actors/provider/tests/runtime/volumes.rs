//! Volumes and memory-backed folders.

use std::fs;

use crate::rig::{Rig, attempts, is_root};

/// The owner of `app`'s files, as the container's root sees it.
fn app() -> &'static str {
    if is_root() { "1000" } else { "0" }
}

#[actix_rt::test]
async fn a_named_volume_starts_as_the_images_folder_and_stays_with_its_identity() {
    let rig = Rig::new();
    rig.write("image/data/sub/seed", "seed\n");
    let job = |script| rig.job(script).named("data", "/data").user("app");
    let first = job("stat -c %u /data /data/sub/seed; echo more >>/data/sub/seed");
    assert_eq!(first.lines().await, [app(), app()]);
    assert_eq!(job("cat /data/sub/seed").lines().await, ["seed", "more"]);
    let other = job("cat /data/sub/seed").with(|spec| spec.identity = "other".into());
    assert_eq!(other.lines().await, ["seed"]);
    rig.job("").named("../other", "/data").is_refused("no volume name").await;
}

#[actix_rt::test]
async fn host_files_and_folders_mount_parents_first() {
    let rig = Rig::new();
    for file in ["outer/a", "inner/b", "file"] {
        rig.write(file, &format!("{file}\n"));
    }
    let script = "cat /v/a /v/in/b /etc/file; touch /v/new; ! touch /v/in/new 2>/dev/null &&
        grep ' /v ' /proc/mounts | grep -c nosuid,nodev";
    let job = rig.job(script).volume("inner", "/v/in:ro").volume("outer", "/v");
    let lines = job.volume("file", "/etc/file").lines().await;
    assert_eq!(lines, ["outer/a", "inner/b", "file", "1"]);
    assert!(rig.path("outer/new").exists());
}

#[actix_rt::test]
async fn a_missing_source_and_the_hosts_root_are_refused() {
    let rig = Rig::new();
    rig.job("").volume("nowhere", "/v").is_refused("does not exist on the host").await;
    rig.job("").volume("/", "/v:ro").is_refused("/proc or /sys").await;
}

#[actix_rt::test]
async fn an_images_links_keep_a_mount_inside_the_container() {
    let rig = Rig::new();
    rig.write("source/a", "a\n");
    fs::create_dir(rig.path("outside")).unwrap();
    rig.link("image/absolute", rig.path("outside"));
    rig.link("image/up", "../../../..");
    rig.link("image/kernel", "/proc");

    let job = rig.job("cat /absolute/v/a /w/a").volume("source", "/absolute/v");
    assert_eq!(job.volume("source", "/up/w").lines().await, ["a", "a"]);
    assert_eq!(fs::read_dir(rig.path("outside")).unwrap().count(), 0);
    for path in ["/up", "/kernel"] {
        rig.job("").volume("source", path).is_refused("nothing can be mounted").await;
    }
}

#[actix_rt::test]
async fn a_mount_that_another_would_cover_is_refused() {
    let rig = Rig::new();
    rig.write("source/a", "");
    rig.link("image/z", "/a");
    rig.job("").in_memory("/a/secrets").volume("source", "/z").is_refused("is covered").await;
}

#[actix_rt::test]
async fn a_link_that_a_container_could_have_made_is_never_followed() {
    let rig = Rig::new();
    rig.write("repo/data/a", "");
    rig.write("private/key", "");
    rig.link("operators", "repo");
    let swap = rig.job("rm -r /repo/data && ln -s ../private /repo/data");
    swap.volume("operators", "/repo").lines().await;

    let later = Rig::on(&rig.path(""), |_, _| {});
    later.job("").volume("repo/data", "/data:ro").is_refused("symbolic link").await;
}

#[actix_rt::test]
async fn a_memory_folder_is_a_copy_that_the_user_owns() {
    let rig = Rig::new();
    rig.write("image/conf/settings", "image\n");
    rig.write("home/.login/settings", "volume\n");
    rig.link("home/.login/link", "/etc/passwd");
    rig.write("cache/a", "below\n");
    let script =
        "cat /conf/settings /home/.login/settings /conf/cache/a; readlink /home/.login/link
        for folder in /conf /home/.login /new/folder; do
            echo $(stat -f -c %T $folder) $(stat -c %u $folder); echo secret >$folder/token
        done";
    let job = rig.job(script).user("app").volume("home", "/home").volume("cache", "/conf/cache");
    let job = job.in_memory("/conf").in_memory("/home/.login").in_memory("/new/folder");
    let owned = &format!("tmpfs {}", app());
    assert_eq!(job.lines().await, ["image", "volume", "below", "/etc/passwd", owned, owned, owned]);
    assert!(!rig.path("home/.login/token").exists());
}

#[actix_rt::test]
async fn a_memory_folder_is_never_the_root_nor_a_volumes() {
    let rig = Rig::new();
    rig.link("image/alias", "/out");
    rig.job("").in_memory("/").is_refused("nothing can be mounted").await;
    rig.job("").in_memory("/out").is_refused("root of a volume").await;
    rig.link("image/zalias", "/out");
    rig.job("").in_memory("/zalias").is_refused("root of a volume").await;
    rig.job("").in_memory("/alias").is_refused("is covered").await;
}

#[actix_rt::test]
async fn read_only_reaches_the_mounts_below_a_volume() {
    let rig = Rig::new();
    let script = attempts(&["test -d /host/shm", "grep /host/ /proc/mounts | grep -w rw"]);
    assert!(fs::read_to_string("/proc/mounts").unwrap().contains(" /dev/shm tmpfs rw"));
    assert_eq!(rig.job(&script).volume("/dev", "/host:ro").lines().await, ["test -d /host/shm"]);
}
