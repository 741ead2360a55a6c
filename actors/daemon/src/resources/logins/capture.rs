//! A login that a program makes inside its container, while the operator has asked for one.
//!
//! It is stored twice. The issuer's tokens are stored before the program is answered. Then the
//! program saves its file, which replaces that first value, since only the program knows the form
//! in which its other holders need it.

use purser_wire::payload::secret::Secret;
use tokio::sync::oneshot;

use super::{Login, Logins};
use crate::base::config::{TokenFields, VaultKey};
use crate::resources::vault::{Edit, EditError};

/// Tells the operator's request about the captured login. It is `None` once a program has begun to
/// store its login.
pub(super) type Window = Option<oneshot::Sender<Captured>>;

/// The operator's request to capture a login. Dropping it ends the capture.
pub(crate) struct Capture {
    logins: Logins,
    key: VaultKey,
    pub(crate) captured: oneshot::Receiver<Captured>,
}

pub(crate) struct Captured {
    /// The container that made the login.
    pub(crate) holder: String,
    pub(crate) stored: Result<(), String>,
    /// Resolves when the program's own file is stored.
    pub(crate) saved: oneshot::Receiver<()>,
}

/// A captured login whose program has not saved its file yet.
pub(crate) struct Unsaved {
    key: VaultKey,
    lineage: u64,
    saved: oneshot::Sender<()>,
}

impl Unsaved {
    /// Whether the operator still waits for the file.
    pub(crate) fn is_awaited(&self) -> bool {
        !self.saved.is_closed()
    }
}

impl Logins {
    /// `None` if a capture of this key is already open.
    pub(crate) fn capture(&self, key: &VaultKey) -> Option<Capture> {
        let mut captures = self.0.captures.lock();
        if captures.contains_key(key) {
            return None;
        }
        let (window, captured) = oneshot::channel();
        captures.insert(key.clone(), Some(window));
        self.0.vault.allow_empty(key.clone(), true);
        Some(Capture { logins: self.clone(), key: key.clone(), captured })
    }

    pub(crate) fn is_capturing(&self, key: &VaultKey) -> bool {
        self.0.captures.lock().get(key).is_some_and(Option::is_some)
    }

    /// Stores the login that `holder` has made, and ends the capture for everyone else. `None` if
    /// the capture has ended already, or the write has failed.
    pub(crate) async fn store_captured(
        &self,
        key: &VaultKey,
        holder: String,
        value: Secret,
    ) -> Option<Unsaved> {
        let window = self.0.captures.lock().get_mut(key)?.take()?;
        let edited = self.0.vault.edit(key.clone(), Edit::Capture(value.clone())).await;
        let (stored, (saved, is_saved)) =
            (edited.map(drop).map_err(|it| it.to_string()), oneshot::channel());
        let lineage = stored.is_ok().then(|| self.lineage_of(key, &value));
        window.send(Captured { holder, stored, saved: is_saved }).ok();
        Some(Unsaved { key: key.clone(), lineage: lineage?, saved })
    }

    /// Stores the program's own `file`, with the real tokens in it, unless the operator has stored
    /// something else meanwhile.
    pub(crate) async fn store_saved(
        &self,
        Unsaved { key, lineage, saved }: Unsaved,
        file: Secret,
        fields: &TokenFields,
    ) -> Result<(), EditError> {
        // The lock keeps a refresh from spending the tokens between the read and the write.
        let Some((_lease, value)) = self.0.vault.borrow(&key).await else { return Ok(()) };
        let (Ok(stored), Ok(own)) = (Login::parse(&value, fields), Login::parse(&file, fields))
        else {
            return Ok(());
        };
        if self.lineage_of(&key, &value) == lineage {
            let newest = own.with_tokens_of(&stored);
            let file = if newest.json() == own.json() { file } else { newest.to_secret() };
            self.0.vault.edit(key, Edit::Capture(file)).await?;
            saved.send(()).ok();
        }
        Ok(())
    }
}

impl Drop for Capture {
    fn drop(&mut self) {
        self.logins.0.captures.lock().remove(&self.key);
        self.logins.0.vault.allow_empty(self.key.clone(), false);
    }
}
