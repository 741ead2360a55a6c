//! A run's scope on its provider.

use purser_wire::Scope;
use purser_wire::payload::Kind;
use purser_wire::tags::Tags;

/// A run's scope, with the tags of the channels that the daemon opens on it.
#[derive(Clone)]
pub(super) struct RunScope {
    pub(super) scope: Scope,
    pub(super) kind: Kind,
    pub(super) tags: Tags,
}

impl RunScope {
    pub(super) fn provider_tags(&self) -> Tags {
        Tags::run_provider(self.kind)
    }
}

impl std::ops::Deref for RunScope {
    type Target = Scope;

    fn deref(&self) -> &Scope {
        &self.scope
    }
}
