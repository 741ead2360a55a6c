//! Who a container's users are on the host, under root's daemon and under an ordinary user's.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::process::Command;

use crate::doctor::complaints;
use crate::harness::{Purser, Running, Signal, assert_says, fixture};

const SUBORDINATE: &str = "200000:65536";
const AS_WWW: &str = "setpriv --reuid 33 --regid 33 --clear-groups";

fn up(mut purser: Purser) -> Purser {
    purser.up();
    purser
}

fn under_both_daemons(config: &str) -> impl Iterator<Item = Purser> {
    [Purser::new(config), Purser::new(config).of_ordinary_user(SUBORDINATE)].into_iter().map(up)
}

#[test]
fn a_container_that_uses_up_its_inotify_instances_takes_none_from_others() {
    let purser = Purser::start("[agents.a]\n$AGENT\n[agents.b]\n$AGENT", &[]);
    let python = |code| format!("python3 -Sc 'from ctypes import CDLL; c = CDLL(None)\n{code}'");
    assert_ne!(purser.send("a", "awk '{ print $2 }' /proc/self/uid_map").ok(), "0");
    let hog = "while c.inotify_init() > 0: pass\nc.creat(b\"/shared/full\", 0); c.pause()";
    let _hog = purser.send("a", &python(hog));
    purser.wait_for_file("shared/full");
    assert_eq!(purser.send("b", &python("print(c.inotify_init() > 0)")).ok(), "True");
    rustix::fs::inotify::init(rustix::fs::inotify::CreateFlags::CLOEXEC).unwrap();
}

#[test]
fn no_call_leaves_a_set_id_file_or_a_device_in_a_folder_of_the_host() {
    let calls = r#"
import ctypes, os, struct
c = ctypes.CDLL(None)
os.chdir("/shared")
for name in "abcde": open(name, "w")
c.prctl(15, b"not UTF-8: \xc3")
os.chmod("a", 0o6755)
os.fchmod(os.open("b", 0), 0o6755)
os.chmod("shared/c", 0o6755, dir_fd=os.open("/", 0))
assert c.fchmodat(-100, b"d", 0o6755, 0x100) == 0
c.syscall(452, -100, b"e", 0o6755, 0)
c.open(b"f", os.O_CREAT, 0o6755)
c.creat(b"g", 0o6755)
c.mknod(b"h", 0o106755, 0)
c.mknod(b"i", 0o60666, os.makedev(7, 0))
c.syscall(437, -100, b"j", struct.pack("3Q", os.O_CREAT, 0o6755, 0), 24)
c.linkat(-100, b"/proc/self/fd/%d" % c.open(b".", os.O_TMPFILE | os.O_RDWR, 0o6755), -100, b"k", 0x400)
"#;
    let config = "[agents.a]\n$SHELL\nvolumes = ['./shared:/shared']";
    for purser in under_both_daemons(config) {
        purser.send("a", &format!("python3 -Sc '{calls}'")).ok();
        let others = format!("{AS_WWW} chmod 4777 /shared/a 2>&1; true");
        assert_says(&purser.send("a", &others).ok(), &["not permitted"]);
        let files = fs::read_dir(purser.path("shared")).unwrap();
        let mut modes: Vec<_> = files.map(|it| it.unwrap().metadata().unwrap().mode()).collect();
        modes.sort();
        assert_eq!(modes, [0o100644, 0o100755, 0o100755, 0o100755, 0o100755]);
    }
}

#[test]
fn a_volume_that_cannot_be_id_mapped_is_refused_with_the_key_unless_everyone_may_read_it() {
    let config = "[agents.writes]\n$SHELL\nvolumes = ['./ram:/ram']
        [agents.reads]\n$SHELL\nvolumes = ['./ram:/ram:ro']
        [agents.above]\n$SHELL\nvolumes = ['./shared:/shared']
        [agents.off]\n$SHELL\nvolumes = ['./ram:/ram']\nuser_namespace = false";
    let mounts = "mkdir -p ram shared/ram; mount -t ramfs small-disk ram; echo kept >ram/a
        mount --bind ram shared/ram";
    let purser = up(Purser::new(config).after_mounting(mounts));
    purser.send("writes", "true").fails(1, &["/ram\"", "id-mapped", "`user_namespace = false`"]);
    assert_eq!(purser.send("reads", "cat /ram/a").ok(), "kept");
    assert_eq!(purser.send("above", "touch /shared/b && cat /shared/ram/a").ok(), "kept");
    purser.logged("a mount below");
    assert_eq!(purser.send("off", "echo more >>/ram/a; cat /ram/a").ok(), "kept\nmore");
}

