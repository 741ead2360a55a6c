//! Where images come from, with whose login, and when they change.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixListener;
use std::process::Command;
use std::{fs, thread};

use serde_json::{Value, json};

use crate::declared::{declaring, template};
use crate::harness::{
    Purser, Registry, Running, Signal, as_windows_saves, assert_says, fixture, install_script,
};

/// [`Registry::LOGIN`] in base64.
const AUTH: &str = "bWU6czNjcjN0OnB3";
const PASSWORD: &str = "s3cr3t:pw";

/// The agent `word` answers with the name of the fixture that its image was made from.
fn start(image: &str) -> Purser {
    Purser::start(&format!("[agents.word]\nimage = '{image}'"), &[])
}

fn word(purser: &Purser) -> Running {
    purser.send("word", "?")
}

fn pull(purser: &Purser) -> Running {
    purser.run(&["image", "pull"])
}

fn docker_config(purser: &Purser, config: impl ToString) {
    fs::create_dir_all(purser.path("docker")).unwrap();
    purser.write("docker/config.json", &config.to_string());
}

fn credential_program(purser: &Purser, name: &str, script: &str) {
    install_script(&purser.path(&format!("bin/docker-credential-{name}")), script);
}

fn listed(purser: &Purser) -> Vec<Value> {
    serde_json::from_value(purser.run(&["image", "ls", "--json"]).json()).unwrap()
}

fn layers(purser: &Purser) -> usize {
    fs::read_dir(purser.path(".purser/images/layers")).unwrap().count()
}

#[test]
fn a_tag_moves_only_at_a_pull_and_a_prune_spares_what_runs_or_is_configured() {
    let registry = Registry::start();
    let image = format!("{}/word", registry.address);
    let first = registry.push_as("one", "word");
    let mut purser = start(&image);
    assert_eq!(word(&purser).ok(), "one");
    assert_says(&pull(&purser).ok(), &[&image, "is up to date"]);

    let second = registry.push_as("two", "word");
    purser.down(Signal::TERM);
    purser.up();
    assert_eq!(word(&purser).ok(), "one");
    let [row] = &listed(&purser)[..] else { panic!("one image is listed") };
    assert_eq!(
        (&row["name"], &row["digest"]),
        (&json!(format!("{image}:latest")), &first["digest"])
    );
    assert_eq!((&row["used_by"], &row["running"]), (&json!(["word"]), &json!(true)));
    assert!(row["bytes"].as_u64().unwrap() > fs::metadata("/bin/busybox").unwrap().len());

    purser.run(&["image", "pull", "wrod"]).fails(2, &["\"wrod\" is no image of the config"]);
    assert_says(&purser.run(&["image", "pull", "word"]).ok(), &["is now", "`purser restart` word"]);
    assert_eq!(listed(&purser)[0]["digest"], second["digest"]);
    purser.run(&["image", "prune"]).ok();
    assert_eq!((word(&purser).ok().as_str(), layers(&purser)), ("one", 2));

    drop(registry);
    pull(&purser).fails(1, &["cannot reach", "stay as they were"]);
    purser.run(&["stop", "word"]).ok();
    assert_says(&purser.run(&["image", "prune"]).ok(), &["freed", "MiB"]);
    assert_eq!((word(&purser).ok().as_str(), layers(&purser)), ("two", 1));

    purser.reload("");
    assert_says(&purser.run(&["image", "prune"]).ok(), &[&format!("deleted {image}:latest")]);
    assert_eq!((listed(&purser), layers(&purser)), (vec![], 0));
}

