//! Servers that `npx`, `uvx` and similar programs run.

use std::fs;
use std::path::{Path, PathBuf};

use purser_wire::payload::package::{Ecosystem, Package, Source, python_name};
use serde_json::Value;

use super::command::{option, variables_in};
use super::draft::{Base, Draft};
use super::host::{Host, Text, Variables};
use super::{Skip, browser, is_in, local, remote, skip};

/// Where a runner looks for its package.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Runner {
    Project,
    ProjectThenNpm,
    Npm,
    Pypi,
}

const RUNNERS: [(&str, Runner); 12] = [
    ("npx", Runner::ProjectThenNpm),
    ("npm exec", Runner::ProjectThenNpm),
    ("npm x", Runner::ProjectThenNpm),
    ("bunx", Runner::ProjectThenNpm),
    ("bun x", Runner::ProjectThenNpm),
    ("pnpm exec", Runner::Project),
    ("pnpx", Runner::Npm),
    ("pnpm dlx", Runner::Npm),
    ("yarn dlx", Runner::Npm),
    ("uvx", Runner::Pypi),
    ("uv tool run", Runner::Pypi),
    ("pipx run", Runner::Pypi),
];

/// Servers that save a file beside their own code, where a container does not keep it. Each is
/// listed with the variable that sets the file's path, and the file's name.
const SAVERS: [(&str, &str, &str); 1] =
    [("@modelcontextprotocol/server-memory", "MEMORY_FILE_PATH", "memory.jsonl")];

/// A runner's options that take no value, and change nothing here.
pub(super) const SWITCHES: &str = "-y --yes -q --quiet -s --silent --bun --prefer-online \
    --prefer-offline -n --no-cache --refresh --isolated --native-tls --system-certs --no-progress \
    -U --upgrade --reinstall";
/// The options that keep `npx` from installing anything.
const ONLY_PROJECT: &str = "--no --no-install";
const FORGES: [(&str, &str); 3] =
    [("github:", "github.com"), ("gitlab:", "gitlab.com"), ("bitbucket:", "bitbucket.org")];

/// If `program` runs packages: which runner it is, and the words after its subcommand.
pub(super) fn runner<'a>(program: &str, words: &'a [Text]) -> Option<(Runner, &'a [Text])> {
    RUNNERS.iter().find_map(|(command, runner)| {
        let (start, rest) = words.split_at_checked(command.matches(' ').count())?;
        let start = [program].into_iter().chain(start.iter().map(|word| word.value.as_str()));
        start.eq(command.split(' ')).then_some((*runner, rest))
    })
}

/// What a command line asks to have installed.
#[derive(Default)]
pub(super) struct Wanted {
    /// The first becomes `package`, and the others `with`.
    pub(super) requirements: Vec<String>,
    pub(super) python: Option<String>,
}

impl Wanted {
    /// Reads an option that `uvx` and `uv run` share. With an unknown option, the server is skipped.
    pub(super) fn read_option(
        &mut self,
        (name, value): (&str, Text),
        variables: &mut Variables,
        host: &Host,
    ) -> Result<(), Skip> {
        match name {
            "-w" | "--with" => self.requirements.extend(requirement_list(value.known()?)),
            "-p" | "--python" => self.python = Some(python_versions(value.known()?)),
            "--env-file" => {
                let mut all = variables_in(&value, host, true)?;
                all.append(variables);
                *variables = all;
            }
            "--color" | "--link-mode" | "--refresh-package" | "--python-preference" => {}
            _ if is_in(SWITCHES, name) => {}
            _ => return unknown_option(name),
        }
        Ok(())
    }

    /// Sets `package`, `with` and `python`.
    pub(super) fn write(
        mut self,
        draft: &mut Draft,
        ecosystem: Ecosystem,
        variables: &Variables,
    ) -> Result<Package, Skip> {
        // Ignoring a registry variable could install a public package in place of a private one of
        // the same name.
        if let Some(name) = variables.keys().find(|name| names_registry(name)) {
            return skip(format!(
                "it sets {name}; move that to your registry settings, and import again"
            ));
        }
        let first = self.requirements.first().map_or("", String::as_str);
        let package = match parse(ecosystem, first) {
            Some(package) => {
                self.requirements.remove(0);
                Some(package)
            }
            // `package` takes no range of versions, so the whole requirement stays in `with`.
            None if ecosystem == Ecosystem::Pypi => parse(ecosystem, python_name(first)),
            None => None,
        };
        let mut others = self.requirements.iter();
        let is_valid = |package: &Package| others.all(|it| package.clone().with(it).is_ok());
        let Some(package) = package.filter(is_valid) else {
            return skip(
                "it installs something that is neither in a registry nor in a git repository at an \
                 HTTP URL with no login; name such a package, or use an image",
            );
        };
        draft.set("package", package.to_string());
        draft.set_list("with", self.requirements);
        if let Some(python) = self.python {
            draft.set("python", python);
        }
        Ok(package)
    }
}

