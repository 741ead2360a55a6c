//! Servers that are programs or scripts of this machine, which run on the `host` image.

use std::path::{Path, PathBuf};

use toml_edit::Value;

use super::draft::{Base, Draft};
use super::entry::Variables;
use super::host::{Host, Text};
use super::{Skip, skip};

/// What they go on to run cannot be told from their arguments.
const LAUNCHERS: [&str; 10] =
    ["sh", "bash", "zsh", "fish", "ssh", "sudo", "wsl", "uv", "npm", "poetry"];
/// The `host` image has them wherever they are installed.
const INTERPRETERS: [&str; 2] = ["node", "python3"];
const PROJECT_FILES: [&str; 3] = ["package.json", "pyproject.toml", "pyvenv.cfg"];
const SCRIPTS: [&str; 5] = ["js", "mjs", "cjs", "ts", "py"];

pub(super) fn read(
    draft: &mut Draft,
    program: &str,
    arguments: &[Text],
    variables: &Variables,
) -> Result<(), Skip> {
    let name = program.rsplit('/').next().unwrap_or_default();
    if LAUNCHERS.contains(&name) {
        return skip(format!(
            "it is started through {name}; name the server itself, and import again"
        ));
    }
    let host = draft.host;
    let is_system = |folder| Path::new(folder).join(name).is_file();
    let command = match host.path(program) {
        Some(_) if name == "node" => name.to_owned(),
        Some(path) if path.is_file() => {
            draft.mirror(&project_of(&path, host), true);
            path.display().to_string()
        }
        None if name == "python" => "python3".to_owned(),
        None if INTERPRETERS.contains(&program) => program.to_owned(),
        None if name == program && ["/usr/bin", "/usr/local/bin"].into_iter().any(is_system) => {
            program.to_owned()
        }
        _ => return skip(format!("its program {name} was not found; give its full path")),
    };
    draft.set("image", "host");
    draft.set("command", Value::from_iter([command]));
    draft.note("it sees only /usr and its `volumes`; add whatever else its program needs");

    let mut arguments = arguments.to_vec();
    let is_script =
        |it: &&mut Text| SCRIPTS.iter().any(|end| it.value.ends_with(&format!(".{end}")));
    if let Some(script) = arguments.iter_mut().find(is_script) {
        let path = host.path(&script.value).or_else(|| host.path(&format!("./{}", script.value)));
        let Some(path) = path.filter(|path| path.is_file()) else {
            return skip("its script was not found; give its full path");
        };
        draft.mirror(&project_of(&path, host), true);
        script.value = path.display().to_string();
        draft.script = Some(path);
    }
    variables.iter().for_each(|(name, text)| draft.variable(Base::Host, name, text));
    draft.arguments(Base::Host, &arguments)
}

/// The folder that has `file`'s dependencies, or else the file alone.
fn project_of(file: &Path, host: &Host) -> PathBuf {
    let mut folders = file.ancestors().skip(1).take_while(|folder| !host.holds_home(folder));
    let is_project = |folder: &&Path| PROJECT_FILES.iter().any(|it| folder.join(it).exists());
    folders.find(is_project).unwrap_or(file).to_owned()
}
