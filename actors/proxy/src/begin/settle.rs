//! Waits until a program can be frozen without losing a token. [`Traffic`] has the rule.
//!
//! [`Traffic`]: purser_proxy::rules::traffic::Traffic

use std::rc::Rc;
use std::time::{Duration, Instant};

use purser_proxy::rules::traffic::Verdict;
use tokio::task::yield_now;

use super::Barrier;
use crate::process::Init;
use crate::program::Holder;

/// The pause between two checks grows from the first of these to the second.
const PAUSES: (Duration, Duration) = (Duration::from_millis(1), Duration::from_millis(20));

/// Returns once a stock program is frozen or has no process left. The result is `false` if `limit`
/// ran out while the program may still have been waiting for a new token.
pub(super) async fn settle(
    barrier: &Barrier,
    init: &Init,
    holder: &Rc<dyn Holder>,
    limit: Duration,
) -> bool {
    let since = Instant::now();
    let pause = || tokio::time::sleep((since.elapsed() / 4).clamp(PAUSES.0, PAUSES.1));
    while init.reap() {
        let verdict = barrier.traffic().judge((since, limit), Instant::now(), || init.is_running());
        if verdict != Verdict::Wait {
            // Yield twice: once so that the link is read, and once so that the actors pass on any
            // new call. Such a call aborts this task, which avoids a freeze and a feed.
            yield_now().await;
            yield_now().await;
            holder.clone().freeze().await;
            // The program may have made a request between the verdict and the freeze.
            let again = barrier.traffic().judge((since, limit), Instant::now(), || false);
            let has_asked = barrier.traffic().takes_requests() && barrier.has_unread();
            if again != Verdict::Wait && !has_asked {
                // Bytes that the proxy has just read may still be on their way to the gate.
                barrier.traffic().refuse_new_requests();
                return again == Verdict::Settled;
            }
            holder.thaw();
        }
        pause().await;
    }
    // A program may exit as soon as it has written to a socket. Those bytes must still be sent,
    // unless the program was killed, since it would otherwise have waited for the answer.
    while !init.was_killed() && barrier.is_uploading() && since.elapsed() < limit / 3 {
        pause().await;
    }
    true
}