#[test]
fn on_a_host_that_cannot_map_its_state_folder_containers_start_and_the_log_and_doctor_say_so() {
    let purser = Purser::new("state_dir = './ram/state'\n[agents.a]\n$SHELL");
    fs::create_dir(purser.path("ram")).unwrap();
    let mut purser = purser.after_mounting("mount -t ramfs small-disk ram");
    let mut doctor = purser.run(&["doctor"]);
    doctor.wait();
    let why = ["the state folder cannot be id-mapped", "`user_namespace = false`"];
    assert_says(&doctor.stdout(), &["ok    containers", "warn  users", why[0], why[1]]);

    purser.configure("[agents.a]\n$SHELL");
    fs::create_dir_all(purser.path(".purser/volumes")).unwrap();
    purser = up(purser.after_mounting("mount -t ramfs small-disk .purser/volumes"));
    assert_eq!(purser.send("a", "touch a; stat -c %u a").ok(), "0");
    assert_says(&purser.down(Signal::TERM), &why);
}

#[test]
fn an_ordinary_user_measures_backs_up_restores_and_removes_what_subordinate_ids_own() {
    let config = "[agents.a]\n$SHELL\nvolumes = ['data:/data']";
    let mut purser = up(Purser::new(config).of_ordinary_user(SUBORDINATE));
    let fill = "umask 77; mkdir /data/own/deep; head -c 3M /dev/zero >/data/own/deep/file";
    purser.send("a", &format!("install -d -o 33 -m 700 /data/own; {AS_WWW} sh -ec '{fill}'")).ok();
    let volumes = purser.run(&["volume", "ls", "--json"]).json();
    let data = volumes.as_array().unwrap().iter().find(|it| it["name"] == "data").unwrap();
    assert!(data["bytes"].as_u64().unwrap() >= 3 << 20, "{data}");

    purser.run(&["stop", "a"]).ok();
    purser.run(&["backup", "all.tar"]).ok();
    purser.run(&["volume", "rm", "data"]).ok();
    assert_eq!(purser.path(".purser/volumes/.unfinished").read_dir().unwrap().count(), 0);
    purser.down(Signal::TERM);
    purser.run(&["restore", "all.tar"]).ok();
    purser.up();
    let found =
        purser.send("a", "stat -c '%u:%g %a %s' /data/own/deep/file; stat -c %u /data").ok();
    assert_eq!(found, "33:33 600 3145728\n0");
}

#[test]
fn what_an_ordinary_users_daemon_wrote_without_subordinate_ids_opens_the_same_with_them() {
    let config = "[agents.root]\n$SHELL\n[agents.app]\n$SHELL\nuser = '1000:1000'";
    let mut purser = Purser::new(config).of_ordinary_user("0:0");
    assert_says(&purser.run(&["doctor"]).ok(), &["warn  users", "sudo usermod --add-subuids"]);
    purser.up();
    let work = |purser: &Purser| {
        let script = "umask 77; echo x >>kept; stat -c '%u:%g %a' kept";
        ["root", "app"].map(|agent| purser.send(agent, script).ok())
    };
    assert_eq!(work(&purser), ["0:0 600", "1000:1000 600"]);
    purser.send("root", "chown 33 kept").fails(1, &[]);
    purser.down(Signal::TERM);

    purser = purser.of_ordinary_user(SUBORDINATE);
    assert_says(&purser.run(&["doctor"]).ok(), &["ok    users"]);
    purser.up();
    assert_eq!(work(&purser), ["0:0 600", "1000:1000 600"]);
    assert_eq!(purser.send("root", "chown 33 kept; wc -l <kept").ok(), "2");
}

#[test]
fn where_apparmor_restricts_user_namespaces_doctor_prints_the_commands_that_allow_them() {
    // The kernel mounts no new `/proc` for an ordinary user if a part of the old one is covered, so
    // no container starts here, as on such a host.
    let purser = Purser::new("");
    purser.write("host/kernel/apparmor_restrict_unprivileged_userns", "1\n");
    let purser = purser.of_ordinary_user(SUBORDINATE);
    let profile = format!("{:?} flags=(unconfined)", purser.path("host/purser"));
    let remedy = ["FAIL  apparmor", &profile, "'userns,'", "sudo apparmor_parser -r"];
    assert_says(&complaints(&purser), &remedy);
}

#[test]
fn an_ordinary_users_daemon_that_may_listen_on_low_ports_keeps_that_right() {
    let right = "--inh-caps +net_bind_service --ambient-caps +net_bind_service";
    let mut purser = Purser::new("[agents.a]\n$SHELL").of_ordinary_user_with(SUBORDINATE, right);
    // Each run of the tests has a loopback address of its own.
    let [_, b, c, d] = std::process::id().to_be_bytes();
    let address = format!("127.{b}.{c}.{d}:987");
    let config = fs::read_to_string(purser.path("purser.toml")).unwrap();
    fs::write(purser.path("purser.toml"), config.replace("127.0.0.1:0", &address)).unwrap();
    assert_says(&purser.run(&["doctor"]).ok(), &["warn  users", "CAP_NET_BIND_SERVICE"]);
    purser.up();
    std::net::TcpStream::connect(address).unwrap();
    assert_eq!(purser.send("a", "id -u").ok(), "0");
}

