//! Connects a run's machine to its owner, the vault and the provider.

use std::collections::BTreeMap;

use purser_daemon::rules::run::{Action, Event, Machine, Outcome, Settings, WorkId, WorkItem};
use purser_daemon::rules::vault::{Machine as Vault, Ticket};
use purser_daemon::rules::{Fault, SecretRequest};
use purser_provider::rules::{Input, Question};
use purser_wire::payload::{Failure, json, outcome};
use purser_wire::tags::{Channel, Exchange};

use crate::agenda::{Place, Then};
use crate::provider::Container;
use crate::proxy::Proxy;
use crate::world::{Program, Role, SECOND, World};

pub type RunId = usize;

/// The provider treats every kind of work alike.
const WORK: Channel = Channel::Exchange(Exchange::CallTool);

pub struct Run {
    pub role: Role,
    pub machine: Machine,
    pub is_open: bool,
    pub is_asleep: bool,
    pub ending: Option<Fault>,
    pub ticket: Option<Ticket>,
    secrets: Vec<SecretRequest>,
    outcomes: BTreeMap<WorkId, Outcome>,
}

impl World {
    /// Connects to the provider and opens a run, unless `Place::Launch` is cancelled first.
    pub fn launch(&mut self, role: Role, then: impl Then<Result<RunId, Fault>>) {
        let (secrets, lag) = (self.config.entry(role).secrets.clone(), self.lag());
        self.after(Place::Launch(role), lag, move |w| {
            if w.now < w.provider_back_at {
                return then(w, Err(Fault::reported(Failure::new("provider", "it is down"))));
            }
            let (kind, is_stock, limit) = (role.kind(), w.config.entry(role).is_stock, 30 * SECOND);
            let settings = Settings { kind, is_stock, start_timeout: limit, timeout: limit };
            let (run, machine) = (w.runs.len(), Machine::new(settings, w.now));
            let (is_open, is_asleep, ending, ticket, outcomes) = Default::default();
            w.runs.push(Run {
                role,
                machine,
                is_open,
                is_asleep,
                ending,
                ticket,
                secrets,
                outcomes,
            });
            w.containers.push(Container::new(role));
            w.proxies.push(Proxy::new(&w.config, role));
            w.programs.push(Program::default());
            w.log(Place::Run(run), role);
            w.send(Place::Downlink(run), move |w| w.start_container(run));
            then(w, Ok(run));
        });
    }

    pub fn tell_run(&mut self, run: RunId, event: Event) {
        self.send(Place::Run(run), move |w| w.run(run, event));
    }

    pub fn rebind(&mut self, run: RunId) {
        let secrets = self.entry(run).secrets.clone();
        self.send(Place::Run(run), move |w| {
            if std::mem::replace(&mut w.runs[run].secrets, secrets) != w.runs[run].secrets {
                w.run(run, Event::Rebound);
            }
        });
    }

    /// Submits the work item, and takes `then` at `place` with its outcome.
    pub fn submit(
        &mut self,
        place: Place,
        (run, id, item): (RunId, WorkId, WorkItem),
        then: impl Then<Outcome>,
    ) {
        self.tell_run(run, Event::Submitted(id, item));
        let outcome = move |w: &Self| {
            // The actor stops when its machine is over, and a work item then counts as undelivered.
            let Run { outcomes, machine, .. } = &w.runs[run];
            outcomes.get(&id).cloned().or(machine.is_over().then_some(Outcome::Undelivered))
        };
        self.when_some(place, outcome, then);
    }

    pub fn run(&mut self, run: RunId, event: Event) {
        self.runs[run].machine.handle(event, self.now);
        self.advance_run(run);
    }

    fn advance_run(&mut self, run: RunId) {
        while let Some(action) = self.runs[run].machine.poll(self.now) {
            self.log(Place::Run(run), &action);
            self.check_run_action(run, &action);
            self.perform(run, action);
        }
        if let Role::Agent(agent) = self.runs[run].role {
            self.tell_agent(agent, |_, _| ());
        }
        let deadline = self.runs[run].machine.deadline();
        self.agenda.set_deadline(Place::Run(run), deadline, move |w| w.advance_run(run));
    }

    fn tell_lease(&mut self, run: RunId, event: impl FnOnce(&mut Vault, Ticket) + 'static) {
        if let Some(ticket) = self.runs[run].ticket {
            self.tell_vault(move |vault| event(vault, ticket));
        }
    }

    fn perform(&mut self, run: RunId, action: Action) {
        let this = &mut self.runs[run];
        match action {
            Action::Deploy => match this.role {
                Role::Agent(agent) => self.deploy(agent, run),
                Role::Tool(..) => this.machine.handle(Event::Deployed, self.now),
            },
            Action::Opened => this.is_open = true,
            Action::Finish(item, outcome) => drop(this.outcomes.entry(item).or_insert(outcome)),
            Action::Ended(fault) => this.ending = Some(fault),
            Action::Slept | Action::Woke => this.is_asleep = action == Action::Slept,
            Action::Waiting(_) => {}

            Action::Claim => {
                let (holder, secrets) = (self.config.holder(this.role), this.secrets.clone());
                this.ticket = Some(Ticket(self.daemon.claimants.len() as u64));
                self.daemon.claimants.push(run);
                self.tell_lease(run, |vault, ticket| vault.ledger.claim(ticket, holder, secrets));
            }
            Action::ReportBlocked(agents) => {
                self.tell_lease(run, |vault, ticket| vault.ledger.blocks(ticket, agents));
            }
            Action::Store(write, values) => {
                let ticket = this.ticket.expect("a run stores only what it has claimed");
                self.send(Place::Vault, move |w| {
                    w.daemon.vault.ledger.write_back(ticket, values);
                    w.daemon.vault.await_save(Some(ticket));
                    w.daemon.writes.push((ticket, write));
                    w.advance_vault();
                });
            }
            Action::FlagUnreturned | Action::FlagUnsettled => {
                self.tell_lease(run, |vault, ticket| vault.ledger.report_unreturned(ticket));
            }
            Action::Release => {
                self.tell_lease(run, |vault, ticket| vault.ledger.release(ticket));
                self.runs[run].ticket = None;
            }

            Action::AnswerRegistration(values) => self.send(Place::Downlink(run), move |w| {
                let refusal = |_| outcome::error(&Failure::denied());
                let answer = values.map_or_else(refusal, |values| outcome::ok(&json(&values)));
                w.answer_provider(run, Question::Registration, answer);
            }),
            Action::Stop => self.send(Place::Downlink(run), move |w| w.provider(run, Input::Stop)),
            Action::Feed(values) => self.send_to_proxy(run, Channel::Secrets, move |w| {
                w.open_feed(run, values, |w, run, _| w.send_to_daemon(run, Event::Fed));
            }),
            Action::LastCheckpoint => self.send_to_proxy(run, Channel::Checkpoint, move |w| {
                w.open_last_checkpoint(run, |w, run, values| {
                    w.send_to_daemon(run, Event::LastCheckpoint(Some(json(&values))));
                });
            }),
            Action::Send(item) => self.send_to_proxy(run, WORK, move |w| w.open_item(run, item)),
            Action::Cancel(item) => {
                self.send_to_proxy(run, WORK, move |w| w.cancel_item(run, item))
            }
            Action::Sleep => self.send_to_proxy(run, Channel::Sleep, move |w| w.sleep(run)),
            Action::ConfirmCheckpoint => self.send(Place::Downlink(run), move |w| {
                w.send(Place::Proxy(run), move |w| w.confirm_checkpoint(run));
            }),
        }
    }
}
