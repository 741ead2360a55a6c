//! The invariants. The judge sees frames, processes and the disk, and no machine's state.

use std::collections::{BTreeMap, BTreeSet};

use crate::cast::Role;
use crate::disk::Disk;
use crate::frames::{CallId, RunId, Token, Up};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Invariant {
    OneHolderPerValue,
    NoRotationLost,
    NothingBeforeFed,
    WordsAlternate,
    OneContainerPerKey,
    ServicesFollowAttachments,
    OneAnswerPerCall,
    NoWaiterStarves,
}

#[derive(Debug, PartialEq)]
pub(crate) struct Violation {
    pub(crate) invariant: Invariant,
    pub(crate) evidence: String,
}

#[derive(Default)]
struct Login {
    /// The one generation that its issuer still accepts.
    valid: u16,
    /// The newest that this daemon has been told of, or found on disk.
    heard: u16,
    /// The valid one was issued after its holder's last checkpoint, which nobody can know.
    is_past_saving: bool,
    holder: Option<RunId>,
}

struct Container {
    role: Role,
    is_gated: bool,
    is_fed: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Hop {
    FromProxy,
    ToDaemon,
}

#[derive(Default)]
pub(crate) struct Judge {
    /// The first one.
    pub(crate) violation: Option<Violation>,
    logins: Vec<Login>,
    containers: BTreeMap<RunId, Container>,
    active: BTreeSet<(RunId, Hop)>,
    unanswered: BTreeSet<CallId>,
    delivered: BTreeSet<CallId>,
}

/// Notes a violation unless the condition holds.
macro_rules! require {
    ($judge:expr, $invariant:ident, $holds:expr, $($evidence:tt)+) => {
        if !$holds && $judge.violation.is_none() {
            let evidence = format!($($evidence)+);
            $judge.violation = Some(Violation { invariant: Invariant::$invariant, evidence });
        }
    };
}

impl Judge {
    pub(crate) fn log_in(&mut self) -> Token {
        let login = u8::try_from(self.logins.len()).expect("a history has few logins");
        self.logins.push(Login::default());
        Token { login, generation: 0 }
    }

    /// A spent token gets the next one too, so that the history can go on.
    pub(crate) fn spend(&mut self, token: Token, is_past_saving: bool) -> Token {
        let login = &mut self.logins[usize::from(token.login)];
        (login.valid, login.is_past_saving) = (login.valid + 1, is_past_saving);
        Token { generation: login.valid, ..token }
    }

    /// From now on this run's program may spend these.
    pub(crate) fn holds(&mut self, run: RunId, tokens: &[Token]) {
        for token in tokens {
            let before = self.logins[usize::from(token.login)].holder.replace(run);
            let is_alone = before.is_none_or(|before| before == run);
            require!(self, OneHolderPerValue, is_alone, "runs {before:?} and {run} hold {token:?}");
        }
    }

    pub(crate) fn lets_go(&mut self, run: RunId) {
        for login in &mut self.logins {
            login.holder.take_if(|holder| *holder == run);
        }
    }

    /// A rotation that never reached the daemon may be lost, but not in silence.
    pub(crate) fn granted(&mut self, token: Token, is_flagged: impl FnOnce() -> bool) {
        let Login { valid, heard, is_past_saving, .. } = self.logins[usize::from(token.login)];
        let is_newest = token.generation >= heard;
        require!(self, NoRotationLost, is_newest, "{token:?} is granted after {heard} came back");
        let is_honest = token.generation == valid || is_past_saving || is_flagged();
        require!(self, NoRotationLost, is_honest, "{token:?} is spent, and is not flagged");
    }

    /// A caller has been shown the result of the call that got this token.
    pub(crate) fn acknowledged(&mut self, token: Token, disk: &Disk) {
        let is_stored = disk.newest(token.login) >= token.generation;
        require!(self, NoRotationLost, is_stored, "{token:?} is acknowledged, and is not on disk");
    }

