//! A secret with `watch`. The program has its value, and the broker records where each request has
//! it. That shows whether `hosts` would work, and which ones.

use std::cell::RefCell;

use futures_util::FutureExt;
use futures_util::future::{LocalBoxFuture, ready};
use http_body_util::BodyExt;
use hyper::header::UPGRADE;
use hyper::http::request::Parts;
use memchr::memmem;
use purser_wire::payload::secret::Secret;
use secrecy::{ExposeSecret, SecretString};

use super::body::{self, Body};
use super::credential::Credential;
use super::echoes::Echoes;
use super::key::is_one_key;
use super::refusal::Refusal;
use super::route::Destination;
use super::session::{BrokeredSecret, Session};
use super::swap::{Swap, carries, texts};
use super::unmaskable::is_compressed;
use crate::base::config::{Brokered, BrokeredHost};
use crate::base::observation::{Observation, Place};
use crate::resources::observations::Observer;

/// A shorter value occurs in requests by chance.
const SHORTEST: usize = 8;

#[derive(Default)]
pub(super) struct Watched(RefCell<Option<SecretString>>);

impl Credential for Watched {
    fn conceal(&self, value: &Secret) -> Result<Secret, String> {
        self.0.replace(Some(value.expose_text().trim().into()));
        Ok(value.clone())
    }

    fn swaps<'a>(
        &'a self,
        _: &'a Destination,
        _: &'a Parts,
    ) -> LocalBoxFuture<'a, Result<Vec<Swap>, Refusal>> {
        ready(Ok(Vec::new())).boxed_local()
    }

    fn watched(&self) -> Option<SecretString> {
        self.0.borrow().clone()
    }
}

/// Records what one request does with one secret.
#[derive(Clone)]
pub(super) struct Sighting {
    observer: Observer,
    secret: String,
    host: String,
}

impl Sighting {
    pub(super) fn new(
        session: &Session,
        secret: &BrokeredSecret,
        listed: &BrokeredHost,
        to: &Destination,
    ) -> Self {
        let (observer, secret) = (session.observer.clone(), secret.name.clone());
        Self { observer, secret, host: listed.narrowed(&to.host).written() }
    }

    pub(super) fn note(&self, place: Place) {
        let (secret, host) = (self.secret.clone(), self.host.clone());
        self.observer.note(Observation::Request { secret, host, place });
    }

    /// Records where the request's head has the value. Returns whether it may have the value at all.
    pub(super) fn read_head(&self, value: &SecretString, head: &Parts) -> bool {
        let places = places(value.expose_secret(), head);
        places.iter().for_each(|place| self.note(*place));
        if places.is_empty() {
            self.note(Place::Nowhere);
        }
        !places.is_empty()
    }

    pub(super) fn read_body(&self, value: &SecretString, content: Body) -> Body {
        let (value, mut unnoted, mut seen) = (value.clone(), Some(self.clone()), Vec::<u8>::new());
        body::boxed(content.map_frame(move |frame| {
            let part = plain_part(value.expose_secret());
            seen.drain(..seen.len().saturating_sub(part.len()));
            if let Some(data) = frame.data_ref() {
                seen.extend_from_slice(data);
            }
            let has_it = |_: &mut _| memmem::find(&seen, part.as_bytes()).is_some();
            unnoted.take_if(has_it).inspect(|sighting| sighting.note(Place::Elsewhere));
            frame
        }))
    }
}

/// Where the request has `value`. Removes the value from each place where the broker could insert it,
/// and then searches what is left.
fn places(value: &str, head: &Parts) -> Vec<Place> {
    if value.len() < SHORTEST || !is_one_key(value) {
        return vec![Place::Unknown];
    }
    let (mut rest, mut places) = (head.clone(), Vec::new());
    let swap = Swap::new(value.to_owned(), "-".into());
    for place in [Place::Header, Place::Query, Place::Path] {
        let (in_query, in_path) = (place == Place::Query, place == Place::Path);
        let allowed = Brokered { in_query, in_path, ..Brokered::default() };
        let is_there = swap.put_in(&mut rest, &allowed, &mut Echoes::default());
        places.extend(is_there.unwrap_or(false).then_some(place));
    }
    let is_signed = head.headers.keys().any(|name| name.as_str().contains("sign"))
        || texts(&rest).any(|it| memmem::find(&it.to_ascii_lowercase(), b"signature=").is_some());
    places.extend((is_signed && !places.is_empty()).then_some(Place::Signed));
    places.extend(carries(&rest, plain_part(value)).then_some(Place::Elsewhere));
    let is_unread = head.headers.contains_key(UPGRADE) || is_compressed(&head.headers);
    places.extend(is_unread.then_some(Place::Unknown));
    places
}

/// The value's longest run of letters and digits, which no escaping changes.
fn plain_part(value: &str) -> &str {
    let runs = value.split(|c: char| !c.is_ascii_alphanumeric());
    runs.max_by_key(|run| run.len()).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use hyper::Request;

    use super::Place::*;
    use super::*;

    #[test]
    fn each_place_of_a_value_is_told_apart() {
        let value = "key_R4nd0m+value";
        for (target, name, header, expected) in [
            ("/", "authorization", "Bearer other", &[][..]),
            ("/", "authorization", "Bearer key_R4nd0m+value", &[Header]),
            ("/", "authorization", "Basic bWU6a2V5X1I0bmQwbSt2YWx1ZQ==", &[Header]),
            ("/key_R4nd0m+value?k=key_R4nd0m%2Bvalue", "a", "b", &[Query, Path]),
            ("/?k=key_R4nd0m%252Bvalue", "a", "b", &[Elsewhere]),
            ("/", "user-agent", "key_R4nd0m+value", &[Elsewhere]),
            (
                "/",
                "authorization",
                "AWS4 Credential=key_R4nd0m+value, Signature=1",
                &[Header, Signed],
            ),
            ("/", "upgrade", "websocket", &[Unknown]),
            ("/", "content-encoding", "gzip", &[Unknown]),
        ] {
            let request = Request::get(format!("https://a.test{target}")).header(name, header);
            let (head, ()) = request.body(()).unwrap().into_parts();
            assert_eq!(places(value, &head), expected, "{target} {header}");
            assert_eq!(places("Bearer", &head), [Unknown]);
        }
    }
}
