//! A login as its program writes it: JSON with tokens somewhere inside.

use std::collections::BTreeMap;
use std::fmt;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use purser_wire::payload::fields::{Role, looks_random};
use purser_wire::payload::secret::Secret;
use serde_json::{Value, json};

use super::answer::Answer;
use super::times::{self, Meaning};
use crate::base::config::TokenFields;

/// The most bytes that a login may have.
pub(crate) const MAX_LOGIN: usize = 256 << 10;
const MAX_VALUES: usize = 10_000;
const MAX_POINTER: usize = 1024;

/// A shorter token could be part of other text by chance, so it is replaced only in its own field.
const SHORTEST_UNIQUE: usize = 12;

/// What a secret in a login is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    Access,
    Refresh,
    Id,
    ClientSecret,
    /// A secret that is no part of this login, such as another service's token.
    Other,
}

impl Kind {
    /// The tokens that a refresh replaces.
    pub(crate) const TOKENS: [Self; 3] = [Self::Access, Self::Refresh, Self::Id];

    /// Its name in OAuth, and in the config's `fields`.
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Access => "access_token",
            Self::Refresh => "refresh_token",
            Self::Id => "id_token",
            Self::ClientSecret => "client_secret",
            Self::Other => "secret",
        }
    }

    /// How usual a [`plain`] name is for this kind. Lower is more usual.
    fn rank(self, name: &str) -> Option<u8> {
        let others: &[&str] = match self {
            Self::Access => &["access", "token", "oauthtoken", "authtoken", "bearertoken"],
            Self::Refresh => &["refresh"],
            Self::Id | Self::ClientSecret | Self::Other => &[],
        };
        let is_standard = name.ends_with(&plain(self.name()));
        is_standard.then_some(0).or(others.contains(&name).then_some(1))
    }

    fn named_in(self, fields: &TokenFields) -> Option<&str> {
        match self {
            Self::Access => fields.access_token.as_deref(),
            Self::Refresh => fields.refresh_token.as_deref(),
            Self::Id => fields.id_token.as_deref(),
            Self::ClientSecret | Self::Other => None,
        }
    }
}

/// Why a value is no login. Each text follows the words "the login".
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum InvalidLogin {
    #[error(
        "is not JSON, the only format that mode = \"oauth\" reads; store the program's JSON login file, or use mode = \"rotating\" for a file of another format"
    )]
    NotJson,
    #[error(
        "is larger than {} KiB, or has more than {MAX_VALUES} values or very long names; use mode = \"rotating\" for it",
        MAX_LOGIN >> 10
    )]
    TooLarge,
    #[error(
        "has no access token and no refresh token under a usual name; store the file of a program that is logged in, or name the tokens, as in fields = {{ access_token = \"NAME\", refresh_token = \"NAME\" }}"
    )]
    NoTokens,
    #[error("has no field `{0}`, which the secret's `fields` names; correct that name")]
    NoField(String),
    #[error(
        "has several fields that could be its {0}; choose one with the names that lead to it, as in fields = {{ {0} = \"OUTER.INNER\" }}"
    )]
    Several(&'static str),
}

#[derive(Clone)]
pub struct Login {
    json: Value,
    /// The vault has the JSON as text, which is what `vault set` stores.
    is_text: bool,
    is_indented: bool,
    /// The JSON pointer of each kind's field, which may be blank.
    places: BTreeMap<Kind, String>,
    /// The JSON pointers of the [`Kind::Other`] secrets.
    others: Vec<String>,
    /// The JSON pointer of the expiry time that `fields` names.
    expiry: Option<String>,
}

impl fmt::Debug for Login {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Login").field("places", &self.places).finish_non_exhaustive()
    }
}

impl Login {
    pub fn parse(value: &Secret, fields: &TokenFields) -> Result<Self, InvalidLogin> {
        let text = value.expose_text();
        if text.len() > MAX_LOGIN {
            return Err(InvalidLogin::TooLarge);
        }
        let document = text.trim_start_matches('\u{feff}').trim();
        let json = serde_json::from_str(document).ok();
        let json = json.filter(|json: &Value| json.is_object() || json.is_array());
        let login = Self::find(json.ok_or(InvalidLogin::NotJson)?, fields)?;
        let is_text = value.expose_json().starts_with('"');
        Self { is_text, is_indented: document.contains('\n'), ..login }.with_tokens()
    }

