//! Grants, as templates and the config write them, and what they allow.

use std::collections::{BTreeMap, BTreeSet};

use purser_wire::payload::bounded::Bounded;
use serde::{Deserialize, Serialize};
use serde_json::Value;

/// Each kind of object, and the actions that can be granted on existing objects of that kind.
const SERVED: &[(&str, &[&str])] = &[
    ("agents", &["get", "list", "message", "logs", "delete"]),
    ("agents_templates", &["get", "list"]),
    ("dependency_tools", &["get", "list", "delete"]),
    ("providers_outgoing", &["get", "list"]),
    ("volumes", &["get", "list", "stat", "delete"]),
    ("accounts", &["get", "list"]),
    ("vault", &["get", "list", "insert", "delete"]),
];

/// The actions that are granted as a bare array, since they are not about one existing thing.
const SERVED_BARE: &[(&str, &[&str])] =
    &[("vault", &["insert"]), ("events", &["list"]), ("postgres", &["get", "list"])];

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum GrantError {
    #[error("a grant is one kind with either an array of actions, or `actions` and `within`")]
    Shape,
    #[error("Purser serves no grant of {action:?} over {kind:?} in this shape")]
    Unserved { kind: String, action: String },
    #[error("`within` may be \"self\" only over `agents`")]
    OwnOutsideAgents,
}

impl GrantError {
    /// What may be written instead.
    pub fn remedy(&self) -> String {
        let Self::Unserved { kind, .. } = self else {
            return r#"write it as in { agents = { actions = ["message"], within = "self" } }"#
                .to_owned();
        };
        let shapes = [(SERVED, "with `actions` and `within`"), (SERVED_BARE, "as a bare array")];
        let served = shapes
            .map(|(table, shape)| Some(format!("{} {shape}", actions(table, kind)?.join(", "))));
        match served.into_iter().flatten().collect::<Vec<_>>() {
            served if served.is_empty() => {
                let kinds: BTreeSet<_> =
                    SERVED.iter().chain(SERVED_BARE).map(|(kind, _)| *kind).collect();
                format!("the kinds are {}", Vec::from_iter(kinds).join(", "))
            }
            served => format!("it serves {}", served.join(", and ")),
        }
    }
}

fn actions(
    table: &[(&str, &'static [&'static str])],
    kind: &str,
) -> Option<&'static [&'static str]> {
    table.iter().find(|(served, _)| *served == kind).map(|(_, actions)| *actions)
}

/// One valid grant. It serializes exactly as it was written, because it is part of a template's
/// hash.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "Bounded", into = "Value")]
pub struct Grant {
    written: Value,
    kind: String,
    actions: Vec<String>,
    /// `None` for a bare array.
    within: Option<Within>,
}

#[derive(Deserialize)]
#[serde(untagged, deny_unknown_fields)]
enum Shape {
    Bare(Vec<String>),
    Over { actions: Vec<String>, within: Within },
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Within {
    Any,
    #[serde(rename = "self")]
    Own,
    #[serde(untagged)]
    Tagged(TagTests),
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct TagTests {
    all_tags: BTreeSet<String>,
    any_tags: BTreeSet<String>,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Target<'a> {
    /// The action creates an object, or is not about one object.
    Nothing,
    Existing {
        /// The object's name, and its template's name if it has one.
        tags: &'a [&'a str],
        /// The object is an agent that `self` stands for.
        is_own: bool,
    },
}

impl TryFrom<Value> for Grant {
    type Error = GrantError;

    fn try_from(written: Value) -> Result<Self, GrantError> {
        // Serde would read `"within": []` as empty tag tests, which match everything.
        if written
            .as_object()
            .is_some_and(|kinds| kinds.values().any(|shape| shape["within"].is_array()))
        {
            return Err(GrantError::Shape);
        }
        let mut members =
            BTreeMap::<String, Shape>::deserialize(&written).map_err(|_| GrantError::Shape)?;
        let (kind, shape) =
            members.pop_first().filter(|_| members.is_empty()).ok_or(GrantError::Shape)?;
        let (table, granted, within) = match shape {
            Shape::Bare(actions) => (SERVED_BARE, actions, None),
            Shape::Over { actions, within } => (SERVED, actions, Some(within)),
        };
        let served = actions(table, &kind).unwrap_or_default();
        if let Some(action) = granted.iter().find(|action| !served.contains(&action.as_str())) {
            return Err(GrantError::Unserved { kind, action: action.clone() });
        }
        if within == Some(Within::Own) && kind != "agents" {
            return Err(GrantError::OwnOutsideAgents);
        }
        Ok(Self { written, kind, actions: granted, within })
    }
}

impl TryFrom<Bounded> for Grant {
    type Error = GrantError;

