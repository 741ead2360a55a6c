//! Who is on the other end of a link.

use std::rc::Rc;

/// A client of the provider. It owns containers and named volumes.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Identity(Option<Rc<str>>);

impl Identity {
    /// The daemon in this process. It may name host paths and local image sources.
    pub fn embedded() -> Self {
        Self(None)
    }

    /// A daemon elsewhere. Nothing of this host is opened at its word.
    pub fn remote(name: impl AsRef<str>) -> Self {
        Self(Some(name.as_ref().into()))
    }

    pub(crate) fn may_name_host_paths(&self) -> bool {
        self.0.is_none()
    }

    /// A file name that no other identity has.
    pub(crate) fn file_name(&self) -> String {
        let Some(name) = &self.0 else { return "embedded".to_owned() };
        let escaped = name.bytes().map(|byte| match byte {
            b'a'..=b'z' | b'A'..=b'Z' | b'0'..=b'9' | b'-' | b'_' => char::from(byte).to_string(),
            _ => format!("%{byte:02x}"),
        });
        format!("remote-{}", escaped.collect::<String>())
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