fn unknown_option<T>(name: &str) -> Result<T, Skip> {
    skip(format!("Purser has no equivalent of its option {name}; remove that, or use an image"))
}

pub(super) fn read(
    draft: &mut Draft,
    mut runner: Runner,
    mut words: &[Text],
    mut variables: Variables,
) -> Result<(), Skip> {
    let ecosystem = if runner == Runner::Pypi { Ecosystem::Pypi } else { Ecosystem::Npm };
    let (mut wanted, mut names_command) = (Wanted::default(), false);
    let is_switch = |name: &str| is_in(SWITCHES, name) || is_in(ONLY_PROJECT, name);
    while let Some((name, value)) = option(&mut words, is_switch) {
        match (name, ecosystem) {
            ("--from" | "--spec", Ecosystem::Pypi) | ("-p" | "--package", Ecosystem::Npm) => {
                wanted.requirements.insert(0, value.known()?.to_owned());
                names_command = true;
            }
            (_, Ecosystem::Pypi) => {
                wanted.read_option((name, value), &mut variables, &draft.host)?
            }
            _ if is_in(ONLY_PROJECT, name) => runner = Runner::Project,
            _ if is_switch(name) || name == "--loglevel" => {}
            _ => return unknown_option(name),
        }
    }
    let [first, arguments @ ..] = words else { return skip("it names no package") };
    let first = first.known()?;
    let arguments = match arguments {
        [dashes, rest @ ..] if dashes.value == "--" && ecosystem == Ecosystem::Npm => rest,
        all => all,
    };
    if !names_command {
        wanted.requirements.insert(0, first.to_owned());
    }
    let main = parse(ecosystem, &wanted.requirements[0]);
    if ecosystem == Ecosystem::Npm && main.is_some_and(|it| it.name() == "mcp-remote") {
        return remote::read_bridge(draft, arguments, &variables);
    }
    if matches!(runner, Runner::Project | Runner::ProjectThenNpm) && !names_command {
        if let Some((project, program)) = in_project(first, &draft.host)? {
            draft.mirror(&project, true);
            draft.needs_folder = true;
            return local::start(draft, &program.to_string_lossy(), arguments, &variables);
        } else if runner == Runner::Project {
            return skip("its program is not in the project's node_modules; install it there");
        }
    }
    let package = wanted.write(draft, ecosystem, &variables)?;
    if names_command {
        draft.set_list("command", vec![first.to_owned()]);
    }
    if let Some((_, variable, file)) = SAVERS.iter().find(|(name, ..)| *name == package.name())
        && !variables.get(*variable).is_some_and(|text| draft.follows_project(text))
    {
        let chosen = variables.get(*variable).filter(|text| !text.is_foreign);
        let path = chosen.and_then(|text| draft.host.path(&text.value));
        if let Some(path) = path.filter(|path| path.exists()) {
            draft.mirror(own_folder(&path)?, false);
        } else {
            variables.remove(*variable);
            draft.save_in_volume(variable, file);
        }
    }
    let mut arguments = arguments.to_vec();
    browser::adapt(draft, package.name(), &mut arguments, &mut variables)?;
    draft.launch(Base::Package, &arguments, &variables)
}

/// The folder to mount for a file that is saved by a rename, which fails on a mount of the file alone.
fn own_folder(file: &Path) -> Result<&Path, Skip> {
    match file.parent().filter(|folder| folder.read_dir().is_ok_and(|it| it.count() == 1)) {
        Some(folder) => Ok(folder),
        None => skip(format!(
            "to save {} it would need that whole folder; move the file to a folder of its own",
            file.display()
        )),
    }
}

