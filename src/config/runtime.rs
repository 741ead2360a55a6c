//! The keys of the `[provider]` table that say what runs containers.

use super::error::Checked;
use super::node::{Node, Table};

pub(super) const KEYS: &[&str] = &["runtime", "kubernetes"];

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum RuntimeConfig {
    Embedded,
    #[cfg(feature = "kubernetes")]
    Kubernetes(purser_provider::runtime::kubernetes::Settings),
}

pub(super) fn read(provider: &Table) -> Checked<RuntimeConfig> {
    let is_kubernetes = |node: &Node| node.one_of(&[("embedded", false), ("kubernetes", true)]);
    match (provider.get("runtime"), provider.get("kubernetes")) {
        (Some(runtime), _) if is_kubernetes(runtime)? => {
            kubernetes(runtime, provider.table("kubernetes")?)
        }
        (_, Some(table)) => Err(table.problem(
            "the embedded runtime would ignore this table",
            "add runtime = \"kubernetes\" to [provider], or remove the table",
        )),
        (_, None) => Ok(RuntimeConfig::Embedded),
    }
}

#[cfg(not(feature = "kubernetes"))]
fn kubernetes(runtime: &Node, _: &Table) -> Checked<RuntimeConfig> {
    Err(runtime.problem(
        "this build of Purser has no Kubernetes runtime",
        "use the image of deploy/Containerfile, or build with `--features kubernetes`",
    ))
}

#[cfg(feature = "kubernetes")]
fn kubernetes(_: &Node, table: &Table) -> Checked<RuntimeConfig> {
    use bytesize::ByteSize;
    use purser_provider::runtime::kubernetes::{OutOfCluster, Settings, Storage, is_dns_label};

    table.allow(&[&["name", "image", "storage_class", "volume_size", "volume_access"]])?;
    let out_of_cluster = match (table.get("name"), table.get("image")) {
        (None, None) => None,
        (Some(name), _) if !is_dns_label(name.text()?) => {
            return Err(name.expected("up to 40 lower-case letters, digits and inner `-`"));
        }
        (Some(name), Some(image)) => {
            Some(OutOfCluster { name: name.text()?.into(), image: image.text()?.into() })
        }
        (Some(alone), None) | (None, Some(alone)) => {
            return Err(alone.problem(
                "`name` and `image` go together",
                "give both, or neither if Purser runs in a pod",
            ));
        }
    };
    let modes = ["ReadWriteOnce", "ReadWriteMany"].map(|mode| (mode, mode));
    let size = table.read("volume_size", |node| super::quantity::size(node, ByteSize::mib(1)))?;
    let storage = Storage {
        class: table.read("storage_class", Node::text)?.map(String::from),
        size: size.unwrap_or(ByteSize::gib(10).0),
        access_mode: table.read("volume_access", |node| node.one_of(&modes))?.unwrap_or(modes[0].1),
    };
    Ok(RuntimeConfig::Kubernetes(Settings { out_of_cluster, storage }))
}
