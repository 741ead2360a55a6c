//! Which certificate authorities a container's programs trust.

use std::fs;

use crate::harness::{Internet, Purser, Signal, Website, fixture};

const BUNDLE: &str = "/etc/ssl/certs/ca-certificates.crt";
const PUBLIC_ROOTS: &str = "/usr/share/ca-certificates/mozilla";

/// Prints the name of each client that gets the page. `bare` has none of the variables.
const CLIENTS: &str = r#"
url=https://public.test/page
try() { name=$1; shift; "$@" >/dev/null && echo $name; }
echo $(
    try curl curl -sS $url
    try bare env -i curl -sS $url
    try git git ls-remote https://public.test/repository
    try node node -e "fetch('$url')"
    try python python3 -c "import httpx, requests, urllib.request
for get in httpx.get, requests.get, urllib.request.urlopen: get('$url')"
)"#;

const ALL: &str = "curl bare git node python";

fn agent(name: &str, volume: &str, keys: &str) -> String {
    let python = fixture("network").join("python");
    format!(
        "[agents.{name}]\nimage = 'host'\ncommand = ['sh']\nenv.PYTHONPATH = '/python'
        volumes = ['{}:/python:ro', '{volume}']\n{keys}\n",
        python.display()
    )
}

/// Starts the daemon with these variables, and with none of the machine's own authorities in others.
fn up(purser: &mut Purser, variables: &[(&str, &str)]) {
    let unset = ["SSL_CERT_FILE", "NODE_EXTRA_CA_CERTS", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"];
    purser.up_with(&[&unset.map(|name| (name, ""))[..], variables].concat());
}

fn public_roots() -> String {
    fs::read_dir(PUBLIC_ROOTS)
        .unwrap()
        .map(|it| fs::read_to_string(it.unwrap().path()).unwrap())
        .collect()
}

#[test]
fn an_authority_in_the_hosts_store_is_trusted_and_without_one_a_container_is_left_as_it_is() {
    let internet = Internet::enter();
    let website = Website::start(&internet);
    let mut purser = Purser::new(&agent("a", "./shared:/shared", ""));
    internet.cover(BUNDLE, &public_roots());
    up(&mut purser, &[]);
    let traces = "env | grep -E 'CERT|_CA'; ls /etc /dev/shm | grep trust; curl -s https://public.test; echo $?";
    assert_eq!(purser.send("a", traces).ok(), "60", "curl does not know the issuer");

    purser.down(Signal::TERM);
    internet.cover(
        BUNDLE,
        &(public_roots() + &fs::read_to_string(website.authority("company")).unwrap()),
    );
    up(&mut purser, &[]);
    assert_eq!(purser.send("a", CLIENTS).ok(), ALL);
}

#[test]
fn the_daemons_variable_is_trusted_by_any_user_and_beside_the_entrys_own_files() {
    let internet = Internet::enter();
    let website = Website::start(&internet);
    let own = ["SSL_CERT_FILE", "NODE_EXTRA_CA_CERTS", "REQUESTS_CA_BUNDLE", "GIT_SSL_CAINFO"];
    let own: String = own.map(|name| format!("env.{name} = '{BUNDLE}'\n")).concat();
    let mut purser = Purser::new(
        &(agent("user", "./shared:/shared", "user = '1000'")
            + &agent("own", &format!("./own.pem:{BUNDLE}"), &own)),
    );
    let stranger = fs::read_to_string(website.authority("stranger")).unwrap();
    purser.write("own.pem", &stranger);
    up(&mut purser, &[("NODE_EXTRA_CA_CERTS", website.authority("company").to_str().unwrap())]);

    assert_eq!(purser.send("user", CLIENTS).ok(), ALL);
    assert_eq!(purser.send("own", CLIENTS).ok(), ALL.replace("bare ", ""));
    assert!(purser.send("own", "cat $SSL_CERT_FILE").ok().starts_with(&stranger));
    assert_eq!(purser.read("own.pem"), stranger, "a volume is not changed");
}

#[test]
fn an_image_with_no_bundle_gets_the_public_roots_too_even_if_its_etc_is_read_only() {
    let internet = Internet::enter();
    let website = Website::start(&internet);
    let mut purser = Purser::new(&format!(
        "[agents.a]\nimage = 'oci:{}'\ncommand = ['sh']\nvolumes = ['./shared:/etc:ro']",
        fixture("images").join("toolbox").display()
    ));
    let authority = website.authority("company");
    up(&mut purser, &[("SSL_CERT_FILE", authority.to_str().unwrap())]);
    let trusted = purser.send("a", "cat $REQUESTS_CA_BUNDLE").ok();
    assert!(trusted.contains(fs::read_to_string(authority).unwrap().trim()));
    assert!(trusted.matches("BEGIN").count() > 100);
}

#[test]
#[ignore = "it needs a JDK: apt install default-jdk-headless; tests/run --test e2e -- --ignored trust::"]
fn java_trusts_the_authority_besides_those_of_its_own_keystore() {
    let internet = Internet::enter();
    let website = Website::start(&internet);
    let mut purser = Purser::new(&agent("a", "./shared:/shared", ""));
    purser.write(
        "shared/Get.java",
        r#"class Get { public static void main(String[] url) throws Exception {
            new java.net.URL(url[0]).openStream().transferTo(System.out);
        } }"#,
    );
    up(&mut purser, &[("SSL_CERT_FILE", website.authority("company").to_str().unwrap())]);
    let script = "java /shared/Get.java https://public.test/page
        count() { keytool -list -storepass changeit \"$@\" | grep -c trustedCertEntry; }
        echo $(($(count -keystore ${JAVA_TOOL_OPTIONS#*=}) > $(count -cacerts)))";
    assert_eq!(purser.send("a", script).ok(), "hello\n1");
}