    /// Finds the tokens in an issuer's answer, by their standard names or else by those in `fields`.
    pub(super) fn of_answer(json: Value, fields: &TokenFields) -> Result<Self, InvalidLogin> {
        let pointers = pointers(&json)?;
        let in_answer = |kind: Kind| {
            let name = kind.named_in(fields)?.rsplit('.').next()?;
            let is_standard = pointers.iter().any(|at| kind.rank(&token_name(at)) == Some(0));
            (!is_standard && pointers.iter().any(|at| is_named(at, name))).then(|| name.to_owned())
        };
        let [access_token, refresh_token, id_token] = Kind::TOKENS.map(in_answer);
        let fields = TokenFields { access_token, refresh_token, id_token, expires_at: None };
        Self::find(json, &fields)?.with_tokens()
    }

    /// A login with blank tokens, for a program whose own file is not known.
    pub(crate) fn blank(fields: &TokenFields) -> Result<Self, InvalidLogin> {
        let tokens = Kind::TOKENS.map(|kind| kind.named_in(fields).unwrap_or(kind.name()));
        let mut json = json!({});
        for path in tokens.into_iter().chain([fields.expires_at.as_deref().unwrap_or("expires_at")])
        {
            path.split('.').fold(&mut json, |outer, name| &mut outer[name]);
        }
        Self::find(json, fields)
    }

    fn find(json: Value, fields: &TokenFields) -> Result<Self, InvalidLogin> {
        let pointers = pointers(&json)?;
        let mut places = BTreeMap::<Kind, String>::new();
        // The refresh token comes first, since it decides between several logins in one file.
        for kind in [Kind::Refresh, Kind::Access, Kind::Id, Kind::ClientSecret] {
            let near = places.get(&Kind::Refresh).or(places.get(&Kind::Access));
            let free = pointers.iter().filter(|at| !places.values().any(|taken| taken == *at));
            let place = choose(&json, free, kind, kind.named_in(fields), near)?;
            places.extend(place.map(|place| (kind, place)));
        }
        let expiry = fields.expires_at.as_ref().map(|name| {
            let found = pointers.iter().filter(|at| is_named(at, name)).min_by_key(|at| depth(at));
            found.cloned().ok_or_else(|| InvalidLogin::NoField(name.clone()))
        });
        // If no refresh token was found, it may be there under an unrecognized name.
        let may_hide_token = !places.contains_key(&Kind::Refresh);
        let is_other = |at: &String| {
            let role = Role::of(names(at).next().unwrap_or_default(), Role::Unnamed);
            let is_secret = role.is_token()
                || (role == Role::Other && may_hide_token)
                || [Kind::Id, Kind::ClientSecret]
                    .iter()
                    .any(|it| it.rank(&token_name(at)).is_some());
            let text = json.pointer(at).and_then(Value::as_str).unwrap_or_default();
            is_secret
                && looks_random(text)
                && !text.contains("://")
                && !places.values().any(|place| json.pointer(place) == json.pointer(at))
        };
        let others = pointers.into_iter().filter(is_other).collect();
        let expiry = expiry.transpose()?;
        Ok(Self { json, is_text: true, is_indented: false, places, others, expiry })
    }

    fn with_tokens(self) -> Result<Self, InvalidLogin> {
        let has_token = self.token(Kind::Access).or(self.refresh_token()).is_some();
        has_token.then_some(self).ok_or(InvalidLogin::NoTokens)
    }

    pub fn token(&self, kind: Kind) -> Option<&str> {
        self.json.pointer(self.places.get(&kind)?)?.as_str().filter(|text| !text.is_empty())
    }

    pub fn refresh_token(&self) -> Option<&str> {
        self.token(Kind::Refresh)
    }

    /// The whole login, secrets included.
    pub fn json(&self) -> &Value {
        &self.json
    }

    pub(crate) fn has_place_for(&self, kind: Kind) -> bool {
        self.places.contains_key(&kind)
    }

    /// The scopes that were granted, with spaces between them.
    pub(crate) fn scope(&self) -> Option<String> {
        let scope = match self.json.pointer(&self.beside_tokens().find(|at| is_scope(at))?)? {
            Value::Array(all) => Vec::from_iter(all.iter().filter_map(Value::as_str)).join(" "),
            scope => scope.as_str()?.to_owned(),
        };
        Some(scope).filter(|scope| !scope.is_empty())
    }

    /// When the access token expires, if a field has that as a number.
    pub(super) fn expiry(&self) -> Option<SystemTime> {
        let seconds = times::date_in_seconds(self.time(Meaning::Expiry)?).max(0.0);
        UNIX_EPOCH.checked_add(Duration::try_from_secs_f64(seconds).ok()?)
    }

    /// The number in a field with this meaning.
    pub(super) fn time(&self, meaning: Meaning) -> Option<f64> {
        let times = self.times().into_iter().filter(|(_, it)| *it == meaning);
        times.filter_map(|(at, _)| times::number(self.json.pointer(&at)?)).next()
    }

