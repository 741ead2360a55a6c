//! MCP through the daemon, beyond plain calls.

mod budget;
mod faults;
mod features;
mod odd;
mod official;
mod pins;
mod projects;
mod session;
mod sleeping;
mod stdio;
mod stored_lists;
mod tasks;

const QUIRKY: &str = "$HOST
    start_timeout = '2m'
    command = ['python3', '-S', '/programs/quirky_server.py']";

/// `quirky_server.py` as the tool `q` with these further keys, for the agents `a` and `b`.
fn quirky(keys: &str) -> String {
    format!(
        "[tools.q]
        {QUIRKY}
        {keys}
        [agents]
        a.tools = ['q']
        b.tools = ['q']"
    )
}
