//! A program in its container. It works on calls or messages, and refreshes its logins.

use std::collections::BTreeSet;
use std::time::Duration;

use purser_daemon::rules::run::WorkId;
use purser_proxy::rules::traffic::ConnectionId;
use purser_wire::payload::agent::Fate;
use purser_wire::payload::secret::{Mode, Values};
use purser_wire::payload::{Failure, Kind, outcome};

use super::{Role, SECOND, Stage, Token, World};
use crate::agenda::{Place, Step, Then};
use crate::daemon::{LISTING, RunId};

/// An issuer within the documented limits answers in this time, and a program then saves in that.
const ANSWER_TIME: Duration = Duration::from_millis(2500);
const SAVE_TIME: Duration = Duration::from_millis(450);

#[derive(Default)]
pub struct Program {
    /// What its files hold, or a native program's memory.
    pub values: Values,
    pub is_frozen: bool,
    /// It was killed by a fault, and will not start again.
    pub is_dead: bool,
    /// `None` until its first work, and while it sleeps.
    process: Option<Process>,
    /// The work that it has been given and has not answered.
    items: BTreeSet<WorkId>,
    /// The messages that its present loop has taken.
    taken: Vec<WorkId>,
}

#[derive(Default)]
struct Process {
    /// It refreshes one login at a time.
    is_refreshing: bool,
    /// It has had SIGTERM, and answers nothing more.
    is_exiting: bool,
    connection: Option<ConnectionId>,
}

impl Program {
    pub fn is_running(&self) -> bool {
        self.process.is_some()
    }

    pub fn is_refreshing(&self) -> bool {
        self.process.as_ref().is_some_and(|process| process.is_refreshing)
    }
}

/// The process.
impl World {
    fn process(&mut self, run: RunId) -> &mut Process {
        self.programs[run].process.as_mut().expect("a program's steps end with its process")
    }

    /// A step of the program. One that falls due while it is frozen is taken when it thaws.
    fn step(&mut self, run: RunId, longest: Duration, step: impl Step) {
        self.within(Place::Program(run), longest, move |w| {
            w.when(Place::Program(run), move |w| !w.programs[run].is_frozen, step);
        });
    }

    fn start_process(&mut self, run: RunId) {
        if !self.programs[run].is_running() && !self.programs[run].is_dead {
            self.programs[run].process = Some(Process::default());
            self.set_refresh_timer(run);
        }
    }

    fn set_refresh_timer(&mut self, run: RunId) {
        if self.entry(run).has_timer && self.stage == Stage::Busy {
            self.within(Place::Program(run), 4 * SECOND, move |w| {
                if w.programs[run].is_frozen {
                    w.log(Place::Program(run), "its timer was frozen");
                }
                w.step(run, SECOND / 100, move |w| {
                    w.refresh(run, move |w, _| w.set_refresh_timer(run))
                });
            });
        }
    }

    pub fn end_process(&mut self, run: RunId) {
        self.agenda.cancel(|place| place == Place::Program(run));
        if let Some(id) = self.programs[run].process.take().and_then(|it| it.connection) {
            self.proxies[run].traffic.handle_closed(id, self.now);
        }
    }

    /// SIGTERM, which thaws it, and SIGKILL within 2 s.
    pub fn terminate(&mut self, run: RunId, then: impl Step) {
        let program = &mut self.programs[run];
        program.is_frozen = false;
        program.process.iter_mut().for_each(|process| process.is_exiting = true);
        let longest = self.pick(&[SECOND / 20, 2 * SECOND]);
        self.within(Place::Proxy(run), longest, move |w| {
            w.end_process(run);
            then(w);
        });
    }

    pub fn kill_program(&mut self, run: RunId) {
        self.end_process(run);
        self.programs[run].is_dead = true;
        self.agenda.kill(&[Place::Program(run)]);
        // The proxy sees the program's connections close before it sees the exit.
        self.fail_items(run);
        self.send(Place::Proxy(run), move |w| {
            w.proxy(run, |proxy| proxy.program_ended());
            w.fail_items(run);
        });
    }

    fn fail_items(&mut self, run: RunId) {
        for item in std::mem::take(&mut self.programs[run].items) {
            let failure = Failure::new("program", "it has died");
            let answer = match self.runs[run].role.kind() {
                Kind::Agent => Fate::Failed(failure).encode(),
                Kind::Tool => outcome::error(&failure),
            };
            self.answer(run, item, answer);
        }
        self.proxy(run, |proxy| proxy.loop_ended());
    }

    /// A stock program has read its files already, so it is restarted to get other values.
    pub fn give_values(&mut self, run: RunId, values: Values) {
        if self.entry(run).is_stock && self.programs[run].values != values {
            self.end_process(run);
        }
        self.programs[run].values = values;
    }

    pub fn rotating_values(&self, run: RunId) -> Values {
        let secrets = &self.entry(run).secrets;
        let rotating = secrets.iter().filter(|secret| secret.mode == Mode::Rotating);
        let values = &self.programs[run].values;
        rotating.filter_map(|it| Some((it.name.clone(), values.get(&it.name)?.clone()))).collect()
    }
}

