//! Servers that `docker run` starts.

use std::collections::BTreeMap;

use toml_edit::Value;

use super::command::{option, variables_in};
use super::draft::{Base, Draft};
use super::host::{Text, Variables};
use super::project::Access;
use super::secrecy::is_secret_name;
use super::{Skip, is_in, skip};

/// The long options that take no value.
const SWITCHES: &str = "--detach --disable-content-trust --init --interactive --no-healthcheck \
                        --oom-kill-disable --privileged --publish-all --quiet --read-only --rm \
                        --sig-proxy --tty --use-api-socket";
/// The options that are dropped without a note, because Purser does not need them.
const NEEDLESS: &str = "--init --interactive --label -l --name --pull --quiet --rm --tty";

/// `outer` are the variables of the `docker` command itself.
pub(super) fn read(draft: &mut Draft, words: &[Text], outer: &Variables) -> Result<(), Skip> {
    let words = &words[usize::from(words.first().is_some_and(|it| it.value == "container"))..];
    let Some((_, mut words)) = words.split_first().filter(|(verb, _)| verb.value == "run") else {
        return skip("only `docker run` can be carried over; name the image in a tool of your own");
    };
    draft.ports.has_host_loopback = false;
    let (mut from_files, mut variables, mut keys) = (Variables::new(), Variables::new(), vec![]);
    let is_cluster = |name: &str| name[1..].chars().all(|c| "itdqP".contains(c));
    while let Some((name, value)) = option(&mut words, |it| is_in(SWITCHES, it) || is_cluster(it)) {
        match name {
            "-e" | "--env" => variables.extend(variable(draft, &value, outer)?),
            "--env-file" => from_files.extend(variables_in(&value, &draft.host, false)?),
            "-v" | "--volume" => volume(draft, &value)?,
            "--mount" => mount(draft, &value)?,
            "--entrypoint" => keys.push(("command", Value::from_iter([value.known()?]))),
            "--network" | "--net" if value.value == "none" => keys.push(("network", "none".into())),
            "--network" | "--net" if value.value == "host" => draft.ports.has_host_loopback = true,
            "-w" | "--workdir" if draft.project.is_whole(&value, &value.value) => {}
            "-w" | "--workdir" => keys.push(("workdir", value.known()?.into())),
            "-u" | "--user" => keys.push(("user", value.known()?.into())),
            "-m" | "--memory" => keys.push(("memory", value.known()?.into())),
            "--cpus" => keys.push(("cpus", value.known()?.into())),
            "--pids-limit" => keys.push(("pids", value.known()?.into())),
            _ if is_in(NEEDLESS, name) || is_cluster(name) => {}
            _ => draft.note(format!("its option {name} is left out")),
        }
    }
    let [image, arguments @ ..] = words else { return skip("its `docker run` names no image") };
    let image = image.known()?;
    if !image.contains('/') {
        draft.note(format!("{image} is pulled from Docker Hub; if you built it, change `image`"));
    }
    // In the config, the plain name `host` means this machine's own programs.
    draft.set("image", if image == "host" { "host:latest" } else { image });
    keys.into_iter().for_each(|(key, value)| draft.set(key, value));
    from_files.extend(variables);
    from_files.iter().for_each(|(name, text)| draft.variable(Base::Image, name, text));
    draft.arguments(Base::Image, arguments)
}

/// `NAME=value`, or `NAME` alone, which takes its value from the `docker` command's environment.
fn variable(
    draft: &mut Draft,
    word: &Text,
    outer: &Variables,
) -> Result<Option<(String, Text)>, Skip> {
    if let Some((name, value)) = word.split_once('=') {
        return Ok(Some((name.to_owned(), value)));
    }
    let name = word.known()?;
    let inherited = draft.host.expand(&format!("${{{name}}}"))?;
    let is_optional = inherited.gap.is_some() && !is_secret_name(name);
    let value = outer.get(name).cloned().or((!is_optional).then_some(inherited));
    if value.is_none() {
        draft.note(format!("its {name} has no value here, and is left out"));
    }
    Ok(value.map(|value| (name.to_owned(), value)))
}

/// As [`Text::known`], but it may name a project that is not known yet.
fn known(word: &Text) -> Result<&str, Skip> {
    Text { project: None, ..word.clone() }.known()?;
    Ok(&word.value)
}

fn volume(draft: &mut Draft, word: &Text) -> Result<(), Skip> {
    let text = known(word)?;
    match text.split(':').collect::<Vec<_>>()[..] {
        [_scratch] => Ok(()),
        [source, inside] => attach(draft, word, source, inside, false),
        [source, inside, options] if inside.starts_with('/') => {
            attach(draft, word, source, inside, options.split(',').any(|it| it == "ro"))
        }
        _ => skip(format!("its volume {text} is not valid on this machine; correct it")),
    }
}

fn mount(draft: &mut Draft, word: &Text) -> Result<(), Skip> {
    let fields =
        known(word)?.split(',').map(|field| field.split_once('=').unwrap_or((field, "true")));
    let fields: BTreeMap<_, _> = fields.collect();
    let field = |names: &[&str]| names.iter().find_map(|name| fields.get(name).copied());
    let read_only = field(&["readonly", "ro"]).is_some_and(|it| !matches!(it, "false" | "0"));
    match field(&["source", "src"]).zip(field(&["target", "destination", "dst"])) {
        Some((source, inside)) => attach(draft, word, source, inside, read_only),
        // A temporary folder needs no volume, since the container's files are writable.
        None => Ok(()),
    }
}

/// `source` and `inside` are parts of `word`.
fn attach(
    draft: &mut Draft,
    word: &Text,
    source: &str,
    inside: &str,
    read_only: bool,
) -> Result<(), Skip> {
    if draft.project.is_whole(word, source) && draft.project.access.is_none() {
        draft.project.need(if read_only { Access::Read } else { Access::Write });
        draft.project.path = (inside != source).then(|| inside.to_owned());
    } else if let Some(path) = draft.host.path(source) {
        draft.mount(&path, inside, read_only);
    } else if source.starts_with(|c: char| c.is_ascii_alphanumeric()) {
        draft.note(format!("its volume {source} starts empty; the files stay in Docker's volume"));
        draft.volume(source, inside, read_only);
    } else {
        return skip(format!("it mounts {source}; import from the project's folder"));
    }
    Ok(())
}
