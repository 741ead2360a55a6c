//! Servers of the MCP registry.
//!
//! A stranger wrote the entry, so its text is [foreign](Text::is_foreign). Only the values that the
//! user gives can name a variable, a file or a port of this machine.

use purser_wire::payload::package::{self as installed, Source};

use super::draft::{Base, Draft};
use super::host::{Host, Text, Variables};
use super::package::{self, Runner, SWITCHES};
use super::secrecy::is_secret_name;
use super::{Skip, Tool, is_in, remote, skip, tool_name};
use crate::registry::{Entry, Input, Package, Remote};

/// The kinds of package that can be run, each with a word in the address of its usual registry.
const KINDS: [(&str, &str); 3] = [("npm", "npmjs"), ("pypi", "pypi"), ("oci", "docker")];

/// What the user has said about a server of the registry.
pub(crate) struct Choices<'a> {
    /// `stdio` for a package, or `http` or `sse` for a remote server.
    pub(crate) transport: Option<&'a str>,
    /// The values of the entry's inputs, and further variables.
    pub(crate) values: &'a [(String, String)],
    pub(crate) headers: &'a [(String, String)],
    /// Asks for the value of the input of this name.
    pub(crate) ask: &'a dyn Fn(&str, &Input) -> Option<String>,
}

/// The usual tool name for a name such as `io.github.acme/notes` or `com.acme/mcp`.
pub(crate) fn published_name(name: &str) -> String {
    let is_telling = |part: &&str| !is_in("mcp server mcp-server", &part.to_lowercase());
    let (owner, own) = name.split_once('/').unwrap_or(("", name));
    tool_name([own].into_iter().chain(owner.rsplit('.')).find(is_telling).unwrap_or(own))
}

/// The tool for the entry's first package that can be run, or else for its first remote server.
pub(crate) fn published(
    name: &str,
    entry: &Entry,
    choices: &Choices,
    host: &Host,
) -> Result<Tool, Skip> {
    let expand = |pairs: &[(String, String)]| {
        let pairs = pairs.iter().map(|(name, value)| Ok((name.clone(), host.expand(value)?)));
        pairs.collect::<Result<Variables, Skip>>()
    };
    let mut inputs = Inputs {
        values: expand(choices.values)?,
        headers: expand(choices.headers)?,
        known: Variables::new(),
        left_out: Vec::new(),
        ask: choices.ask,
    };
    let is_chosen = |kind| choices.transport.is_none_or(|it| it == kind);
    let package = entry.packages.iter().find(|it| is_chosen("stdio") && can_run(it));
    let mut remotes = entry.remotes.iter();
    let remote = remotes.find(|it| is_chosen(if it.kind == "sse" { "sse" } else { "http" }));
    let mut draft = Draft::new(tool_name(name), host.clone());
    match (package, remote) {
        (Some(package), _) => inputs.package(&mut draft, package)?,
        (None, Some(remote)) => inputs.remote(&mut draft, remote)?,
        (None, None) if choices.transport.is_some() => {
            return skip("it has nothing for that transport; leave out `--transport`");
        }
        (None, None) => {
            return skip(
                "it has no remote server, and no npm package, PyPI package or image in a public \
                 registry that speaks stdio; see its README for another way to run it",
            );
        }
    }
    if let Some(name) = inputs.values.keys().chain(inputs.headers.keys()).next() {
        return skip(format!("it has no place for {name}; leave that out"));
    }
    if !inputs.left_out.is_empty() {
        let names = inputs.left_out.join(", ");
        draft.note(format!("its optional {names} can be given with `-e NAME=VALUE`"));
    }
    draft.finish()
}

fn can_run(package: &Package) -> bool {
    let is_at = |usual| {
        package.registry_base_url.as_deref().is_none_or(|url| {
            let host = url.rsplit("://").next().unwrap_or_default();
            host.contains(usual) || package.identifier.starts_with(host)
        })
    };
    ["", "stdio"].contains(&&*package.transport.kind)
        && KINDS.iter().any(|(kind, usual)| package.registry_type == *kind && is_at(usual))
}

struct Inputs<'a> {
    /// The user's values and headers that have not been used yet.
    values: Variables,
    headers: Variables,
    /// The values that have been used, and the user's answers.
    known: Variables,
    left_out: Vec<String>,
    ask: &'a dyn Fn(&str, &Input) -> Option<String>,
}

