//! Searches for the real value wherever a container or a provider could have it.

use std::fs::File;
use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::os::unix::fs::FileExt;
use std::sync::{Arc, Mutex};
use std::thread;

use serde_json::json;

use super::{KEY, World, agent};
use crate::declared::{declaring, template};
use crate::harness::{Process, Purser, Registry, assert_says, portable_tool, token};

/// The part of the value that no placeholder shares.
const SECRET_PART: &str = "R3alValu3";

fn has(bytes: &[u8], text: &str) -> bool {
    memchr::memmem::find(bytes, text.as_bytes()).is_some()
}

/// Whether the text is in the writable memory of the process or its descendants. That includes
/// their environments.
fn is_in_memory(root: Process, text: &str) -> bool {
    root.descendants().into_iter().chain([root]).any(|process| {
        let Ok(memory) = File::open(process.path("mem")) else { return false };
        process.file("maps").lines().filter(|line| line.contains(" rw")).any(|line| {
            let (start, end) = line.split(' ').next().unwrap().split_once('-').unwrap();
            let [start, end] = [start, end].map(|it| u64::from_str_radix(it, 16).unwrap());
            let mut bytes = vec![0; (end - start) as usize];
            memory.read_exact_at(&mut bytes, start).is_ok() && has(&bytes, text)
        })
    })
}

