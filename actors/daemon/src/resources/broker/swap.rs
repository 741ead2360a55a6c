//! Puts a value where a request's head has its placeholder. A body is never changed: a server may
//! store or publish what is in it, and an agent's history may quote the placeholder.

use std::borrow::Cow;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use hyper::header::{AUTHORIZATION, HeaderValue};
use hyper::http::request::Parts;
use hyper::{StatusCode, Uri};
use memchr::memmem;
use percent_encoding::{AsciiSet, CONTROLS, NON_ALPHANUMERIC, utf8_percent_encode};
use secrecy::{ExposeSecret, SecretString};

use super::echoes::Echoes;
use super::refusal::Refusal;
use crate::base::config::{Brokered, BrokeredKind};

/// The characters that are invalid in a URL, or would end a query's value. `%` is not among them, since
/// a value may be escaped already.
const UNSAFE_IN_URL: &AsciiSet = &with(CONTROLS, b" \"#&+<>\\^`{|}");

/// What a program or a server escapes in one part of a URL.
const RESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');

/// The name prefixes of headers that carry no key, and that servers repeat, store or publish. For
/// example, a file's `Content-Type` is shown to everyone who fetches that file.
const DESCRIPTIVE: &str = "accept access-control- cache-control content- idempotency-key if- origin \
    range referer user-agent x-amz-meta- x-correlation-id x-goog-meta- x-ms-meta- x-request-id";

const fn with(set: &AsciiSet, bytes: &[u8]) -> AsciiSet {
    match bytes {
        [first, rest @ ..] => with(&set.add(*first), rest),
        [] => set.union(AsciiSet::EMPTY),
    }
}

/// A placeholder and the value that it stands for.
#[derive(Clone)]
pub(super) struct Swap {
    pub(super) placeholder: String,
    pub(super) value: SecretString,
    /// If false, the value is never sent, and is only masked in responses.
    pub(super) is_sent: bool,
}

impl Swap {
    pub(super) fn new(placeholder: String, value: SecretString) -> Self {
        Self { placeholder, value, is_sent: true }
    }

    pub(super) fn mask_only(placeholder: String, value: SecretString) -> Self {
        Self { placeholder, value, is_sent: false }
    }

    /// Returns whether the request now has the value. Either way, `echoes` learns the forms in
    /// which the response may repeat it.
    pub(super) fn put_in(
        &self,
        head: &mut Parts,
        places: &Brokered,
        echoes: &mut Echoes,
    ) -> Result<bool, Refusal> {
        let value = self.value.expose_secret();
        let escaped = |set| utf8_percent_encode(value, set).to_string();
        let in_json = value.replace('\\', r"\\").replace('"', r#"\""#);
        let in_php = in_json.replace('/', r"\/");
        let cases = [value.to_ascii_lowercase(), value.to_ascii_uppercase()];
        // Mask other letter cases only for a long value, since a short one may be an ordinary word.
        let cases = cases.iter().map(String::as_str).filter(|it| it.len() >= 16);
        let (in_url, in_part) = (escaped(UNSAFE_IN_URL), escaped(RESERVED));
        for form in [value, &in_url, &in_part, &in_json, &in_php].into_iter().chain(cases) {
            echoes.add(form.as_bytes(), self.placeholder.as_bytes());
        }
        if !self.is_sent || places.kind == BrokeredKind::SigningKey || self.placeholder.is_empty() {
            return Ok(false);
        }
        Ok(self.put_in_headers(head, places, echoes)? | self.put_in_url(head, places)?)
    }

    fn put_in_headers(
        &self,
        head: &mut Parts,
        places: &Brokered,
        echoes: &mut Echoes,
    ) -> Result<bool, Refusal> {
        let mut is_used = false;
        for (name, header) in &mut head.headers {
            let swapped = self.replace(header.as_bytes()).or_else(|| {
                let (sent, login) = basic_login(header).filter(|_| name == AUTHORIZATION)?;
                let login = STANDARD.encode(self.replace(&login)?);
                echoes.add(login.as_bytes(), sent.as_bytes());
                Some(format!("Basic {login}").into())
            });
            let is_allowed = || {
                places.in_any_header
                    || !DESCRIPTIVE.split(' ').any(|it| name.as_str().starts_with(it))
            };
            if let Some(swapped) = swapped.filter(|_| is_allowed()) {
                *header = swapped.try_into().map_err(|_| unfit("header"))?;
                // Keeps the header out of HTTP/2's compression, where sizes could reveal the value.
                header.set_sensitive(true);
                is_used = true;
            }
        }
        Ok(is_used)
    }

    fn put_in_url(&self, head: &mut Parts, places: &Brokered) -> Result<bool, Refusal> {
        if !places.in_path && !places.in_query {
            return Ok(false);
        }
        let value = utf8_percent_encode(self.value.expose_secret(), UNSAFE_IN_URL).to_string();
        let escaped = utf8_percent_encode(&self.placeholder, RESERVED).to_string();
        let swap = |text: &str, is_allowed: bool| match is_allowed {
            true => text.replace(&self.placeholder, &value).replace(&escaped, &value),
            false => text.to_owned(),
        };
        let mut target = swap(head.uri.path(), places.in_path);
        if let Some(query) = head.uri.query() {
            target = format!("{target}?{}", swap(query, places.in_query));
        }
        if head.uri.path_and_query().is_some_and(|old| old.as_str() == target) {
            return Ok(false);
        }
        let mut parts = head.uri.clone().into_parts();
        parts.path_and_query = Some(target.try_into().map_err(|_| unfit("URL"))?);
        head.uri = Uri::from_parts(parts).map_err(|_| unfit("URL"))?;
        Ok(true)
    }

    /// `None` if `text` does not have the placeholder.
    fn replace(&self, text: &[u8]) -> Option<Vec<u8>> {
        let (mut swapped, mut copied) = (Vec::new(), 0);
        for at in memmem::find_iter(text, &self.placeholder) {
            swapped.extend_from_slice(&text[copied..at]);
            swapped.extend_from_slice(self.value.expose_secret().as_bytes());
            copied = at + self.placeholder.len();
        }
        (copied > 0).then(|| [&swapped, &text[copied..]].concat())
    }
}

/// Whether the request's headers or its URL have `placeholder`.
pub(super) fn carries(head: &Parts, placeholder: &str) -> bool {
    texts(head).any(|text| memmem::find(&text, placeholder.as_bytes()).is_some())
}

/// The parts of a request in which a placeholder can be replaced.
pub(super) fn texts(head: &Parts) -> impl Iterator<Item = Cow<'_, [u8]>> {
    let login = head.headers.get(AUTHORIZATION).and_then(basic_login).map(|(_, it)| it.into());
    let target = head.uri.path_and_query().map(|target| target.as_str().as_bytes());
    head.headers.values().map(HeaderValue::as_bytes).chain(target).map(Cow::from).chain(login)
}

/// The `user:password` of Basic authentication, as it was sent and decoded.
fn basic_login(header: &HeaderValue) -> Option<(&str, Vec<u8>)> {
    let (scheme, login) = header.to_str().ok()?.split_once(' ')?;
    let login = scheme.eq_ignore_ascii_case("basic").then_some(login.trim())?;
    Some((login, STANDARD.decode(login).ok()?))
}

fn unfit(place: &str) -> Refusal {
    let why =
        format!("a secret's value cannot stand in a {place}; check it with `purser vault get`");
    Refusal::new(StatusCode::BAD_REQUEST, why)
}
