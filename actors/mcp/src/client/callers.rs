//! Works out which request in flight a program's notification or question belongs to.
//!
//! A progress notification names its request, and a message on a request's own HTTP stream belongs
//! to that request. Any other message is attributed only if exactly one request is in flight.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use crate::Caller;

/// How long a cancelled request is assumed to keep running, since MCP does not confirm a cancel.
const CANCEL_LINGER: Duration = Duration::from_secs(30);
/// The same for a shared server, where a mistake would show one agent's work to another.
const SHARED_CANCEL_LINGER: Duration = Duration::from_secs(5 * 60);

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct CallId(u64);

#[derive(Default)]
pub(super) struct Callers {
    open: BTreeMap<CallId, Open>,
    issued: u64,
    /// When a request was last cancelled, and by which client if all recent cancels came from one.
    cancelled: Option<(Instant, Option<u64>)>,
}

struct Open {
    caller: Option<Caller>,
    progress_token: Option<String>,
    /// The task whose result it waits for.
    task: Option<String>,
}

impl Callers {
    pub(super) fn open(
        &mut self,
        caller: Option<Caller>,
        progress_token: Option<String>,
        task: Option<String>,
    ) -> CallId {
        self.issued += 1;
        self.open.insert(CallId(self.issued), Open { caller, progress_token, task });
        CallId(self.issued)
    }

    pub(super) fn answered(&mut self, id: CallId) {
        self.open.remove(&id);
    }

    /// Does nothing to a request that was answered.
    pub(super) fn cancelled(&mut self, id: CallId, now: Instant) {
        let Some(Open { caller, .. }) = self.open.remove(&id) else { return };
        let linger = caller.as_ref().map_or(SHARED_CANCEL_LINGER, linger);
        let client = caller.map(|caller| caller.options.client);
        let others = self.cancelled.is_some_and(|(at, of)| now < at + linger && of != client);
        self.cancelled = Some((now, client.filter(|_| !others)));
    }

    pub(super) fn is_empty(&self) -> bool {
        self.open.is_empty()
    }

    pub(super) fn by_progress_token(&self, token: &str) -> Option<&Caller> {
        let open = self.open.values().find(|open| open.progress_token.as_deref() == Some(token));
        open?.caller.as_ref()
    }

    pub(super) fn by_task(&self, task: &str) -> Option<&Caller> {
        self.open.values().find(|open| open.task.as_deref() == Some(task))?.caller.as_ref()
    }

    /// The only caller that the program can be working for.
    pub(super) fn certain(&self, now: Instant) -> Result<&Caller, &'static str> {
        let mut open = self.open.values();
        let caller = match (open.next(), open.next()) {
            (None, _) => return Err("no call is in flight"),
            (Some(_), Some(_)) => return Err("several calls are in flight"),
            (Some(only), None) => only.caller.as_ref().ok_or("the caller accepts no requests")?,
        };
        match self.cancelled {
            Some((at, of)) if now < at + linger(caller) && of != Some(caller.options.client) => {
                Err("another client's call was cancelled recently, and may still be running")
            }
            _ => Ok(caller),
        }
    }
}

fn linger(caller: &Caller) -> Duration {
    if caller.options.shared { SHARED_CANCEL_LINGER } else { CANCEL_LINGER }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::CallOptions;

    fn open(callers: &mut Callers, client: u64) -> CallId {
        let options = CallOptions { client, ..CallOptions::default() };
        callers.open(Some(Caller::new(options, Default::default()).0), None, None)
    }

    fn certain(callers: &Callers, now: Instant) -> Option<u64> {
        callers.certain(now).ok().map(|caller| caller.options.client)
    }

    #[test]
    fn the_caller_is_certain_only_while_its_request_is_alone() {
        let (mut callers, now) = (Callers::default(), Instant::now());
        assert_eq!(certain(&callers, now), None);
        open(&mut callers, 1);
        let plain = callers.open(None, None, None);
        assert_eq!(certain(&callers, now), None);
        callers.answered(plain);
        callers.cancelled(plain, now);
        assert_eq!(certain(&callers, now), Some(1));
    }

    #[test]
    fn after_a_cancel_nothing_is_attributed_to_other_clients_for_a_while() {
        let (mut callers, now) = (Callers::default(), Instant::now());
        let [first, second, _] = [1, 2, 1].map(|client| open(&mut callers, client));
        callers.cancelled(second, now);
        callers.cancelled(first, now);
        assert_eq!([now, now + CANCEL_LINGER].map(|now| certain(&callers, now)), [None, Some(1)]);

        let own = open(&mut callers, 1);
        callers.cancelled(own, now + CANCEL_LINGER);
        assert_eq!(certain(&callers, now + CANCEL_LINGER), Some(1));
    }
}
