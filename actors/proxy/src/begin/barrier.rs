//! Keeps a program from the network, and an agent from its tools, until the tokens that it has
//! saved are in the vault.
//!
//! To the program, a file that it has closed is saved, and it acts on that. If it were heard
//! sooner, a crash could take the token back, and its next holder would act a second time.

use std::cell::OnceCell;
use std::rc::Rc;

use actix::Addr;
use tokio::sync::oneshot;

use super::{Begin, Then};

/// It is open for a program that rotates nothing.
#[derive(Clone, Default)]
pub(crate) struct Barrier(Rc<OnceCell<Addr<Begin>>>);

impl Barrier {
    pub(super) fn guard(&self, begin: Addr<Begin>) {
        self.0.get_or_init(|| begin);
    }

    /// Waits until every finished write so far is stored. `false` if that will never be known.
    pub(crate) async fn pass(&self) -> bool {
        let Some(begin) = self.0.get() else { return true };
        let (reply, stored) = oneshot::channel();
        // A write that the watcher has taken off its queue is ahead of this in the mailbox.
        begin.do_send(Then(Box::new(|begin, _| {
            if begin.program.holder.take_written() {
                begin.checkpoint();
            }
            reply.send(begin.stored.clone()).ok();
        })));
        match stored.await {
            Ok(stored) => stored.await,
            Err(_) => false,
        }
    }
}
