//! What systemd tells a service and expects of it. Outside a service, none of this does anything.

use std::env;
use std::path::PathBuf;

use sd_notify::NotifyState;
use tracing::warn;

/// The vault's key, if the unit loads it as a credential.
pub(crate) fn vault_key() -> Option<PathBuf> {
    let folder = PathBuf::from(env::var_os("CREDENTIALS_DIRECTORY")?);
    Some(folder.join("purser-vault-key")).filter(|key| key.exists())
}

/// Also feeds the watchdog from then on, on the actors' thread, so that it bites if they are stuck.
pub(super) fn report_ready() {
    notify(NotifyState::Ready);
    let Some(patience) = sd_notify::watchdog_enabled() else { return };
    actix::spawn(async move {
        loop {
            notify(NotifyState::Watchdog);
            tokio::time::sleep(patience / 3).await;
        }
    });
}

pub(super) fn report_stopping() {
    notify(NotifyState::Stopping);
}

fn notify(state: NotifyState) {
    if let Err(error) = sd_notify::notify(&[state]) {
        warn!(actor = "daemon", "cannot notify systemd: {error}");
    }
}