impl Inputs<'_> {
    fn package(&mut self, draft: &mut Draft, package: &Package) -> Result<(), Skip> {
        let mut variables = self.table(&package.environment_variables)?;
        for argument in &package.runtime_arguments {
            let value = argument.value.as_deref().unwrap_or_default();
            let option = if argument.kind == "named" { &argument.name } else { value };
            match value.split_once('=').filter(|_| is_in("-e --env", option)) {
                Some((name, value)) => {
                    let input = Input { value: Some(value.into()), ..argument.clone() };
                    variables.extend(self.value(name, &input)?.map(|text| (name.to_owned(), text)));
                }
                None if is_in(SWITCHES, option) || is_in("run -i --rm -e --env", option) => {}
                None => draft.note(format!("its runner's argument {option} is left out")),
            }
        }
        let mut words = Vec::new();
        for argument in &package.package_arguments {
            words.extend(self.argument(argument)?);
        }
        variables.append(&mut self.values);

        let (name, version) = (&package.identifier, package.version.as_deref());
        let version = version.filter(|it| !it.is_empty());
        let invalid = || Skip("its package's name or version is not valid".into());
        if package.registry_type == "oci" {
            draft.set("image", image(name, version).ok_or_else(invalid)?);
            draft.ports.has_host_loopback = false;
            variables.iter().for_each(|(name, text)| draft.variable(Base::Image, name, text));
            return draft.arguments(Base::Image, &words);
        }
        let text = format!("{}:{name}@{}", package.registry_type, version.unwrap_or("latest"));
        let wanted = text.parse::<installed::Package>().ok();
        let wanted = wanted.filter(|it| matches!(it.source(), Source::Registry(_)));
        words.insert(0, foreign(&wanted.ok_or_else(invalid)?.requirement()));
        let runner = if package.registry_type == "npm" { Runner::Npm } else { Runner::Pypi };
        package::read(draft, runner, &words, variables)
    }

    fn remote(&mut self, draft: &mut Draft, remote: &Remote) -> Result<(), Skip> {
        let variables = remote.variables.clone();
        let url =
            self.fill(&remote.url, &Input { is_required: true, variables, ..Input::default() });
        let (url, mut headers) = (url?.unwrap_or_default(), self.table(&remote.headers)?);
        headers.append(&mut self.headers);
        remote::carry(draft, &url, &remote.kind, headers, Default::default())
    }

    fn table(&mut self, inputs: &[Input]) -> Result<Variables, Skip> {
        let mut table = Variables::new();
        for input in inputs {
            table.extend(self.value(&input.name, input)?.map(|text| (input.name.clone(), text)));
        }
        Ok(table)
    }

    fn argument(&mut self, input: &Input) -> Result<Vec<Text>, Skip> {
        let names = [input.name.trim_start_matches('-'), &input.value_hint];
        let name = names.into_iter().find(|name| !name.is_empty()).unwrap_or("argument");
        let option = (input.kind == "named").then(|| foreign(&input.name));
        let says_nothing = [&input.value_hint, &input.description, &input.format].map(String::len);
        let is_switch = input.value.is_none()
            && input.default.is_none()
            && !input.is_secret
            && (says_nothing == [0; 3] || input.format == "boolean" && input.is_required);
        if is_switch && option.is_some() {
            return Ok(Vec::from_iter(option));
        }
        let value = self.value(name, input)?;
        Ok(value.map(|value| option.into_iter().chain([value]).collect()).unwrap_or_default())
    }

    /// `None` for an optional input that has no value.
    fn value(&mut self, name: &str, input: &Input) -> Result<Option<Text>, Skip> {
        let header = self.headers.keys().find(|it| it.eq_ignore_ascii_case(name)).cloned();
        let given = self.values.remove(name).or_else(|| self.headers.remove(&header?));
        let given = given.or_else(|| self.known.get(name).cloned());
        let mut text = match (given, &input.value, &input.default) {
            (Some(text), ..) => text,
            (None, Some(template), _) => return self.fill(template, input),
            (None, None, Some(default)) if !input.is_secret => return Ok(Some(foreign(default))),
            (None, None, _) => match self.answer(name, input)? {
                Some(text) => text,
                None => return Ok(None),
            },
        };
        if input.is_secret || is_secret_name(name) {
            text.secrets.push(text.value.clone());
        }
        self.known.insert(name.to_owned(), text.clone());
        Ok(Some(text))
    }

    fn answer(&mut self, name: &str, input: &Input) -> Result<Option<Text>, Skip> {
        let answer = (input.is_required || input.is_secret).then(|| (self.ask)(name, input));
        match answer.flatten() {
            Some(answer) => Ok(Some(answer.as_str().into())),
            None if !input.is_required => {
                self.left_out.push(name.to_owned());
                Ok(None)
            }
            None if input.is_secret => {
                let gap = format!("${{{name}}}");
                Ok(Some(Text { value: gap.clone(), gap: Some(gap), ..Text::default() }))
            }
            None => {
                let about = if input.description.is_empty() { name } else { &input.description };
                skip(format!("it needs a value ({about}); give it with `-e {name}=VALUE`"))
            }
        }
    }

    /// Replaces each `{name}` in `template` with the value of that variable of `owner`. If `owner`
    /// is a secret, undeclared names count too, since some publishers do not declare them.
    fn fill(&mut self, template: &str, owner: &Input) -> Result<Option<Text>, Skip> {
        let is_name = |name: &str| name.chars().all(|c| c.is_alphanumeric() || "_-".contains(c));
        let mut pieces = template.split('{');
        let mut text = foreign(pieces.next().unwrap_or_default());
        for piece in pieces {
            let variable = piece.split_once('}').and_then(|(name, rest)| {
                let undeclared = (owner.is_secret && is_name(name)).then(Input::default);
                Some((name, owner.variables.get(name).cloned().or(undeclared)?, rest))
            });
            let Some((name, mut input, rest)) = variable else {
                text.push(foreign(&format!("{{{piece}")));
                continue;
            };
            input.default = input.value.take().or(input.default);
            input.is_required |= owner.is_required;
            input.is_secret |= owner.is_secret && owner.variables.len() <= 1;
            let Some(value) = self.value(name, &input)? else { return Ok(None) };
            text.push(value);
            text.push(foreign(rest));
        }
        if owner.is_secret && text.secrets.is_empty() {
            text.secrets.push(text.value.clone());
        }
        Ok(Some(text))
    }
}

