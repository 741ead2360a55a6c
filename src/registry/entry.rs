//! One version of one server, as the registry describes it.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::Value;

#[derive(Deserialize)]
pub(crate) struct Entry {
    pub(crate) name: String,
    #[serde(default)]
    pub(crate) title: String,
    #[serde(default)]
    pub(crate) description: String,
    #[serde(default)]
    pub(crate) version: String,
    #[serde(default)]
    pub(crate) packages: Vec<Package>,
    #[serde(default)]
    pub(crate) remotes: Vec<Remote>,
    /// It comes from the registry, and not from the publisher.
    #[serde(skip)]
    pub(crate) status: Status,
}

#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Status {
    #[default]
    Active,
    Deprecated,
    Deleted,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct Package {
    pub(crate) registry_type: String,
    pub(crate) registry_base_url: Option<String>,
    pub(crate) identifier: String,
    pub(crate) version: Option<String>,
    pub(crate) transport: Remote,
    /// For `npx`, `uvx` or `docker run`.
    pub(crate) runtime_arguments: Vec<Input>,
    pub(crate) package_arguments: Vec<Input>,
    pub(crate) environment_variables: Vec<Input>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub(crate) struct Remote {
    #[serde(rename = "type")]
    pub(crate) kind: String,
    pub(crate) url: String,
    pub(crate) headers: Vec<Input>,
    pub(crate) variables: BTreeMap<String, Input>,
}

/// An argument, a variable, a header, or a `{name}` in the `value` of one of those.
#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct Input {
    /// For an argument: `named` or `positional`.
    #[serde(rename = "type")]
    pub(crate) kind: String,
    pub(crate) name: String,
    pub(crate) value_hint: String,
    pub(crate) description: String,
    pub(crate) format: String,
    pub(crate) is_required: bool,
    pub(crate) is_secret: bool,
    pub(crate) value: Option<String>,
    pub(crate) default: Option<String>,
    pub(crate) variables: BTreeMap<String, Input>,
}

impl Entry {
    /// Reads an object with `server` and `_meta`.
    pub(crate) fn read(mut listed: Value) -> serde_json::Result<Self> {
        remove_nulls(&mut listed);
        let status = &listed["_meta"]["io.modelcontextprotocol.registry/official"]["status"];
        let status = Status::deserialize(status).unwrap_or_default();
        Ok(Self { status, ..Self::deserialize(&listed["server"])? })
    }
}

/// The registry writes some empty lists as null.
fn remove_nulls(value: &mut Value) {
    match value {
        Value::Object(members) => {
            members.retain(|_, member| !member.is_null());
            members.values_mut().for_each(remove_nulls);
        }
        Value::Array(items) => items.iter_mut().for_each(remove_nulls),
        _ => {}
    }
}
