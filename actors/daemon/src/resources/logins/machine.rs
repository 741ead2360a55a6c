//! When one login is refreshed at its issuer, and what each asker is told. There is no I/O here.
//!
//! ```text
//!          someone needs             the value is locked, and          the reply, or
//!          new tokens                marked on disk as held            none in time
//!   Idle ────────────────► Claiming ─────────────────────────► Sending ─────────────► Storing
//!    ▲                                                                                   │
//!    └─────────────────── the result is on disk, and **only now** is anyone answered ────┘
//! ```
//!
//! A refresh borrows the value from the vault as a rotating holder does. So the vault allows one at
//! a time, retries its write, and flags the value if the daemon dies meanwhile.
//!
//! Times are the wall clock's, since tokens also expire while the machine is suspended. After each
//! event, [`poll`](Machine::poll) until there is no action.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use purser_wire::payload::secret::Secret;

use super::answer::{Answer, Failure, Reply};
use super::file::{InvalidLogin, Kind, Login};
use crate::base::config::TokenFields;
use crate::resources::vault::Verdict;

/// The longest time before its expiry at which an access token is replaced.
const MARGIN: Duration = Duration::from_secs(60);

/// A holder that already has the newest tokens and asks again may have seen them fail, such as with an
/// error other than 401. Its ask causes a real refresh once the tokens are this old.
const SECOND_ASK_AGE: Duration = Duration::from_secs(60);

/// How long a refresh token is not sent after an unknown outcome. The issuer may still be working on
/// the first request, and would treat a second as a sign that the token was stolen.
pub const PAUSE_AFTER_UNKNOWN: Duration = Duration::from_secs(30);
const PAUSE_AFTER_REFUSAL: Duration = Duration::from_secs(60);
const PAUSE_AFTER_FAILURE: Duration = Duration::from_secs(1);

/// Names one ask. Later asks have greater ids.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct AskId(pub u64);

/// A request for new tokens.
#[derive(Clone, Debug)]
pub struct Ask {
    /// The vault's value, as the asker has just read it.
    pub value: Secret,
    pub fields: TokenFields,
    /// Differs between askers whose requests differ. The issuer may decline one request for a mistake
    /// in it, such as a wrong client id, and that must not fail the others.
    pub client: u64,
    /// The [`Renewed::serial`] that this asker got last.
    pub had: Option<u64>,
}

/// The newest tokens, which are on disk.
#[derive(Clone, Debug)]
pub struct Renewed {
    /// Counts the refreshes.
    pub serial: u64,
    pub answer: Arc<Answer>,
    pub age: Duration,
}

#[derive(Clone, Debug)]
pub enum Unrenewed {
    Invalid(InvalidLogin),
    /// The vault has no value to lend.
    Empty,
    Failed(Failure),
    Stopping,
}

#[derive(Debug)]
pub enum Action {
    /// Ask the vault for the value, and report that with `handle_claimed`.
    Claim,
    /// Send this asker's request for the login, and report that with `handle_reply`. It must go on
    /// if the asker leaves.
    Send(AskId, Box<Login>),
    /// Hand the value back to the vault, and call `handle_stored` once it is on disk.
    HandBack {
        value: Option<Secret>,
        verdict: Option<Verdict>,
    },
    Answer(AskId, Result<Renewed, Unrenewed>),
}

#[derive(Default)]
enum Phase {
    #[default]
    Idle,
    Claiming,
    Sending(Box<Flight>),
    /// The asks that are answered once the outcome is on disk.
    Storing(Vec<AskId>, Option<Outcome>),
}

struct Flight {
    ask: Ask,
    login: Login,
    sent: SystemTime,
}

/// How the last refresh ended.
struct Outcome {
    /// The vault's value after the refresh. The outcome applies only to this value.
    value: Secret,
    client: u64,
    at: SystemTime,
    result: Result<(u64, Arc<Answer>), Failure>,
}

#[derive(Default)]
pub struct Machine {
    phase: Phase,
    asks: BTreeMap<AskId, Ask>,
    last_success: Option<Outcome>,
    last_failure: Option<Outcome>,
    serial: u64,
    /// The newest access token that a server is known to have rejected.
    rejected: Option<Secret>,
    /// The values before and after the last refresh, and how many unrelated values came before them.
    lineage: (Vec<Secret>, u64),
    is_stopping: bool,
    actions: VecDeque<Action>,
}

