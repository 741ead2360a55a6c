//! What each entry was seen to do. No write here may use the vault's reserve.

use std::collections::HashSet;

use purser_wire::payload::egress::MAX_OBSERVATIONS;

use super::{StoreError, Tables};
use crate::base::observation::{Observation, Observed};

/// More than a row takes, with the longest host name.
const ROW_SIZE: u64 = 1024;

impl Tables {
    /// Skips an observation that is already stored, or whose owner already has `MAX_OBSERVATIONS`.
    pub(crate) fn add_observations(
        &mut self,
        all: &[(String, Observation)],
    ) -> Result<(), StoreError> {
        self.reserve_beyond(ROW_SIZE * all.len() as u64)?;
        let insert = "INSERT OR IGNORE INTO observations SELECT ?1, ?2, unixepoch()
                      WHERE (SELECT count(*) FROM observations WHERE owner = ?1) < ?3";
        let change = self.sql.transaction()?;
        for (owner, observation) in all {
            let text = serde_json::json!(observation).to_string();
            change.execute(insert, (owner, text, MAX_OBSERVATIONS as i64))?;
        }
        Ok(change.commit()?)
    }

    pub(crate) fn observations(&self) -> Result<Vec<Observed>, StoreError> {
        let query = "SELECT owner, min(first_at), json_group_array(json(observation))
                     FROM observations GROUP BY owner";
        let mut query = self.sql.prepare(query)?;
        let rows = query.query_map([], |row| <(String, i64, String)>::try_from(row))?;
        rows.map(|row| {
            let (owner, since, list) = row?;
            let damaged = |_| StoreError::Tampered(format!("the hosts of {owner:?}"));
            Ok(Observed {
                observations: serde_json::from_str(&list).map_err(damaged)?,
                owner,
                since,
            })
        })
        .collect()
    }

    pub(crate) fn retain_observations(&self, owners: &HashSet<String>) -> Result<(), StoreError> {
        let delete = "DELETE FROM observations WHERE owner NOT IN (SELECT value FROM json_each(?))";
        Ok(self.sql.execute(delete, [serde_json::json!(owners).to_string()]).map(drop)?)
    }
}
