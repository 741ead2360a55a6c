//! Extensions that list and delete a client's containers, volumes and images on a provider.

use serde::{Deserialize, Serialize};

use super::image::ImageSource;

/// A response of `containers::tools::list`, after the byte 0. There is one for each tool container.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ListedTool {
    pub id: String,
    /// The run request's `template`.
    pub template: String,
    /// The name in the run request's `sandbox`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
}

/// The request of `containers::tools::connect`. The answer is `[0]`, after which the scope serves
/// [`Tags::connect`](crate::tags::Tags::connect), or `[1]{"kind":"missing"}` and the finish.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Connect {
    pub id: String,
}

/// A response of `named_volumes::list`, after the byte 0. The last may be `[1]E` instead.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ListedVolume {
    pub name: String,
    /// The disk space that it takes.
    pub bytes: u64,
    pub in_use: bool,
}

/// The request of `named_volumes::delete`. The answer is `[0]`, or `[1]E` of the kind `missing`,
/// `in_use` or another.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct DeleteVolume {
    pub name: String,
}

/// An image that the client needs. The request of `stored_images::list` and `prune` is an array of these.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Claim {
    /// The agent or the tool that needs it.
    pub by: String,
    pub image: Claimed,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Claimed {
    Source(ImageSource),
    Digest(String),
}

/// The answer of `stored_images::list` is `[0]` and an array of these, or `[1]E`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ListedImage {
    /// The image's source, such as `ghcr.io/acme/notes:1`.
    pub name: String,
    /// The digest that the source was resolved to.
    pub digest: String,
    /// A package's installed version or commit.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub version: Option<String>,
    /// The disk space that it takes, layers that it shares included.
    pub bytes: u64,
    pub running: bool,
    /// The agents and tools whose [`Claim`] names the image.
    pub used_by: Vec<String>,
}

/// The request of `stored_images::collect`, which is answered as a prune is.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Collect {
    pub claims: Vec<Claim>,
    /// How many bytes of unused images may stay.
    pub keep: u64,
}

/// The answer of `stored_images::prune` is `[0]` and this, or `[1]E`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Pruned {
    pub images: Vec<String>,
    /// The disk space that was freed.
    pub bytes: u64,
}
