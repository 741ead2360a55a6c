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

/// From then on it also pings the watchdog from the actors' thread, so systemd notices if they hang.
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