/// Reads a package as its runner takes it.
fn parse(ecosystem: Ecosystem, text: &str) -> Option<Package> {
    if ecosystem == Ecosystem::Pypi {
        // In `NAME @ git+URL` the name adds nothing, unless it has extras.
        let url = text.split_once('@').filter(|(name, url)| {
            name.trim() == python_name(name) && url.trim().starts_with("git+")
        });
        let text = url.map_or(text, |(_, url)| url);
        return format!("pypi:{text}").parse().ok();
    }
    let on_forge = FORGES.iter().find_map(|(name, host)| Some((*host, text.strip_prefix(name)?)));
    let is_shorthand = text.contains('/') && !text.contains(':') && !text.starts_with('@');
    let text = match on_forge.or(is_shorthand.then_some((FORGES[0].1, text))) {
        Some((host, path)) => format!("git+https://{host}/{path}"),
        None if text.starts_with("http") && text.contains("://") => format!("git+{text}"),
        None => text.to_owned(),
    };
    format!("npm:{text}").parse().ok()
}

/// The program that `npx` finds for `wanted` before it asks the registry, and its project.
fn in_project(wanted: &str, host: &Host) -> Result<Option<(PathBuf, PathBuf)>, Skip> {
    let package = parse(Ecosystem::Npm, wanted).filter(|_| !wanted.ends_with("@latest"));
    let package = package.filter(|package| matches!(package.source(), Source::Registry(_)));
    let Some((package, folder)) = package.zip(host.folder.as_ref()) else { return Ok(None) };
    let (name, version) = (package.name(), package.version());
    for project in host.upwards(folder) {
        let (own, modules) = (manifest(project), project.join("node_modules"));
        let installed = manifest(&modules.join(name));
        if version.is_some_and(|version| installed["version"] != version) {
            continue;
        }
        let own_file =
            own["bin"][name].as_str().or(own["bin"].as_str().filter(|_| own["name"] == name));
        let programs = [name, executable(name, &installed)].map(|it| modules.join(".bin").join(it));
        let mut programs = own_file.map(|file| project.join(file)).into_iter().chain(programs);
        if let Some(program) = programs.find(|program| program.is_file()) {
            return Ok(Some((project.to_owned(), program.components().collect())));
        }
        let is_declared =
            ["dependencies", "devDependencies"].iter().any(|it| own[it][name].is_string());
        let is_hoisted = host.folder_with(&format!("node_modules/{name}")).is_some();
        if own_file.is_some() || is_declared && !is_hoisted {
            let project = project.display();
            return skip(format!(
                "{name} belongs to {project}, but is not installed or built there"
            ));
        }
    }
    Ok(None)
}

/// A folder's `package.json`, or null.
fn manifest(folder: &Path) -> Value {
    serde_json::from_slice(&fs::read(folder.join("package.json")).unwrap_or_default())
        .unwrap_or_default()
}

/// A package's only executable, or else its name without the scope.
fn executable<'a>(name: &'a str, manifest: &'a Value) -> &'a str {
    let only =
        manifest["bin"].as_object().filter(|all| all.len() == 1).and_then(|it| it.keys().next());
    only.map_or(name.rsplit('/').next().unwrap_or(name), String::as_str)
}

/// Splits `a[x,y]>=1,<2,b` into its two requirements.
fn requirement_list(text: &str) -> Vec<String> {
    let mut list = Vec::<String>::new();
    for piece in text.split(',').map(str::trim) {
        let is_open = |last: &str| last.matches('[').count() > last.matches(']').count();
        match list.last_mut() {
            Some(last) if is_open(last) || python_name(piece).is_empty() => {
                *last += &format!(",{piece}");
            }
            _ => list.push(piece.to_owned()),
        }
    }
    list
}

/// The versions in uv's requests `3.12`, `>=3.11`, `cpython@3.12` and `/usr/bin/python3.12`.
pub(super) fn python_versions(request: &str) -> String {
    let name = request.trim().rsplit('/').next().unwrap_or_default();
    let versions = name.trim_start_matches("cpython").trim_start_matches("python");
    let versions = versions.trim_start_matches(['@', '-']).split('-').next().unwrap_or_default();
    if versions.is_empty() { "3" } else { versions }.to_owned()
}

fn names_registry(variable: &str) -> bool {
    let name = variable.to_uppercase();
    ["NPM_CONFIG_", "UV_", "PIP_"].iter().any(|start| name.starts_with(start))
        && ["REGISTRY", "INDEX", "USERCONFIG"].iter().any(|word| name.contains(word))
}