#[test]
fn a_private_image_is_pulled_with_the_login_in_dockers_config_and_each_lack_is_named() {
    let registry = Registry::private();
    let address = &registry.address;
    registry.push("one");
    let mut purser = start(&format!("{address}/one"));
    word(&purser).fails(1, &["refuses anonymous access", &format!("`docker login {address}`")]);

    docker_config(&purser, json!({ "auths": { address: { "username": "me", "password": "no" } } }));
    pull(&purser).fails(1, &["refuses the login"]);
    docker_config(&purser, json!({ "auths": { address: PASSWORD } }));
    let error = pull(&purser).fails(1, &["config.json", "at line 1"]);
    assert!(!error.contains(PASSWORD), "{error}");

    let login = json!({ "auths": { format!("http://{address}/v2/"): { "auth": AUTH } } });
    docker_config(&purser, as_windows_saves(&format!("{login:#}\n")));
    assert_eq!(word(&purser).ok(), "one");
    let log = purser.down(Signal::TERM);
    assert!(!log.contains(PASSWORD) && !log.contains(AUTH), "{log}");
}

#[test]
fn a_login_that_podmans_tools_stored_is_used_even_if_dockers_config_is_broken() {
    let registry = Registry::private();
    registry.push("one");
    let purser = start(&format!("{}/one", registry.address));
    docker_config(&purser, "{");
    let mut login = Command::new("skopeo");
    login.args(["login", "--tls-verify=false", "-u", "me", "-p", PASSWORD, "--authfile"]);
    login.arg(purser.path("auth.json")).arg(format!("{}/one", registry.address));
    Running::spawn(login).ok();
    assert_eq!(word(&purser).ok(), "one");
}

#[test]
fn unused_images_are_collected_past_the_size_but_no_needed_earlier_or_imported_one() {
    let registry = Registry::start();
    let address = &registry.address;
    let entry = |name: &str, image: String| format!("[agents.{name}]\nimage = '{image}'\n");
    let kept = entry("word", format!("{address}/word"));
    let folder = tempfile::tempdir().unwrap();
    let imported = format!("docker-archive:{}", folder.path().join("one.tar").display());
    // In Docker's format, each is another image that shares its layer with a version of `word`.
    let [_, gone] = [("one", imported.clone()), ("two", format!("docker://{address}/gone"))].map(
        |(image, to)| {
            let mut skopeo = Command::new("skopeo");
            skopeo.args([
                "copy",
                "--format=v2s2",
                "--dest-tls-verify=false",
                "--digestfile=digest",
            ]);
            skopeo
                .arg(format!("oci:{}", fixture("images").join(image).display()))
                .arg(to)
                .current_dir(&folder);
            Running::spawn(skopeo).ok();
            json!({ "digest": fs::read_to_string(folder.path().join("digest")).unwrap() })
        },
    );
    let others = entry("gone", format!("{address}/gone")) + &entry("local", imported.clone());
    let purser = Purser::start(&format!("{kept}{others}"), &[]);
    let is_stored = |image: &Value| {
        let digest = image["digest"].as_str().unwrap().trim_start_matches("sha256:");
        purser.path(".purser/images/blobs").join(digest).exists()
    };
    let versions = ["two", "one"].map(|version| {
        let pushed = registry.push_as(version, "word");
        pull(&purser).ok();
        pushed
    });
    assert!(is_stored(&gone));

    purser.reload(&format!("[images]\nkeep_unused = '0'\n{kept}"));
    assert_eq!(purser.logged("of unused images")["images"], format!("{address}/gone:latest"));
    assert!(!is_stored(&gone) && versions.iter().all(is_stored));
    assert!(listed(&purser).iter().any(|image| image["name"] == imported));
    drop(registry);
    assert_eq!((word(&purser).ok().as_str(), layers(&purser)), ("one", 2));
}

