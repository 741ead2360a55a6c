//! `postgres.*`. Its grants have no `within`, so they cover every database scope.

use purser_wire::payload::Failure;

use super::Call;
use crate::doors::api::methods::*;
use crate::resources::database::Databases;

pub(super) async fn answer(databases: &Databases, call: Call<'_>) -> Result<(), Failure> {
    let answer = async {
        match call.method {
            DatabasesList::NAME => call.respond::<DatabasesList>(databases.list().await?),
            DatabasesGet::NAME => {
                let DatabasesGet { scope } = call.params()?;
                call.respond::<DatabasesGet>([databases.get(&scope).await?])
            }
            DatabasesLogin::NAME => {
                let DatabasesLogin { scope } = call.params()?;
                call.respond::<DatabasesLogin>([databases.login(&scope).await?])
            }
            DatabasesDelete::NAME => {
                let DatabasesDelete { scope } = call.params()?;
                Ok(databases.delete(&scope).await?)
            }
            _ => Err(call.unknown()),
        }
    };
    answer.await.map_err(|failure| match failure.kind() {
        // The reason may name the operator's paths, hosts and users.
        Some(kind @ "database") if !call.authority.is_operator() => {
            Failure::new(kind, "the database server is not available")
        }
        _ => failure,
    })
}
