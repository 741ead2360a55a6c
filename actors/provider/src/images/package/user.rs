//! The environment of whoever started the provider.

use std::collections::BTreeMap;
use std::env;
use std::path::PathBuf;

/// Does not implement `Debug`, because it may hold credentials.
pub(super) struct User {
    pub(super) variables: BTreeMap<String, String>,
    pub(super) home: Option<PathBuf>,
}

impl User {
    pub(super) fn current() -> Self {
        let variables = env::vars_os().filter(|(_, value)| !value.is_empty());
        let variables = variables
            .filter_map(|(name, value)| name.into_string().ok().zip(value.into_string().ok()));
        let home = env::home_dir().and_then(|home| home.canonicalize().ok());
        Self { variables: variables.collect(), home: home.filter(|home| home.parent().is_some()) }
    }

    /// The path in `variable`, or else `default` in the home folder.
    pub(super) fn path(&self, variable: &str, default: &str) -> Option<PathBuf> {
        let chosen = self.variables.get(variable).map(PathBuf::from);
        chosen.or_else(|| Some(self.home.as_ref()?.join(default)))
    }

    /// Each `program` on the PATH. Relative folders are skipped, since they may be untrusted.
    pub(super) fn programs(&self, program: &str) -> impl Iterator<Item = PathBuf> {
        let folders = self.variables.get("PATH").into_iter().flat_map(env::split_paths);
        folders
            .filter(|folder| folder.is_absolute())
            .map(move |folder| folder.join(program))
            .filter(|file| file.is_file())
    }
}
