//! `dependency_tools.*` and `accounts.*`.

use purser_wire::payload::Failure;

use super::Call;
use crate::doors::api::methods::*;
use crate::doors::api::{AccountRow, ToolRow};
use crate::fleet::Fleet;
use crate::fleet::tool::Tool;

pub(super) async fn answer(fleet: &Fleet, call: Call<'_>) -> Result<(), Failure> {
    let mut tools = fleet.tools().await;
    tools.retain(|tool| call.require(tool.name()).is_ok());
    let named = |name: &str| {
        let named: Vec<_> = tools.iter().filter(|tool| tool.is_named(name)).collect();
        if named.is_empty() { call.require(name).and(Err(Failure::missing())) } else { Ok(named) }
    };
    match call.method {
        ToolsList::NAME => call.respond::<ToolsList>(tools.iter().map(ToolRow::from)),
        ToolsGet::NAME => call.respond::<ToolsGet>(
            named(&call.params::<ToolsGet>()?.tool)?.into_iter().map(ToolRow::from),
        ),
        ToolsDelete::NAME => {
            for tool in named(&call.params::<ToolsDelete>()?.tool)? {
                call.audit(tool.name());
                tool.restart().await.map_err(|why| Failure::new("start", why.cause))?;
            }
            Ok(())
        }
        AccountsList::NAME => call.respond::<AccountsList>(tools.iter().map(account)),
        AccountsGet::NAME => call.respond::<AccountsGet>(
            named(&call.params::<AccountsGet>()?.tool)?.into_iter().map(account),
        ),
        _ => Err(call.unknown()),
    }
}

fn account(tool: &Tool) -> AccountRow {
    let assignment = tool.assignment();
    AccountRow {
        name: tool.name().to_owned(),
        permissions: assignment.definition.permissions().to_vec(),
        agents: assignment.agents,
    }
}
