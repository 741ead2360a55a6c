//! Kills processes in the middle of a refresh that the daemon makes for a program. The issuer makes
//! the next token, and has spent the old one before each kill.

use std::collections::BTreeMap;
use std::thread;
use std::time::Duration;

use fastrand::Rng;

use super::fault::Fault::{self, *};
use super::{count_from, seeded};
use crate::harness::{LoginIssuer, Purser, Signal, portable_image, token, wait_for, wait_until};

const FILE: &str = "/login/auth.json";

#[test]
fn no_kill_of_a_program_a_proxy_a_launcher_or_a_provider_loses_the_login() {
    let (mut issuer, mut provider, mut rng) =
        (LoginIssuer::start(), Purser::provider(""), seeded());
    let url = provider.provide();
    // After a kill it must listen on the same port.
    let address = url.split_once("://").unwrap().1.trim_end_matches('/');
    provider.write("purser.toml", &provider.read("purser.toml").replace("127.0.0.1:0", address));
    let config = format!(
        "{}\n{}\n$HOST\n{}\nimage = '{}'\nprovider = 'far'",
        provider.table(&url),
        issuer.agent("near", FILE),
        issuer.agent("far", FILE),
        portable_image(),
    );
    let purser = Purser::start(&config, &[("far", &token("one"))]);
    issuer.log_in(&purser, "only");
    purser.send("near", "use").ok();

    let kinds = [KillProgram, KillProxy, KillLauncher, KillProvider];
    let (count, mut tally) = (count_from("PURSER_FAULTS", 8), BTreeMap::<_, usize>::new());
    for kill in kinds.into_iter().cycle().take(count) {
        let agent = if kill == KillProvider || rng.bool() { "far" } else { "near" };
        let mut work = issuer.begin_refresh(&purser, agent, "sleep 600");
        let proxy = purser.agent(agent).process();
        in_mid_refresh(&mut issuer, &mut rng, || match kill {
            KillProgram => wait_for("the program", || proxy.descendants().pop()).kill(),
            KillProxy => proxy.kill(),
            KillLauncher => proxy.parent().unwrap().kill(),
            _ => drop(provider.down(Signal::KILL)),
        });
        assert!(!work.wait().success());
        if kill == KillProvider {
            provider.provide();
        }
        let value = purser.free_value("login");
        assert!(issuer.accepts_stored(&purser) && value["unheard"].is_null(), "after {kill:?}");
        *tally.entry(kill).or_default() += 1;
    }
    assert!(purser.send("far", "use").ok().starts_with("200"));
    assert_eq!((issuer.events("issued").len(), issuer.events("refused")), (count, vec![]));
    println!("{count} kills: {tally:?}\n0 logins lost");
}

#[test]
fn a_kill_of_the_daemon_that_loses_the_login_is_flagged() {
    let (mut issuer, mut rng) = (LoginIssuer::start(), seeded());
    let mut purser = Purser::start(&format!("{}\n$HOST", issuer.agent("near", FILE)), &[]);
    let (count, mut lost) = (count_from("PURSER_FAULTS", 30) / 10 + 1, 0);
    for round in 0..count {
        issuer.log_in(&purser, &format!("round{round}"));
        purser.send("near", "use").ok();
        let _work = issuer.begin_refresh(&purser, "near", "");
        let mut kill = || drop(purser.down(Signal::KILL));
        if round == 0 {
            kill()
        } else {
            in_mid_refresh(&mut issuer, &mut rng, kill)
        }
        purser.up();
        let is_lost = !issuer.accepts_stored(&purser);
        lost += usize::from(is_lost);
        wait_until("the flag", || !is_lost || purser.free_value("login")["unheard"].is_string());
    }
    println!("{count} of {:?}: {lost} logins lost, each flagged", Fault::KillDaemon);
    assert!(lost > 0, "no kill came in time to lose a login");
}

/// Kills before the issuer answers, or at some time between that and the program's save.
fn in_mid_refresh(issuer: &mut LoginIssuer, rng: &mut Rng, kill: impl FnOnce()) {
    if rng.bool() {
        kill();
        issuer.command("release");
    } else {
        issuer.release_at_once();
        thread::sleep(Duration::from_micros(rng.u64(..10_000)));
        kill();
    }
}
