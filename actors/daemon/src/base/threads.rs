//! The threads that the daemon's actors run on.
//!
//! Each agent has one thread, for its own actors, its tools, their containers' links, and its
//! clients' connections. So a call to one of its own tools stays on one thread.

use std::collections::HashMap;
use std::future::pending;
use std::num::NonZeroUsize;
use std::rc::Rc;

use actix::{Actor, Addr, Arbiter, ArbiterHandle, Context};
use futures_util::future::join_all;
use parking_lot::Mutex;
use tokio::sync::{mpsc, oneshot};
use tracing::warn;

use crate::base::config::AgentName;

pub(crate) struct Threads(Mutex<Places>);

struct Places {
    most: usize,
    /// The first is the main thread, so a daemon with one agent starts no other.
    started: Vec<Thread>,
    /// Indexes into `started`.
    agents: HashMap<AgentName, usize>,
}

impl Threads {
    /// Call it on the main thread. `most` limits the number of threads; `None` is one for each core.
    pub(crate) fn new(most: Option<NonZeroUsize>) -> Self {
        let most = most.or_else(|| std::thread::available_parallelism().ok()).map_or(1, Into::into);
        let started = vec![Thread::current()];
        Self(Mutex::new(Places { most, started, agents: HashMap::new() }))
    }

    /// The agent's thread. A new agent is permanently assigned the thread that has the fewest agents.
    pub(crate) fn of(&self, agent: &AgentName) -> Thread {
        let mut places = self.0.lock();
        let index = places.agents.get(agent).copied().unwrap_or_else(|| places.emptiest());
        places.agents.insert(agent.clone(), index);
        places.started[index].clone()
    }

    pub(crate) fn retain_agents(&self, keeps: impl Fn(&AgentName) -> bool) {
        self.0.lock().agents.retain(|agent, _| keeps(agent));
    }

    /// Resolves when every thread has run a task, which shows that none is blocked.
    pub(crate) async fn ping(&self) {
        let threads = self.0.lock().started.clone();
        join_all(threads.iter().map(|thread| thread.run(async || ()))).await;
    }
}

impl Places {
    fn emptiest(&mut self) -> usize {
        let mut counts = vec![0; self.started.len()];
        self.agents.values().for_each(|&index| counts[index] += 1);
        if !counts.contains(&0) && counts.len() < self.most {
            match Arbiter::try_new() {
                Ok(arbiter) => self.started.push(Thread(arbiter.handle())),
                Err(error) => warn!(actor = "daemon", "cannot start another thread: {error}"),
            }
        }
        (0..self.started.len()).min_by_key(|&index| counts.get(index)).unwrap_or(0)
    }
}

#[derive(Clone)]
pub(crate) struct Thread(ArbiterHandle);

impl Thread {
    pub(crate) fn current() -> Self {
        Self(Arbiter::current())
    }

    pub(crate) fn start<A: Actor<Context = Context<A>>>(
        &self,
        actor: impl FnOnce(&mut Context<A>) -> A + Send + 'static,
    ) -> Addr<A> {
        A::start_in_arbiter(&self.0, actor)
    }

    /// Runs `work` on this thread. Dropping the future cancels it.
    pub(crate) async fn run<R: Send + 'static>(
        &self,
        work: impl AsyncFnOnce() -> R + Send + 'static,
    ) -> R {
        call(|reply| _ = self.0.spawn_fn(move || answer(work(), reply))).await
    }

    /// Makes a value on this thread. It lives until its handles, and the work that uses it, are gone.
    pub(crate) fn confine<T: 'static>(
        &self,
        make: impl FnOnce() -> T + Send + 'static,
    ) -> Confined<T> {
        let (confined, uses) = mpsc::unbounded_channel();
        self.0.spawn_fn(|| lend(make().into(), uses));
        Confined(confined)
    }
}

type Use<T> = Box<dyn FnOnce(Rc<T>) + Send>;

/// A handle with which any thread can use a value that cannot leave its own.
pub(crate) struct Confined<T>(mpsc::UnboundedSender<Use<T>>);

impl<T: 'static> Confined<T> {
    /// For a value of the current thread.
    pub(crate) fn new(value: Rc<T>) -> Self {
        let (confined, uses) = mpsc::unbounded_channel();
        lend(value, uses);
        Self(confined)
    }

    /// Runs `work` on the value's thread. Dropping the future cancels it.
    pub(crate) async fn run<R: Send + 'static>(
        &self,
        work: impl AsyncFnOnce(Rc<T>) -> R + Send + 'static,
    ) -> R {
        call(|reply| drop(self.0.send(Box::new(move |value| answer(work(value), reply))))).await
    }
}

impl<T> Clone for Confined<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

fn lend<T: 'static>(value: Rc<T>, mut uses: mpsc::UnboundedReceiver<Use<T>>) {
    actix::spawn(async move {
        while let Some(used) = uses.recv().await {
            used(value.clone());
        }
    });
}

async fn call<R>(send: impl FnOnce(oneshot::Sender<R>)) -> R {
    let (reply, result) = oneshot::channel();
    send(reply);
    match result.await {
        Ok(result) => result,
        // A thread ends only with the process.
        Err(_) => pending().await,
    }
}

fn answer<R: 'static>(work: impl Future<Output = R> + 'static, mut reply: oneshot::Sender<R>) {
    actix::spawn(async move {
        tokio::select! {
            biased;
            () = reply.closed() => {}
            result = work => drop(reply.send(result)),
        }
    });
}

#[cfg(test)]
mod tests {
    use std::thread::{ThreadId, current};

    use super::*;

    async fn thread_of(threads: &Threads, agent: &str) -> ThreadId {
        threads.of(&agent.parse().unwrap()).run(async || current().id()).await
    }

    #[actix_rt::test]
    async fn agents_share_threads_evenly_and_the_first_needs_no_new_one() {
        let threads = Threads::new(NonZeroUsize::new(2));
        let mut ids = Vec::new();
        for agent in ["a", "b", "c", "d", "b"] {
            ids.push(thread_of(&threads, agent).await);
        }
        let (main, other) = (current().id(), ids[1]);
        assert!(main != other && ids == [main, other, main, other, other]);
        threads.retain_agents(|agent| &**agent != "b");
        assert_eq!(thread_of(&threads, "e").await, other);
    }

    #[actix_rt::test]
    async fn work_on_another_thread_ends_when_its_caller_leaves() {
        let value = Thread(Arbiter::new().handle()).confine(|| ());
        let ((begun, has_begun), (held, is_dropped)) =
            (oneshot::channel(), oneshot::channel::<()>());
        let work = value.run(async move |_| {
            let _held = held;
            begun.send(()).unwrap();
            pending::<()>().await
        });
        tokio::select! {
            () = work => unreachable!(),
            _ = has_begun => {}
        }
        assert!(is_dropped.await.is_err());
    }
}
