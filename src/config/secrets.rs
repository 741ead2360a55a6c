//! The `secrets` table of an entry.

use std::collections::BTreeMap;

use purser_wire::payload::ContainerPath;
use purser_wire::payload::adapter::{Program, SecretSpec};
use purser_wire::payload::secret::Mode;

use super::container::variable_name;
use super::error::Checked;
use super::node::{Node, Table};
use super::{hosts, oauth};

const KEYS: &[&str] = &["mode", "env", "file", "watch"];
/// On the wire, a login is a fixed secret whose value is its copy.
const MODES: &[(&str, Mode)] =
    &[("fixed", Mode::Fixed), ("rotating", Mode::Rotating), ("oauth", Mode::Fixed)];

/// `mounts` are the paths of the container's volumes, and whether each is read-only.
pub(super) fn read(
    entry: &Table,
    program: &Program,
    mounts: &[(ContainerPath, bool)],
) -> Checked<BTreeMap<String, SecretSpec>> {
    let mut specs = BTreeMap::<String, SecretSpec>::new();
    for node in entry.table("secrets")?.nodes() {
        let spec = spec(node)?;
        check_fit(node, &spec, program)?;
        if let Some(file) = &spec.file {
            check_file(node, file, &spec, mounts)?;
        }
        if let Some((other, _)) = specs.iter().find(|(_, other)| collide(&spec, other)) {
            let cause = format!("this secret goes to the same place as the secret {other}");
            return Err(node.problem(cause, "give each secret its own variable or file"));
        }
        let env = entry.table("env")?;
        if let Some(variable) = spec.env.as_ref().and_then(|name| env.get(name)) {
            let cause = format!("the secret {} goes to this variable too", node.key);
            return Err(variable.problem(cause, "remove it from `env`"));
        }
        specs.insert(node.key.clone(), spec);
    }
    Ok(specs)
}

/// The keys of one secret. The error shows `example` as a valid table.
pub(super) fn table<'a>(node: &'a Node, example: &str) -> Checked<&'a Table> {
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "_-".contains(c);
    if node.key.is_empty() || !node.key.chars().all(is_plain) {
        let problem =
            node.problem("this is not a secret's name", "use letters, digits, `_` and `-`");
        return Err(node.hide_in(problem));
    }
    node.table().map_err(|_| {
        node.hide_in(node.expected(format!(
            "where the secret goes, as in {example}; its value belongs in `purser vault set`"
        )))
    })
}

fn spec(node: &Node) -> Checked<SecretSpec> {
    let table = table(node, "{ env = \"TOKEN\" }")?;
    table.allow(&[KEYS, hosts::KEYS, oauth::KEYS])?;
    Ok(SecretSpec {
        mode: table.read("mode", |mode| mode.one_of(MODES))?.unwrap_or_default(),
        env: table.read("env", |env| variable_name(env, env.text()?))?,
        file: table.read("file", |file| file.parse(file.text()?))?,
        is_copy: oauth::is_chosen(table),
    })
}

fn check_fit(node: &Node, spec: &SecretSpec, program: &Program) -> Checked<()> {
    let is_native = matches!(program, Program::Native { .. });
    let (cause, remedy) = match (is_native, spec.mode, &spec.env, &spec.file) {
        (true, _, None, None) => return Ok(()),
        (true, ..) => {
            ("a native program is handed its secrets directly", "remove `env` and `file`")
        }
        (false, _, Some(_), _) | (false, _, _, None) if spec.is_copy => {
            ("a login goes in the file where its program keeps it", "set `file`, and no `env`")
        }
        (false, Mode::Rotating, Some(_), _) => (
            "a rotating secret cannot go in a variable, from which no new value can be read back",
            "use `file` and not `env`, or make it fixed",
        ),
        (false, Mode::Rotating, None, None) => ("the secret goes nowhere", "add file = \"/PATH\""),
        (false, Mode::Fixed, None, None) => {
            ("the secret goes nowhere", "add env = \"VARIABLE\" or file = \"/PATH\"")
        }
        (false, ..) => return Ok(()),
    };
    Err(node.problem(cause, remedy))
}

fn check_file(
    node: &Node,
    file: &ContainerPath,
    spec: &SecretSpec,
    mounts: &[(ContainerPath, bool)],
) -> Checked<()> {
    let volume_at = |path: &ContainerPath| mounts.iter().find(|(at, _)| at == path);
    let Some((folder, name)) = file.split().filter(|_| volume_at(file).is_none()) else {
        let cause = format!("{file} is a mount point, so the secret cannot be written there");
        return Err(node.problem(cause, "name a file such as /run/login/token"));
    };
    if spec.is_copy {
        let around = mounts.iter().filter(|(at, _)| folder.starts_with(at)).max();
        return around.filter(|(_, read_only)| *read_only).map_or(Ok(()), |(at, _)| {
            let cause =
                format!("the volume at {at} is read-only, and a program rewrites its login");
            Err(node.problem(cause, "put the file elsewhere, or make the volume writable"))
        });
    }
    let is_refused = match (spec.mode, volume_at(&folder)) {
        (Mode::Rotating, Some((_, read_only))) => *read_only,
        (Mode::Rotating, None) => folder.is_root(),
        (Mode::Fixed, volume) => volume.is_some(),
    };
    if is_refused {
        let what = if folder.is_root() { "the root" } else { "a volume" };
        let deeper = folder.to_path_buf().join("login").join(name);
        return Err(node.problem(
            format!("the folder of this secret's file is kept in memory, which cannot be done for {what}, {folder}"),
            format!("put the file in a folder of its own, as in {}", deeper.display()),
        ));
    }
    Ok(())
}

fn collide(a: &SecretSpec, b: &SecretSpec) -> bool {
    let files = a.file.as_ref().zip(b.file.as_ref());
    (a.env.is_some() && a.env == b.env)
        || files.is_some_and(|(a, b)| a.starts_with(b) || b.starts_with(a))
}
