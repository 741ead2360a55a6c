//! The `package` key.

use purser_wire::payload::adapter::Entry;
use purser_wire::payload::image::ImageSource;
use purser_wire::payload::package::{ARGUMENT_SECRETS, Ecosystem, NODE_OPTION};

use super::error::Checked;
use super::node::Table;

pub(super) fn read(entry: &Table) -> Checked<Option<ImageSource>> {
    entry.read("package", |node| {
        if entry.get("image").is_some() {
            return Err(node.problem("a package takes the place of `image`", "remove one of them"));
        }
        // A URL that stands here can hold a token.
        node.parse(node.text()?.trim()).map(ImageSource::Package).map_err(|it| node.hide_in(it))
    })
}

/// Has a package's interpreter replace each `${VARIABLE}` in its arguments that a secret goes to.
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
