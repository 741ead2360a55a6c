//! Servers that `npx`, `uvx` and their kin run.

use purser_wire::payload::package::{Ecosystem, Package};
use toml_edit::Value;

use super::draft::{Base, Draft};
use super::entry::{Variables, option};
use super::host::Text;
use super::{Skip, remote, skip};

const RUNNERS: [(&str, Option<&str>, Ecosystem); 11] = [
    ("npx", None, Ecosystem::Npm),
    ("bunx", None, Ecosystem::Npm),
    ("pnpx", None, Ecosystem::Npm),
    ("npm", Some("exec"), Ecosystem::Npm),
    ("bun", Some("x"), Ecosystem::Npm),
    ("pnpm", Some("dlx"), Ecosystem::Npm),
    ("yarn", Some("dlx"), Ecosystem::Npm),
    ("uvx", None, Ecosystem::Pypi),
    ("uv", Some("tool run"), Ecosystem::Pypi),
    ("pipx", Some("run"), Ecosystem::Pypi),
    ("npm", Some("x"), Ecosystem::Npm),
];

/// Servers that save beside their own code, which is read-only here, and the variable and the file
/// name with which they save elsewhere.
const SAVERS: [(&str, &str, &str); 1] =
    [("@modelcontextprotocol/server-memory", "MEMORY_FILE_PATH", "memory.jsonl")];

/// A runner's options that take no value, and change nothing here.
const SWITCHES: &str = "-y --yes -q --quiet -s --silent --bun --prefer-online --prefer-offline \
                        --no-cache --refresh --isolated --native-tls --no-progress";

/// If `program` runs packages: from where, and its words after those that ask it to.
pub(super) fn runner<'a>(program: &str, words: &'a [Text]) -> Option<(Ecosystem, &'a [Text])> {
    RUNNERS.iter().filter(|(name, ..)| *name == program).find_map(|(_, verbs, ecosystem)| {
        let verbs: Vec<_> = verbs.iter().flat_map(|verbs| verbs.split(' ')).collect();
        let (start, rest) = words.split_at_checked(verbs.len())?;
        start.iter().map(|word| word.value.as_str()).eq(verbs).then_some((*ecosystem, rest))
    })
}

pub(super) fn read(
    draft: &mut Draft,
    ecosystem: Ecosystem,
    mut words: &[Text],
    variables: &Variables,
) -> Result<(), Skip> {
    let mut from = None;
    let is_switch = |name: &str| SWITCHES.split(' ').any(|switch| switch == name);
    while let Some((name, value)) = option(&mut words, is_switch) {
        match (name, ecosystem) {
            ("-p" | "--python", Ecosystem::Pypi) => {
                draft.note("it runs on this machine's usual Python, whatever `--python` said");
            }
            ("-p" | "--package" | "--from" | "--spec", _) if from.is_none() => from = Some(value),
            ("--yes" | "--loglevel", _) => {}
            _ if is_switch(name) => {}
            _ => {
                return skip(format!("`package` has nothing like its option {name}; use an image"));
            }
        }
    }
    // To pass over it could install a stranger's package of the same name.
    if let Some(name) = variables.keys().find(|name| names_registry(name)) {
        return skip(format!(
            "it sets {name}; move that to your registry settings, and import again"
        ));
    }
    let [first, arguments @ ..] = words else { return skip("it names no package") };
    let prefix = if ecosystem == Ecosystem::Npm { "npm" } else { "pypi" };
    let package = format!("{prefix}:{}", from.as_ref().unwrap_or(first).known()?);
    let Ok(package) = package.parse::<Package>() else {
        return skip(
            "it runs no plain name and version from a registry; write one, or use an image",
        );
    };
    let arguments = match arguments {
        [dashes, rest @ ..] if dashes.value == "--" && ecosystem == Ecosystem::Npm => rest,
        all => all,
    };
    if ecosystem == Ecosystem::Npm && package.name() == "mcp-remote" {
        return remote::read_bridge(draft, arguments, variables);
    }
    draft.set("package", package.to_string());
    if from.is_some() {
        draft.set("command", Value::from_iter([first.known()?]));
    }
    let mut variables = variables.clone();
    if let Some((_, variable, file)) = SAVERS.iter().find(|(name, ..)| *name == package.name()) {
        let path = variables.get(*variable).and_then(|text| draft.host.path(&text.value));
        if !path.is_some_and(|path| path.exists()) {
            variables.remove(*variable);
            draft.save_in_volume(variable, file);
        }
    }
    variables.iter().for_each(|(name, text)| draft.variable(Base::Package, name, text));
    draft.arguments(Base::Package, arguments)
}

fn names_registry(variable: &str) -> bool {
    let name = variable.to_uppercase();
    ["NPM_CONFIG_", "UV_", "PIP_"].iter().any(|start| name.starts_with(start))
        && ["REGISTRY", "INDEX", "USERCONFIG"].iter().any(|word| name.contains(word))
}
