//! Which certificate authorities a container is given.

use purser_net::{Authorities, pem};
use purser_wire::payload::image::ImageSource;
use purser_wire::payload::sandbox::{Network, Sandbox};
use purser_wire::payload::trust::Trust;

/// The authorities of the request, and the private ones of this host. `None` leaves the container
/// as it is.
pub(super) fn of(sandbox: &Sandbox) -> Option<Trust> {
    let host = Authorities::of_host();
    let private = host.private.iter().map(pem).filter(|_| sandbox.network != Network::None);
    let authorities: String = private.chain(sandbox.authorities.iter().cloned()).collect();
    let has_bundle = matches!(sandbox.image, Some(ImageSource::Host | ImageSource::Package(_)));
    (!authorities.is_empty()).then(|| {
        let roots = if has_bundle { String::new() } else { host.bundle.clone() };
        Trust { authorities, roots }
    })
}
