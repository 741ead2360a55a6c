//! Every package of one install, with its version and its hashes. It names no registry, so it can be
//! installed from any mirror.

use purser_wire::payload::package::Ecosystem;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(untagged)]
pub(super) enum Tree {
    /// Lines of a requirements file.
    Python(Vec<String>),
    /// `npm.sh` describes it.
    Npm(Map<String, Value>),
}

impl Tree {
    /// Reads what a script printed, without the logins of its URLs.
    pub(super) fn parse(ecosystem: Ecosystem, printed: &str) -> Option<Self> {
        let text = without_logins(printed);
        let tree = match ecosystem {
            Ecosystem::Npm => Self::Npm(serde_json::from_str(&text).ok()?),
            Ecosystem::Pypi => Self::Python(text.lines().map(String::from).collect()),
        };
        tree.is_plain().then_some(tree)
    }

    /// Whether an installer finds no option and no variable in it. A package's build code could have
    /// written it, and it may be read next where a credential is at hand.
    pub(super) fn is_plain(&self) -> bool {
        let Self::Python(lines) = self else { return true };
        lines.iter().all(|line| {
            line.chars().all(|c| (c == ' ' || c.is_ascii_graphic()) && !"$\\\"'".contains(c))
                && line.split(' ').all(|word| !word.starts_with('-') || word.starts_with("--hash="))
        })
    }

    /// One that was read from a finished install has only versions.
    pub(super) fn has_hashes(&self) -> bool {
        match self {
            // A line with a repository has a commit instead.
            Self::Python(lines) => {
                lines.iter().all(|it| it.contains(" --hash=") || it.contains(" @ "))
            }
            Self::Npm(_) => self.text().contains("\"integrity\":"),
        }
    }

    /// As a script reads it.
    pub(super) fn text(&self) -> String {
        match self {
            Self::Python(lines) => lines.iter().flat_map(|line| [line.as_str(), "\n"]).collect(),
            Self::Npm(parts) => serde_json::to_string(parts).unwrap_or_default(),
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
