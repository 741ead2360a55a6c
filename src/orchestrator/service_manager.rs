//! systemd's credentials, notifications and watchdog. Outside a service, these functions do
//! nothing.

use std::env;
use std::path::PathBuf;

use sd_notify::NotifyState;
use tracing::warn;

/// The vault's key, if the unit loads it as a credential.
pub(crate) fn vault_key() -> Option<PathBuf> {
    let folder = PathBuf::from(env::var_os("CREDENTIALS_DIRECTORY")?);
    Some(folder.join("purser-vault-key")).filter(|key| key.exists())
}

/// Reports that the process is ready, and starts pinging the watchdog. Each ping comes from this
/// thread, after `others_answer` has resolved, so systemd notices if any thread that runs actors hangs.
pub(super) fn report_ready(others_answer: impl AsyncFn() + 'static) {
    notify(NotifyState::Ready);
    let Some(timeout) = sd_notify::watchdog_enabled() else { return };
    actix::spawn(async move {
        loop {
            others_answer().await;
            notify(NotifyState::Watchdog);
            tokio::time::sleep(timeout / 3).await;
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
