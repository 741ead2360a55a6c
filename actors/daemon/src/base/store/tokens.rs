//! Each agent's bearer token. It is stored, so that clients keep working after the daemon restarts.

use std::collections::HashMap;

use rusqlite::Transaction;
use secrecy::{ExposeSecret, SecretString};

use super::cipher::random;
use super::rekey::Resealing;
use super::{StoreError, Tables};

impl Tables {
    pub(crate) fn tokens(&self) -> Result<HashMap<String, SecretString>, StoreError> {
        let mut query = self.sql.prepare("SELECT agent, sealed FROM tokens")?;
        let rows = query.query_map([], |row| <(String, Vec<u8>)>::try_from(row))?;
        rows.map(|row| {
            let (agent, sealed) = row?;
            let token = self.cipher.unseal(&place(&agent), &sealed)?;
            Ok((agent, token))
        })
        .collect()
    }

    /// Makes and stores a token. It replaces the agent's earlier one only if `renew` is set.
    pub(crate) fn issue_token(
        &mut self,
        agent: &str,
        renew: bool,
    ) -> Result<SecretString, StoreError> {
        self.delete_revoked_tokens()?;
        if !renew && let Some(token) = self.tokens()?.remove(agent) {
            return Ok(token);
        }
        let token = SecretString::from(hex::encode(random::<32>()));
        let sealed = self.cipher.seal(&place(agent), token.expose_secret());
        self.sql.execute("REPLACE INTO tokens VALUES (?, ?)", (agent, sealed))?;
        Ok(token)
    }

    /// If the deletion fails, these tokens are still never issued again by this process.
    pub(crate) fn revoke_tokens(&mut self, agents: Vec<String>) -> Result<(), StoreError> {
        self.revoked.extend(agents);
        self.delete_revoked_tokens()
    }

    pub(crate) fn delete_revoked_tokens(&mut self) -> Result<(), StoreError> {
        for agent in &self.revoked {
            self.sql.execute("DELETE FROM tokens WHERE agent = ?", [agent])?;
        }
        self.revoked.clear();
        Ok(())
    }
}

pub(super) fn reseal(change: &Transaction, keys: &Resealing) -> Result<(), StoreError> {
    let mut query = change.prepare("SELECT agent, sealed FROM tokens")?;
    let rows = query.query_map([], |row| <(String, Vec<u8>)>::try_from(row))?;
    for (agent, sealed) in rows.collect::<Result<Vec<_>, _>>()? {
        let sealed = keys.reseal(&place(&agent), &sealed)?;
        change.execute("UPDATE tokens SET sealed = ? WHERE agent = ?", (sealed, agent))?;
    }
    Ok(())
}

fn place(agent: &str) -> String {
    format!("the token of agent `{agent}`")
}
