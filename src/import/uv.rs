//! Servers that `uv run` starts. Such a server runs in its project's `.venv` if that has all its
//! requirements. Otherwise its dependencies become a `package`.

use std::fs;
use std::path::Path;

use purser_wire::payload::package::{Ecosystem, python_name};
use toml::{Table, Value};

use super::command::option;
use super::draft::{Base, Draft};
use super::host::{Text, Variables};
use super::package::{self, Wanted, python_versions};
use super::{Skip, is_in, local, skip};

/// The options of `uv run` that take no value, beside those of `uvx`.
const SWITCHES: &str = "--all-extras --all-groups --frozen --locked -m --module --no-dev \
                        --no-project --no-sync --offline --script";

/// A `uv run` command line.
#[derive(Default)]
struct Run {
    wanted: Wanted,
    project: Option<Text>,
    ignores_project: bool,
    /// Whether it asks for optional parts of the project.
    has_extras: bool,
    /// `python` for a script or a module.
    program: String,
    arguments: Vec<Text>,
}

pub(super) fn read(
    draft: &mut Draft,
    words: &[Text],
    mut variables: Variables,
) -> Result<(), Skip> {
    let mut run = parse(draft, words, &mut variables)?;
    let script = run.arguments.first().filter(|_| run.program == "python");
    let script = script.and_then(|script| draft.host.resolve(&script.value));
    // As in uv, a script that lists its own dependencies does not get the project's.
    if let Some(metadata) = script.as_deref().and_then(inline_metadata) {
        run.add_dependencies(&metadata);
        return run.start_as_package(draft, &variables);
    }
    let project = match &run.project {
        Some(folder) => draft.host.resolve(folder.known()?),
        None => {
            draft.host.folder_with("pyproject.toml").or_else(|| draft.host.folder_with(".venv"))
        }
    };
    let manifest = project.as_deref().and_then(manifest).unwrap_or_default();
    // `uv run --with NAME NAME` runs no code of the project that it happens to start in.
    let scripts = manifest.get("project").and_then(|project| project.get("scripts"));
    let is_own_code = run.program == "python"
        || scripts.is_some_and(|scripts| scripts.get(&run.program).is_some())
        || run.arguments.iter().any(|word| word.value.contains(".py"));
    let is_chosen = draft.host.is_of_project
        || draft.needs_folder
        || draft.project.starts_there
        || run.project.is_some();
    run.ignores_project |= !(run.wanted.requirements.is_empty() || is_own_code && is_chosen);
    let Some(project) = project.filter(|_| !run.ignores_project) else {
        return run.start_as_package(draft, &variables);
    };
    draft.needs_folder |= run.project.is_none();
    draft.mirror(&project, true);

    // The members of a workspace share the `.venv` at its root.
    let is_root = |folder: &&Path| *folder == project || workspace(folder).is_some();
    let venvs = draft.host.upwards(&project).filter(is_root).map(|folder| folder.join(".venv"));
    let venv = venvs.into_iter().find(|venv| venv.is_dir());
    if let Some(venv) = venv.filter(|venv| run.wanted.requirements.iter().all(|it| has(venv, it))) {
        let shown = venv.display();
        draft
            .note(format!("it runs in {shown} as that is; run `uv sync` when dependencies change"));
        let program = venv.join("bin").join(&run.program);
        return local::read(draft, &program.to_string_lossy(), &run.arguments, &variables);
    }
    let uv = manifest.get("tool").and_then(|tool| tool.get("uv"));
    let needs_build = manifest.contains_key("build-system")
        || uv.is_some_and(|uv| {
            ["package", "sources", "index"].iter().any(|it| uv.get(it).is_some())
        });
    let Some(Value::Table(metadata)) =
        manifest.get("project").filter(|_| !needs_build && !run.has_extras)
    else {
        let project = project.display();
        return skip(format!(
            "it needs a .venv in {project} with all its packages; run `uv sync` there, and import again"
        ));
    };
    let pinned = fs::read_to_string(project.join(".python-version")).ok();
    let pinned = pinned.and_then(|text| text.lines().next().map(python_versions));
    run.wanted.python = run.wanted.python.or(pinned);
    run.add_dependencies(metadata);
    draft.note("its project has no usable .venv, so it gets the dependencies that pyproject.toml lists now, not those of uv.lock");
    run.start_as_package(draft, &variables)
}