    /// The same login with `replace`'s text for each secret, wherever that secret occurs.
    pub fn map_secrets(&self, mut replace: impl FnMut(Kind, &str) -> String) -> Self {
        let own = self.places.iter().map(|(kind, at)| (*kind, at));
        let all = own.chain(self.others.iter().map(|at| (Kind::Other, at)));
        let changes = all.filter_map(|(kind, at)| {
            let secret = self.json.pointer(at)?.as_str().filter(|text| !text.is_empty())?;
            Some((at, replace(kind, secret)))
        });
        self.with_changes(changes.collect())
    }

    /// The same login, with each token that `newer` has in place of its own.
    pub(crate) fn with_tokens_of(&self, newer: &Self) -> Self {
        let change = |kind| Some((self.places.get(&kind)?, newer.token(kind)?.to_owned()));
        self.with_changes(Kind::TOKENS.into_iter().filter_map(change).collect())
    }

    /// The login as its program would save it after `answer`, which was issued `at` that time.
    pub fn refreshed(&self, answer: &Answer, at: SystemTime) -> Self {
        let mut login = self.with_tokens_of(&answer.tokens);
        login.set_times(|meaning| match meaning {
            Meaning::Issued => Some(times::seconds(at)),
            Meaning::Lifetime => answer.lifetime.map(|it| it.as_secs_f64()),
            Meaning::Expiry => answer.lifetime.map(|it| times::seconds(at + it)),
            Meaning::RefreshLifetime => answer.tokens.time(meaning),
            Meaning::RefreshExpiry => {
                answer.tokens.time(Meaning::RefreshLifetime).map(|it| times::seconds(at) + it)
            }
        });
        if let Some((at, scope)) =
            self.beside_tokens().find(|at| is_scope(at)).zip(answer.tokens.scope())
            && let Some(old) = login.json.pointer_mut(&at)
        {
            *old = if old.is_array() { scope.split(' ').collect() } else { scope.into() };
        }
        login
    }

    /// Writes each time for which `seconds` has a value, in the form that its field has now.
    pub(super) fn set_times(&mut self, seconds: impl Fn(Meaning) -> Option<f64>) {
        for (at, meaning) in self.times() {
            if let Some((old, seconds)) = self.json.pointer_mut(&at).zip(seconds(meaning)) {
                *old = times::write(seconds, meaning, names(&at).next().unwrap_or_default(), old);
            }
        }
    }

    /// The value for the vault or a container, in the form in which it was read.
    pub fn to_secret(&self) -> Secret {
        let json = &self.json;
        let text = if self.is_indented { format!("{json:#}\n") } else { json.to_string() };
        let as_json = (!self.is_text).then(|| Secret::from_json(text.as_bytes())).flatten();
        as_json.unwrap_or_else(|| Secret::from_text(&text))
    }

    /// Puts each new text at its pointer, and also replaces other occurrences of the old text there.
    fn with_changes(&self, changes: Vec<(&String, String)>) -> Self {
        let mut login = self.clone();
        let repeats = changes.iter().filter_map(|(at, new)| {
            let old = self.json.pointer(at)?.as_str()?;
            (old.len() >= SHORTEST_UNIQUE).then_some((old, new.as_str()))
        });
        // Only the first few texts are searched for, to limit the work. The login's own tokens come
        // first.
        replace_everywhere(&mut login.json, &repeats.take(16).collect::<Vec<_>>());
        for (at, new) in changes {
            login.json.pointer_mut(at).into_iter().for_each(|old| *old = new.as_str().into());
        }
        login
    }

    fn times(&self) -> Vec<(String, Meaning)> {
        let by_name = self.beside_tokens().filter_map(|at| {
            let meaning = Meaning::of(&plain(names(&at).next()?), self.json.pointer(&at)?)?;
            Some((at, meaning))
        });
        by_name.chain(self.expiry.clone().map(|at| (at, Meaning::Expiry))).collect()
    }

    /// The pointers of the members of each object around the access token, the nearest first.
    fn beside_tokens(&self) -> impl Iterator<Item = String> {
        let token = self.places.get(&Kind::Access).or(self.places.get(&Kind::Refresh));
        let outer = token.into_iter().flat_map(|at| at.rmatch_indices('/').map(|it| &at[..it.0]));
        outer.flat_map(|outer| {
            let members = self.json.pointer(outer).and_then(Value::as_object);
            members.into_iter().flatten().map(move |(name, _)| member(outer, name))
        })
    }
}

