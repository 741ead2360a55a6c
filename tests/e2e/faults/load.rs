//! Clients that call without pause, and remember what they were told.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use crate::harness::Running;

/// Only so that a daemon that is down is not asked a thousand times a second.
const AFTER_FAILURE: Duration = Duration::from_millis(20);

/// A command that succeeded.
#[derive(Clone, Debug)]
pub(super) struct Acknowledged {
    pub(super) began: Instant,
    pub(super) ended: Instant,
    pub(super) answer: String,
}

pub(super) struct Client {
    pub(super) name: String,
    history: Arc<Mutex<Vec<Acknowledged>>>,
    last_error: Arc<Mutex<String>>,
    is_done: Arc<AtomicBool>,
    thread: Option<JoinHandle<()>>,
}

impl Client {
    /// Repeats `purser ARGUMENTS`. A command may fail, but one that hangs fails the test.
    pub(super) fn start(config: &Path, arguments: &[&str]) -> Self {
        let history = Arc::<Mutex<Vec<_>>>::default();
        let is_done = Arc::<AtomicBool>::default();
        let last_error = Arc::<Mutex<String>>::default();
        let name = arguments.join(" ");
        let mut words = vec![PathBuf::from("-c"), config.to_owned()];
        words.extend(arguments.iter().map(PathBuf::from));
        let (seen, error, done) = (history.clone(), last_error.clone(), is_done.clone());
        let thread = thread::spawn(move || {
            while !done.load(Ordering::Relaxed) {
                let mut command = Command::new(env!("CARGO_BIN_EXE_purser"));
                command.args(&words);
                let (began, mut running) = (Instant::now(), Running::spawn(command));
                if running.wait().success() {
                    let answer = running.stdout().trim().to_owned();
                    seen.lock().unwrap().push(Acknowledged {
                        began,
                        ended: Instant::now(),
                        answer,
                    });
                } else {
                    assert!(!running.stderr().contains("panicked"), "{}", running.stderr());
                    *error.lock().unwrap() = running.stderr();
                    thread::sleep(AFTER_FAILURE);
                }
            }
        });
        Self { name, history, last_error, is_done, thread: Some(thread) }
    }

    pub(super) fn has_succeeded_since(&self, then: Instant) -> bool {
        assert!(self.thread.as_ref().is_some_and(|it| !it.is_finished()), "{} hung", self.name);
        self.history.lock().unwrap().last().is_some_and(|call| call.began > then)
    }

    pub(super) fn stop(mut self) -> Vec<Acknowledged> {
        self.is_done.store(true, Ordering::Relaxed);
        self.thread.take().unwrap().join().unwrap();
        self.history.lock().unwrap().clone()
    }
}

impl Drop for Client {
    fn drop(&mut self) {
        if thread::panicking() {
            eprintln!("The last error of `{}`: {}", self.name, self.last_error.lock().unwrap());
        }
        self.is_done.store(true, Ordering::Relaxed);
    }
}
