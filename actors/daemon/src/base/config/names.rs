//! Names that are validated once, and are then safe in paths, URLs, logs and suggested commands.

use std::borrow::Borrow;
use std::fmt;
use std::ops::Deref;
use std::str::FromStr;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("{name:?} is not a valid {what}; use {rule}")]
pub struct InvalidName {
    name: String,
    what: &'static str,
    rule: &'static str,
}

macro_rules! name {
    ($(#[$doc:meta])* $type:ident, $what:literal, $rule:literal, $is_valid:expr) => {
        $(#[$doc])*
        #[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        #[serde(try_from = "String")]
        pub struct $type(Arc<str>);

        impl FromStr for $type {
            type Err = InvalidName;

            fn from_str(name: &str) -> Result<Self, InvalidName> {
                let is_valid: fn(&str) -> bool = $is_valid;
                let invalid = || InvalidName { name: name.to_owned(), what: $what, rule: $rule };
                is_valid(name).then(|| Self(name.into())).ok_or_else(invalid)
            }
        }

        impl TryFrom<String> for $type {
            type Error = InvalidName;

            fn try_from(name: String) -> Result<Self, InvalidName> {
                name.parse()
            }
        }

        impl Deref for $type {
            type Target = str;

            fn deref(&self) -> &str {
                &self.0
            }
        }

        impl Borrow<str> for $type {
            fn borrow(&self) -> &str {
                &self.0
            }
        }

        impl fmt::Display for $type {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.0.fmt(f)
            }
        }
    };
}

name!(
    /// A tool's name. It has no `_`, so a merged name `TOOL_name` can be split at the first one.
    ToolName,
    "tool name",
    "1 to 24 lower-case letters, digits and `-`",
    |name| (1..=24).contains(&name.len()) && name.bytes().all(|b| matches!(b, b'a'..=b'z' | b'0'..=b'9' | b'-'))
);

name!(
    /// An agent's name.
    AgentName,
    "agent name",
    "1 to 64 letters, digits, `-` and `_`, starting with a letter or digit",
    |name| is_word(name, 64, "-_")
);

name!(
    /// The name of an entry in the vault.
    VaultKey,
    "vault key",
    "1 to 128 letters, digits and `-_./@:+`, starting with a letter or digit",
    |name| is_word(name, 128, "-_./@:+")
);

name!(
    /// A remote provider's name.
    ProviderName,
    "provider name",
    "1 to 64 letters, digits, `-` and `_`, starting with a letter or digit",
    |name| is_word(name, 64, "-_")
);

/// The table of the config that holds an entry.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum EntryKind {
    Tool,
    Agent,
}

impl EntryKind {
    pub fn table(self) -> &'static str {
        match self {
            Self::Tool => "tools",
            Self::Agent => "agents",
        }
    }

    /// The entry's full name, such as `tools.github`. Observations are stored under it.
    pub fn path(self, name: &str) -> String {
        format!("{}.{name}", self.table())
    }
}

fn is_word(name: &str, longest: usize, punctuation: &str) -> bool {
    name.len() <= longest
        && name.starts_with(|c: char| c.is_ascii_alphanumeric())
        && name.chars().all(|c| c.is_ascii_alphanumeric() || punctuation.contains(c))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_that_could_alter_a_path_or_a_merged_name_is_refused_with_the_rule() {
        for name in ["", "..", "a/b", "-rf", "a b", "a\n"] {
            assert!(name.parse::<AgentName>().is_err(), "{name:?}");
        }
        let error = "my_tool".parse::<ToolName>().unwrap_err().to_string();
        assert_eq!(
            error,
            "\"my_tool\" is not a valid tool name; use 1 to 24 lower-case letters, digits and `-`"
        );
    }
}
