//! The `image` key.

use purser_wire::payload::image::ImageSource;

use super::error::Checked;
use super::locate::Location;
use super::node::Node;

pub(super) fn read(node: &Node, location: &Location) -> Checked<ImageSource> {
    let text = node.text()?.trim();
    let path = |path| location.resolve(node, path);
    Ok(match text.split_once(':') {
        None if text == "host" => ImageSource::Host,
        Some(("oci", rest)) => match rest.split_once(':') {
            Some((folder, tag)) => {
                ImageSource::Oci { folder: path(folder)?, tag: Some(tag.into()) }
            }
            None => ImageSource::Oci { folder: path(rest)?, tag: None },
        },
        Some(("oci-archive", file)) => ImageSource::OciArchive(path(file)?),
        Some(("docker-archive", file)) => ImageSource::DockerArchive(path(file)?),
        Some(("rootfs", folder)) => ImageSource::Rootfs(path(folder)?),
        Some(("docker-daemon", name)) if could_be_reference(name) => {
            ImageSource::DockerDaemon(name.into())
        }
        _ if could_be_reference(text) => ImageSource::Registry(text.into()),
        _ => {
            return Err(node.expected(
                "a registry reference such as \"ghcr.io/acme/notes:1\", or \"host\", \"oci:DIR\", \
                 \"oci-archive:FILE\", \"docker-archive:FILE\", \"docker-daemon:NAME\" or \"rootfs:DIR\"",
            ));
        }
    })
}

/// Whether `text` looks like a registry reference rather than a path or a URL. The provider parses
/// it fully.
fn could_be_reference(text: &str) -> bool {
    text.starts_with(|c: char| c.is_ascii_alphanumeric())
        && text.chars().all(|c| c.is_ascii_alphanumeric() || "._-/:@".contains(c))
        && ![":/", ":."].iter().any(|path| text.contains(path))
        && ![".tar", ".tar.gz", ".tgz", ":", "/"].iter().any(|end| text.ends_with(end))
}