impl Machine {
    pub fn handle_ask(&mut self, id: AskId, ask: Ask) {
        self.asks.insert(id, ask);
    }

    /// The asker has left. A refresh that has been sent for it goes on.
    pub fn handle_withdrawn(&mut self, id: AskId) {
        self.asks.remove(&id);
    }

    /// A server has answered 401 to this access token.
    pub fn handle_rejected(&mut self, token: &str) {
        let token = Secret::from_text(token);
        // A late report about an earlier token must not undo one about the newest.
        if self.newest_access().is_none_or(|it| it == token || self.rejected != Some(it)) {
            self.rejected = Some(token);
        }
    }

    /// No more refreshes begin.
    pub fn handle_stop(&mut self) {
        self.is_stopping = true;
    }

    /// `value` is `None` if the vault has refused the claim.
    pub fn handle_claimed(&mut self, value: Option<Secret>, now: SystemTime) {
        let Some(value) = value else {
            self.phase = Phase::Idle;
            return self.answer_where(|_, _| Some(Err(Unrenewed::Empty)));
        };
        // An asker may have read the value before the last refresh or edit.
        self.asks.values_mut().for_each(|ask| ask.value = value.clone());
        self.answer_settled(now);
        while let Some((&id, ask)) = self.asks.first_key_value() {
            match Login::parse(&value, &ask.fields) {
                Ok(login) => {
                    self.actions.push_back(Action::Send(id, Box::new(login.clone())));
                    let flight = Flight { ask: ask.clone(), login, sent: now };
                    self.phase = Phase::Sending(Box::new(flight));
                    return;
                }
                Err(why) => self.answer(id, Err(Unrenewed::Invalid(why))),
            }
        }
        self.phase = Phase::Storing(Vec::new(), None);
        self.actions.push_back(Action::HandBack { value: None, verdict: None });
    }

    pub fn handle_reply(&mut self, reply: Reply, now: SystemTime) {
        let Phase::Sending(flight) = std::mem::take(&mut self.phase) else { return };
        let Flight { ask: Ask { value: old, fields, client, .. }, login, sent } = *flight;
        let (outcome, verdict) = match reply.read(&fields, sent) {
            Ok(answer) => {
                let value = login.refreshed(&answer, sent).to_secret();
                self.lineage = (vec![old.clone(), value.clone()], self.lineage_of(&old));
                self.serial += 1;
                let result = Ok((self.serial, Arc::new(answer)));
                (Outcome { value, client, at: sent, result }, Some(Verdict::Accepted))
            }
            Err(failure) => {
                let verdict = match &failure {
                    Failure::Unknown(_) => login.refresh_token().map(|_| Verdict::MayBeSpent),
                    _ => failure.is_refusal().then(|| Verdict::Refused(failure.to_string())),
                };
                (Outcome { value: old.clone(), client, at: now, result: Err(failure) }, verdict)
            }
        };
        let value = outcome.result.is_ok().then(|| outcome.value.clone());
        self.actions.push_back(Action::HandBack { value, verdict });
        let waiting = self.asks.iter().filter(|(_, it)| it.value == old && outcome.concerns(it));
        self.phase = Phase::Storing(waiting.map(|(id, _)| *id).collect(), Some(outcome));
    }

    pub fn handle_stored(&mut self, now: SystemTime) {
        let Phase::Storing(waiting, Some(outcome)) = std::mem::take(&mut self.phase) else {
            return;
        };
        waiting.into_iter().for_each(|id| self.answer(id, outcome.told(now)));
        if outcome.result.is_ok() {
            (self.last_success, self.last_failure, self.rejected) = (Some(outcome), None, None);
        } else {
            self.last_failure = Some(outcome);
        }
    }

    pub fn poll(&mut self, now: SystemTime) -> Option<Action> {
        if self.actions.is_empty() && !self.is_refreshing() {
            self.answer_settled(now);
            if matches!(self.phase, Phase::Idle) && !self.asks.is_empty() {
                self.phase = Phase::Claiming;
                self.actions.push_back(Action::Claim);
            }
        }
        self.actions.pop_front()
    }