/// Its work.
impl World {
    /// Takes the step after a while of work, unless the program is exiting by then.
    fn work(&mut self, run: RunId, step: impl Step) {
        let is_slow = self.stage == Stage::Busy && self.one_in(12);
        let longest = if is_slow { 12 * SECOND } else { self.pick(&[SECOND / 50, SECOND]) };
        self.step(run, longest, move |w| {
            if !w.process(run).is_exiting {
                step(w);
            }
        });
    }

    fn accept(&mut self, run: RunId, items: &[WorkId]) {
        self.start_process(run);
        self.programs[run].items.extend(items);
    }

    pub fn forget(&mut self, run: RunId, item: WorkId) {
        self.programs[run].items.remove(&item);
    }

    pub fn serve(&mut self, run: RunId, item: WorkId) {
        self.accept(run, &[item]);
        self.check_delivery(run, item);
        let answer = move |w: &mut Self| w.answer(run, item, outcome::ok(b"{}"));
        if item >= LISTING {
            return self.step(run, SECOND / 10, answer);
        }
        self.work(run, move |w| match w.programs[run].items.contains(&item) && w.rng.bool() {
            true => w.refresh(run, move |w, saved| {
                w.calls[item.0 as usize].rotated.extend(saved);
                w.work(run, answer);
            }),
            false => answer(w),
        });
    }

    pub fn start_loop(&mut self, run: RunId, items: Vec<WorkId>) {
        self.accept(run, &items);
        self.step(run, SECOND / 10, move |w| {
            if w.fails(16) {
                return w.fail_items(run);
            }
            w.programs[run].taken.clear();
            w.proxy(run, |proxy| proxy.loop_started());
            items.into_iter().for_each(|item| w.take_message(run, item));
            w.go_on(run);
        });
    }

    pub fn offer(&mut self, run: RunId, item: WorkId) {
        self.accept(run, &[item]);
        self.step(run, SECOND / 10, move |w| {
            if w.proxies[run].machine.loop_runs() && w.rng.bool() {
                w.take_message(run, item);
            } else {
                w.forget(run, item);
                w.proxy(run, |proxy| proxy.missed(item));
            }
        });
    }

    fn take_message(&mut self, run: RunId, item: WorkId) {
        self.check_delivery(run, item);
        self.programs[run].taken.push(item);
        self.answer(run, item, Fate::Delivered.encode());
    }

    /// A loop calls tools and refreshes, until it ends.
    fn go_on(&mut self, run: RunId) {
        let Role::Agent(agent) = self.runs[run].role else {
            unreachable!("only agents have loops")
        };
        self.work(run, move |w| match (w.rng.u8(..5), w.rng.choice(w.config.tools_of(agent))) {
            (0..2, Some(tool)) if !w.observed.cut_off.contains(&run) => {
                let call = w.call_from_agent(agent, tool);
                let is_answered = move |w: &Self| w.calls[call].result.is_some();
                w.when(Place::Program(run), is_answered, move |w| w.go_on(run));
            }
            (0..3, _) => w.refresh(run, move |w, saved| {
                for item in &w.programs[run].taken {
                    w.calls[item.0 as usize].rotated.extend(saved);
                }
                w.go_on(run);
            }),
            _ => {
                w.observed.last_work.insert(run, w.now);
                w.checkpoint(run);
                w.proxy(run, |proxy| proxy.loop_ended());
            }
        });
    }
}

/// Its logins.
impl World {
    /// Trades one of its tokens for the next. `then` gets that one, once it is saved.
    fn refresh(&mut self, run: RunId, then: impl Then<Option<Token>>) {
        let chosen = self.rng.choice(self.rotating_values(run));
        let Some((name, secret)) = chosen.filter(|_| !self.programs[run].is_refreshing()) else {
            return then(self, None);
        };
        let token = Token::of(&secret);
        self.process(run).is_refreshing = true;
        let save = move |w: &mut Self, next: Option<Token>| {
            w.process(run).is_refreshing = false;
            w.programs[run].values.extend(next.map(|next| (name, next.secret())));
            w.send(Place::Proxy(run), move |w| w.checkpoint(run));
            then(w, next);
        };
        let (kept, dialed) = (self.process(run).connection, self.rng.u64(..));
        self.process(run).connection = kept.or(Some(dialed));
        self.request(run, kept.unwrap_or(dialed), kept.is_none(), move |w, is_sent| {
            if kept.is_none() && !w.process(run).is_exiting {
                w.check_request(run, is_sent);
            }
            let next = is_sent.then(|| w.ask_issuer(run, token)).flatten();
            // On a new connection the proxy takes TLS tickets for an answer, as the docs warn.
            let is_slow = kept.is_some() && w.fails(4);
            let longest = if is_slow { 30 * SECOND } else { w.pick(&[SECOND / 3, ANSWER_TIME]) };
            w.within(Place::Program(run), longest * u32::from(is_sent), move |w| {
                let (id, is_closed) = (kept.unwrap_or(dialed), !is_sent || w.one_in(3));
                w.process(run).connection.take_if(|_| is_closed);
                w.respond(run, id, is_sent, is_closed);
                w.step(run, SAVE_TIME, move |w| save(w, next));
            });
        });
    }

    fn ask_issuer(&mut self, run: RunId, token: Token) -> Option<Token> {
        self.check_refresh(run, token);
        let next = self.issuer.refresh(token);
        let answer = if next.is_some() { "renews" } else { "revokes" };
        self.log(Place::Program(run), ("the issuer", answer, token));
        next
    }
}
