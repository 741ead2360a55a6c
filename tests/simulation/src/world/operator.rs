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
    Stop(usize),
    Restart(Role),
    EditContainer(Role),
    EditBindings(Role),
    /// Adds the tool to the agent's list, or takes it out.
    EditTools(usize, usize),
    EditVault,
    ShutDownProvider,
}

impl World {
    pub(super) fn act_at_random(&mut self) {
        use Act::*;
        let agent = self.rng.usize(..self.config.agents.len());
        let tool = self.rng.usize(..self.config.tools.len());
        let role = self.pick(&[Role::Agent(agent), self.config.tool(tool, agent)]);
        let edit = self.pick(&[EditContainer(role), EditBindings(role), EditTools(agent, tool)]);
        let stop = self.pick(&[Stop(agent), Restart(role), Restart(role), ShutDownProvider]);
        let act = self.pick(&[Call, Call, Call, Message, Message, TimeOut, stop, edit, EditVault]);
        self.log(Place::Operator, act);
        match act {
            Call => _ = self.call_any_tool(),
            Message => _ = self.message_any_agent(),
            TimeOut => self.time_out_any_call(),
            Stop(agent) => self.stop_agent(agent, StopReason::Asked, Duration::ZERO),
            Restart(Role::Agent(agent)) => self.stop_agent(agent, StopReason::Restart, DRAIN),
            Restart(tool) => self.restart_tool(tool),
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

    pub(super) fn call_any_tool(&mut self) -> Option<CallId> {
        self.any_tool().map(|tool| self.call_from_outside(tool))
    }

    pub(super) fn message_any_agent(&mut self) -> Option<CallId> {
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
    pub(super) fn refill_vault(&mut self) {
        for (key, _) in self.config.keys.clone() {
            let edit = Edit::Create(self.issuer.log_in());
            self.tell_vault(move |vault| vault.handle_edit(key, edit));
        }
    }

    /// Three clients call one tool without pause, until a later call has had its turn.
    pub(super) fn crowd_a_tool(&mut self) {
        let Some(tool) = self.any_tool() else { return };
        (0..3).for_each(|_| self.keep_calling(tool));
        self.within(Place::Operator, 2 * SECOND, |w| w.late_call = w.call_any_tool().or(Some(0)));
    }

    fn keep_calling(&mut self, tool: (usize, Role)) {
        let call = self.call_from_outside(tool);
        self.when(
            Place::Operator,
            move |w| w.calls[call].result == Some(true),
            move |w| {
                if w.late_call.is_none_or(|late| w.calls[late].result.is_none()) {
                    w.keep_calling(tool);
                }
            },
        );
    }
}
