//! A secret's `fields`.

/// The names of a login's fields, where they are not the usual ones. A name may be a dotted path
/// through the enclosing objects.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct TokenFields {
    pub access_token: Option<String>,
    pub refresh_token: Option<String>,
    pub id_token: Option<String>,
    pub expires_at: Option<String>,
}