/// Makes the OCI layout `image` of BusyBox, with an upper layer that only passes through `/srv`.
const IMAGE: &str = "mkdir -p one/bin one/srv two/srv; cp /bin/busybox one/bin/sh
    echo kept >one/srv/a; ln one/srv/a one/srv/b; touch two/srv/c; chmod 750 one/srv; chmod 400 one/srv/a
    tar -C one -cf one.tar --owner 0 --group 0 bin; tar -C one -rf one.tar --owner 33 --group 44 srv
    tar -C two -cf two.tar --owner 0 --group 0 srv/c
    skopeo copy --quiet tarball:one.tar:two.tar oci:image";

#[test]
fn an_images_files_have_their_owners_and_its_own_user_can_still_change_them() {
    let entry = "image = 'oci:./image'\ncommand = ['/bin/sh']";
    let config = format!("[agents.root]\n{entry}\n[agents.www]\n{entry}\nuser = '33:44'");
    for is_ordinary in [false, true] {
        let purser = Purser::new(&config);
        let mut build = Command::new("sh");
        build.args(["-ec", IMAGE]).current_dir(purser.path(""));
        Running::spawn(build).ok();
        let purser = up(if is_ordinary { purser.of_ordinary_user(SUBORDINATE) } else { purser });
        let list = "cd /srv; stat -c '%n %u:%g %a %h' a c; stat -c '%u:%g %a' . /bin; cat b";
        let listed = "a 33:44 400 2\nc 0:0 644 1\n33:44 750\n0:0 755\nkept";
        assert_eq!(purser.send("root", list).ok(), listed);
        assert_eq!(purser.send("www", "mv /srv/a /srv/d; cat /srv/d").ok(), "kept");
        purser.run(&["image", "prune"]).ok();
        assert_eq!(purser.send("root", list).ok(), listed);

        ["root", "www"].iter().for_each(|agent| drop(purser.run(&["stop", agent]).ok()));
        purser.reload("");
        purser.run(&["image", "prune"]).ok();
        assert_eq!(purser.path(".purser/images/layers").read_dir().unwrap().count(), 0);
    }
}

#[test]
#[ignore = "it needs a Debian image; run tests/debian"]
fn debians_postgresql_and_nginx_start_by_their_usual_drop_from_root() {
    let config = "[agents.a]\nimage = 'oci:./image'\ncommand = ['sh', '-e']\nvolumes = ['data:/data', './shared:/shared']";
    for is_ordinary in [false, true] {
        let purser = Purser::new(config);
        let mut copy = Command::new("cp");
        copy.arg("-r").arg(fixture("daemons").join("image")).arg(purser.path(""));
        Running::spawn(copy).ok();
        let purser = up(if is_ordinary { purser.of_ordinary_user(SUBORDINATE) } else { purser });
        // In an agent's container, port 80 is the proxy's.
        let packaged = "sed -i 's/80 default/8080 default/' /etc/nginx/sites-available/default
            { service postgresql start; service nginx start; } >&2
            su postgres -c 'psql -Atc \"select current_user\"'
            curl -fsS localhost:8080 | grep -o '<h1>.*</h1>'
            for it in /proc/[0-9]*; do echo $(stat -c %U $it) $(cat $it/comm); done | grep -E 'nginx|postgres$' | sort -u
            service postgresql stop >&2; service nginx stop >&2";
        assert_eq!(
            purser.send("a", packaged).ok(),
            "postgres\n<h1>Welcome to nginx!</h1>\npostgres postgres\nroot nginx\nwww-data nginx"
        );

        // What the entry point of PostgreSQL's Docker image does.
        let serve = "PATH=$PATH:$(echo /usr/lib/postgresql/*/bin); chown postgres /data; chmod 700 /data
            mkdir -p /run/postgresql; chown postgres /run/postgresql; chmod 3775 /run/postgresql
            [ -e /data/PG_VERSION ] || gosu postgres initdb -N /data >&2
            gosu postgres pg_ctl -D /data -l /tmp/log start >&2
            gosu postgres psql -qAt -c 'create table if not exists t ()' -c 'insert into t default values' -c 'select count(*) from t'
            gosu postgres pg_ctl -D /data stop >&2";
        for count in ["1", "2"] {
            assert_eq!(purser.send("a", serve).ok(), count);
            purser.run(&["stop", "a"]).ok();
        }
        let install = "mkdir -p /p/DEBIAN /p/opt; cd /p; install -m 2755 -g mail /bin/true opt/x
            printf 'Package: p\\nVersion: 1\\nArchitecture: all\\nMaintainer: m\\nDescription: d\\n' >DEBIAN/control
            dpkg-deb -b /p /tmp/p.deb >&2; apt-get install /tmp/p.deb >&2; stat -c '%G %a' /opt/x";
        assert_eq!(purser.send("a", install).ok(), "mail 2755");
    }
}
