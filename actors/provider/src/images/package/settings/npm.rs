//! npm's settings: its two files and its variables, merged into one file.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use super::{IN_MEMORY, PackageError, Settings, User, lines, text};

const DEFAULT_REGISTRY: &str = "https://registry.npmjs.org";

/// By itself, npm takes more than a minute to give up on a registry.
const PROMPT_RETRIES: &str = "fetch-retry-mintimeout=1000\nfetch-retry-maxtimeout=5000\n";

/// The keys that are passed on, besides those of a scope or a registry. Others, such as `prefix`,
/// apply only to the host.
const KEYS: [&str; 20] = [
    "_auth",
    "_authToken",
    "before",
    "ca",
    "ca[]",
    "cafile",
    "cert",
    "fetch-retries",
    "fetch-timeout",
    "http-proxy",
    "https-proxy",
    "ignore-scripts",
    "key",
    "legacy-peer-deps",
    "min-release-age",
    "noproxy",
    "proxy",
    "registry",
    "replace-registry-host",
    "strict-ssl",
];

pub(super) fn read(prefix: &Path, user: &User) -> Result<Settings, PackageError> {
    let variables: BTreeMap<_, _> =
        user.variables.iter().filter_map(|(name, value)| Some((key_of(name)?, value))).collect();
    let chosen = |key| variables.get(key).map(PathBuf::from);
    let files = [
        Some("/etc/npmrc".into()),
        chosen("globalconfig").or_else(|| Some(prefix.join("etc/npmrc"))),
        chosen("userconfig").or_else(|| Some(user.home.as_ref()?.join(".npmrc"))),
    ];
    let mut entries = Vec::new();
    for file in files.iter().flatten() {
        let text = text(file, user)?.unwrap_or_default();
        let pairs = lines(&text).filter_map(|line| line.split_once('='));
        entries.extend(pairs.map(|(key, value)| (expand(key, user), expand(value, user))));
    }
    entries.extend(variables.iter().map(|(key, value)| (key.clone(), value.replace('\n', "\\n"))));

    let mut settings = Settings::default();
    settings.scan_url(DEFAULT_REGISTRY);
    let mut merged = PROMPT_RETRIES.to_owned();
    for (key, value) in entries {
        if key.starts_with("//") || key.ends_with(":registry") || KEYS.contains(&&*key) {
            settings.scan(&key, &value);
            merged += &format!("{key}={value}\n");
        }
        // Also set these as variables, because the build may not get the file. It needs
        // `legacy-peer-deps` since a tree depends on how peer dependencies were treated.
        if ["ignore-scripts", "legacy-peer-deps"].contains(&&*key) {
            settings.variables.insert(format!("npm_config_{}", key.replace('-', "_")), value);
        }
    }
    let file = format!("{IN_MEMORY}/npmrc");
    settings.variables.insert("npm_config_userconfig".to_owned(), file.clone());
    settings.files.insert(file, merged);
    Ok(settings)
}

/// The key that a variable sets.
fn key_of(variable: &str) -> Option<String> {
    let (start, key) = variable.split_at_checked("npm_config_".len())?;
    start.eq_ignore_ascii_case("npm_config_").then(|| match key.chars().next() {
        Some('/') => key.to_owned(),
        Some('_') => key.to_lowercase(),
        _ => key.to_lowercase().replace('_', "-"),
    })
}

/// Replaces each `${NAME}` that is set, and `${NAME?}` whether it is or not.
fn expand(text: &str, user: &User) -> String {
    let mut pieces = text.trim().split("${");
    let start = pieces.next().unwrap_or_default().to_owned();
    pieces.fold(start, |done, piece| {
        let replaced = piece.split_once('}').and_then(|(name, rest)| {
            let value = user.variables.get(name.trim_end_matches('?')).map(String::as_str);
            Some(value.or(name.ends_with('?').then_some(""))?.to_owned() + rest)
        });
        done + &replaced.unwrap_or_else(|| format!("${{{piece}"))
    })
}