/// The field of one kind: the one with the name `named`, or else with a usual name. Among several,
/// the one that is nearest to `near` wins, and then the one that is least deep.
fn choose<'a>(
    json: &Value,
    pointers: impl Iterator<Item = &'a String>,
    kind: Kind,
    named: Option<&str>,
    near: Option<&String>,
) -> Result<Option<String>, InvalidLogin> {
    let candidates = pointers.filter_map(|at| {
        let rank = match named {
            Some(name) => is_named(at, name).then_some(0)?,
            None => kind.rank(&token_name(at))?,
        };
        let value = json.pointer(at)?;
        let text = value.as_str().or(value.is_null().then_some(""))?;
        let is_token = !text.contains(char::is_whitespace) && !text.starts_with('{');
        // A field that is far from the refresh token belongs to another service's login.
        let distance = near.map_or(0, |near| distance(near, at));
        let is_near = named.is_some() || distance <= 2;
        (is_token && is_near).then_some(((distance, depth(at), text.is_empty(), rank), text, at))
    });
    let mut candidates: Vec<_> = candidates.collect();
    candidates.sort();
    let Some((best, text, at)) = candidates.first() else {
        return named.map_or(Ok(None), |name| Err(InvalidLogin::NoField(name.to_owned())));
    };
    match candidates.iter().any(|(score, other, _)| score == best && other != text) {
        true if matches!(kind, Kind::Access | Kind::Refresh) => {
            Err(InvalidLogin::Several(kind.name()))
        }
        true => Ok(None),
        false => Ok(Some((*at).clone())),
    }
}

/// The JSON pointer of every value that is not an object or an array.
fn pointers(json: &Value) -> Result<Vec<String>, InvalidLogin> {
    let (mut found, mut pending, mut seen) = (Vec::new(), vec![(String::new(), json)], 0);
    while let Some((at, value)) = pending.pop() {
        seen +=
            value.as_array().map(Vec::len).or(value.as_object().map(|it| it.len())).unwrap_or(0);
        if seen > MAX_VALUES || at.len() > MAX_POINTER {
            return Err(InvalidLogin::TooLarge);
        }
        match value {
            Value::Object(members) => {
                pending.extend(members.iter().map(|(name, inner)| (member(&at, name), inner)));
            }
            Value::Array(items) => {
                pending.extend(items.iter().zip(0..).map(|(item, n)| (format!("{at}/{n}"), item)));
            }
            _ => found.push(at),
        }
    }
    Ok(found)
}

fn member(outer: &str, name: &str) -> String {
    format!("{outer}/{}", name.replace('~', "~0").replace('/', "~1"))
}

/// The names in a pointer from the innermost out, without the indexes of arrays.
fn names(pointer: &str) -> impl Iterator<Item = &str> {
    pointer.rsplit('/').filter(|name| !name.bytes().all(|byte| byte.is_ascii_digit()))
}

/// The [`plain`] name of a field. In `"refresh": {"token": …}` it is the outer one.
fn token_name(pointer: &str) -> String {
    let mut names = names(pointer).map(plain);
    let (inner, outer) = (names.next().unwrap_or_default(), names.next().unwrap_or_default());
    let is_wrapped = ["token", "value"].contains(&&*inner)
        && ["access", "refresh", "accesstoken", "refreshtoken"].contains(&&*outer);
    if is_wrapped { outer } else { inner }
}

/// `accessToken` and `ACCESS_TOKEN` both become `accesstoken`.
pub(crate) fn plain(name: &str) -> String {
    name.chars().filter(char::is_ascii_alphanumeric).map(|c| c.to_ascii_lowercase()).collect()
}

/// Whether the pointer ends with `name`, which has dots between the names that lead to a field.
fn is_named(pointer: &str, name: &str) -> bool {
    let dotted = pointer.replace('/', ".").replace("~1", "/").replace("~0", "~");
    dotted.strip_suffix(name).is_some_and(|outer| outer.ends_with('.'))
}

fn is_scope(pointer: &str) -> bool {
    is_named(pointer, "scope") || is_named(pointer, "scopes")
}

fn depth(pointer: &str) -> usize {
    pointer.matches('/').count()
}

/// The number of steps from the object that has one field to the object that has another.
fn distance(a: &str, b: &str) -> usize {
    let shared = a.split('/').zip(b.split('/')).take_while(|(a, b)| a == b).count();
    depth(a).saturating_sub(shared) + depth(b).saturating_sub(shared)
}

fn replace_everywhere(json: &mut Value, pairs: &[(&str, &str)]) {
    match json {
        Value::Object(members) => members.values_mut().for_each(|it| replace_everywhere(it, pairs)),
        Value::Array(items) => items.iter_mut().for_each(|it| replace_everywhere(it, pairs)),
        Value::String(text) => pairs.iter().for_each(|(old, new)| *text = text.replace(old, new)),
        _ => {}
    }
}

#[cfg(test)]
mod tests;
