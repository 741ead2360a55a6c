//! What only the Kubernetes runtime does. `tests/kubernetes/cases` lists what both runtimes do.

use std::io::{ErrorKind, Write};
use std::net::{SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::process::Command;
use std::thread;
use std::time::Duration;

use serde_json::{Value, json};

use crate::doctor::complaints;
use crate::harness::{Purser, Running, Signal, assert_says, cluster, wait_for, wait_until};

const NODE: &str = "10.88.0.1";

/// A toolbox with more keys, and its agent.
fn with_tool(keys: &str) -> Purser {
    Purser::start(&format!("[tools.box]\n{keys}\n[agents.a]\ntools = ['box']"), &[])
}

/// The same as `$TOOL`, without its volume.
fn bare_tool() -> String {
    let command = "['python3', '-S', '/programs/stdio_server.py']";
    format!("image = '{}/box'\ncommand = {command}", cluster::registry())
}

fn name(pod: &Value) -> &str {
    pod["metadata"]["name"].as_str().unwrap()
}

fn python(purser: &Purser, script: &str) -> String {
    let command = format!("python3 -S 2>&1 <<'END'\nimport socket\n{script}\nEND");
    purser.sh("a", "box", &command).ok()
}

#[test]
#[ignore = "needs the cluster of tests/kubernetes/run"]
fn a_pod_has_its_ceilings_as_limits_and_runs_the_program_as_its_user() {
    let purser = with_tool("$TOOL\nmemory = '200MiB'\ncpus = 0.5\ndisk = '68MiB'\nuser = 'app'");
    let seen = purser.sh("a", "box", "id -u; id -g; echo $HOME; hostname; ls -A /dev/purser").ok();
    assert_eq!(seen, "1000\n100\n/home/app\nbox\ncertificate\nproxy");
    let limits = json!({ "memory": "209715200", "cpu": "500m", "ephemeral-storage": "104857600" });
    assert_eq!(purser.namespace().pod()["spec"]["containers"][0]["resources"]["limits"], limits);
}

#[test]
#[ignore = "needs the cluster of tests/kubernetes/run"]
fn a_claim_and_a_secrets_folder_start_as_the_images_and_the_claim_outlives_its_pod() {
    let config = |agent: &str| {
        format!(
            "[supervisor]
            service_idle = '1s'
            [tools.box]
            {}
            user = 'app'
            volumes = ['code:/programs', 'code:/view:ro']
            secrets.KEY = {{ mode = 'rotating', file = '/keys/key' }}
            secrets.OTHER = {{ file = '/etc/other' }}
            [agents.a]
            {agent}",
            bare_tool()
        )
    };
    let attached = config("tools = ['box']\nbind = { KEY = 'key', OTHER = 'other' }");
    let purser = Purser::start(&attached, &[("key", "a-value"), ("other", "more")]);
    let script = "echo kept >/programs/note; touch /view/x 2>&1; cat /keys/key /etc/passwd";
    assert_says(&purser.sh("a", "box", script).ok(), &["Read-only", "a-value", "app:x:1000"]);
    purser.run(&["restart", "box"]).ok();
    assert_eq!(purser.sh("a", "box", "cat /view/note").ok(), "kept");

    let listed = purser.run(&["volume", "ls", "--json"]).json();
    assert_eq!((&listed[0]["name"], &listed[0]["bytes"]), (&json!("code"), &json!(10_u64 << 30)));
    purser.reload(&config("tools = []"));
    wait_until("the service to retire", || purser.tools("box").is_empty());
    purser.run(&["volume", "rm", "code"]).ok();
    purser.reload(&attached);
    assert_eq!(purser.sh("a", "box", "test -e /programs/note || echo new").ok(), "new");
}

#[test]
#[ignore = "needs the cluster of tests/kubernetes/run"]
fn a_rotating_file_in_a_writable_volume_is_refused_with_a_remedy() {
    let config = "[agents.a]
        $AGENT
        secrets.LOGIN = { mode = 'rotating', file = '/workspace/.cli/auth.json' }
        bind.LOGIN = 'login'";
    let purser = Purser::start(config, &[("login", "1")]);
    purser.send("a", "true").fails(1, &["/workspace/.cli", "out of the volume"]);
}

#[test]
#[ignore = "needs the cluster of tests/kubernetes/run"]
fn no_secrets_file_lies_on_the_nodes_disk_and_the_files_beside_it_stay() {
    let purser = Purser::start(
        "[agents.a]
        $AGENT
        user = 'app'
        secrets.ETC.file = '/etc/key'
        secrets.TOP.file = '/key'
        secrets.SAVED.file = '/shared/new/key'
        secrets.LOGIN = { mode = 'rotating', file = '/login/token' }
        secrets.BELOW.file = '/login/more/key'
        bind = { ETC = 'key', TOP = 'key', SAVED = 'key', BELOW = 'key', LOGIN = 'login' }",
        &[("key", "canary-key"), ("login", "canary-login")],
    );
    let script = "stat -c '%U %a' /etc/key; echo canary | tee /tmp/own >/shared/new/own
        cat /etc/key /key /shared/new/key /login/more/key /login/token";
    let seen = format!("app 600\n{}canary-login", "canary-key".repeat(4));
    assert_eq!(purser.send("a", script).ok(), seen);

    let mounts = purser.agent("a").process().file("mountinfo");
    let layer = mounts.split_once("upperdir=").unwrap().1.split_once(',').unwrap().0;
    let mut grep = Command::new("grep");
    grep.args(["-rl", "canary", layer]).arg(purser.path("shared/"));
    let own = format!("{layer}/tmp/own\n{}", purser.path("shared/new/own").display());
    assert_eq!(Running::spawn(grep).ok(), own);
}

#[test]
#[ignore = "needs the cluster of tests/kubernetes/run"]
fn doctor_names_what_the_cluster_lacks_and_disturbs_no_pod() {
    let purser = with_tool("$TOOL");
    let (tool, namespace) = (purser.running("box"), purser.namespace());
    assert_says(&purser.run(&["doctor"]).ok(), &["ok    cluster", "ok    rights", "ok    pods"]);
    let pod = namespace.pod();
    assert!(pod["metadata"]["deletionTimestamp"].is_null() && purser.running("box") == tool);

    let own = pod["metadata"]["namespace"].as_str().unwrap();
    let baseline = "pod-security.kubernetes.io/enforce=baseline";
    namespace.kubectl(&["label", "namespace", own, baseline]).ok();
    assert_says(&complaints(&purser), &["FAIL  pods", "NET_ADMIN", "namespace.yaml"]);

    let token = namespace.kubectl(&["create", "token", "default"]).ok();
    namespace.kubectl(&["create", "role", "some", "--verb=get,list", "--resource=pods"]).ok();
    let account = format!("--serviceaccount={own}:default");
    namespace.kubectl(&["create", "rolebinding", "some", "--role=some", &account]).ok();
    namespace.kubectl(&["config", "set-credentials", "weak", "--token", &token]).ok();
    namespace.kubectl(&["config", "set-context", "--current", "--user", "weak"]).ok();
    let lacking = "may not create pods, watch pods, delete pods, create persistentvolumeclaims";
    assert_says(&complaints(&purser), &["FAIL  rights", lacking, "access.yaml"]);

    let closed = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
    namespace
        .kubectl(&["config", "set-cluster", "gone", &format!("--server=https://{closed}")])
        .ok();
    namespace.kubectl(&["config", "set-context", "--current", "--cluster", "gone"]).ok();
    assert_says(&complaints(&purser), &["FAIL  cluster", "refused", "KUBECONFIG"]);
    namespace
        .kubectl(&["config", "set-context", "--current", "--cluster=test", "--user=admin"])
        .ok();
}

#[test]
#[ignore = "needs the cluster of tests/kubernetes/run"]
fn a_program_reaches_only_what_its_network_lists_though_the_cluster_enforces_no_policy() {
    let [listed, other] = [(); 2].map(|()| {
        let listener = TcpListener::bind((NODE, 0)).unwrap();
        let port = listener.local_addr().unwrap().port();
        thread::spawn(move || listener.incoming().for_each(|it| drop(it.unwrap().write(b"hello"))));
        port
    });
    let datagrams = UdpSocket::bind((NODE, 0)).unwrap();
    let udp = datagrams.local_addr().unwrap().port();
    for network in [&format!("['{NODE}:{listed}']"), "'public'", "'none'"] {
        let purser = with_tool(&format!("{}\nnetwork = {network}", bare_tool()));
        let hears = |port| {
            let script = format!("print(socket.create_connection(('{NODE}', {port}), 3).recv(5))");
            python(&purser, &script).contains("hello")
        };
        assert_eq!([hears(listed), hears(other)], [network.contains(NODE), false], "{network}");
        let send = format!("socket.socket(type=socket.SOCK_DGRAM).sendto(b'x', ('{NODE}', {udp}))");
        assert_says(&python(&purser, &send), &["PermissionError"]);
    }
}

#[test]
#[ignore = "needs the cluster of tests/kubernetes/run"]
fn a_programs_port_is_closed_to_the_cluster_and_it_cannot_take_the_proxys() {
    let purser = with_tool("$TOOL");
    purser.sh("a", "box", "httpd -p 0.0.0.0:8000 -h /programs >/dev/null").ok();
    assert_eq!(python(&purser, "socket.create_connection(('127.0.0.1', 8000))"), "");
    let ip = purser.namespace().pod()["status"]["podIP"].as_str().unwrap().parse().unwrap();
    let connect =
        |port| TcpStream::connect_timeout(&SocketAddr::new(ip, port), Duration::from_secs(2));
    assert!(connect(61002).is_ok());
    assert_eq!(connect(8000).unwrap_err().kind(), ErrorKind::TimedOut);
    assert_says(&python(&purser, "socket.create_server(('', 61002))"), &["in use"]);
}

#[test]
#[ignore = "needs the cluster of tests/kubernetes/run"]
fn a_proxy_turns_a_wrong_token_away_and_exits_when_its_provider_does_not_come() {
    let purser = with_tool(&bare_tool());
    let namespace = purser.namespace();
    // A copy of a real pod, which no provider knows.
    let copy = json!({ "apiVersion": "v1", "kind": "Pod", "metadata": { "name": "copy" }, "spec": namespace.pod()["spec"] });
    namespace.kubectl(&["create", "--filename", "-"]).input(&copy.to_string()).ok();
    let status =
        || namespace.kubectl(&["get", "pod", "copy", "--output", "json"]).json()["status"].take();
    let running = wait_for("the copy", || Some(status()).filter(|it| it["phase"] == "Running"));

    let certificate = &running["initContainerStatuses"][0]["state"]["terminated"]["message"];
    let mut caller = Command::new("/usr/bin/python3");
    caller.arg(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/kubernetes/wrong_token.py"));
    caller.args([running["podIP"].as_str().unwrap(), certificate.as_str().unwrap()]);
    assert_eq!(Running::spawn(caller).ok(), "closed");

    let ended = wait_for("its end", || Some(status()).filter(|it| it["phase"] != "Running"));
    assert_says(&ended["containerStatuses"].to_string(), &["no provider reached it within 30s"]);
}

#[test]
#[ignore = "needs the cluster of tests/kubernetes/run"]
fn what_a_pod_cannot_have_is_refused_with_the_remedy() {
    let tool = bare_tool();
    for (keys, parts) in [
        ("image = 'rootfs:.'\ncommand = ['true']".to_owned(), ["Kubernetes", "push"]),
        (format!("{tool}\nvolumes = ['.:/data']"), ["host path", "named volume"]),
        (format!("{tool}\npids = 100"), ["`pids`", "podPidsLimit"]),
        (format!("{tool}\nuser = 'ghost'"), ["ghost", "set `user`"]),
    ] {
        with_tool(&keys).sh("a", "box", "true").fails(1, &parts);
    }
    for (file, why) in [("/programs", "not a directory"), ("/dev/key", "choose another path")] {
        let config = format!("[agents.a]\n$AGENT\nsecrets.API.file = '{file}'\nbind.API = 'api'");
        Purser::start(&config, &[("api", "a-value")]).send("a", "true").fails(1, &[file, why]);
    }
    let lending = "type = 'transient'\nmounts = [{ agent = '/workspace', tool = '/data' }]";
    let config = format!("[tools.box]\n{tool}\n{lending}\n[agents.a]\n$AGENT\ntools = ['box']");
    Purser::start(&config, &[]).send("a", "true").fails(1, &["live mount", "privileged pod"]);
}

#[test]
#[ignore = "needs the cluster of tests/kubernetes/run"]
fn an_image_that_the_node_cannot_pull_is_the_reason_in_the_log() {
    let mut purser = Purser::new("[tools.box]\n$TOOL\n[agents.a]\ntools = ['box']");
    purser.write("purser.toml", &purser.read("purser.toml").replace("/purser'", "/missing'"));
    purser.up();
    let record = purser.logged("the node cannot pull the image");
    assert_says(&record.to_string(), &["box", "/missing", "not found"]);
}

#[test]
#[ignore = "needs the cluster of tests/kubernetes/run"]
fn an_unschedulable_pod_is_the_reason_in_the_log_and_goes_with_its_run() {
    let mut purser = Purser::new("[tools.box]\n$TOOL\n[agents.a]\ntools = ['box']");
    purser.write("purser.toml", &(purser.read("purser.toml") + "storage_class = 'missing'"));
    purser.up();
    assert_says(&purser.logged("its pod cannot be scheduled").to_string(), &["box", "unbound"]);
    purser.down(Signal::TERM);
    assert!(purser.namespace().pods().is_empty());
}

#[test]
#[ignore = "needs the cluster of tests/kubernetes/run"]
fn a_program_past_its_memory_or_its_disk_is_replaced_and_the_log_says_why() {
    let purser = with_tool("$TOOL\nmemory = '100MiB'\ndisk = '16MiB'");
    let hog = json!({ "text": "x".repeat(1000), "times": 1_000_000 });
    purser.call("a", "box_print", hog).fails(1, &[]);
    purser.logged("ran out of memory");

    purser.sh("a", "box", "head -c 99000000 /dev/zero >/tmp/filler").ok();
    assert_says(&purser.logged("its pod was evicted").to_string(), &["box", "ephemeral"]);
    assert_eq!(purser.sh("a", "box", "ls /tmp").ok(), "");
}

#[test]
#[ignore = "needs the cluster of tests/kubernetes/run"]
fn a_drained_node_lets_a_native_tool_hand_its_rotation_back() {
    let purser = Purser::start(
        "[tools.box]
        $NATIVE_TOOL
        secrets.LOGIN.mode = 'rotating'
        arguments.secrets.LOGIN = 'rotating'
        [agents.a]
        tools = ['box']
        bind.LOGIN = 'login'",
        &[("login", "token-0")],
    );
    let endless = purser.sh("a", "box", "touch /shared/in; sleep 600");
    purser.wait_for_file("shared/in");
    purser.call("a", "box_rotate", json!({ "name": "LOGIN" })).ok();
    let pod = purser.namespace().pod();
    let namespace = pod["metadata"]["namespace"].as_str().unwrap();
    let path = format!("/api/v1/namespaces/{namespace}/pods/{}/eviction", name(&pod));
    let eviction = json!({ "apiVersion": "policy/v1", "kind": "Eviction", "metadata": { "name": name(&pod) } });
    let evict = purser.namespace().kubectl(&["create", "--raw", &path, "--filename", "-"]);
    evict.input(&eviction.to_string()).ok();

    endless.fails(1, &["evicted"]);
    assert_eq!(purser.call("a", "box_secret", json!({ "name": "LOGIN" })).ok(), "token-1");
}

#[test]
#[ignore = "needs the cluster of tests/kubernetes/run"]
fn a_pod_that_is_deleted_by_force_is_dead_before_its_successor_starts() {
    let purser = with_tool("$TOOL");
    let (container, pod) = (purser.running("box").process(), purser.namespace().pod());
    purser.namespace().kubectl(&["delete", "pod", name(&pod), "--force"]).ok();
    wait_until("a successor", || !purser.namespace().pods().is_empty());
    assert!(!container.is_alive());
    assert_eq!(purser.running("box").restarts, 1);
}

#[test]
#[ignore = "needs the cluster of tests/kubernetes/run"]
fn a_proxy_exits_when_its_provider_falls_silent_and_the_next_provider_deletes_its_pod() {
    let mut purser = with_tool("$TOOL");
    let (container, old) = (purser.running("box").process(), purser.namespace().pod());
    purser.daemon().process().signal(Signal::STOP);
    wait_until("the proxy to exit", || !container.is_alive());
    purser.down(Signal::KILL);
    assert_eq!(purser.namespace().pods().len(), 1);
    purser.up();
    assert_ne!(name(&purser.namespace().pod()), name(&old));
    purser.down(Signal::TERM);
    wait_until("no pod to be left", || purser.namespace().pods().is_empty());
}
