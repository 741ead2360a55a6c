//! Reads a login as named fields, and tells which of them hold tokens.

use std::collections::HashSet;

use serde_json::Value;

/// A field whose name contains one of these holds a token.
const TOKEN_NAMES: &[&str] =
    &["token", "access", "secret", "key", "pass", "cookie", "session", "jwt", "bearer", "cred"];

/// A field whose name ends with one of these words is metadata, and not a token.
const METADATA_WORDS: &str = "account at code date description email endpoint error exp expires \
    expiry expiration id in interval issuer message method mode name plan reason region scope \
    scopes state status tier time timestamp ttl type uri url user username uuid version";

/// These look like tokens, but a program that has only them cannot log in.
const METADATA_NAMES: [&str; 2] = ["id token", "client secret"];

const BLANKS: [&str; 7] = ["", "null", "none", "nil", "~", "{}", "[]"];

/// What a field's name says about its value.
#[derive(Clone, Copy, PartialEq)]
pub enum Role {
    /// A token that is exchanged for the next one.
    RefreshToken,
    /// Any other token.
    Token,
    /// A time, an id or the like.
    Metadata,
    /// The name says nothing.
    Other,
    /// There is no name.
    Unnamed,
}

impl Role {
    /// The role of the field `name`, inside a field whose role is `parent`.
    pub fn of(name: &str, parent: Self) -> Self {
        let name = words(name);
        let last = name.rsplit(' ').next().unwrap_or_default();
        if METADATA_WORDS.split(' ').any(|word| word == last)
            || METADATA_NAMES.contains(&&*name)
            || name.starts_with("last ")
        {
            Self::Metadata
        } else if name.contains("refresh") || parent == Self::RefreshToken {
            Self::RefreshToken
        } else if TOKEN_NAMES.iter().any(|part| name.contains(part)) {
            Self::Token
        } else {
            Self::Other
        }
    }

    /// Whether the name alone says that the value is a token.
    pub fn is_token(self) -> bool {
        matches!(self, Self::RefreshToken | Self::Token)
    }
}

/// One value in a login.
pub struct Field {
    /// The words of its name and of the names above it, in lower case.
    pub path: String,
    /// What its name says.
    pub role: Role,
    /// The value, without quotes.
    pub text: String,
}

impl Field {
    /// Whether its name says that it is a token, or its name says nothing and its value looks random.
    pub fn is_token(&self) -> bool {
        self.role.is_token() || (self.role == Role::Other && looks_random(&self.text))
    }
}

/// The names and values in JSON at any depth, or in lines of `NAME=value` or `name: value`.
#[derive(Default)]
pub struct Fields {
    /// Includes the names whose values are blank.
    pub names: HashSet<String>,
    /// Blanks, booleans and dates are left out.
    pub values: Vec<Field>,
}

impl Fields {
    /// Reads any text. A line that has no name is one value.
    pub fn of(text: &str) -> Self {
        let mut fields = Self::default();
        let text = text.trim_start_matches('\u{feff}').trim();
        match serde_json::from_str(text) {
            Ok(json @ (Value::Object(_) | Value::Array(_))) => {
                fields.add_json("", Role::Unnamed, json)
            }
            _ => text.lines().for_each(|line| fields.add_line(line.trim())),
        }
        fields
    }

    fn add_json(&mut self, path: &str, role: Role, json: Value) {
        match json {
            Value::Object(members) => {
                for (name, member) in members {
                    self.add_json(
                        &format!("{path} {}", words(&name)),
                        Role::of(&name, role),
                        member,
                    );
                    self.names.insert(name);
                }
            }
            Value::Array(items) => {
                items.into_iter().for_each(|item| self.add_json(path, role, item))
            }
            Value::String(text) => match serde_json::from_str(&text) {
                Ok(nested @ Value::Object(_)) => self.add_json(path, role, nested),
                _ => self.add_value(path, role, &text),
            },
            scalar => self.add_value(path, role, &scalar.to_string()),
        }
    }

    fn add_line(&mut self, line: &str) {
        let is_name = |name: &str| name.chars().all(|c| c.is_alphanumeric() || "_-./ ".contains(c));
        let pair = line.split_once(['=', ':']).map(|(name, value)| (unquoted(name), value));
        match pair {
            _ if line.starts_with(['#', ';']) => self.add_value("", Role::Metadata, line),
            // A line that ends in `==` is padded base64, and not a name and a value.
            Some((name, value)) if is_name(name) && value != "=" => {
                self.add_value(&words(name), Role::of(name, Role::Unnamed), unquoted(value));
                self.names.insert(name.to_owned());
            }
            _ => self.add_value("", Role::Unnamed, line),
        }
    }

    fn add_value(&mut self, path: &str, role: Role, text: &str) {
        let is = |word: &&str| word.eq_ignore_ascii_case(text.trim());
        if !BLANKS.iter().chain(&["true", "false", "yes", "no"]).any(is) && !is_date(text) {
            self.values.push(Field { path: path.to_owned(), role, text: text.to_owned() });
        }
    }
}

fn unquoted(text: &str) -> &str {
    text.trim().trim_matches(['"', '\''])
}

/// `expiresAt` and `EXPIRES_AT` both become `expires at`.
fn words(name: &str) -> String {
    let (mut words, mut last) = (String::new(), ' ');
    for c in name.chars() {
        if c.is_uppercase() && last.is_lowercase() {
            words.push(' ');
        }
        words.push(if c.is_alphanumeric() { c.to_ascii_lowercase() } else { ' ' });
        last = c;
    }
    words
}

/// Whether the text has a word that is long enough to be a generated token.
pub fn looks_random(text: &str) -> bool {
    let has_digit = |word: &str| word.contains(|c: char| c.is_ascii_digit());
    let mut words = text.split_whitespace().filter(|word| !is_date(word));
    words.any(|word| word.len() >= if has_digit(word) { 16 } else { 32 })
}

/// As in `2027-01-02T03:04:05Z`.
fn is_date(text: &str) -> bool {
    matches!(text.as_bytes(), [_, _, _, _, b'-', _, _, b'-', _, _, ..])
        && text.chars().all(|c| c.is_ascii_digit() || "-:.+TZ ".contains(c))
}
