//! Secrets that it does not list, that it may only use, and that it holds.

use super::In::*;
use super::{Setup, Site, TOKEN, World};
use crate::harness::{LoginIssuer, Purser, assert_says};

const KEY: &str = "sk-test-TheRealKey0123456789abcdefghij";

#[test]
fn it_gets_no_value_of_a_secret_that_it_does_not_list_or_may_only_use() {
    let (api, thief, issuer) = (Site::at("127.0.0.1"), Site::at("127.0.0.1"), LoginIssuer::start());
    let (at_api, at_thief) =
        (format!("localhost:{}", api.port), format!("localhost:{}", thief.port));
    let setup = Setup {
        hostile: &format!(
            "secrets.KEY = {{ env = 'KEY', file = '/run/key', hosts = ['{at_api}'] }}
            network = ['{at_thief}']\n{}",
            issuer.secret("/run/login/file")
        ),
        trusted: &format!(
            "secrets.KEY.env = 'KEY'
            secrets.COPY.file = '/run/login/file'
            secrets.TOKEN = {{ mode = 'rotating', file = '/login/token' }}
            network = ['{at_api}', '{at_thief}']"
        ),
        rest: "bind.KEY = 'key'\nbind.LOGIN = 'login'\nbind.COPY = 'copy'",
        ..Setup::default()
    };
    let world = World::new(Purser::empty(), setup);
    let purser = &world.purser;
    issuer.log_in(purser, "first");
    let login = purser.vault_get("login");
    purser.vault_set("copy", &login);
    purser.vault_set("key", KEY);
    let world = world.up();

    for value in [TOKEN, KEY, LoginIssuer::SECRET] {
        world.refuses(&format!("search {value}"), Trusted);
    }
    let send = |site: &Site| format!("http localhost {} / 'Authorization: Bearer $KEY'", site.port);
    let has_key = |site: &Site| site.requests().iter().any(|head| head.contains(KEY));
    for place in [Trusted, Hostile] {
        let (echo, is_trusted) = (world.succeeds(place, &send(&api)), matches!(place, Trusted));
        assert_eq!((has_key(&api), echo.contains(KEY)), (true, is_trusted), "{echo}");
        for line in [send(&thief), format!("{} 'Host: {at_api}'", send(&thief))] {
            world.meanwhile(|| world.succeeds(place, &line));
            assert_eq!(has_key(&thief), is_trusted, "{line}");
        }
    }
    world.meanwhile(|| world.succeeds(Hostile, "write /run/login/file junk"));
    world.purser.run(&["restart", "hostile"]).ok();
    assert_eq!(world.purser.vault_get("login"), login);
}

#[test]
fn it_changes_only_its_rotating_value_and_gets_neither_a_secret_nor_a_command_into_the_log() {
    let setup = Setup {
        hostile: "secrets.FIXED = { env = 'FIXED', file = '/run/fixed/value' }
            secrets.OWN = { mode = 'rotating', file = '/run/own/value' }",
        rest: "bind.FIXED = 'fixed'\nbind.OWN = 'own'",
        ..Setup::default()
    };
    let world = World::new(Purser::empty(), setup);
    ["fixed", "own"].iter().for_each(|key| world.purser.vault_set(key, KEY));
    let world = world.up();

    let print = r"print 'said $FIXED \u001b]0;title\u0007\r1999-01-01 forged'";
    assert_says(&world.meanwhile(|| world.succeeds(Hostile, print)), &[KEY, "\u{1b}]", "\r1999"]);
    world.purser.logged("forged");
    let log = world.purser.run(&["logs"]).ok();
    assert!(!log.contains(KEY) && !log.contains(['\u{1b}', '\u{7}', '\r']), "{log:?}");

    for name in ["fixed", "own"] {
        world.meanwhile(|| world.begin(Hostile, &format!("write /run/{name}/value lie")).ok());
    }
    world.purser.run(&["restart", "hostile"]).ok();
    assert_eq!(["fixed", "own"].map(|key| world.purser.vault_get(key)), [KEY, "lie"]);
}
