//! Who is on the other end of a link.

use std::fmt;
use std::sync::Arc;

/// A client of the provider. It owns containers and named volumes.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Identity {
    name: Option<Arc<str>>,
    may_run_host_image: bool,
    may_reach_private: bool,
}

impl Identity {
    /// The daemon in this process. It may name host paths and local image sources.
    pub fn embedded() -> Self {
        Self { name: None, may_run_host_image: true, may_reach_private: true }
    }

    /// A daemon elsewhere. It may not name any path of this host.
    pub fn remote(name: impl AsRef<str>) -> Self {
        Self {
            name: Some(name.as_ref().into()),
            may_run_host_image: false,
            may_reach_private: false,
        }
    }

    /// Sets whether its containers may have the `host` image, which shows them this host's `/usr`.
    pub fn with_host_image(self, is_allowed: bool) -> Self {
        Self { may_run_host_image: is_allowed, ..self }
    }

    /// Sets whether its containers' `network` lists may allow this host and its private networks.
    pub fn with_private_network(self, is_allowed: bool) -> Self {
        Self { may_reach_private: is_allowed, ..self }
    }

    pub(crate) fn may_reach_private(&self) -> bool {
        self.may_reach_private
    }

    pub(crate) fn may_run_host_image(&self) -> bool {
        self.may_run_host_image
    }

    pub(crate) fn is_embedded(&self) -> bool {
        self.name.is_none()
    }

    pub(crate) fn may_name_host_paths(&self) -> bool {
        self.is_embedded()
    }

    /// A file name that no other identity has.
    pub(crate) fn file_name(&self) -> String {
        let Some(name) = &self.name else { return "embedded".to_owned() };
        let escaped = name.bytes().map(|byte| match byte {
            b'a'..=b'z' | b'A'..=b'Z' | b'0'..=b'9' | b'-' | b'_' => char::from(byte).to_string(),
            _ => format!("%{byte:02x}"),
        });
        format!("remote-{}", escaped.collect::<String>())
    }
}

impl fmt::Display for Identity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name.as_deref().unwrap_or("the embedded daemon"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_remote_name_leads_out_of_a_folder_or_to_the_embedded_identity() {
        assert_eq!(Identity::remote("../a%").file_name(), "remote-%2e%2e%2fa%25");
        assert_ne!(Identity::remote("embedded").file_name(), Identity::embedded().file_name());
    }
}
