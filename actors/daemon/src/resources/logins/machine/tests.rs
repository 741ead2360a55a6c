use std::time::UNIX_EPOCH;

use serde_json::json;

use super::*;

const SECOND: Duration = Duration::from_secs(1);

/// The machine, and a vault that grants and stores at once.
struct World {
    machine: Machine,
    now: SystemTime,
    value: Secret,
    verdict: Option<Verdict>,
    asks: u64,
    /// The refresh tokens that were sent.
    sent: Vec<String>,
    told: Vec<Result<Renewed, Unrenewed>>,
}

impl World {
    fn new() -> Self {
        Self {
            machine: Machine::default(),
            now: UNIX_EPOCH + 1_800_000_000 * SECOND,
            value: Secret::from_text(r#"{"access_token":"a0","refresh_token":"r0"}"#),
            verdict: None,
            asks: 0,
            sent: Vec::new(),
            told: Vec::new(),
        }
    }

    /// A world after one refresh, whose tokens are stored and last an hour.
    fn refreshed() -> Self {
        let mut world = Self::new();
        world.ask(0, None).issue();
        world.told.clear();
        world
    }

    fn ask(&mut self, client: u64, had: Option<u64>) -> &mut Self {
        let ask = Ask { value: self.value.clone(), fields: TokenFields::default(), client, had };
        self.asks += 1;
        self.machine.handle_ask(AskId(self.asks), ask);
        self.advance()
    }

    fn issue(&mut self) -> &mut Self {
        let [access, refresh] = ["a", "r"].map(|it| format!("{it}{}", self.sent.len()));
        let body = json!({"access_token": access, "refresh_token": refresh, "expires_in": 3600});
        self.reply(200, &body.to_string())
    }

    fn reply(&mut self, status: u16, body: &str) -> &mut Self {
        let reply = Reply::Answered { status, body: body.to_owned().into() };
        self.machine.handle_reply(reply, self.now);
        self.advance()
    }

    fn advance(&mut self) -> &mut Self {
        while let Some(action) = self.machine.poll(self.now) {
            match action {
                Action::Claim => self.machine.handle_claimed(Some(self.value.clone()), self.now),
                Action::Send(_, login) => self.sent.push(login.refresh_token().unwrap().into()),
                Action::HandBack { value, verdict } => {
                    assert!(self.machine.poll(self.now).is_none(), "someone is told too early");
                    (self.value, self.verdict) = (value.unwrap_or(self.value.clone()), verdict);
                    self.machine.handle_stored(self.now);
                }
                Action::Answer(_, told) => self.told.push(told),
            }
        }
        self
    }
}

#[test]
fn all_who_ask_during_a_refresh_share_it() {
    let mut world = World::new();
    (0..64).for_each(|client| _ = world.ask(client, None));
    assert!(world.told.is_empty());
    world.issue();
    assert_eq!(world.sent, ["r0"]);
    assert_eq!(world.told.iter().flatten().count(), 64);
    assert!(world.value.expose_text().contains("r1"));
}

#[test]
fn a_refresh_is_stored_although_its_asker_has_left() {
    let mut world = World::new();
    world.ask(0, None).machine.handle_withdrawn(AskId(1));
    assert!(world.issue().value.expose_text().contains("r1") && world.told.is_empty());
}

#[test]
fn a_later_holder_gets_the_stored_result_with_what_is_left_of_its_lifetime() {
    let mut world = World::refreshed();
    world.now += 3000 * SECOND;
    let Renewed { answer, age, .. } = world.ask(1, None).told.pop().unwrap().unwrap();
    assert_eq!(answer.aged(age).json()["expires_in"], 600);
    world.now += 540 * SECOND;
    assert_eq!(world.ask(1, None).sent, ["r0", "r1"]);
}

#[test]
fn a_holder_that_has_the_newest_tokens_gets_a_real_refresh_once_they_are_a_minute_old() {
    let mut world = World::refreshed();
    assert_eq!(world.ask(0, Some(1)).sent, ["r0"]);
    world.now += SECOND_ASK_AGE;
    assert_eq!(world.ask(0, Some(1)).sent, ["r0", "r1"]);
}

#[test]
fn only_a_401_to_the_newest_token_brings_a_real_refresh() {
    let mut world = World::refreshed();
    world.machine.handle_rejected("a0");
    assert_eq!(world.ask(0, None).sent, ["r0"]);
    world.machine.handle_rejected("a1");
    world.machine.handle_rejected("a0");
    assert_eq!(world.ask(0, None).sent, ["r0", "r1"]);
}

#[test]
fn a_token_whose_outcome_is_unknown_is_flagged_and_not_sent_again_at_once() {
    for (status, body) in [(502, ""), (200, "<html>"), (500, r#"{"error":"server_error"}"#)] {
        let mut world = World::new();
        world.ask(0, None).reply(status, body).ask(1, None);
        assert_eq!((&world.verdict, world.sent.len()), (&Some(Verdict::MayBeSpent), 1));
        world.now += PAUSE_AFTER_UNKNOWN;
        assert_eq!(world.ask(1, None).issue().verdict, Some(Verdict::Accepted));
    }
}

#[test]
fn a_refusal_is_reported_and_a_busy_issuer_is_not() {
    for (status, body, is_refusal) in [
        (400, r#"{"error":"invalid_grant"}"#, true),
        (401, r#"{"error":{"code":"refresh_token_reused"}}"#, true),
        (200, "error=bad_refresh_token", true),
        (503, "", false),
        (429, r#"{"error":"slow_down"}"#, false),
    ] {
        let mut world = World::new();
        world.ask(0, None).reply(status, body);
        assert_eq!(
            world.verdict.as_ref().map(|it| matches!(it, Verdict::Refused(_))),
            is_refusal.then_some(true)
        );
        world.now += 2 * SECOND;
        assert_eq!(world.ask(0, None).sent.len(), if is_refusal { 1 } else { 2 }, "{body}");
    }
}

#[test]
fn one_holders_wrong_request_does_not_fail_the_others() {
    let mut world = World::new();
    world.ask(0, None).ask(1, None).reply(400, r#"{"error":"invalid_grant"}"#).issue();
    assert!(matches!(world.told[..], [Err(_), Ok(_)]));
    assert_eq!(world.verdict, Some(Verdict::Accepted));
}

#[test]
fn what_is_known_of_a_login_does_not_apply_to_the_operators_next_one() {
    let mut world = World::refreshed();
    let lineage = world.machine.lineage_of(&World::new().value);
    assert_eq!(world.machine.lineage_of(&world.value), lineage);
    world.value = Secret::from_text(r#"{"refresh_token":"new"}"#);
    assert_ne!(world.machine.lineage_of(&world.value), lineage);
    assert_eq!(world.ask(0, None).sent, ["r0", "new"]);
}

#[test]
fn a_stop_lets_a_refresh_finish_and_begins_no_other() {
    let mut world = World::new();
    world.ask(0, None).machine.handle_stop();
    assert!(world.machine.is_sending());
    world.issue().now += 3600 * SECOND;
    assert!(matches!(world.ask(0, None).told[..], [Ok(_), Err(Unrenewed::Stopping)]));
}
