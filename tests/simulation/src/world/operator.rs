//! What clients and the operator do.

use std::time::Duration;

use purser_daemon::rules::run::DRAIN;
use purser_daemon::rules::vault::Edit;
use purser_daemon::rules::{Change, StopReason};
use purser_provider::rules::Input;

use super::faults::DOWNTIME;
use super::{Role, SECOND, World};
use crate::agenda::Place;
use crate::daemon::CallId;

#[derive(Clone, Copy, Debug)]
enum Act {
    Call,
    Message,
    TimeOut,
    Subscribe(Role),
    Stop(usize),
    Restart(Role),
    ChangeLogin(Role),
    EditContainer(Role),
    EditBindings(Role),
    /// Adds the tool to the agent's list, or takes it out.
    EditTools(usize, usize),
    EditVault,
    ShutDownProvider,
}

impl World {
    pub fn act_at_random(&mut self) {
        use Act::*;
        let agent = self.rng.usize(..self.config.agents.len());
        let tool = self.rng.usize(..self.config.tools.len());
        let role = self.pick(&[Role::Agent(agent), self.config.tool(tool, agent)]);
        let edit = self.pick(&[EditContainer(role), EditBindings(role), EditTools(agent, tool)]);
        let stop = self.pick(&[Stop(agent), Restart(role), ChangeLogin(role), ShutDownProvider]);
        let other = self.pick(&[TimeOut, TimeOut, Subscribe(role)]);
        let act = self.pick(&[Call, Call, Call, Message, Message, other, stop, edit, EditVault]);
        self.log(Place::Operator, act);
        match act {
            Call => _ = self.call_any_tool(),
            Message => _ = self.message_any_agent(),
            TimeOut => self.time_out_any_call(),
            Stop(agent) => self.stop_agent(agent, StopReason::Asked, Duration::ZERO),
            Restart(Role::Agent(agent)) | ChangeLogin(Role::Agent(agent)) => {
                self.stop_agent(agent, StopReason::Restart, DRAIN)
            }
            Restart(tool) => {
                let Some(tool) = self.find_tool(tool) else { return };
                self.tell_tool(tool, |life, now| life.handle_restart(now, StopReason::Restart));
            }
            ChangeLogin(tool) => {
                let Some(tool) = self.find_tool(tool) else { return };
                self.tell_tool(tool, |life, now| life.handle_login_changed(now));
            }
            Subscribe(tool) => {
                let Some(tool) = self.find_tool(tool) else { return };
                self.observed.subscribed.extend(self.daemon.tools[tool].run.zip(Some(self.now)));
                self.tell_tool(tool, |life, _| life.handle_subscribed(String::new()));
                self.after(Place::Tool(tool), 3 * SECOND, move |w| {
                    w.tell_tool(tool, |life, _| life.handle_unsubscribed(String::new()));
                });
            }
            EditContainer(role) => self.reload(role, Change::Container),
            EditBindings(role) => {
                self.config.rebind(role);
                self.reload(role, Change::Bindings);
            }
            EditTools(agent, tool) => {
                let tools = &mut self.config.agents[agent].tools;
                *tools = &*tools ^ &[tool].into();
                let is_transient = self.config.is_transient(self.config.tool(tool, agent));
                let change = if is_transient { Change::Container } else { Change::Other };
                self.reload(Role::Agent(agent), change);
            }
            EditVault => self.edit_any_key(),
            ShutDownProvider => {
                self.observed.runs_at_last_shutdown = self.runs.len();
                self.provider_back_at = self.now + self.up_to(DOWNTIME / 2);
                for run in 0..self.runs.len() {
                    self.send(Place::Provider(run), move |w| w.provider(run, Input::Closing));
                }
            }
        }
    }

    fn any_tool(&mut self) -> Option<(usize, Role)> {
        let agent = self.rng.usize(..self.config.agents.len());
        Some((agent, self.rng.choice(self.config.tools_of(agent))?))
    }

    pub fn call_any_tool(&mut self) -> Option<CallId> {
        self.any_tool().map(|tool| self.call_from_outside(tool))
    }

    pub fn message_any_agent(&mut self) -> Option<CallId> {
        let agent = self.rng.usize(..self.config.agents.len());
        (!self.config.agents[agent].is_outside).then(|| self.message(agent))
    }

    fn time_out_any_call(&mut self) {
        let open: Vec<_> = self.open_calls().collect();
        if let Some(call) = self.rng.choice(open) {
            self.time_out(call);
        }
    }

    fn edit_any_key(&mut self) {
        let key = self.rng.choice(&self.config.keys).unwrap().0.clone();
        let (secret, slot) = (self.issuer.log_in(), self.rng.bool().then_some(1));
        let edit = match self.rng.u8(..4) {
            0 => Edit::Add(secret),
            1 => Edit::Remove { slot, purge: false },
            _ => Edit::Set { slot, secret },
        };
        self.tell_vault(move |vault| vault.handle_edit(key, edit));
    }

    /// Gives every empty key a value.
    pub fn refill_vault(&mut self) {
        for (key, _) in self.config.keys.clone() {
            let edit = Edit::Create(self.issuer.log_in());
            self.tell_vault(move |vault| vault.handle_edit(key, edit));
        }
    }

    /// Eight clients call one tool without pause, until a later call has had its turn.
    pub fn crowd_a_tool(&mut self) {
        let Some(tool) = self.any_tool() else { return };
        (0..8).for_each(|_| self.keep_calling(tool));
        self.within(Place::Operator, SECOND, |w| {
            let late = w.call_any_tool().unwrap_or(0);
            w.late_call = Some(late);
            w.after(Place::Operator, 120 * SECOND, move |w| w.check_answered(late));
        });
    }

    fn keep_calling(&mut self, tool: (usize, Role)) {
        let call = self.call_from_outside(tool);
        let has_succeeded = move |w: &Self| w.calls[call].result == Some(true);
        self.when(Place::Operator, has_succeeded, move |w| {
            if w.late_call.is_none_or(|late| w.calls[late].result.is_none()) {
                w.keep_calling(tool);
            }
        });
    }

    /// `purser down`, and a message that comes too late.
    pub fn shut_down(&mut self) {
        for agent in 0..self.config.agents.len() {
            self.stop_agent(agent, StopReason::Shutdown, DRAIN);
        }
        for (_, service) in self.config.attachments() {
            _ = self.find_tool(service).map(|tool| self.stop_tool(tool, StopReason::Shutdown));
        }
        self.within(Place::Operator, SECOND, |w| _ = w.message_any_agent());
    }
}
