//! The names, labels and annotations of the Kubernetes objects that Purser creates.

use sha2::{Digest, Sha256};

/// The label of pods and claims that holds the provider's name.
pub(super) const PROVIDER: &str = "purser/provider";

/// The pod label that holds the name of the agent or tool.
pub(super) const NAME: &str = "purser/name";

/// The pod label that holds the id of the run.
pub(super) const RUN: &str = "purser/run";

/// The annotations of a claim that hold its owner's identity and the volume's name.
pub(super) const IDENTITY: &str = "purser/identity";
pub(super) const VOLUME: &str = "purser/volume";

const LONGEST_SLUG: usize = 40;

/// Turns any text into a DNS label: `_My Tool` becomes `my-tool`.
pub(super) fn slug(text: &str) -> String {
    let plain = |c: char| if c.is_ascii_alphanumeric() { c.to_ascii_lowercase() } else { '-' };
    let slug: String = text.chars().map(plain).take(LONGEST_SLUG).collect();
    Some(slug.trim_matches('-')).filter(|slug| !slug.is_empty()).unwrap_or("purser").to_owned()
}

/// Whether `text` is a DNS label that is short enough to be a provider's name.
pub fn is_dns_label(text: &str) -> bool {
    slug(text) == text
}

/// Returns `PROVIDER-SHOWN-HASH`. The hash covers `unique`, so different values give different names.
pub(super) fn object(provider: &str, shown: &str, unique: &[&str]) -> String {
    let hash = Sha256::digest(format!("{provider}/{}", unique.join("/")));
    format!("{provider}-{}-{}", slug(shown), hex::encode(&hash[..10]))
}

pub(super) fn claim(provider: &str, identity: &str, volume: &str) -> String {
    object(provider, volume, &[identity, volume])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_text_gives_a_dns_label() {
        assert_eq!(slug("_My Tool.é"), "my-tool");
        assert_eq!(slug("@@"), "purser");
        assert_eq!(slug(&"a".repeat(99)).len(), LONGEST_SLUG);
    }

    #[test]
    fn volumes_that_look_alike_or_have_other_owners_get_other_claims() {
        let own = claim("p", "ann", "a.b");
        for other in [claim("p", "ann", "a_b"), claim("p", "ann", "A.b"), claim("p", "bob", "a.b")]
        {
            assert_ne!(own, other);
        }
    }
}
