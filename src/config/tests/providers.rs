use purser_daemon::config::Placement;

use super::refused::refuses;
use super::*;

const REMOTE: &str = "[providers.lab]\nurl = 'wss://lab.example'\ntoken_key = 'lab'\n";

#[test]
fn an_agent_takes_its_templates_provider_unless_it_names_another() {
    let saved = Saved::new(&format!(
        "{REMOTE}[templates.far]\nimage = 'alpine'\nprovider = 'lab'\n\
         [agents]\na.template = 'far'\nb = {{ template = 'far', provider = 'embedded' }}"
    ));
    let config = saved.load().unwrap();
    let place = |agent: &str| config.agents[agent].container.as_ref().unwrap().placement.clone();
    assert_eq!(place("a"), Placement::Remote(config.providers[0].clone()));
    assert_eq!(place("b"), Placement::Embedded);
}

#[test]
fn what_a_remote_provider_cannot_open_is_refused_with_the_remedy() {
    refuses(
        &format!("{REMOTE}[tools.t]\ncommand = ['x']\n"),
        &[
            ("image = 'alpine'\nprovider = 'lap'", "did you mean `lab`"),
            ("provider = 'lab'\nimage = 'rootfs:./root'", "`oci:` or an archive"),
            (
                "provider = 'lab'\nimage = 'host'\nvolumes = ['a:/a', './b:/b']",
                "use a named volume",
            ),
        ],
    );
}

#[test]
fn plain_text_off_loopback_is_refused_on_both_sides() {
    refuses("[providers.lab]\ntoken_key = 'lab'\n", &[("url = 'ws://192.0.2.1'", "use wss://")]);
    refuses(
        "[provider]\ntokens.a = 'a.token'\n",
        &[("listen = '0.0.0.0:1'\ntls = false", "listen on loopback")],
    );
}

#[test]
fn a_provider_table_that_is_half_given_is_refused() {
    refuses("", &[("[provider]", "add tokens"), ("[providers.lab]", "needs a `url`")]);
    refuses(
        "[provider]\ntokens.a = 'a.token'\n",
        &[("cert_file = 'c.pem'", "go together"), ("runtime = 'docker'", "embedded, kubernetes")],
    );
}

#[test]
#[cfg(not(feature = "kubernetes"))]
fn a_build_without_kubernetes_names_the_one_that_has_it() {
    refuses("[provider]\n", &[("runtime = 'kubernetes'", "--features kubernetes")]);
}

#[test]
#[cfg(feature = "kubernetes")]
fn the_kubernetes_runtime_needs_no_tokens_and_checks_its_own_keys() {
    let base = concat!(env!("CARGO_MANIFEST_DIR"), "/deploy/kubernetes/purser.toml");
    let base = crate::config::load(base.as_ref()).unwrap();
    assert!(base.provider.is_none() && base.runtime != crate::config::RuntimeConfig::Embedded);
    refuses(
        "[provider]\nruntime = 'kubernetes'\n",
        &[("kubernetes.name = 'a'", "go together"), ("kubernetes.name = 'A_'", "lower-case")],
    );
}

#[test]
#[cfg(feature = "kubernetes")]
fn what_kubernetes_would_refuse_is_a_problem_unless_the_entry_is_placed_elsewhere() {
    let problems = |keys: &str| {
        let far = "[providers.far]\nurl = 'wss://far'\ntoken_key = 'far'";
        Saved::new(&format!("provider.runtime = 'kubernetes'\n{far}\n{keys}")).problems()
    };
    let lending = "type = 'transient'\nmounts = [{ agent = '/workspace', tool = '/data' }]";
    for (keys, cause) in [
        ("[tools.t]\npackage = 'npm:a'".to_owned(), "must be in a registry"),
        ("[agents.a]\nimage = 'oci:gone'".to_owned(), "must be in a registry"),
        (format!("{TOOL}volumes = ['data:/a', '/usr:/b']"), "cannot mount a host path"),
        (format!("{AGENT}pids = 100"), "podPidsLimit"),
        (format!("{TOOL}{lending}"), "privileged pod"),
    ] {
        let found = problems(&keys);
        assert!(matches!(&found[..], [one] if one.contains(cause)), "{keys}: {found:?}");
    }
    assert_eq!(problems(&format!("{TOOL}provider = 'far'\npids = 100\n{lending}")), [""; 0]);
}

#[test]
fn a_kubernetes_table_beside_the_embedded_runtime_is_refused() {
    refuses("[provider]\ntokens.a = 'a'\n", &[("kubernetes.storage_class = 'x'", "add runtime")]);
}

#[test]
fn a_token_in_a_url_is_not_repeated_in_the_error() {
    let saved = Saved::new("[providers.lab]\ntoken_key = 'lab'\nurl = 'wss://me:hunter2@lab'");
    let error = saved.load().unwrap_err().to_string();
    assert!(error.contains("token_key") && !error.contains("hunter2"), "{error}");
}