fn parse(draft: &mut Draft, mut words: &[Text], variables: &mut Variables) -> Result<Run, Skip> {
    let (mut run, mut is_run, mut is_module) = (Run::default(), false, false);
    let is_switch = |name: &str| is_in(SWITCHES, name) || is_in(package::SWITCHES, name);
    // Options may come before and after `run`.
    let first = loop {
        while let Some((name, value)) = option(&mut words, is_switch) {
            match name {
                "--directory" => value.known().and_then(|_| draft.change_folder(&value))?,
                "--project" => run.project = Some(value),
                "--no-project" => run.ignores_project = true,
                "-m" | "--module" => is_module = true,
                "--extra" | "--all-extras" | "--group" | "--all-groups" => run.has_extras = true,
                _ if is_switch(name) => {}
                _ => run.wanted.read_option((name, value), variables, &draft.host)?,
            }
        }
        match words.split_off_first() {
            Some(word) if is_run => break word,
            Some(word) if word.value == "run" => is_run = true,
            _ => return skip("of uv's commands, only `uv run` and `uvx` can be carried over"),
        }
    };
    let name = first.known()?;
    let start = match name {
        _ if is_module => vec!["-m".into(), first.clone()],
        _ if name.ends_with(".py") => vec![first.clone()],
        _ => Vec::new(),
    };
    run.program = if start.is_empty() && name != "python3" { name } else { "python" }.to_owned();
    run.arguments = [&start, words].concat();
    Ok(run)
}

impl Run {
    /// Reads the `[project]` table of a `pyproject.toml`, or a script's own metadata.
    fn add_dependencies(&mut self, metadata: &Table) {
        let listed = metadata.get("dependencies").and_then(Value::as_array).into_iter().flatten();
        self.wanted.requirements.extend(listed.filter_map(Value::as_str).map(String::from));
        // The first requirement becomes `package` and is always installed, so those with a
        // condition go last.
        self.wanted.requirements.sort_by_key(|requirement| requirement.contains(';'));
        let python = metadata.get("requires-python").and_then(Value::as_str).map(String::from);
        self.wanted.python = self.wanted.python.take().or(python);
    }

    fn start_as_package(self, draft: &mut Draft, variables: &Variables) -> Result<(), Skip> {
        if self.wanted.requirements.is_empty() {
            if let Some(python) = self.wanted.python {
                draft.note(format!("it asks for Python {python}, and gets your usual one"));
            }
            return local::read(draft, &self.program, &self.arguments, variables);
        }
        self.wanted.write(draft, Ecosystem::Pypi, variables)?;
        draft.set_list("command", vec![self.program]);
        draft.launch(Base::Package, &self.arguments, variables)
    }
}

fn manifest(project: &Path) -> Option<Table> {
    fs::read_to_string(project.join("pyproject.toml")).ok()?.parse().ok()
}

fn workspace(project: &Path) -> Option<Value> {
    manifest(project)?.get("tool")?.get("uv")?.get("workspace").cloned()
}

/// The TOML in a script's `# /// script` comment (PEP 723).
fn inline_metadata(script: &Path) -> Option<Table> {
    let text = fs::read_to_string(script).ok()?;
    let mut lines = text.lines().map(str::trim_end);
    lines.find(|line| *line == "# /// script")?;
    let block = lines.take_while(|line| *line != "# ///").filter_map(|line| line.strip_prefix('#'));
    block.collect::<Vec<_>>().join("\n").parse().ok()
}

/// Whether some version of a requirement is installed in `venv`.
fn has(venv: &Path, requirement: &str) -> bool {
    let start = python_name(requirement).to_lowercase().replace(['-', '.'], "_") + "-";
    let entries = |folder: &Path| folder.read_dir().into_iter().flatten().flatten();
    let mut installed =
        entries(&venv.join("lib")).flat_map(|it| entries(&it.path().join("site-packages")));
    installed.any(|entry| entry.file_name().to_string_lossy().to_lowercase().starts_with(&start))
}