    /// `is_cut_off` picks the runs whose daemon cannot reach them, and which are on their way out.
    pub(crate) fn started(
        &mut self,
        run: RunId,
        role: Role,
        is_gated: bool,
        is_cut_off: impl Fn(RunId) -> bool,
    ) {
        let mut others = self.containers.iter().filter(|(other, _)| !is_cut_off(**other));
        let is_alone = is_cut_off(run) || others.all(|(_, other)| other.role != role);
        require!(self, OneContainerPerKey, is_alone, "run {run} is a second container of {role:?}");
        self.containers.insert(run, Container { role, is_gated, is_fed: false });
    }

    pub(crate) fn ended(&mut self, run: RunId) {
        self.containers.remove(&run);
        self.lets_go(run);
    }

    pub(crate) fn proxy_says(&mut self, run: RunId, frame: &Up) {
        self.word(run, Hop::FromProxy, frame);
        if let (Up::Fed | Up::Inactive(_), Some(container)) = (frame, self.containers.get_mut(&run))
        {
            container.is_fed = *frame == Up::Fed;
        }
    }

    pub(crate) fn daemon_hears(&mut self, run: RunId, frame: &Up) {
        self.word(run, Hop::ToDaemon, frame);
        if let Up::Inactive(tokens) | Up::Rotated(tokens) | Up::LastValues(_, tokens) = frame {
            for token in tokens {
                let login = &mut self.logins[usize::from(token.login)];
                login.heard = login.heard.max(token.generation);
            }
        }
    }

    fn word(&mut self, run: RunId, hop: Hop, frame: &Up) {
        let is_in_turn = match frame {
            Up::Active => self.active.insert((run, hop)),
            Up::Inactive(_) => self.active.remove(&(run, hop)),
            _ => true,
        };
        require!(self, WordsAlternate, is_in_turn, "run {run} has {frame:?} out of turn, {hop:?}");
    }

    /// The program is handed work: this call, or some that it may yet turn down.
    pub(crate) fn delivered(&mut self, run: RunId, call: Option<CallId>) {
        let Container { is_gated, is_fed, .. } = self.containers[&run];
        require!(self, NothingBeforeFed, is_fed || !is_gated, "run {run} gets work unfed");
        let is_first = call.is_none_or(|call| self.delivered.insert(call));
        require!(self, OneAnswerPerCall, is_first, "call {call:?} runs a second time");
    }

    pub(crate) fn called(&mut self, call: CallId) {
        self.unanswered.insert(call);
    }

    pub(crate) fn answered(&mut self, call: CallId) {
        let is_first = self.unanswered.remove(&call);
        require!(self, OneAnswerPerCall, is_first, "call {call} is answered a second time");
    }

    /// Its callers see their connections close, and it forgets what it had not stored.
    pub(crate) fn daemon_died(&mut self, disk: &Disk) {
        self.unanswered.clear();
        (0..).zip(&mut self.logins).for_each(|(id, login)| login.heard = disk.newest(id));
    }

    /// The storm is long over. `waiting` is as `vault ls` has it, and `running` as `ps` does.
    pub(crate) fn closes(
        &mut self,
        waiting: &[String],
        attached: &BTreeSet<Role>,
        running: &BTreeSet<Role>,
        disk: &Disk,
    ) {
        require!(self, NoWaiterStarves, waiting.is_empty(), "{waiting:?} still wait");
        let alive = self.containers.values().map(|container| container.role);
        let alive: BTreeSet<_> = alive.filter(|role| matches!(role, Role::Service(..))).collect();
        require!(
            self,
            ServicesFollowAttachments,
            *attached == alive && attached == running,
            "{attached:?} are attached, {alive:?} are alive and {running:?} are running"
        );
        require!(
            self,
            OneAnswerPerCall,
            self.unanswered.is_empty(),
            "{:?} get no answer",
            self.unanswered
        );
        for (id, Login { heard, .. }) in (0..).zip(&self.logins) {
            let is_stored = disk.newest(id) >= *heard;
            require!(self, NoRotationLost, is_stored, "login {id} lacks generation {heard}");
        }
    }

    pub(crate) fn never_rests(&mut self) {
        require!(self, NoWaiterStarves, false, "the parties are still busy, and get nowhere");
    }
}
