//! The requests that a program is at work on, and which of them a message of its own is about.
//!
//! Progress names its request, and so does whatever comes on a request's own HTTP stream. Of any
//! other message only this is known: it is about the one request in flight, if there is just one.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use crate::Caller;

/// For how long a program may still be at work on a request that was cancelled. It never says.
const DOUBT: Duration = Duration::from_secs(30);
/// The same, where a mistake would show one agent's work to another.
const DOUBT_IF_SHARED: Duration = Duration::from_secs(5 * 60);

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Ticket(u64);

#[derive(Default)]
pub(super) struct Callers {
    open: BTreeMap<Ticket, Open>,
    issued: u64,
    /// When a request was last cancelled, and whose all the recent ones were, if one client's.
    cancelled: Option<(Instant, Option<u64>)>,
}

struct Open {
    caller: Option<Caller>,
    progress_token: Option<String>,
}

impl Callers {
    pub(super) fn open(
        &mut self,
        caller: Option<Caller>,
        progress_token: Option<String>,
    ) -> Ticket {
        self.issued += 1;
        self.open.insert(Ticket(self.issued), Open { caller, progress_token });
        Ticket(self.issued)
    }

    pub(super) fn answered(&mut self, ticket: Ticket) {
        self.open.remove(&ticket);
    }

    /// Does nothing to a request that was answered.
    pub(super) fn cancelled(&mut self, ticket: Ticket, now: Instant) {
        let Some(Open { caller, .. }) = self.open.remove(&ticket) else { return };
        let doubt = caller.as_ref().map_or(DOUBT_IF_SHARED, doubt);
        let client = caller.map(|caller| caller.wishes.client);
        let others = self.cancelled.is_some_and(|(at, of)| now < at + doubt && of != client);
        self.cancelled = Some((now, client.filter(|_| !others)));
    }

    pub(super) fn by_progress_token(&self, token: &str) -> Option<&Caller> {
        let open = self.open.values().find(|open| open.progress_token.as_deref() == Some(token));
        open?.caller.as_ref()
    }

    /// The only caller that the program can be working for.
    pub(super) fn certain(&self, now: Instant) -> Result<&Caller, &'static str> {
        let mut open = self.open.values();
        let caller = match (open.next(), open.next()) {
            (None, _) => return Err("no call is in flight"),
            (Some(_), Some(_)) => return Err("several calls are in flight"),
            (Some(only), None) => only.caller.as_ref().ok_or("the caller takes no questions")?,
        };
        match self.cancelled {
            Some((at, of)) if now < at + doubt(caller) && of != Some(caller.wishes.client) => {
                Err("another client's call was cancelled lately, and may still be running")
            }
            _ => Ok(caller),
        }
    }
}

fn doubt(caller: &Caller) -> Duration {
    if caller.wishes.shared { DOUBT_IF_SHARED } else { DOUBT }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Wishes;

    fn open(callers: &mut Callers, client: u64) -> Ticket {
        callers.open(
            Some(Caller::new(Wishes { client, ..Wishes::default() }, Default::default()).0),
            None,
        )
    }

    fn certain(callers: &Callers, now: Instant) -> Option<u64> {
        callers.certain(now).ok().map(|caller| caller.wishes.client)
    }

    #[test]
    fn the_caller_is_certain_only_while_its_request_is_alone() {
        let (mut callers, now) = (Callers::default(), Instant::now());
        assert_eq!(certain(&callers, now), None);
        open(&mut callers, 1);
        let plain = callers.open(None, None);
        assert_eq!(certain(&callers, now), None);
        callers.answered(plain);
        callers.cancelled(plain, now);
        assert_eq!(certain(&callers, now), Some(1));
    }

    #[test]
    fn a_cancelled_call_casts_doubt_on_other_clients_for_a_while() {
        let (mut callers, now) = (Callers::default(), Instant::now());
        let [first, second, _] = [1, 2, 1].map(|client| open(&mut callers, client));
        callers.cancelled(second, now);
        callers.cancelled(first, now);
        assert_eq!([now, now + DOUBT].map(|now| certain(&callers, now)), [None, Some(1)]);

        let own = open(&mut callers, 1);
        callers.cancelled(own, now + DOUBT);
        assert_eq!(certain(&callers, now + DOUBT), Some(1));
    }
}
