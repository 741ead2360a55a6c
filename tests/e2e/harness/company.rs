//! What a company's network has, at the far end of an [`Internet`].

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use tempfile::TempDir;

use super::{Internet, Running, fixture, wait_until};

const HTTPS_SERVER: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/programs/https_server.py");

const WEBSITE: &str = r#"
key='-x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes'
for name in company stranger; do
    openssl req $key -subj /CN=$name -addext keyUsage=keyCertSign -keyout $name.key -out $name.pem
done
openssl req $key -subj /CN=server -CA company.pem -CAkey company.key -keyout server.key -out server.pem \
    -addext subjectAltName=DNS:public.test,DNS:far.test -addext basicConstraints=CA:FALSE
echo hello >page
git init -q --bare repository
git -C repository update-server-info"#;

/// It looks like an ordinary user to Squid, which would otherwise lose the right to read its files.
const RUN_SQUID: &str = r#"
mount -t tmpfs tmpfs /dev/shm
echo '11.0.0.2 far.test public.test other.test wiki.corp
127.0.0.1 mcp.test' >hosts
echo "me:$(openssl passwd -1 p@ss)" >passwords
cat >squid.conf <<END
http_port 10.0.0.2:3128
auth_param basic program $0/usr/lib/squid/basic_ncsa_auth $PWD/passwords
acl known proxy_auth REQUIRED
acl no_tunnel port 7 80
http_access deny CONNECT no_tunnel
http_access allow known
hosts_file $PWD/hosts
access_log stdio:$PWD/access.log
cache_log /dev/null
pid_filename none
pinger_enable off
visible_hostname squid
mime_table /dev/null
icon_directory $PWD
error_directory $0/usr/share/squid-langpack/templates
unlinkd_program $0/usr/lib/squid/unlinkd
logfile_daemon $0/usr/lib/squid/log_file_daemon
END
export LD_LIBRARY_PATH=$0/libraries
exec unshare --map-user=1000 --map-group=1000 "$0/usr/sbin/squid" -N -d 1 -f "$PWD/squid.conf""#;

/// HTTPS for `public.test` and `far.test`, under the authority in `company.pem`. It has `/page`, the
/// git repository `/repository`, and the registries `/npm` and `/pypi`.
pub(crate) struct Website {
    _server: Running,
    folder: TempDir,
}

impl Website {
    pub(crate) fn start(internet: &Internet) -> Self {
        let folder = TempDir::new().unwrap();
        let mut set_up = Command::new("sh");
        set_up.args(["-ec", WEBSITE]).current_dir(&folder);
        Running::spawn(set_up).ok();
        let mut server = internet.command(&["/usr/bin/python3", "-SB", HTTPS_SERVER]);
        server.current_dir(&folder);
        let mut server = Running::spawn(server);
        wait_until("the website to listen", || {
            assert!(server.is_running(), "{}", server.stderr());
            server.stdout().contains("ready")
        });
        Self { _server: server, folder }
    }

    /// The certificate of `company`, or of `stranger`, which has signed nothing.
    pub(crate) fn authority(&self, name: &str) -> PathBuf {
        self.folder.path().join(format!("{name}.pem"))
    }
}

/// A proxy that wants a password, and makes no tunnel to ports 7 and 80. Only it can resolve
/// `far.test`, `other.test`, `wiki.corp` and `mcp.test`.
pub(crate) struct Squid {
    _process: Running,
    folder: TempDir,
}

impl Squid {
    pub(crate) const URL: &str = "http://me:p%40ss@10.0.0.2:3128";

    pub(crate) fn start(internet: &Internet) -> Self {
        let folder = TempDir::new().unwrap();
        let mut squid = internet.command(&["unshare", "--mount", "sh", "-ec", RUN_SQUID]);
        squid.arg(fixture("network")).current_dir(&folder);
        let mut process = Running::spawn(squid);
        wait_until("Squid to listen", || {
            assert!(process.is_running(), "{}", process.stderr());
            process.stderr().contains("Accepting HTTP")
        });
        Self { _process: process, folder }
    }

    /// The requests that it has finished.
    pub(crate) fn log(&self) -> String {
        fs::read_to_string(self.folder.path().join("access.log")).unwrap()
    }
}
