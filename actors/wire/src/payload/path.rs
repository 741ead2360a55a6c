//! Paths inside a container.

use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

/// An absolute path as its components, none of which is empty, `.` or `..`, or holds `/` or NUL.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "Vec<String>")]
pub struct ContainerPath(Vec<String>);

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum InvalidPath {
    #[error("{0:?} is relative; a path inside a container starts with `/`")]
    Relative(String),
    #[error("{0:?} cannot be part of a path inside a container; use plain names only")]
    Component(String),
}

impl ContainerPath {
    pub fn components(&self) -> &[String] {
        &self.0
    }

    pub fn is_root(&self) -> bool {
        self.0.is_empty()
    }

    /// The folder that holds this path, and its name there. `None` for the root.
    pub fn split(&self) -> Option<(Self, &str)> {
        self.0.split_last().map(|(name, parent)| (Self(parent.to_vec()), name.as_str()))
    }

    /// Whether this is `other` or lies below it.
    pub fn starts_with(&self, other: &Self) -> bool {
        self.0.starts_with(&other.0)
    }

    /// The path, starting with `/`.
    pub fn to_path_buf(&self) -> PathBuf {
        self.to_string().into()
    }
}

impl TryFrom<Vec<String>> for ContainerPath {
    type Error = InvalidPath;

    fn try_from(components: Vec<String>) -> Result<Self, InvalidPath> {
        let is_bad =
            |name: &&String| matches!(name.as_str(), "" | "." | "..") || name.contains(['/', '\0']);
        match components.iter().find(is_bad) {
            Some(bad) => Err(InvalidPath::Component(bad.clone())),
            None => Ok(Self(components)),
        }
    }
}

impl FromStr for ContainerPath {
    type Err = InvalidPath;

    /// Parses a path, ignoring `.` and doubled or trailing slashes.
    fn from_str(text: &str) -> Result<Self, InvalidPath> {
        let rest = text.strip_prefix('/').ok_or_else(|| InvalidPath::Relative(text.to_owned()))?;
        rest.split('/')
            .filter(|name| !matches!(*name, "" | "."))
            .map(str::to_owned)
            .collect::<Vec<_>>()
            .try_into()
    }
}

impl fmt::Display for ContainerPath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "/{}", self.0.join("/"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn extra_slashes_and_dots_are_ignored() {
        assert_eq!("//a/./b/".parse::<ContainerPath>().unwrap().to_string(), "/a/b");
    }

    #[test]
    fn a_component_that_is_not_a_plain_name_is_refused() {
        assert_eq!("/a/../b".parse::<ContainerPath>(), Err(InvalidPath::Component("..".into())));
        for json in [r#"["a",""]"#, r#"["."]"#, r#"["a/b"]"#, r#"["a\u0000"]"#] {
            assert!(serde_json::from_str::<ContainerPath>(json).is_err(), "{json}");
        }
    }
}
