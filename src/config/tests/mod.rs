mod accepted;
mod providers;
mod refused;

use std::fs;

use tempfile::TempDir;

use super::*;

/// The head of a valid tool, three lines long, to which a test adds keys.
const TOOL: &str = "[tools.t]\nimage = 'host'\ncommand = ['x']\n";
/// The head of a valid agent, to which a test adds keys.
const AGENT: &str = "[agents.a]\nimage = 'host'\ncommand = ['x']\n";

/// A config on disk.
struct Saved {
    folder: TempDir,
}

impl Saved {
    fn new(text: &str) -> Self {
        let saved = Self { folder: tempfile::tempdir().unwrap() };
        fs::write(saved.path(FILE_NAME), text).unwrap();
        saved
    }

    fn path(&self, name: &str) -> PathBuf {
        self.folder.path().canonicalize().unwrap().join(name)
    }

    fn load(&self) -> Result<Config, ConfigError> {
        load(&self.path(FILE_NAME)).map(|loaded| loaded.daemon)
    }

    fn problems(&self) -> Vec<String> {
        review(&self.path(FILE_NAME)).unwrap().1.iter().map(ToString::to_string).collect()
    }
}
