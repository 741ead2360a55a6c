//! The name of each scope's database and role.
//!
//! The name is random, so that it tells other scopes nothing and daemons can share a server. It is
//! never deleted, because a server that the config named earlier may still have the data.

use super::cipher::random;
use super::{StoreError, Tables};

impl Tables {
    /// The name, which is made on first use.
    pub(crate) fn name_database(&self, scope: &str) -> Result<String, StoreError> {
        let fresh = format!("purser_{}", hex::encode(random::<12>()));
        self.sql.execute("INSERT OR IGNORE INTO databases VALUES (?, ?)", (scope, fresh))?;
        let query = "SELECT name FROM databases WHERE scope = ?";
        Ok(self.sql.query_row(query, [scope], |row| row.get(0))?)
    }

    /// Each scope and its name, in order.
    pub(crate) fn database_names(&self) -> Result<Vec<(String, String)>, StoreError> {
        let mut query = self.sql.prepare("SELECT scope, name FROM databases ORDER BY scope")?;
        let rows = query.query_map([], |row| <(String, String)>::try_from(row))?;
        Ok(rows.collect::<Result<_, _>>()?)
    }
}
