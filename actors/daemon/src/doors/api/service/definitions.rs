//! `definitions.*`, which only the operator may call.

use purser_wire::payload::Failure;

use super::Call;
use crate::doors::api::methods::*;
use crate::doors::api::{NOT_LISTED, NOT_SHOWN};
use crate::fleet::Fleet;
use crate::fleet::tool::{Review, ReviewError};

pub(super) async fn answer(fleet: &Fleet, call: Call<'_>) -> Result<(), Failure> {
    let review = async |tool| Review::begin(fleet.pins(), tool, fleet.tools().await).await;
    match call.method {
        DefinitionsDiff::NAME => {
            let DefinitionsDiff { tool } = call.params()?;
            call.respond::<DefinitionsDiff>(review(tool).await?.show().await?)
        }
        DefinitionsApprove::NAME => {
            let DefinitionsApprove { tool } = call.params()?;
            call.respond::<DefinitionsApprove>(review(tool).await?.approve().await?)
        }
        _ => Err(call.unknown()),
    }
}

impl From<ReviewError> for Failure {
    fn from(error: ReviewError) -> Self {
        let kind = match error {
            ReviewError::NotListed(_) => NOT_LISTED,
            ReviewError::NotShown(_) => NOT_SHOWN,
            ReviewError::ChangedAgain(_) => "changed",
            ReviewError::Store(_) => "store",
        };
        Self::new(kind, error)
    }
}