    fn try_from(Bounded(written): Bounded) -> Result<Self, GrantError> {
        written.try_into()
    }
}

impl From<Grant> for Value {
    fn from(grant: Grant) -> Self {
        grant.written
    }
}

impl Grant {
    /// Whether this grant includes the action, for any target.
    pub(crate) fn names(&self, kind: &str, action: &str) -> bool {
        self.kind == kind && self.actions.iter().any(|granted| granted == action)
    }

    pub(crate) fn reaches(&self, target: Target) -> bool {
        match (&self.within, target) {
            (None, Target::Nothing) | (Some(Within::Any), Target::Existing { .. }) => true,
            (Some(Within::Own), Target::Existing { is_own, .. }) => is_own,
            (
                Some(Within::Tagged(TagTests { all_tags, any_tags })),
                Target::Existing { tags, .. },
            ) => {
                let has = |tag: &String| tags.contains(&tag.as_str());
                all_tags.iter().all(has) && (any_tags.is_empty() || any_tags.iter().any(has))
            }
            _ => false,
        }
    }

    /// Whether a program may declare this grant. It may if the grant is within `self`, or if
    /// `allowed` grants each of its actions with the same `within` or with `any`.
    pub(crate) fn is_allowed_by(&self, allowed: &[Self]) -> bool {
        let is_as_wide = |other: &Self| {
            other.within == self.within
                || (other.within == Some(Within::Any) && self.within.is_some())
        };
        let is_allowed = |action: &String| {
            allowed.iter().any(|other| other.names(&self.kind, action) && is_as_wide(other))
        };
        self.within == Some(Within::Own) || self.actions.iter().all(is_allowed)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn agents(within: Value) -> Grant {
        json!({ "agents": { "actions": ["message"], "within": within } }).try_into().unwrap()
    }

    fn reaches(grant: &Grant, tags: &[&str]) -> bool {
        grant.reaches(Target::Existing { tags, is_own: false })
    }

    #[test]
    fn both_tag_tests_must_pass_and_an_empty_one_passes() {
        let grant = agents(json!({ "all_tags": ["team"], "any_tags": ["a", "b"] }));
        assert_eq!(
            [&["a", "team"][..], &["c", "team"], &["a"]].map(|tags| reaches(&grant, tags)),
            [true, false, false]
        );
        assert!(reaches(&agents(json!({})), &["anything"]));
    }

    #[test]
    fn self_reaches_only_the_tools_own_agents() {
        let grant = agents(json!("self"));
        assert!(
            grant.reaches(Target::Existing { tags: &["a"], is_own: true })
                && !reaches(&grant, &["self"])
        );
    }

    #[test]
    fn making_and_acting_on_what_exists_are_separate_grants() {
        let making = Grant::try_from(json!({ "vault": ["insert"] })).unwrap();
        assert!(making.reaches(Target::Nothing) && !reaches(&making, &["key"]));
        assert!(!agents(json!("any")).reaches(Target::Nothing));
    }

    #[test]
    fn a_grant_of_another_shape_or_with_an_unknown_member_does_not_decode() {
        let malformed = [
            json!({}),
            json!({ "vault": ["insert"], "events": ["list"] }),
            json!({ "agents": { "actions": ["list"] } }),
            json!({ "agents": { "actions": ["list"], "within": "all" } }),
            json!({ "agents": { "actions": ["list"], "within": { "tags": ["a"] } } }),
            json!({ "agents": { "actions": ["list"], "within": [] } }),
            json!({ "agents": { "actions": ["list"], "within": "any", "except": "b" } }),
        ];
        for grant in malformed {
            assert_eq!(Grant::try_from(grant.clone()), Err(GrantError::Shape), "{grant}");
        }
        let own_keys = json!({ "vault": { "actions": ["get"], "within": "self" } });
        assert_eq!(Grant::try_from(own_keys), Err(GrantError::OwnOutsideAgents));
    }

    #[test]
    fn a_grant_that_is_not_served_is_refused_with_those_that_are() {
        let remedy = |grant: Value| Grant::try_from(grant).unwrap_err().remedy();
        assert_eq!(
            remedy(json!({ "vault": ["get"] })),
            "it serves get, list, insert, delete with `actions` and `within`, and insert as a bare array"
        );
        assert!(
            remedy(json!({ "roles": ["create"] })).starts_with("the kinds are accounts, agents,")
        );
    }

    #[test]
    fn a_program_may_declare_self_and_what_the_operator_allows() {
        let (own, named, any) =
            (agents(json!("self")), agents(json!({ "any_tags": ["a"] })), agents(json!("any")));
        assert!(own.is_allowed_by(&[]) && !named.is_allowed_by(&[]));
        assert!(
            named.is_allowed_by(std::slice::from_ref(&any)) && !any.is_allowed_by(&[own, named])
        );
    }
}
