//! The requests of one sign-in. The server chooses most of their URLs, so each is checked.

use std::time::Duration;

use anyhow::{Result, anyhow};
use hyper::{Request, Response};
use parking_lot::Mutex;
use purser_daemon::config::SignIn;
use purser_daemon::send_for_sign_in;
use rmcp::transport::auth::{AuthError, OAuthHttpClient, OAuthHttpClientFuture, OAuthHttpRequest};
use tokio::time::timeout;

const TIMEOUT: Duration = Duration::from_secs(30);

/// Errors are cut to this many characters, because one may quote a whole page.
const MAX_ERROR: usize = 500;

pub(crate) struct Http {
    pub(crate) config: SignIn,
    /// Why the latest request got no answer. `rmcp` leaves that out of some errors.
    failure: Mutex<Option<String>>,
}

impl Http {
    pub(crate) fn new(config: SignIn) -> Self {
        Self { config, failure: Mutex::default() }
    }

    pub(super) async fn send(&self, request: Request<Vec<u8>>) -> Result<Response<Vec<u8>>> {
        let host = request.uri().host().unwrap_or_default().to_owned();
        let answer = match timeout(TIMEOUT, send_for_sign_in(&self.config, request)).await {
            Ok(answer) => answer.map_err(|error| anyhow!(error)),
            Err(_) => Err(anyhow!("{host} did not answer within {} s", TIMEOUT.as_secs())),
        };
        *self.failure.lock() = answer.as_ref().err().map(ToString::to_string);
        answer
    }

    pub(super) fn explain(&self, error: AuthError) -> String {
        let failure = self.failure.lock().take();
        failure.unwrap_or_else(|| format!("{:#}", anyhow!(error))).chars().take(MAX_ERROR).collect()
    }
}

impl OAuthHttpClient for Http {
    fn execute(&self, request: OAuthHttpRequest) -> OAuthHttpClientFuture<'_> {
        Box::pin(async { Ok(self.send(request.request).await?) })
    }
}
