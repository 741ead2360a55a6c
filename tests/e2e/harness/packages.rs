//! The registries of `tests/programs/package_registry.py`, as a user's settings name them.

use std::fs;
use std::process::Command;

use super::{Purser, Running, wait_for};

const SCRIPT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/programs/package_registry.py");

pub(crate) const REGISTRY_TOKEN: &str = "registry-token";

impl Purser {
    /// Serves `notes` for npm and PyPI, and names them in the home folder's settings. The file
    /// `later-version` publishes a second version.
    pub(crate) fn package_registry(&self) -> Running {
        let mut command = Command::new("/usr/bin/python3");
        command.args(["-S", SCRIPT]).arg(self.path("later-version"));
        let registry = Running::spawn(command);
        let at =
            wait_for("the registry", || Some(registry.stdout().strip_suffix('\n')?.to_owned()));
        let npmrc = format!("registry=http://{at}/npm/\n//{at}/npm/:_authToken={REGISTRY_TOKEN}\n");
        self.write(".npmrc", &npmrc);
        let index = format!("index-url = http://me:{REGISTRY_TOKEN}@{at}/pypi");
        fs::create_dir_all(self.path(".config/pip")).unwrap();
        // The machine's own settings may name another index.
        let settings =
            format!("[global]\n{index}\nextra-{index}\n[install]\n{index}\nextra-{index}\n");
        self.write(".config/pip/pip.conf", &settings);
        registry
    }
}

/// Whether the variable could change an installer's registry or interpreter.
pub(super) fn steers_installs(variable: &str) -> bool {
    let name = variable.to_uppercase();
    ["NPM_CONFIG_", "PIP_", "UV_", "NVM_", "PYENV_"].iter().any(|start| name.starts_with(start))
        || name.ends_with("_PROXY")
}
