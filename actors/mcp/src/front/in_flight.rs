//! The requests that a `notifications/cancelled` can cancel.

use std::cell::RefCell;
use std::collections::HashMap;
use std::hash::Hash;
use std::rc::Rc;

use futures_util::FutureExt;
use tokio_util::sync::CancellationToken;

use crate::jsonrpc::{CANCELLED, Call, Id};
use crate::raw::Object;

/// Requests by client and id. Those that a client sends under one id are cancelled together.
#[derive(Default)]
pub(super) struct InFlight<C>(RefCell<HashMap<(C, Id), Rc<CancellationToken>>>);

impl<C: Clone + Eq + Hash> InFlight<C> {
    /// Runs `work`, which is cancellable even before its first poll. `None` if it was cancelled.
    pub(super) fn run<W: Future>(
        self: &Rc<Self>,
        client: C,
        id: Id,
        work: W,
    ) -> impl Future<Output = Option<W::Output>> + use<C, W> {
        let key = (client, id);
        let token = self.0.borrow_mut().entry(key.clone()).or_default().clone();
        let work = CancellationToken::clone(&token).run_until_cancelled_owned(work);
        let entry = scopeguard::guard((self.clone(), key, token), |(all, key, token)| {
            // A cancelled token was removed already. A count of 2 is this entry and the table.
            if !token.is_cancelled() && Rc::strong_count(&token) == 2 {
                all.0.borrow_mut().remove(&key);
            }
        });
        work.inspect(move |_| drop(entry))
    }

    /// Cancels a request, if that is what a client's notification asks for.
    pub(super) fn notice(&self, client: C, notification: &Call) {
        if notification.method == CANCELLED
            && let Some(params) = Object::parse(&notification.params)
            && let Some(id) = Id::read(&params, "requestId")
            && let Some(token) = self.0.borrow_mut().remove(&(client, id))
        {
            token.cancel();
        }
    }
}

#[cfg(test)]
mod tests {
    use std::future::{pending, ready};

    use super::*;

    #[test]
    fn a_request_leaves_nothing_behind_and_removes_no_other_with_the_same_id() {
        let all = Rc::<InFlight<()>>::default();
        let cancel = Call { method: CANCELLED.into(), params: r#"{"requestId":1}"#.into() };
        let same_id = all.run((), 1.into(), pending::<()>());
        assert_eq!(all.run((), 1.into(), ready(7)).now_or_never(), Some(Some(7)));
        drop(all.run((), 2.into(), pending::<()>()));
        all.notice((), &cancel);
        assert_eq!(same_id.now_or_never(), Some(None));
        assert!(all.0.borrow().is_empty());
    }
}
