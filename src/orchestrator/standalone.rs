//! Runs only a provider, for daemons on other machines.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};
use purser_daemon::FolderLock;
use purser_provider::Identity;
use purser_provider::listener::{Certificate, Credentials, ListenError, Listener};
use tracing::{error, info};

use super::{Signals, start_provider};
use crate::config::{Loaded, ProviderConfig, Tls};
use crate::logging;

/// How long an exit waits for work to finish, and then for the containers to be cleaned up.
const CLOSE_WAIT: Duration = Duration::from_secs(25);

/// Serves until SIGINT or SIGTERM. SIGHUP reads the tokens and the certificate again.
pub(crate) async fn provide(loaded: &Loaded, config: &ProviderConfig) -> Result<()> {
    let mut signals = Signals::new()?;
    let state_dir = &loaded.daemon.state_dir;
    let _lock = FolderLock::take(state_dir)?;
    let _logging = logging::start(&loaded.log, state_dir, true)?;
    let certificate = certificate(&config.tls, state_dir)?;
    let credentials = || credentials(config, certificate.as_ref());
    let listener = Listener::bind(config.listen, credentials()?).await?;
    let provider = start_provider(loaded).await?;
    let scheme = if certificate.is_some() { "wss" } else { "ws" };
    info!(actor = "provider", "listening on {scheme}://{}", listener.address());

    let renew = || match credentials().and_then(|renewed| listener.renew(renewed)) {
        Ok(()) => info!(actor = "provider", "read the tokens and the certificate again"),
        Err(why) => error!(actor = "provider", "keeping the old tokens and certificate: {why}"),
    };
    super::service_manager::report_ready(async || ());
    tokio::select! {
        never = listener.serve(&provider) => match never {},
        signal = signals.until_stop(renew) => info!(actor = "provider", "shutting down on {signal}"),
    }
    drop(listener);
    tokio::time::timeout(CLOSE_WAIT, provider.close())
        .await
        .context("a container did not stop in time")?;
    info!(actor = "provider", "stopped");
    Ok(())
}

fn certificate(tls: &Tls, state_dir: &Path) -> Result<Option<Certificate>, ListenError> {
    Ok(match tls {
        Tls::Off => None,
        Tls::Files(files) => Some(files.clone()),
        Tls::SelfSigned => Some(Certificate::self_signed(state_dir).inspect(|own| {
            info!(
                actor = "provider",
                "the certificate is self-signed; copy {} to each daemon's machine, and name the copy as `ca_file` in its [providers.NAME]",
                own.cert_file.display()
            );
        })?),
    })
}

fn credentials(
    config: &ProviderConfig,
    certificate: Option<&Certificate>,
) -> Result<Credentials, ListenError> {
    let identity = |name| {
        Identity::remote(name)
            .with_host_image(config.allow_host_image)
            .with_private_network(config.allow_private_network)
    };
    Credentials::read(
        config.tokens.iter().map(|(name, file)| (identity(name), &**file)),
        certificate,
    )
}
