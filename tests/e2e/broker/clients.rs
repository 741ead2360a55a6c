//! Programs that nobody has told about the broker's authority.

use super::{KEY, World, agent};
use crate::harness::{assert_says, fixture};

const HOSTS: &str = "hosts = ['localhost:@h2']";
const CLIENTS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/clients");

const CURL: &str = "get $URL";
const GIT: &str = "git ls-remote https://me:$KEY@localhost:@h2/repo refs/heads/* | cut -d/ -f3";
const NODE: &str = "node -e 'const { URL: url, KEY } = process.env;
    fetch(url, { headers: { authorization: `Bearer ${KEY}` } }).then((it) => it.text()).then(console.log)'";
const URLLIB: &str = r#"python3 -c 'import os, urllib.request as it
print(it.urlopen(it.Request(os.environ["URL"], headers={"Authorization": "Bearer " + os.environ["KEY"]})).read().decode())'"#;

#[track_caller]
fn each_gets_the_value_in(world: &World, clients: &[&str]) {
    for client in clients {
        let answer = world.sh(&format!("export URL=https://localhost:@h2\n{client}"));
        assert_eq!(answer, "right", "{client}");
    }
}

#[test]
fn curl_git_node_and_python_work_on_the_host_image() {
    each_gets_the_value_in(&World::with_secret(HOSTS), &[CURL, GIT, NODE, URLLIB]);
}

/// An agent of one of the images of `tests/fixtures/install clients`, or of `host`.
fn on(image: &str) -> World {
    let tools = fixture("clients");
    let image = match image {
        "host" => image.to_owned(),
        _ => format!("rootfs:{}", fixture(image).join("root").display()),
    };
    let keys = format!(
        "image = '{image}'\ncommand = ['sh']\nstart_timeout = '2m'
        env.JAVA_HOME = '/tools/conda/lib/jvm'
        volumes = ['{}:/tools:ro', '{CLIENTS}:/clients:ro']",
        tools.display()
    );
    World::new(&[]).start(&agent("a", HOSTS).replace("$AGENT", &keys))
}

const PYTHON: &str = "/tools/conda/bin/python3.13 /clients/get.py";

#[test]
#[ignore = "it needs Go, a JDK, Python 3.13 and a Debian root; run tests/broker"]
fn python_3_13_go_and_java_work_on_the_host_image_and_on_debian() {
    let libraries = ["urllib", "requests", "httpx"].map(|name| format!("{PYTHON} {name}"));
    let java = "$JAVA_HOME/bin/java /clients/Get.java";
    for image in ["host", "debian"] {
        let world = on(image);
        each_gets_the_value_in(&world, &[CURL, GIT, NODE, URLLIB, "/tools/get", java]);
        each_gets_the_value_in(&world, &libraries.each_ref().map(String::as_str));
    }
}

#[test]
#[ignore = "it needs Go; run tests/broker"]
fn a_static_program_works_on_an_image_that_is_laid_out_as_alpine_is() {
    each_gets_the_value_in(&on("alpine"), &["/tools/get"]);
}

#[test]
#[ignore = "it needs boto3; run tests/broker"]
fn boto3_signs_with_placeholders_and_the_server_gets_a_signature_by_the_real_key() {
    let world = on("host");
    let secrets = "
        secrets.ID = { env = 'AWS_ACCESS_KEY_ID', hosts = ['localhost:@h1'] }
        secrets.SECRET = { env = 'AWS_SECRET_ACCESS_KEY', hosts = ['localhost:@h1'] }
        secrets.SESSION = { env = 'AWS_SESSION_TOKEN', hosts = ['localhost:@h1'] }
        bind.ID = 'id'\nbind.SECRET = 'key'\nbind.SESSION = 'session'";
    world.purser.vault_set("id", "ASIAIOSFODNN7EXAMPLE");
    world.purser.vault_set("session", "the/session+token==");
    world.purser.write("purser.toml", &(world.purser.read("purser.toml") + &world.fill(secrets)));
    world.purser.run(&["reload"]).ok();

    let statuses = world.sh(&format!("URL=https://localhost:@h1 {PYTHON} boto3"));
    assert_eq!(statuses, "200 200 200");
    let headers = &world.last_request()["headers"];
    assert_eq!(headers["x-amz-security-token"], "the/session+token==");
    assert_says(&headers["authorization"].to_string(), &["Credential=ASIAIOSFODNN7EXAMPLE/"]);
    assert!(!world.sh("env").contains(KEY));
}