#[test]
fn the_value_is_in_no_environment_file_memory_response_or_log_of_the_container() {
    let world = World::with_secret("file = '/run/key/file', hosts = ['localhost:@h2']");
    let placeholder = world.sh("echo $KEY");
    let _work = world.run(
        "answers=$(get -i https://localhost:@h2/echo; get https://localhost:@h2)
        { echo \"$answers\"; env; cat /run/key/*; } >/shared/all
        grep -rs sk-test- /etc /run /tmp /home /root /workspace /dev/shm >>/shared/all
        mv /shared/all /shared/seen; sleep 600",
    );
    world.purser.wait_for_file("shared/seen");
    let seen = world.purser.read("shared/seen");
    assert_says(&seen, &["right", &format!("/run/key/file:{placeholder}")]);
    assert!(!seen.contains(SECRET_PART), "{seen}");
    let container = world.purser.agent("a").process();
    assert!(is_in_memory(container, &placeholder) && !is_in_memory(container, SECRET_PART));
    assert!(!json!(world.purser.journal()).to_string().contains(SECRET_PART));
}

#[test]
#[cfg(feature = "kubernetes")]
#[ignore = "needs the cluster of tests/kubernetes/run"]
fn a_pod_uses_a_key_over_tls_that_is_in_no_kubernetes_object_and_not_in_the_pod() {
    let secret = agent("a", "file = '/run/key', hosts = ['localhost:@h2']");
    let world =
        World::new(&[]).start(&format!("{secret}user = 'app'\nnetwork = ['localhost:@h1']"));
    assert_eq!(world.sh("get https://localhost:@h2"), "right");
    // This host is not brokered, so the pod itself must trust the daemon's extra authority.
    assert_eq!(world.sh("get https://localhost:@h1"), "wrong");

    let placeholder = world.sh("cat /run/key");
    let _work = world.run("get -i https://localhost:@h2/echo >&2; touch /shared/used; sleep 600");
    world.purser.wait_for_file("shared/used");
    let container = world.purser.agent("a").process();
    assert!(is_in_memory(container, &placeholder) && !is_in_memory(container, SECRET_PART));

    // etcd has every version of every object. The kubelet has the pod's volumes and its logs.
    let pod = world.purser.namespace().pod();
    let uid = pod["metadata"]["uid"].as_str().unwrap();
    let files_with = |text: &str| {
        let mut grep = std::process::Command::new("grep");
        grep.args(["-rlsF", text, "/var/lib/etcd", "/var/log/pods"]);
        grep.arg(format!("/var/lib/kubelet/pods/{uid}"));
        String::from_utf8(grep.output().unwrap().stdout).unwrap()
    };
    assert_says(&files_with(uid), &["/var/lib/etcd"]);
    assert_says(&files_with(&placeholder), &["/var/lib/kubelet"]);
    assert_eq!(files_with(SECRET_PART), "");
}

#[test]
fn a_placeholder_is_good_only_from_its_own_container() {
    let hosts = "hosts = ['localhost:@h1']";
    let world = World::new(&[]).start(&(agent("a", hosts) + &agent("b", hosts)));
    let others = world.purser.send("b", "echo $KEY").ok();
    assert_eq!(world.sh(&format!("KEY={others}; get https://localhost:@h1")), "wrong");
}

#[test]
fn a_native_agent_cannot_get_the_value_by_declaring_a_tool_that_takes_its_secret() {
    let registry = Registry::start();
    let takes = json!({ "arguments": { "secrets": { "KEY": "fixed" } } });
    let keys = "bind.KEY = 'key'\nsecrets.KEY.hosts = ['api.test']";
    let config = declaring(&[&template(&registry.push("toolbox"), takes)], keys);
    let purser = Purser::start(&config, &[("key", KEY)]);
    purser.send("coder", "hello").ok();
    let tool = purser.ps().tools.remove(0).name;
    let given = purser.send("coder", &format!(r#"ask {tool}_secret {{"name":"KEY"}}"#)).ok();
    assert!(given.contains("sk-test-") && !given.contains(SECRET_PART), "{given}");
}

/// Relays connections to `address`. Returns its own address, and the bytes that have come from the
/// daemon's side with WebSocket's masking undone.
fn tap(address: String) -> (String, Arc<Mutex<Vec<u8>>>) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let (own, seen) =
        (listener.local_addr().unwrap().to_string(), Arc::<Mutex<Vec<u8>>>::default());
    let record = seen.clone();
    thread::spawn(move || {
        for near in listener.incoming().flatten() {
            let (far, record) = (TcpStream::connect(&address).unwrap(), record.clone());
            let (mut back, mut to_daemon) = (far.try_clone().unwrap(), near.try_clone().unwrap());
            thread::spawn(move || std::io::copy(&mut back, &mut to_daemon));
            thread::spawn(move || {
                relay_frames(&near, &far, &record);
                far.shutdown(std::net::Shutdown::Both)
            });
        }
    });
    (own, seen)
}

fn relay_frames(mut from: &TcpStream, mut to: &TcpStream, record: &Mutex<Vec<u8>>) -> Option<()> {
    let mut pass = |length: usize| {
        let mut bytes = vec![0; length];
        from.read_exact(&mut bytes).and_then(|()| to.write_all(&bytes)).ok().map(|()| bytes)
    };
    let mut handshake = Vec::new();
    while !handshake.ends_with(b"\r\n\r\n") {
        handshake.extend(pass(1)?);
    }
    let number = |bytes: Vec<u8>| bytes.iter().fold(0, |sum, byte| sum << 8 | usize::from(*byte));
    loop {
        let length = match pass(2)?[1] & 0x7f {
            126 => number(pass(2)?),
            127 => number(pass(8)?),
            short => short.into(),
        };
        let (mask, payload) = (pass(4)?, pass(length)?);
        record.lock().unwrap().extend(payload.iter().zip(mask.iter().cycle()).map(|(a, b)| a ^ b));
    }
}

#[test]
fn a_remote_provider_has_the_value_neither_in_its_traffic_nor_in_its_memory() {
    let mut provider = Purser::provider("listen = '127.0.0.1:0'\ntls = false");
    let (address, traffic) = tap(provider.provide().trim_start_matches("ws://").to_owned());
    let config = format!(
        "{}[tools.t]\n{}\nprovider = 'far'
        secrets.KEY = {{ env = 'KEY', hosts = ['host.docker.internal:@plain'] }}
        [agents.a]\ntools = ['t']\nbind.KEY = 'key'",
        provider.table(&format!("ws://{address}")),
        portable_tool(),
    );
    let world = World::new(&[]);
    world.purser.configure(&world.fill(&config));
    world.purser.vault_set("far", &token("one"));
    let world = world.start(&config);
    let get = r#"echo $KEY; wget -qO- --header "Authorization: $KEY" http://host.docker.internal:@plain/echo"#;
    let answer = world.purser.sh("a", "t", &world.fill(get)).ok();
    let placeholder = answer.lines().next().unwrap();
    assert_eq!(answer.trim(), format!("{placeholder}\n{placeholder}"));
    assert_eq!(world.last_request()["headers"]["authorization"], KEY);

    let traffic = traffic.lock().unwrap().clone();
    assert!(has(&traffic, &format!("x-echo: {placeholder}")) && !has(&traffic, SECRET_PART));
    assert!(!is_in_memory(provider.daemon().process(), SECRET_PART));
    assert!(is_in_memory(world.purser.daemon().process(), SECRET_PART));
}
