//! Real `psql` in containers, and the host's view of the private server.

use super::{Process, Purser, Running, wait_for, wait_until};

/// A shell command that runs `sql` at `url`, and prints bare rows or the error.
pub(crate) fn psql(url: &str, sql: &str) -> String {
    format!("psql -XqAt -h 127.0.0.1 -v ON_ERROR_STOP=1 \"{url}\" 2>&1 <<'SQL'\n{sql}\nSQL")
}

impl Purser {
    /// Runs `sql` in the container of a `$AGENT`.
    pub(crate) fn sql(&self, agent: &str, sql: &str) -> Running {
        self.send(agent, &psql("$DATABASE_URL", sql))
    }

    /// Runs `sql` in the container of a toolbox. An error is its text.
    #[track_caller]
    pub(crate) fn tool_sql(&self, agent: &str, tool: &str, sql: &str) -> String {
        self.sh(agent, tool, &psql("$DATABASE_URL", sql)).ok().trim_end().to_owned()
    }

    /// Runs `sql` through `purser db shell`.
    pub(crate) fn db_shell(&self, scope: &str, sql: &str) -> Running {
        self.run(&["db", "shell", scope, "--", "-XqAtc", sql])
    }

    /// Waits until another session of the scope is running a query.
    #[track_caller]
    pub(crate) fn wait_for_query(&self, scope: &str) {
        let others = "select count(*) from pg_stat_activity
            where state = 'active' and pid <> pg_backend_pid()";
        wait_until("a query to run", || self.db_shell(scope, others).ok() == "1");
    }

    /// The first process of the private server.
    #[track_caller]
    pub(crate) fn postmaster(&self) -> Process {
        wait_for("the private server", || {
            let mut family = self.daemon().process().descendants().into_iter();
            family.find(|it| it.is_alive() && it.file("cmdline").contains("--hba_file"))
        })
    }
}
