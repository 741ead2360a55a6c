//! The keys `package`, `with` and `python`.

use purser_wire::payload::adapter::Entry;
use purser_wire::payload::image::ImageSource;
use purser_wire::payload::package::{
    ARGUMENT_SECRETS, Ecosystem, InvalidPackage, NODE_OPTION, Package,
};

use super::error::{Checked, Problem};
use super::node::{Node, Table};

pub(super) fn read(entry: &Table) -> Checked<Option<ImageSource>> {
    let Some(node) = entry.get("package") else {
        let stray = entry.get("with").or(entry.get("python"));
        let problem = |node: &Node| node.problem("only a package takes it", "add `package`");
        return stray.map_or(Ok(None), |node| Err(problem(node)));
    };
    if entry.get("image").is_some() {
        return Err(node.problem("a package takes the place of `image`", "remove one of them"));
    }
    let mut package: Package = node.text()?.trim().parse().map_err(|it| refused(node, &it))?;
    for node in entry.list("with", "[\"NAME\"]")? {
        package = package.with(node.text()?).map_err(|it| refused(node, &it))?;
    }
    if let Some(node) = entry.get("python") {
        package = package.on_python(node.text()?).map_err(|it| refused(node, &it))?;
    }
    Ok(Some(ImageSource::Package(package)))
}

/// The value is hidden, since it may be a URL with a token in it.
fn refused(node: &Node, error: &InvalidPackage) -> Problem {
    let message = error.to_string();
    let (cause, remedy) = message.split_once("; ").unwrap_or((&message, "correct it"));
    node.hide_in(node.problem(cause, remedy))
}

/// Tells a package's interpreter to replace `${VARIABLE}` in its arguments, for each variable that
/// holds a secret.
pub(super) fn fill_arguments(image: &ImageSource, entry: &mut Entry) {
    let ImageSource::Package(package) = image else { return };
    let words = || entry.command.iter().chain(&entry.args).flatten();
    let names = entry.secrets.values().filter_map(|slot| slot.env.as_deref());
    let names: Vec<_> =
        names.filter(|name| words().any(|word| word.contains(&format!("${{{name}}}")))).collect();
    if names.is_empty() {
        return;
    }
    entry.env.insert(ARGUMENT_SECRETS.to_owned(), names.join(" "));
    if package.ecosystem() == Ecosystem::Npm {
        *entry.env.entry("NODE_OPTIONS".to_owned()).or_default() += &format!(" {NODE_OPTION}");
    }
}
