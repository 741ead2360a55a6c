//! A connection is two channels, one each way. The proxy opens the first, and waits for the
//! provider to open the second.

use purser_wire::tags::{Channel, Tags};
use purser_wire::{Dialer, Duplex, Responder, Scope};
use tokio::sync::SetOnce;

#[derive(Default)]
pub(crate) struct Halves {
    begin: SetOnce<(Scope, Tags)>,
    database: Dialer,
    daemon: Dialer,
}

impl Halves {
    pub(super) fn begun(&self, scope: Scope, tags: Tags) {
        self.begin.set((scope, tags)).ok();
    }

    /// Waits for Begun, since no channel opens before it. `None` if the connection is declined.
    pub(super) async fn connect(&self, channel: Channel) -> Option<Duplex> {
        let (scope, tags) = self.begin.wait().await;
        self.dialer(channel).connect(scope, |id| tags.request(channel, &id.to_be_bytes())).await
    }

    pub(crate) fn join(&self, channel: Channel, id: &[u8], half: Responder) {
        self.dialer(channel).join(id, half);
    }

    /// The two kinds of connection are numbered separately.
    fn dialer(&self, channel: Channel) -> &Dialer {
        if channel == Channel::Daemon { &self.daemon } else { &self.database }
    }
}
