//! `state.*`, which only the operator may call. These methods also work when no daemon is up.

use purser_wire::payload::Failure;

use super::Call;
use crate::base::store::{Store, StoreError};
use crate::doors::api::methods::*;
use crate::fleet::Fleet;

pub(super) async fn answer(
    store: &Store,
    fleet: Option<&Fleet>,
    call: Call<'_>,
) -> Result<(), Failure> {
    match call.method {
        StateSnapshot::NAME => {
            let StateSnapshot { folder } = call.params()?;
            // Copy the databases first, so that the copy of the store names every database in the
            // backup.
            if let Some(fleet) = fleet {
                fleet.databases().snapshot(&folder).await?;
            }
            Ok(store.run(move |tables| tables.snapshot(&folder)).await?)
        }
        StateObservations::NAME => {
            if let Some(fleet) = fleet {
                fleet.providers().observations.save().await?;
            }
            call.respond::<StateObservations>(store.run(|tables| tables.observations()).await?)
        }
        StateForgetDefinitions::NAME => {
            let StateForgetDefinitions { tool } = call.params()?;
            if fleet.is_none_or(|fleet| fleet.pins().forget(&tool)) {
                store.run(move |tables| tables.delete_definitions(&tool)).await?;
            }
            Ok(())
        }
        StateRenewKey::NAME => {
            let StateRenewKey { key_file } = call.params()?;
            let old = store.run(move |tables| tables.renew_key(&key_file)).await?;
            call.respond::<StateRenewKey>([old])
        }
        StateReseal::NAME => {
            let StateReseal { key_file } = call.params()?;
            Ok(store.run(move |tables| tables.reseal_under(&key_file)).await?)
        }
        _ => Err(call.unknown()),
    }
}

impl From<StoreError> for Failure {
    fn from(error: StoreError) -> Self {
        Self::new("store", error)
    }
}
