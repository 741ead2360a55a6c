//! Tells a run's client which hosts its container uses, and which it cannot reach.

use std::cell::RefCell;
use std::collections::HashSet;
use std::time::Instant;

use purser_wire::payload::egress::MAX_OBSERVATIONS;
use purser_wire::payload::run::Status;
use tracing::{Span, warn};

use super::warnings::Warnings;

pub(crate) struct Reports {
    send: Box<dyn Fn(&Status)>,
    /// Set for a remote client. Warnings then also go to this provider's own log.
    log: Option<Span>,
    used: RefCell<HashSet<String>>,
    warnings: RefCell<Warnings>,
}

impl Reports {
    pub(crate) fn new(send: impl Fn(&Status) + 'static, log: Option<Span>) -> Self {
        Self { send: Box::new(send), log, used: RefCell::default(), warnings: RefCell::default() }
    }

    /// Each host is reported once.
    pub(super) fn used(&self, host: String) {
        let mut used = self.used.borrow_mut();
        if used.len() < MAX_OBSERVATIONS && !used.contains(&host) {
            (self.send)(&Status::Used(host.clone()));
            used.insert(host);
        }
    }

    pub(super) fn warn(&self, text: String, refused: Option<&str>) {
        let Some(text) = self.warnings.borrow_mut().admit(text, Instant::now()) else { return };
        self.log.iter().for_each(|span| warn!(parent: span, "{text}"));
        (self.send)(&Status::Warning { text, refused: refused.map(String::from) });
    }
}
