//! Servers that are programs or scripts of this machine, which run on the `host` image.

use std::path::{Path, PathBuf};
use std::{env, fs};

use super::draft::{Base, Draft, is_in_host_image};
use super::host::{Host, Text, Variables};
use super::{Skip, is_in, skip, words};

/// Programs whose arguments do not show what they will run.
const LAUNCHERS: &str = "sh bash dash zsh fish ssh sudo wsl npm pnpm yarn poetry pipenv conda";
/// Programs whose `run` command builds the server, and so writes to its project.
const BUILDERS: &str = "cargo dotnet go";

pub(super) fn read(
    draft: &mut Draft,
    program: &str,
    arguments: &[Text],
    variables: &Variables,
) -> Result<(), Skip> {
    let name = program.rsplit('/').next().unwrap_or_default();
    let first = arguments.first().map_or("", |word| word.value.as_str());
    if is_in(LAUNCHERS, name) || is_in(BUILDERS, name) && first == "run" {
        return skip(format!(
            "it is started through {name}; name the server itself, and import again"
        ));
    }
    // The `host` image has the user's usual Node and Python, wherever they are installed.
    let command = match (name, program) {
        ("node", _) => "node".to_owned(),
        (_, "python" | "python3") => "python3".to_owned(),
        _ => {
            let Some(path) = find(program, &draft.host) else {
                return skip(format!("its program {name} was not found; give its full path"));
            };
            draft.needs_folder |= program.contains('/') && !program.starts_with(['/', '~']);
            mount_program(draft, &path)?.display().to_string()
        }
    };
    if let [switch, module, ..] = arguments
        && switch.value == "-m"
    {
        let top = module.value.split('.').next().unwrap_or_default();
        let exists = |name: &str| draft.host.resolve(name).is_some_and(|path| path.exists());
        draft.needs_folder |= exists(top) || exists(&format!("{top}.py"));
    }
    start(draft, &command, arguments, variables)
}

/// Makes the tool run `command`, whose files are mounted already.
pub(super) fn start(
    draft: &mut Draft,
    command: &str,
    arguments: &[Text],
    variables: &Variables,
) -> Result<(), Skip> {
    draft.set("image", "host");
    draft.set_list("command", vec![command.to_owned()]);
    draft.note("it sees only /usr and its `volumes`; add whatever else its program needs");
    draft.launch(Base::Host, arguments, variables)
}

fn find(program: &str, host: &Host) -> Option<PathBuf> {
    if program.contains('/') {
        return host.resolve(program).filter(|path| path.is_file());
    }
    let folders = env::split_paths(host.variable("PATH").unwrap_or("/usr/local/bin:/usr/bin"));
    // A version manager's shim works only with the rest of that manager.
    let folders = folders.filter(|folder| folder.is_absolute() && !folder.ends_with("shims"));
    folders.map(|folder| folder.join(program)).find(|path| path.is_file())
}

/// Mounts what the program at `path` needs, and returns the path by which to start it.
fn mount_program(draft: &mut Draft, path: &Path) -> Result<PathBuf, Skip> {
    let is_venv = |folder: &&Path| folder.join("pyvenv.cfg").is_file();
    // A virtual environment's `python` is a link, and finds its packages by the link's own path.
    let is_kept = prefix(path).filter(is_venv).is_some();
    let real = path.canonicalize().ok().filter(|real| !is_kept && !is_in_host_image(real));
    let path = real.unwrap_or_else(|| path.to_owned());
    if let Some(venv) = prefix(&path).filter(is_venv) {
        mount_venv(draft, venv)?;
    } else if !prefix(&path).is_some_and(|prefix| mount_python(draft, prefix)) {
        draft.mount_code(&path);
    }
    Ok(path)
}

/// The folder above a program's `bin`.
fn prefix(program: &Path) -> Option<&Path> {
    program.parent()?.parent()
}

/// Mounts a virtual environment with its project, and the Python that it was made from.
fn mount_venv(draft: &mut Draft, venv: &Path) -> Result<(), Skip> {
    draft.mount_code(venv);
    let python = venv.join("bin/python");
    let unusable = || {
        let venv = venv.display();
        skip(format!(
            "the Python of {venv} is missing or shares its folder with other programs; make it again with a Python of uv, pyenv or the system"
        ))
    };
    let Ok(real) = python.canonicalize() else { return unusable() };
    // uv names the installation through a link, which the container needs too.
    let settings = fs::read_to_string(venv.join("pyvenv.cfg")).unwrap_or_default();
    let named = settings.lines().find_map(|line| Path::new(line.strip_prefix("home = ")?).parent());
    let prefixes = named.into_iter().chain(prefix(&real));
    let found = prefixes.filter(|prefix| is_in_host_image(prefix) || mount_python(draft, prefix));
    if found.count() == 0 { unusable() } else { Ok(()) }
}

/// Mounts the `bin` and `lib` of a folder that holds only a Python, if `prefix` is one. Unlike
/// `~/.local`, such a folder has `3`, `python` or `conda` in its path.
fn mount_python(draft: &mut Draft, prefix: &Path) -> bool {
    let own_part = draft.host.home.as_ref().and_then(|home| prefix.strip_prefix(home).ok());
    let name = own_part.unwrap_or(prefix).to_string_lossy().to_lowercase();
    let is_telling =
        |word: &str| word.contains('3') || word.contains("python") || word.contains("conda");
    let is_python = words(&name).any(is_telling)
        && prefix.join("bin/python3").is_file()
        && prefix.join("lib").is_dir();
    if is_python {
        ["bin", "lib"].iter().for_each(|part| draft.mirror(&prefix.join(part), true));
    }
    is_python
}
