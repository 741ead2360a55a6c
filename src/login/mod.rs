//! Signs in to a remote MCP server, as MCP's authorization specification describes. `rmcp` builds
//! the requests and checks the answers. The daemon does the refreshes.

mod browser;
mod callback;
mod discovery;
mod flow;
mod http;
mod keyboard;
pub(crate) mod local;

use anyhow::{Result, ensure};
use purser_daemon::StoredLogin;

pub(crate) use self::browser::Browser;
pub(crate) use self::callback::callback_url;
pub(crate) use self::flow::{Known, sign_in};
pub(crate) use self::http::Http;
pub(crate) use self::keyboard::Keyboard;

/// Asks the issuer to end the login. `false` if it offers no way to.
pub(crate) async fn revoke(http: &Http, login: &StoredLogin) -> Result<bool> {
    let mut statuses = Vec::new();
    for request in login.revocation_requests() {
        statuses.push(http.send(request).await?.status());
    }
    // Many issuers cannot revoke an access token, and let it expire. So only the first answer counts.
    let Some(status) = statuses.first() else { return Ok(false) };
    ensure!(status.is_success(), "{} answered HTTP {status}", login.issuer);
    Ok(true)
}
