//! Builds OCI layouts.

use std::fs;
use std::io::Read;
use std::path::PathBuf;

use oci_spec::image::Arch;
use purser_wire::payload::image::ImageSource;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use tempfile::TempDir;

pub(crate) fn digest(content: &[u8]) -> String {
    format!("sha256:{}", hex::encode(Sha256::digest(content)))
}

pub(crate) fn gzip(content: &[u8]) -> Vec<u8> {
    let mut packed = Vec::new();
    flate2::read::GzEncoder::new(content, Default::default()).read_to_end(&mut packed).unwrap();
    packed
}

pub(crate) fn tar(files: &[(&str, &[u8])]) -> tar::Builder<Vec<u8>> {
    let mut archive = tar::Builder::new(Vec::new());
    for (path, content) in files {
        let mut header = tar::Header::new_gnu();
        header.set_size(content.len() as u64);
        header.set_mode(0o644);
        archive.append_data(&mut header, path, *content).unwrap();
    }
    archive
}

/// A layer whose one file, `name`, tells it from others.
pub(crate) fn layer(name: &str) -> Vec<u8> {
    tar(&[("name", name.as_bytes())]).into_inner().unwrap()
}

pub(crate) fn configuration(names: &[&str]) -> Value {
    let diff_ids: Vec<_> = names.iter().map(|name| digest(&layer(name))).collect();
    json!({
        "os": "linux", "architecture": Arch::default(),
        "config": { "Entrypoint": ["serve"], "Cmd": null, "Env": ["A=1"], "User": "app", "WorkingDir": "" },
        "rootfs": { "type": "layers", "diff_ids": diff_ids },
    })
}

pub(crate) struct Layout(pub(crate) TempDir);

impl Layout {
    pub(crate) fn new() -> Self {
        let folder = TempDir::new().unwrap();
        fs::create_dir_all(folder.path().join("blobs/sha256")).unwrap();
        fs::write(folder.path().join("oci-layout"), r#"{"imageLayoutVersion":"1.0.0"}"#).unwrap();
        Self(folder)
    }

    /// A layout with one image.
    pub(crate) fn of(names: &[&str]) -> Self {
        let layout = Self::new();
        layout.tag(&[("1", layout.image(names))]);
        layout
    }

    pub(crate) fn source(&self, tag: Option<&str>) -> ImageSource {
        ImageSource::Oci { folder: self.0.path().to_owned(), tag: tag.map(str::to_owned) }
    }

    pub(crate) fn path(&self, digest: &str) -> PathBuf {
        self.0.path().join("blobs").join(digest.replace(':', "/"))
    }

    /// Writes a blob and returns its descriptor. `manifest`, `image` and `index` return one too.
    fn blob(&self, media_type: &str, content: &[u8]) -> Value {
        fs::write(self.path(&digest(content)), content).unwrap();
        let media_type = format!("application/vnd.oci.image.{media_type}");
        json!({ "mediaType": media_type, "digest": digest(content), "size": content.len() })
    }

    pub(crate) fn manifest(&self, configuration: &Value, packed: &[Vec<u8>]) -> Value {
        let manifest = json!({
            "schemaVersion": 2, "mediaType": "application/vnd.oci.image.manifest.v1+json",
            "config": self.blob("config.v1+json", configuration.to_string().as_bytes()),
            "layers": packed.iter().map(|layer| self.blob("layer.v1.tar+gzip", layer)).collect::<Value>(),
        });
        self.blob("manifest.v1+json", manifest.to_string().as_bytes())
    }

    pub(crate) fn image(&self, names: &[&str]) -> Value {
        let packed: Vec<_> = names.iter().map(|name| gzip(&layer(name))).collect();
        self.manifest(&configuration(names), &packed)
    }

    /// One image for each `OS/ARCHITECTURE`, whose one layer has that name.
    pub(crate) fn index(&self, platforms: &[&str]) -> Value {
        let entries = platforms.iter().map(|platform| {
            let (os, architecture) = platform.split_once('/').unwrap();
            let mut entry = self.image(&[platform]);
            entry["platform"] = json!({ "os": os, "architecture": architecture });
            entry
        });
        let index = json!({
            "schemaVersion": 2, "mediaType": "application/vnd.oci.image.index.v1+json",
            "manifests": entries.collect::<Value>(),
        });
        self.blob("index.v1+json", index.to_string().as_bytes())
    }

    pub(crate) fn tag(&self, tags: &[(&str, Value)]) {
        let entries = tags.iter().cloned().map(|(tag, mut entry)| {
            entry["annotations"] = json!({ "org.opencontainers.image.ref.name": tag });
            entry
        });
        let index = json!({ "schemaVersion": 2, "manifests": entries.collect::<Value>() });
        fs::write(self.0.path().join("index.json"), index.to_string()).unwrap();
    }
}
