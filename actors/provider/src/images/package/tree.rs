//! Every package of one install, with its version and its hashes. It names no registry, so it can be
//! installed from any mirror.

use std::collections::BTreeMap;

use purser_wire::payload::package::Ecosystem;
use serde::{Deserialize, Deserializer, Serialize, Serializer, de, ser};
use serde_json::Value;
use serde_json::value::{RawValue, to_raw_value};

#[derive(Clone, Debug, PartialEq)]
pub(super) enum Tree {
    /// Lines of a requirements file.
    Python(Vec<String>),
    /// The JSON object that `npm.sh` describes, in its [`compact`] form. Every start reads two
    /// trees, and as a `Value` each would take ten times the memory.
    Npm(String),
}

impl Serialize for Tree {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match self {
            Self::Python(lines) => lines.serialize(serializer),
            // Serialize it as a `Value`, since raw JSON would not be indented.
            Self::Npm(json) => {
                json.parse::<Value>().map_err(ser::Error::custom)?.serialize(serializer)
            }
        }
    }
}

impl<'de> Deserialize<'de> for Tree {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let json = <&RawValue>::deserialize(deserializer)?;
        let tree = match json.get().starts_with('{') {
            true => compact(json, 2).map(|json| Self::Npm(Box::<str>::from(json).into())),
            false => serde_json::from_str(json.get()).map(Self::Python),
        };
        tree.map_err(de::Error::custom)
    }
}

/// The text that a `Value` would be written as. The first `levels` levels of objects are parsed one
/// member at a time.
fn compact(json: &RawValue, levels: u8) -> serde_json::Result<Box<RawValue>> {
    if levels == 0 || !json.get().starts_with('{') {
        return to_raw_value(&json.get().parse::<Value>()?);
    }
    let members: BTreeMap<String, &RawValue> = serde_json::from_str(json.get())?;
    let members = members.into_iter().map(|(name, it)| Ok((name, compact(it, levels - 1)?)));
    to_raw_value(&members.collect::<serde_json::Result<BTreeMap<_, _>>>()?)
}

impl Tree {
    /// Reads what a script printed, without the logins of its URLs.
    pub(super) fn parse(ecosystem: Ecosystem, printed: &str) -> Option<Self> {
        let text = without_logins(printed);
        let tree = match ecosystem {
            Ecosystem::Npm => Self::Npm(text.parse().ok().filter(Value::is_object)?.to_string()),
            Ecosystem::Pypi => Self::Python(text.lines().map(String::from).collect()),
        };
        tree.is_plain().then_some(tree)
    }

    /// Whether the tree is free of anything that an installer would read as an option or a variable. A
    /// package's build code could have written it, and a later fetch that has credentials may read it.
    pub(super) fn is_plain(&self) -> bool {
        let Self::Python(lines) = self else { return true };
        lines.iter().all(|line| {
            line.chars().all(|c| (c == ' ' || c.is_ascii_graphic()) && !"$\\\"'".contains(c))
                && line.split(' ').all(|word| !word.starts_with('-') || word.starts_with("--hash="))
        })
    }

    /// A tree that was read from a finished install has only versions.
    pub(super) fn has_hashes(&self) -> bool {
        match self {
            // A line with a repository has a commit instead.
            Self::Python(lines) => {
                lines.iter().all(|it| it.contains(" --hash=") || it.contains(" @ "))
            }
            Self::Npm(json) => json.contains("\"integrity\":"),
        }
    }

    /// As a script reads it.
    pub(super) fn text(&self) -> String {
        match self {
            Self::Python(lines) => lines.iter().flat_map(|line| [line.as_str(), "\n"]).collect(),
            Self::Npm(json) => json.clone(),
        }
    }
}

fn without_logins(text: &str) -> String {
    let (mut done, mut rest) = (String::new(), text);
    while let Some((before, after)) = rest.split_once("://") {
        done.extend([before, "://"]);
        let authority = after.split(['/', '"', ' ', '\n']).next().unwrap_or_default();
        // The user of an SSH URL is no credential.
        let login = authority.rfind('@').filter(|_| !before.ends_with("ssh"));
        rest = &after[login.map_or(0, |at| at + 1)..];
    }
    done + rest
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tree_loses_the_logins_of_its_urls() {
        let printed = r#"{"a":"https://me:p@w@a.test/@b/c.tgz","b":"git+ssh://git@a.test/b#0"}"#;
        let tree = Tree::parse(Ecosystem::Npm, printed).unwrap();
        assert_eq!(tree.text(), printed.replace("me:p@w@", ""));
    }

    #[test]
    fn a_tree_is_the_same_however_the_lock_spells_it() {
        let spelt = r#"{ "b": true, "\u0061": { "y": { "q": [ 1 ], "p": "a  b" }, "x": {} } }"#;
        let tree = Tree::parse(Ecosystem::Npm, spelt).unwrap();
        for json in [spelt, &serde_json::to_string_pretty(&tree).unwrap()] {
            assert_eq!(serde_json::from_str::<Tree>(json).unwrap(), tree);
        }
    }

    #[test]
    fn a_python_tree_has_no_option_and_no_variable() {
        let parse = |text| Tree::parse(Ecosystem::Pypi, text);
        assert!(parse("a==1 --hash=sha256:0\nb @ git+https://a.test/b@0\n").unwrap().has_hashes());
        for text in
            ["-i https://a.test", "a==1 --no-binary a", "a @ https://a.test/${A}", "a\t-r b"]
        {
            assert_eq!(parse(text), None, "{text}");
        }
    }
}
