//! Who a container's users are on the host.

use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown};

use purser_provider::runtime::{Root, Started};

use crate::rig::{Rig, STUBBORN, is_root};

fn host_user(started: &Started) -> u32 {
    let status = fs::read_to_string(format!("/proc/{}/status", started.pid.unwrap())).unwrap();
    let ids = status.lines().find_map(|line| line.strip_prefix("Uid:")).unwrap();
    ids.split_whitespace().next().unwrap().parse().unwrap()
}

#[actix_rt::test]
async fn under_root_no_two_containers_share_ids_even_of_two_daemons_unless_the_entry_says_so() {
    let (rig, neighbour) = (Rig::new(), Rig::new());
    let jobs = [rig.job(STUBBORN), rig.job(STUBBORN), neighbour.job(STUBBORN)];
    let started = [jobs[0].ready().await, jobs[1].ready().await, jobs[2].ready().await];
    let mut users = started.each_ref().map(host_user);
    users.sort();
    let own = rustix::process::geteuid().as_raw();
    if is_root() {
        assert!(users[0] > 1 << 30 && users.windows(2).all(|it| it[1] - it[0] >= 65_536));
    } else {
        assert_eq!(users, [own; 3]);
    }
    let shared = rig.job(STUBBORN).with(|spec| spec.sandbox.shares_host_ids = true);
    assert_eq!(host_user(&shared.ready().await), own);
}

#[actix_rt::test]
async fn any_of_its_users_can_own_files_which_keep_that_owner_or_the_host_says_why_not() {
    let rig = Rig::new();
    let script = "touch /a /v/a /out/a; chown 65534:101 /a /v/a /out/a";
    let first = rig.job(&format!("{script} && stat -c %u:%g /a /out/a")).named("v", "/v");
    if let Some(why) = rig.runtime.lack_of_ids() {
        assert!(!is_root() && why.contains("sudo usermod --add-subuids"), "{why}");
        assert!(std::env::var("PURSER_GUEST").ok().is_none_or(|host| host == "undelegated"));
        first.exit().await;
        return assert!(first.log().contains("Invalid argument"));
    }
    assert_eq!(first.lines().await, ["65534:101"; 2]);
    assert_eq!(rig.job("stat -c %u:%g /v/a").named("v", "/v").lines().await, ["65534:101"]);
    let on_disk = rig.path("project/.purser/volumes/local/v/a").metadata().unwrap();
    assert_eq!((on_disk.uid(), on_disk.gid()) == (65_534, 101), is_root());
}

#[actix_rt::test]
async fn a_user_and_a_volumes_owner_may_have_any_number() {
    let rig = Rig::new();
    rig.write("image/etc/passwd", "far:x:1000680000:4294967294::/home/far:/bin/sh\n");
    rig.write("project/src/a", "");
    let mut expected = ["0:0"; 2];
    if is_root() {
        chown(rig.path("project/src"), Some(1_500_000_123), Some(70_000)).unwrap();
        expected = ["1000680000:4294967294", "1500000123:70000"];
    }
    let job = rig.job("touch /src/b; stat -c %u:%g /home/far /src").volume("project/src", "/src");
    assert_eq!(job.user("far").lines().await, expected);
}

#[actix_rt::test]
async fn files_of_high_ids_in_an_image_or_a_named_volume_stay_usable_and_keep_their_owners() {
    let rig = Rig::new();
    let (of_image, of_volume) = if is_root() { (197_609, 3_000_000) } else { (0, 0) };
    rig.write("image/v/private/a", "seeded\n");
    let private = rig.path("image/v/private");
    fs::set_permissions(&private, fs::Permissions::from_mode(0o700)).unwrap();
    chown(private, is_root().then_some(of_image), None).unwrap();
    let job = |script: &str| rig.job(script).named("v", "/v");
    assert_eq!(job("cat /v/private/a").lines().await, ["seeded"]);

    // The volume is searched at this start, and gets a new owner only afterwards.
    job(&format!("mkdir -m 700 /v/b; touch /v/b/c; chown -R {of_image} /v/b")).lines().await;
    fs::create_dir_all(rig.path("plain/bin")).unwrap();
    fs::copy(rig.path("image/bin/busybox"), rig.path("plain/bin/busybox")).unwrap();
    let plain =
        |script: &str| job(script).with(|it| it.root = Root::Layers(vec![rig.path("plain")]));
    assert_eq!(plain("stat -c %u /v/b/c").lines().await, [of_image.to_string()]);

    // Change the owner with the host's ids, as in a volume that Purser 0.1.0 wrote.
    let give = job(&format!("chown -R {of_volume} /v/b"));
    give.with(|spec| spec.sandbox.shares_host_ids = true).lines().await;
    assert_eq!(plain("stat -c %u /v/b/c && rm -r /v/b").lines().await, [of_volume.to_string()]);
}

#[actix_rt::test]
async fn a_set_id_bit_is_dropped_from_a_file_of_the_host_and_kept_on_folders_and_its_own_files() {
    let rig = Rig::new();
    rig.write("lent/a", "");
    let script = "cd /lent; touch b /own; mkdir d; ln -s /lent/b /link
        chmod 4755 a /own && chmod 2711 /link d && stat -c %a /own && ! chmod 4755 gone 2>/dev/null";
    assert_eq!(rig.job(script).volume("lent", "/lent").lines().await, ["4755"]);
    let mode = |name| rig.path("lent").join(name).metadata().unwrap().permissions().mode() & 0o7777;
    assert_eq!(["a", "b", "d"].map(mode), [0o755, 0o711, 0o2711]);
}