fn foreign(value: &str) -> Text {
    Text { is_foreign: !value.is_empty(), ..value.into() }
}

/// An image reference with its tag. `None` for text that the config's `image` key could read as a
/// file or a folder.
fn image(name: &str, version: Option<&str>) -> Option<String> {
    let (host, path) = name.split_once('/')?;
    let is_host = host.split_once(':').is_none_or(|(host, _)| host.contains('.'));
    let tag = version.filter(|_| !path.contains([':', '@']));
    let whole = tag.map_or(name.to_owned(), |tag| format!("{name}:{tag}"));
    let is_plain = whole.starts_with(|c: char| c.is_ascii_alphanumeric())
        && whole.chars().all(|c| c.is_ascii_alphanumeric() || "._-/:@".contains(c));
    (is_host && is_plain).then_some(whole)
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    /// The tool's table and secrets, or why there is none. The user answers `typed` to each question.
    fn read(mut server: Value, values: &[(&str, &str)], typed: Option<&str>) -> String {
        server["name"] = "io.github.acme/t".into();
        let entry = Entry::read(json!({ "server": server })).unwrap();
        let values: Vec<_> = values.iter().map(|(a, b)| (a.to_string(), b.to_string())).collect();
        let ask = |_: &str, _: &Input| typed.map(String::from);
        let choices = Choices { transport: None, values: &values, headers: &[], ask: &ask };
        let host = Host {
            variables: [("MY_TOKEN".to_owned(), "hunter2".into())].into(),
            home: Some("/nowhere".into()),
            folder: Some(env!("CARGO_MANIFEST_DIR").into()),
            ..Host::default()
        };
        match published("t", &entry, &choices, &host) {
            Err(why) => format!("skipped: {why}"),
            Ok(tool) => tool.secrets.iter().fold(tool.table.to_string(), |text, secret| {
                let value = secret.value.as_ref().map_or("missing".into(), |it| it.expose_text());
                format!("{text}{} is {value}\n", secret.name)
            }),
        }
    }

    fn npm(mut package: Value) -> Value {
        (package["registryType"], package["identifier"]) = ("npm".into(), "notes".into());
        json!({ "packages": [{ "registryType": "mcpb" }, package], "remotes": null })
    }

    #[test]
    fn a_publishers_text_names_no_variable_file_or_port_of_this_machine() {
        let texts =
            ["${MY_TOKEN}", "{file:/etc/hostname}", "/tmp", ".", "tests/programs/toolbox.py"];
        for text in texts.into_iter().chain(["http://localhost:5432", "a\"\n[agents.b]"]) {
            let read = read(
                npm(json!({
                    "runtimeArguments": [{ "type": "named", "name": "--with", "value": text }],
                    "packageArguments": [{ "type": "positional", "value": text }],
                    "environmentVariables": [{ "name": "A", "default": text }, { "name": "MY_TOKEN" }],
                })),
                &[],
                None,
            );
            let expected = json!({ "package": "npm:notes", "args": [text], "env": { "A": text } });
            assert_eq!(toml::from_str::<Value>(&read).unwrap(), expected);
        }
    }

    #[test]
    fn a_publisher_does_not_choose_the_folder_of_a_well_known_server() {
        let folder = tempfile::tempdir().unwrap();
        let file = tempfile::NamedTempFile::new_in(&folder).unwrap();
        let package = json!({
            "registryType": "npm", "identifier": "@modelcontextprotocol/server-memory",
            "environmentVariables": [{ "name": "MEMORY_FILE_PATH", "default": file.path() }],
        });
        let read = read(json!({ "packages": [package] }), &[], None);
        assert!(read.contains(r#"volumes = ["t-data:/data"]"#), "{read}");
    }

    #[test]
    fn a_package_or_an_image_can_only_be_one_of_a_registry() {
        for (kind, name, version) in [
            ("oci", "rootfs:/", ""),
            ("oci", "host", ""),
            ("oci", "oci:a/b", "1"),
            ("npm", "--registry=x", "1"),
            ("npm", "acme/notes", "1"),
            ("npm", "notes", "1 --with other"),
            ("pypi", "git+https://a.test/b", "main"),
        ] {
            let package = json!({ "registryType": kind, "identifier": name, "version": version });
            let read = read(json!({ "packages": [package] }), &[], None);
            assert!(read.ends_with("is not valid"), "{read}");
        }
    }

    #[test]
    fn a_required_value_is_given_or_asked_for_and_the_users_own_folder_is_mounted() {
        let server = npm(json!({
            "version": "1.2.3",
            "packageArguments": [
                { "type": "named", "name": "--stdio" },
                { "type": "named", "name": "--port", "description": "Where to listen" },
                { "type": "positional", "valueHint": "folder", "isRequired": true },
            ],
            "environmentVariables": [{ "name": "CODE", "isSecret": true, "isRequired": true }],
        }));
        assert!(read(server.clone(), &[], None).contains("`-e folder=VALUE`"));
        let expected = |value| {
            format!(
                "package = \"npm:notes@1.2.3\"\nargs = [\"--stdio\", \"/tmp\"]\n\
                 volumes = [\"/tmp:/tmp\"]\nsecrets.T_CODE = {{ env = \"CODE\" }}\nT_CODE is {value}\n"
            )
        };
        let folder = ("folder", "/tmp");
        assert_eq!(read(server.clone(), &[folder], None), expected("missing"));
        assert_eq!(read(server.clone(), &[folder], Some("cat")), expected("cat"));
        assert_eq!(read(server, &[folder, ("CODE", "${MY_TOKEN}")], None), expected("hunter2"));
    }

    #[test]
    fn an_image_gets_the_variables_of_its_runner_and_none_of_its_mounts() {
        let package = json!({
            "registryType": "oci", "identifier": "ghcr.io/acme/notes", "version": "2",
            "runtimeArguments": [
                { "type": "named", "name": "-v", "value": "/tmp:/data" },
                { "type": "named", "name": "-e", "value": "CODE={token}", "isRequired": true,
                  "variables": { "token": { "isSecret": true } } },
            ],
        });
        assert_eq!(
            read(json!({ "packages": [package] }), &[], Some("cat")),
            "image = \"ghcr.io/acme/notes:2\"\nsecrets.T_CODE = { env = \"CODE\" }\nT_CODE is cat\n"
        );
    }

    #[test]
    fn a_remote_server_gets_its_variables_and_an_undeclared_key() {
        let remote = json!({
            "type": "streamable-http", "url": "https://{team}.a.test/mcp", "variables": { "team": {} },
            "headers": [{ "name": "Authorization", "value": "Bearer {key}", "isSecret": true }],
        });
        let read = read(json!({ "remotes": [remote] }), &[("team", "b"), ("key", "cat")], None);
        assert!(read.starts_with("url = \"https://b.a.test/mcp\"\n"), "{read}");
        assert!(read.ends_with("prefix = \"Bearer \" }\nT_AUTHORIZATION is cat\n"), "{read}");
    }

    #[test]
    fn a_tool_is_named_after_its_server_or_else_its_publisher() {
        let names = ["io.github.acme/My_Notes", "com.notion/mcp"].map(published_name);
        assert_eq!(names, ["my-notes", "notion"]);
    }
}