    /// Whether the issuer may have tokens that the vault has not been given yet.
    pub fn is_sending(&self) -> bool {
        matches!(self.phase, Phase::Sending(_))
    }

    /// Whether the vault's tokens may be about to be replaced.
    pub fn is_refreshing(&self) -> bool {
        matches!(self.phase, Phase::Sending(_) | Phase::Storing(..))
    }

    pub fn is_rejected(&self, token: &str) -> bool {
        self.rejected == Some(Secret::from_text(token))
    }

    /// The answer of the refresh that made `value`. It has the access token even if the program's
    /// file has no place for one.
    pub fn answer_behind(&self, value: &Secret) -> Option<Arc<Answer>> {
        let outcome = self.last_success.as_ref().filter(|it| it.value == *value)?;
        Some(outcome.result.as_ref().ok()?.1.clone())
    }

    /// A number that stays the same while only refreshes change the vault's value.
    pub fn lineage_of(&mut self, value: &Secret) -> u64 {
        if !self.lineage.0.contains(value) {
            self.lineage = (vec![value.clone()], self.lineage.1 + 1);
        }
        self.lineage.1
    }

    fn newest_access(&self) -> Option<Secret> {
        let (_, answer) = self.last_success.as_ref()?.result.as_ref().ok()?;
        answer.tokens.token(Kind::Access).map(Secret::from_text)
    }

    /// Answers the asks that need no new request.
    fn answer_settled(&mut self, now: SystemTime) {
        self.answer_where(|machine, ask| {
            let is_rejected =
                machine.rejected.is_some() && machine.rejected == machine.newest_access();
            let success = machine.last_success.iter().filter(|_| !is_rejected);
            let mut known = success.chain(&machine.last_failure);
            let known = known.find(|it| it.value == ask.value && it.still_answers(ask, now));
            known.map(|it| it.told(now)).or(machine.is_stopping.then_some(Err(Unrenewed::Stopping)))
        });
    }

    fn answer_where(&mut self, tell: impl Fn(&Self, &Ask) -> Option<Result<Renewed, Unrenewed>>) {
        let told = self.asks.iter().filter_map(|(id, ask)| Some((*id, tell(self, ask)?)));
        told.collect::<Vec<_>>().into_iter().for_each(|(id, told)| self.answer(id, told));
    }

    fn answer(&mut self, id: AskId, told: Result<Renewed, Unrenewed>) {
        if self.asks.remove(&id).is_some() {
            self.actions.push_back(Action::Answer(id, told));
        }
    }
}

impl Outcome {
    fn concerns(&self, ask: &Ask) -> bool {
        ask.client == self.client || !matches!(self.result, Err(Failure::Declined { .. }))
    }

    fn still_answers(&self, ask: &Ask, now: SystemTime) -> bool {
        // The clock has been set back, so the age is not known.
        let Ok(age) = now.duration_since(self.at) else { return false };
        self.concerns(ask)
            && match &self.result {
                Ok((serial, _)) if ask.had == Some(*serial) && age >= SECOND_ASK_AGE => false,
                Ok((_, answer)) => answer.lifetime.is_none_or(|it| age + MARGIN.min(it / 10) < it),
                Err(Failure::Unknown(_)) => age < PAUSE_AFTER_UNKNOWN,
                Err(failure) if failure.is_refusal() => age < PAUSE_AFTER_REFUSAL,
                Err(_) => age < PAUSE_AFTER_FAILURE,
            }
    }

    fn told(&self, now: SystemTime) -> Result<Renewed, Unrenewed> {
        let (serial, answer) = self.result.clone().map_err(Unrenewed::Failed)?;
        Ok(Renewed { serial, answer, age: now.duration_since(self.at).unwrap_or_default() })
    }
}

/// Whether the login's own expiry time is near. Used for a login that this daemon has not refreshed.
pub(super) fn expires_soon(login: &Login, now: SystemTime) -> bool {
    login.expiry().is_some_and(|expiry| expiry <= now + MARGIN)
}

#[cfg(test)]
mod tests;
