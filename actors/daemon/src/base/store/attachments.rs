//! The services that each agent declared at its last start. Those that its config lists are not
//! stored, since the config is read at every start of the daemon.

use std::collections::BTreeMap;

use super::{StoreError, Tables};
use crate::base::config::AgentName;
use crate::base::template::Template;

impl Tables {
    pub(crate) fn declared_services(
        &self,
    ) -> Result<BTreeMap<AgentName, Vec<Template>>, StoreError> {
        let mut query = self.sql.prepare("SELECT agent, templates FROM declared_services")?;
        let rows = query.query_map([], |row| <(String, String)>::try_from(row))?;
        rows.map(|row| {
            let (agent, templates) = row?;
            let read = agent.parse().ok().zip(serde_json::from_str(&templates).ok());
            read.ok_or_else(|| StoreError::Tampered(format!("the services of agent {agent:?}")))
        })
        .collect()
    }

    /// Replaces each of these agents' services.
    pub(crate) fn declare_services(
        &mut self,
        declared: &[(AgentName, Vec<Template>)],
    ) -> Result<(), StoreError> {
        let change = self.sql.transaction()?;
        for (agent, templates) in declared {
            if templates.is_empty() {
                change.execute("DELETE FROM declared_services WHERE agent = ?", [&**agent])?;
            } else {
                let templates = serde_json::json!(templates).to_string();
                change.execute(
                    "REPLACE INTO declared_services VALUES (?, ?)",
                    [&**agent, &templates],
                )?;
            }
        }
        Ok(change.commit()?)
    }
}
