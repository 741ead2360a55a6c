//! A server's command line. Wrappers such as `env` and `bash -c` are removed, and the rest goes to
//! the module for its program.

use std::{fs, mem};

use super::draft::Draft;
use super::host::{Host, Text, Variables};
use super::{Skip, docker, local, package, skip, uv};

/// `words` are as the file has them, and `host` fills in their variables.
pub(super) fn read(
    draft: &mut Draft,
    words: &[String],
    mut variables: Variables,
    host: &Host,
) -> Result<(), Skip> {
    let Some((program, arguments)) = words.split_first().filter(|(first, _)| !first.is_empty())
    else {
        return skip("it has neither a command nor a URL");
    };
    if let Some((name, value)) = assignment(program) {
        variables.insert(name.to_owned(), host.expand(value)?);
        return read(draft, arguments, variables, host);
    }
    let program = host.expand(program)?;
    let name = program.known()?.rsplit(['/', '\\']).next().unwrap_or_default().to_lowercase();
    let name = name.trim_end_matches(".exe").trim_end_matches(".cmd");
    match (name, arguments) {
        ("env" | "exec", rest) => return read(draft, rest, variables, host),
        ("cmd", [switch, rest @ ..]) if switch.eq_ignore_ascii_case("/c") => {
            return read(draft, rest, variables, host);
        }
        ("sh" | "bash" | "dash" | "zsh", [switches @ .., script]) if runs_script(switches) => {
            return read_script(draft, script, variables);
        }
        ("purser", _) if arguments.iter().any(|word| word == "mcp") => {
            return skip("it is Purser itself");
        }
        _ => {}
    }
    // A shell in an image has its own variables, so a `$NAME` in its script stays as it is.
    let arguments = words.iter().zip(arguments).map(|(previous, word)| {
        let is_script = previous == "-c" && word.contains(' ') && !word.contains('{');
        if is_script { Ok(word.as_str().into()) } else { host.expand(word) }
    });
    let arguments = &arguments.collect::<Result<Vec<_>, _>>()?;
    match (name, package::runner(name, arguments)) {
        (_, Some((runner, rest))) => package::read(draft, runner, rest, variables),
        ("docker" | "podman" | "nerdctl", _) => docker::read(draft, arguments, &variables),
        ("uv", _) => uv::read(draft, arguments, variables),
        _ => local::read(draft, &program.value, arguments, &variables),
    }
}

fn assignment(word: &str) -> Option<(&str, &str)> {
    let is_name = |name: &str| name.chars().all(|c| c.is_ascii_alphanumeric() || "_-.".contains(c));
    word.split_once('=').filter(|(name, _)| is_name(name))
}

/// Whether a shell's switches are `-c`, alone or with those for a login or an interactive shell.
fn runs_script(switches: &[String]) -> bool {
    let is_known = |switch: &String| {
        let letters = switch.strip_prefix('-');
        switch == "--login" || letters.is_some_and(|it| it.chars().all(|c| "ceil".contains(c)))
    };
    switches.iter().all(is_known) && switches.last().is_some_and(|last| last.contains('c'))
}

/// Reads a script that changes folder, exports variables, and then starts one program.
fn read_script(draft: &mut Draft, script: &str, mut variables: Variables) -> Result<(), Skip> {
    let refused = || {
        skip(
            "its shell script does more than `cd`, `export` and start one program; name the server \
             itself, with its variables in `env`, and import again",
        )
    };
    let commands = commands(script).unwrap_or_default();
    let Some((last, preparations)) = commands.split_last() else { return refused() };
    let shell = |draft: &Draft, variables: &Variables| {
        let mut host = draft.host.clone();
        host.variables.extend(variables.clone());
        host
    };
    for words in preparations {
        let host = shell(draft, &variables);
        match &words[..] {
            [verb, folder] if verb == "cd" => draft.change_folder(&host.expand(folder)?)?,
            [verb, pairs @ ..] if verb == "export" => {
                for (name, value) in pairs.iter().filter_map(|pair| assignment(pair)) {
                    variables.insert(name.to_owned(), host.expand(value)?);
                }
            }
            _ => return refused(),
        }
    }
    let host = shell(draft, &variables);
    read(draft, last, variables, &host)
}

/// The words of each command in a script, which `&&`, `;` and line ends separate. `None` if the
/// script uses any other syntax of the shell than quotes and upper-case variables.
fn commands(script: &str) -> Option<Vec<Vec<String>>> {
    let script = script.replace(" 2>/dev/null", "");
    let (mut lines, mut line, mut quote) = (Vec::new(), String::new(), None);
    let mut characters = script.chars().peekable();
    while let Some(character) = characters.next() {
        let next = characters.peek().copied().unwrap_or(' ');
        match (quote, character) {
            (None, '&') if next == '&' => {
                characters.next();
                lines.push(mem::take(&mut line));
                continue;
            }
            (None, ';' | '\n') => {
                lines.push(mem::take(&mut line));
                continue;
            }
            (None, '\'' | '"') => quote = Some(character),
            (Some(open), _) if open == character => quote = None,
            (None, '&' | '|' | '<' | '>' | '(' | ')' | '*') | (_, '`' | '\\') => return None,
            (Some('\''), '$') => return None,
            (_, '$') if next != '{' && !next.is_ascii_uppercase() => return None,
            _ => {}
        }
        line.push(character);
    }
    lines.push(line);
    lines.iter().filter(|line| !line.trim().is_empty()).map(|line| shlex::split(line)).collect()
}

/// Takes the next option off `words`, with its value unless `is_switch`. `None` at the first word
/// that is not an option.
pub(super) fn option<'a>(
    words: &mut &'a [Text],
    is_switch: impl Fn(&str) -> bool,
) -> Option<(&'a str, Text)> {
    let word = words.first().filter(|word| word.value.starts_with('-'))?;
    words.split_off_first();
    match word.value.as_str() {
        "--" => None,
        name if is_switch(name) => Some((name, Text::default())),
        // As in `-eNAME=value`.
        name if name.len() > 2 && name.as_bytes()[1].is_ascii_alphabetic() => {
            let value = name[2..].trim_start_matches('=').to_owned();
            Some((&name[..2], Text { value, ..word.clone() }))
        }
        name => word.split_once('=').or_else(|| Some((name, words.split_off_first()?.clone()))),
    }
}

/// The `NAME=value` lines of a file. Docker keeps the quotes around a value, and others remove them.
pub(super) fn variables_in(file: &Text, host: &Host, unquote: bool) -> Result<Variables, Skip> {
    let name = file.known()?;
    let text = fs::read_to_string(host.resolve(name).unwrap_or_default())
        .map_err(|error| Skip(format!("its variables in {name} cannot be read: {error}")))?;
    let lines = text.trim_start_matches('\u{feff}').lines().map(str::trim_start);
    let pairs = lines.filter(|line| !line.starts_with('#')).filter_map(|it| it.split_once('='));
    let pairs = pairs.map(|(name, value)| {
        let value = if unquote { unquoted(value.trim()) } else { value };
        (name.trim_start_matches("export ").trim().to_owned(), value.into())
    });
    Ok(pairs.collect())
}

fn unquoted(value: &str) -> &str {
    let inside = |quote| Some(value.strip_prefix(quote)?.split_once(quote)?.0);
    let bare = || value.split(" #").next().unwrap_or_default().trim_end();
    inside('"').or_else(|| inside('\'')).unwrap_or_else(bare)
}
