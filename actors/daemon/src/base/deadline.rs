//! An actor's single timer. The actor recomputes the deadline from its state after each event, so a
//! stale timer never fires.

use std::time::Instant;

use actix::prelude::*;

#[derive(Default)]
pub(crate) struct Deadline(Option<(Instant, SpawnHandle)>);

impl Deadline {
    /// Makes `wake` run at `at`, in place of whatever was set before.
    pub(crate) fn set<A>(
        &mut self,
        at: Option<Instant>,
        ctx: &mut Context<A>,
        wake: fn(&mut A, &mut Context<A>),
    ) where
        A: Actor<Context = Context<A>>,
    {
        if self.0.map(|(set, _)| set) == at {
            return;
        }
        if let Some((_, timer)) = self.0.take() {
            ctx.cancel_future(timer);
        }
        self.0 =
            at.map(|at| (at, ctx.run_later(at.saturating_duration_since(Instant::now()), wake)));
    }
}
