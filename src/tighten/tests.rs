use purser_daemon::api::Place::*;

use super::*;

const START: &str = "[tools.t]\npackage = 'npm:t'\n";

fn host(host: &str) -> Observation {
    Observation::Host(host.into())
}

fn request(host: &str, place: Place) -> Observation {
    Observation::Request { secret: "K".into(), host: host.into(), place }
}

/// The tool's keys afterwards, and the notes. A second run must change nothing.
fn tighten(keys: &str, observations: &[Observation], watch: bool) -> (String, String) {
    let observations = [&[Observation::Worked], observations].concat();
    let observed = [Observed { owner: "tools.t".into(), since: 0, observations }];
    let propose = |text: &str| {
        let loaded = crate::config::load_text(&std::env::temp_dir().join("purser.toml"), text);
        Proposal::new(EntryKind::Tool, &loaded.unwrap().daemon.tools[0].container, &observed, watch)
    };
    let mut config: DocumentMut = format!("{START}{keys}\n").parse().unwrap();
    let proposal = propose(&config.to_string());
    proposal.write(&mut config);
    let again = propose(&config.to_string());
    assert!(!again.has_changes(), "{config}{again:?}");
    (config.to_string()[START.len()..].trim().replace('"', "'"), proposal.notes.join("\n"))
}

#[test]
fn a_network_only_ever_gets_narrower() {
    let used = ["a.b.test:443", "db.test:5432", "127.0.0.1:81"].map(host);
    for (old, new) in [
        ("'public'", "['public:a.b.test:443', 'public:db.test:5432']"),
        ("['*.b.test']", "['public:a.b.test:443']"),
        ("['db.test', 'unused.test', 'localhost:81']", "['db.test', 'localhost:81']"),
        ("['10.0.0.7', 'db.test:1']", "['10.0.0.7']"),
        ("['unused.test']", "'none'"),
    ] {
        assert_eq!(
            tighten(&format!("network = {old}"), &used, false).0,
            format!("network = {new}")
        );
    }
}

#[test]
fn a_record_that_is_full_or_has_text_that_is_no_host_changes_nothing() {
    let flood: Vec<_> = (1..MAX_OBSERVATIONS).map(|it| host(&format!("a{it}.test:443"))).collect();
    for used in [&flood[..], &[host("[secret]:443")], &[host("a\"]\n[agents.a]")]] {
        let (keys, notes) = tighten("", used, true);
        assert!(keys.is_empty() && notes.contains("stays as it is"), "{keys}");
    }
}

#[test]
fn a_secrets_hosts_shrink_to_those_that_got_it() {
    let secret = |hosts| format!("secrets.K = {{ env = 'K', hosts = {hosts} }}");
    let old = secret("['*.b.test', 'https://c.test/', 'd.test']");
    let used = ["a.b.test:443", "c.test:443", "d.test:443"].map(host);
    let sent = ["a.b.test", "c.test", "removed.test"].map(|it| request(it, Brokered));
    let network = "network = ['c.test:443', 'd.test:443', 'public:a.b.test:443']";
    let new = format!("{}\n{network}", secret("['https://c.test/', 'a.b.test']"));
    assert_eq!(tighten(&old, &[used, sent].concat(), false).0, new);

    let unused = secret("['c.test']");
    assert_eq!(tighten(&unused, &[], false).0, format!("{unused}\nnetwork = ['c.test:443']"));
}

#[test]
fn a_watched_secret_gets_hosts_only_if_they_would_work() {
    let watched = "secrets.K = { env = 'K', watch = ['a.test', 'b.test'] }";
    let seen = [host("a.test:443"), host("b.test:443"), request("b.test", Nowhere)];
    for (more, expected, note) in [
        (vec![request("a.test", Header)], "{ env = 'K', hosts = ['a.test'] }", ""),
        (vec![request("a.test", Query)], "hosts = ['a.test'], query = true }", ""),
        (vec![request("a.test", Nowhere)], watched, "not seen in any request"),
        (vec![request("a.test", Header), host("db.test:5432")], watched, "may go to db.test:5432"),
        (vec![request("a.test", Header), request("b.test", Elsewhere)], "{ env = 'K'", "body"),
        (vec![request("a.test", Header), request("a.test", Signed)], "{ env = 'K'", "signed"),
    ] {
        let (keys, notes) = tighten(watched, &[&seen[..], &more].concat(), false);
        assert!(keys.contains(expected) && notes.contains(note), "{keys}\n{notes}");
        assert_eq!(keys.contains("hosts"), note.is_empty(), "{keys}");
    }
}

#[test]
fn only_a_fixed_secret_is_watched_and_only_when_asked_and_at_http_ports() {
    let keys = "secrets.K.env = 'K'\nsecrets.R = { file = '/run/r/r', mode = 'rotating' }";
    let used = ["a.test:443", "b.test:80", "c.test:5432"].map(host);
    let (unwatched, notes) = tighten(keys, &used, false);
    assert!(unwatched.starts_with(keys) && notes.contains("was not observed"), "{unwatched}");
    let (watched, notes) = tighten(keys, &used, true);
    assert!(watched.contains("secrets.K.watch = ['a.test', 'http://b.test']"), "{watched}");
    assert!(watched.contains("mode = 'rotating' }") && notes.contains("It rotates"));
}
