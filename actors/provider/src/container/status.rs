//! The status channels of one run.

use bytes::Bytes;
use purser_wire::payload::run::Status;
use purser_wire::payload::{json, outcome};
use purser_wire::{IncomingId, Responder};

/// Sends every report to every watcher, including reports from before it subscribed.
#[derive(Default)]
pub(super) struct StatusChannels {
    reports: Vec<Bytes>,
    watchers: Vec<Responder>,
}

impl StatusChannels {
    pub(super) fn watch(&mut self, watcher: Responder) {
        self.reports.iter().for_each(|report| watcher.send(report.clone()));
        self.watchers.push(watcher);
    }

    pub(super) fn cancel(&mut self, id: IncomingId) {
        self.watchers.retain(|watcher| watcher.id() != id);
    }

    pub(super) fn report(&mut self, status: &Status) {
        let report = outcome::ok(&json(status));
        self.watchers.iter().for_each(|watcher| watcher.send(report.clone()));
        self.reports.push(report);
    }

    pub(super) fn finish(&mut self) {
        self.watchers.clear();
    }
}