#[test]
fn a_credential_program_is_asked_for_the_registrys_login() {
    let registry = Registry::private();
    let address = &registry.address;
    registry.push("one");
    let purser = start(&format!("{address}/one"));
    let answer = json!({ "ServerURL": address, "Username": "me", "Secret": PASSWORD });
    let keeper = format!(r#"[ "$1 $(cat)" = "get {address}" ] && echo '{answer}'"#);
    credential_program(&purser, "keeper", &keeper);
    credential_program(&purser, "empty", "echo credentials not found in native keychain; exit 1");
    credential_program(&purser, "broken", &format!("echo '{PASSWORD}'; exit 3"));

    for (store, cause) in [
        ("empty", "run `docker login"),
        ("broken", "exit status: 3"),
        ("absent", "\"docker-credential-absent\", which cannot be run"),
    ] {
        docker_config(&purser, json!({ "credsStore": store, "auths": { address: {} } }));
        assert!(!pull(&purser).fails(1, &[cause]).contains(PASSWORD));
    }
    docker_config(&purser, json!({ "credsStore": "keeper" }));
    assert_eq!(word(&purser).ok(), "one");
    docker_config(&purser, json!({ "credsStore": "broken", "credHelpers": { address: "keeper" } }));
    assert_says(&pull(&purser).ok(), &["is up to date"]);
}

#[test]
fn an_image_that_an_agent_declares_gets_none_of_the_operators_logins() {
    let registry = Registry::private();
    let declared = template(&registry.push("two"), json!({}));
    registry.push("one");
    let listed = format!("[agents.word]\nimage = '{}/one'", registry.address);
    let purser = Purser::start(&declaring(&[&declared], &listed), &[]);
    docker_config(&purser, json!({ "auths": { &registry.address: { "auth": AUTH } } }));

    assert_eq!(word(&purser).ok(), "one");
    purser.send("coder", "ask list").fails(1, &["refuses anonymous access", "an agent declares"]);
    assert_eq!(layers(&purser), 1);
}

/// Runs `command` while the test's `DOCKER_HOST` answers one request as an engine does: with the
/// archive of a fixture, or with "no such image". Returns the request's first line too.
fn with_engine<T>(
    purser: &Purser,
    image: Option<&str>,
    command: impl FnOnce() -> T,
) -> (T, String) {
    let (status, body) = image.map_or((404, br#"{"message":"no such image"}"#.to_vec()), |image| {
        let archive = purser.path(&format!("{image}.tar"));
        let mut skopeo = Command::new("skopeo");
        skopeo.arg("copy").arg(format!("oci:{}", fixture("images").join(image).display()));
        skopeo.arg(format!("docker-archive:{}:word:latest", archive.display()));
        Running::spawn(skopeo).ok();
        (200, fs::read(archive).unwrap())
    });
    let listener = UnixListener::bind(purser.path("docker.sock")).unwrap();
    let engine = thread::spawn(move || {
        let (mut socket, _) = listener.accept().unwrap();
        let lines = BufReader::new(&socket).lines().map(Result::unwrap);
        let mut head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
        write!(socket, "HTTP/1.1 {status} \r\nTransfer-Encoding: chunked\r\n\r\n").unwrap();
        let size = format!("{:x}\r\n", body.len());
        socket.write_all(&[size.as_bytes(), &body, b"\r\n0\r\n\r\n"].concat()).ok();
        head.swap_remove(0)
    });
    let result = command();
    fs::remove_file(purser.path("docker.sock")).unwrap();
    (result, engine.join().unwrap())
}

#[test]
fn an_image_of_the_docker_engine_is_copied_once_and_again_at_a_pull() {
    let purser = start("docker-daemon:acme/word");
    word(&purser).fails(1, &["cannot reach the Docker engine", "docker.sock", "DOCKER_HOST"]);
    with_engine(&purser, None, || word(&purser).fails(1, &["engine has no such image"]));
    let (answer, request) = with_engine(&purser, Some("one"), || word(&purser).ok());
    assert_eq!(answer, "one");
    assert_eq!(request, "GET /images/get?names=acme%2Fword%3Alatest HTTP/1.1");

    purser.run(&["restart", "word"]).ok();
    assert_eq!(word(&purser).ok(), "one");
    with_engine(&purser, Some("two"), || pull(&purser).ok());
    purser.run(&["restart", "word"]).ok();
    assert_eq!(word(&purser).ok(), "two");
    assert_says(&purser.run(&["image", "ls"]).ok(), &["docker-daemon:acme/word", "word"]);
}
