//! The status channels of one run.

use std::cell::RefCell;
use std::rc::Rc;

use bytes::Bytes;
use purser_wire::payload::run::Status;
use purser_wire::payload::{json, outcome};
use purser_wire::{IncomingId, Responder};

/// Sends every report to every watcher, including reports from before it subscribed.
#[derive(Default)]
pub(super) struct StatusChannels {
    reports: Vec<Bytes>,
    watchers: Rc<RefCell<Vec<Responder>>>,
}

impl StatusChannels {
    pub(super) fn watch(&mut self, watcher: Responder) {
        self.reports.iter().for_each(|report| watcher.send(report.clone()));
        self.watchers.borrow_mut().push(watcher);
    }

    pub(super) fn cancel(&mut self, id: IncomingId) {
        self.watchers.borrow_mut().retain(|watcher| watcher.id() != id);
    }

    pub(super) fn report(&mut self, status: &Status) {
        self.reporter()(status);
        self.reports.push(outcome::ok(&json(status)));
    }

    /// Sends reports that are not kept for later watchers.
    pub(super) fn reporter(&self) -> impl Fn(&Status) + use<> {
        let watchers = self.watchers.clone();
        move |status| watchers.borrow().iter().for_each(|it| it.send(outcome::ok(&json(status))))
    }

    pub(super) fn finish(&mut self) {
        self.watchers.borrow_mut().clear();
    }
}
