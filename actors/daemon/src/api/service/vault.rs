//! `vault.*`.

use purser_wire::payload::Failure;

use super::Call;
use crate::api::methods::*;
use crate::vault::{Edit, EditError, Vault};

pub(super) async fn answer(vault: &Vault, call: Call<'_>) -> Result<(), Failure> {
    match call.method {
        VaultInsert::NAME => {
            let VaultInsert { key, value, add, slot } = call.params()?;
            let edit = if add { Edit::Add(value) } else { Edit::Set { slot, secret: value } };
            call.respond::<VaultInsert>([vault.edit(key, edit).await?])
        }
        VaultGet::NAME => {
            let VaultGet { key, slot, version } = call.params()?;
            call.respond::<VaultGet>([vault.get(key, slot, version).await?])
        }
        VaultList::NAME => call.respond::<VaultList>(vault.list().await),
        VaultDelete::NAME => {
            let VaultDelete { key, slot, purge } = call.params()?;
            call.respond::<VaultDelete>([vault.edit(key, Edit::Remove { slot, purge }).await?])
        }
        VaultHistory::NAME => {
            let VaultHistory { key } = call.params()?;
            call.respond::<VaultHistory>(vault.history(key).await?)
        }
        VaultRestore::NAME => {
            let VaultRestore { key, version } = call.params()?;
            call.respond::<VaultRestore>([vault.restore(key, version).await?])
        }
        _ => Err(call.unknown()),
    }
}

impl From<EditError> for Failure {
    fn from(error: EditError) -> Self {
        Self::new("vault", error)
    }
}
