//! `vault.*`.

use futures_util::future::OptionFuture;
use purser_wire::payload::Failure;

use super::{Call, logins};
use crate::base::config::{Target, VaultKey};
use crate::doors::api::methods::*;
use crate::fleet::Fleet;
use crate::resources::vault::{Edit, EditError, Vault};

pub(super) async fn answer(
    vault: &Vault,
    fleet: Option<&Fleet>,
    call: Call<'_>,
) -> Result<(), Failure> {
    // Flush before answering, so that a later call does not find its tool still failing for lack of the
    // value.
    let applied = async |edited| {
        OptionFuture::from(fleet.map(Fleet::flush)).await;
        edited
    };
    match call.method {
        VaultInsert::NAME => {
            let VaultInsert { key, value, add, slot } = call.params()?;
            let is_fit = fleet.map_or(Ok(()), |fleet| logins::check(fleet, &key, &value));
            let edit = match call.require(&key) {
                Ok(())
                    if !call.authority.reaches(Target::Nothing) && is_empty(vault, &key).await =>
                {
                    return Err(Failure::denied());
                }
                Ok(()) if add => Edit::Add(value),
                Ok(()) => Edit::Set { slot, secret: value },
                Err(_) if call.authority.reaches(Target::Nothing) => Edit::Create(value),
                Err(denied) => return Err(denied),
            };
            is_fit?;
            call.audit(&key);
            call.respond::<VaultInsert>([applied(vault.edit(key, edit).await?).await])
        }
        VaultGet::NAME => {
            let VaultGet { key, slot, version } = call.params()?;
            call.require(&key)?;
            call.audit(&key);
            call.respond::<VaultGet>([vault.get(key, slot, version).await?])
        }
        VaultList::NAME => call.respond::<VaultList>(
            vault.list().await.into_iter().filter(|row| call.require(&row.key).is_ok()),
        ),
        VaultDelete::NAME => {
            let VaultDelete { key, slot, purge } = call.params()?;
            call.require(&key)?;
            // A tool may not purge, so the operator can always restore what a tool removes.
            if purge && !call.authority.is_operator() {
                return Err(Failure::denied());
            }
            call.audit(&key);
            let edited = vault.edit(key, Edit::Remove { slot, purge }).await?;
            call.respond::<VaultDelete>([applied(edited).await])
        }
        VaultHistory::NAME => {
            let VaultHistory { key } = call.params()?;
            call.respond::<VaultHistory>(vault.history(key).await?)
        }
        VaultRestore::NAME => {
            let VaultRestore { key, version } = call.params()?;
            call.respond::<VaultRestore>([applied(vault.restore(key, version).await?).await])
        }
        _ => Err(call.unknown()),
    }
}

async fn is_empty(vault: &Vault, key: &VaultKey) -> bool {
    vault.list().await.iter().all(|row| row.key != *key)
}

impl From<EditError> for Failure {
    fn from(error: EditError) -> Self {
        if let EditError::Exists(_) = error { Self::denied() } else { Self::new("vault", error) }
    }
}
