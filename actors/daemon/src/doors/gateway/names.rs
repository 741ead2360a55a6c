//! Merged tool names: `TOOL_name`. A name that clients would reject is shortened and gets a hash.
//! The result depends only on the two names, so adding or restarting a server never changes it.

use sha2::{Digest, Sha256};

/// Clients allow about 60 characters, and put a prefix of their own in front.
const LONGEST: usize = 48;
const HASH_DIGITS: usize = 8;

fn is_allowed(c: char) -> bool {
    c.is_ascii_alphanumeric() || c == '_' || c == '-'
}

pub(super) fn merge(tool: &str, name: &str) -> String {
    let merged = format!("{tool}_{name}");
    if merged.len() <= LONGEST && name.chars().all(is_allowed) {
        return merged;
    }
    let readable =
        merged.chars().map(|c| if is_allowed(c) { c } else { '_' }).take(LONGEST - HASH_DIGITS - 1);
    format!(
        "{}-{}",
        readable.collect::<String>(),
        hex::encode(&Sha256::digest(name)[..HASH_DIGITS / 2])
    )
}

/// The tool and the rest. A tool's name has no `_`.
pub(super) fn split(merged: &str) -> Option<(&str, &str)> {
    merged.split_once('_')
}

/// Whether [`merge`] may have changed this name, so that only the tool's list can tell what it was.
pub(super) fn may_be_changed(name: &str) -> bool {
    name.rsplit_once('-').is_some_and(|(_, end)| {
        end.len() == HASH_DIGITS && end.bytes().all(|b| b.is_ascii_hexdigit())
    })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn a_name_that_fits_is_only_prefixed() {
        assert_eq!(merge("time", "get_current_time"), "time_get_current_time");
        assert_eq!(split("time_get_current_time"), Some(("time", "get_current_time")));
    }

    proptest! {
        #[test]
        fn names_fit_stay_apart_and_lead_back_to_their_tool(tool in "[a-z0-9-]{1,24}", stem in ".{0,80}") {
            let [one, other] = [format!("{stem}."), format!("{stem}/")].map(|name| merge(&tool, &name));
            prop_assert!(one.len() <= LONGEST && one.chars().all(is_allowed) && may_be_changed(&one));
            prop_assert_eq!(split(&one).map(|(tool, _)| tool), Some(tool.as_str()));
            prop_assert_ne!(one, other);
        }
    }
}
