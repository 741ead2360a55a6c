//! How the broker handles one request.

use std::fmt;
use std::rc::Rc;

use hyper::body::Incoming;
use hyper::ext::ReasonPhrase;
use hyper::header::{self, HeaderMap, HeaderValue};
use hyper::http::request::Parts;
use hyper::http::uri::{Authority, Uri};
use hyper::{Method, Request, Response, StatusCode, Version};
use purser_wire::payload::broker::{ERROR_HEADER, is_loopback};
use purser_wire::payload::outcome;
use purser_wire::tags::Channel;
use secrecy::ExposeSecret;
use tracing::{Span, info, warn};

use super::body::{self, Body};
use super::echoes::{Echoes, Masked};
use super::refusal::Refusal;
use super::session::{MAX_REQUESTS, Session};
use super::upstream::Upstream;
use super::watch::Sighting;
use super::{aws, unmaskable, websocket};
use crate::base::config::BrokeredKind;
use crate::base::observation::Place;

/// The headers that describe one connection, and not the message.
const HOP_BY_HOP: [&str; 6] = [
    "connection",
    "http2-settings",
    "keep-alive",
    "proxy-connection",
    "transfer-encoding",
    "upgrade",
];

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Destination {
    /// A name in lower case, or an address without brackets.
    pub(super) host: String,
    pub(super) port: u16,
    pub(super) is_tls: bool,
}

impl Destination {
    fn default_port(&self) -> u16 {
        if self.is_tls { 443 } else { 80 }
    }

    fn uri(&self, authority: &str, path_and_query: &str) -> Result<Uri, Refusal> {
        let scheme = if self.is_tls { "https" } else { "http" };
        let uri = Uri::builder().scheme(scheme).authority(authority).path_and_query(path_and_query);
        uri.build().map_err(|error| Refusal::new(StatusCode::BAD_REQUEST, error))
    }
}

/// As in a `Host` header, which leaves out the scheme's own port.
impl fmt::Display for Destination {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.host.contains(':') {
            true => write!(f, "[{}]", self.host)?,
            false => f.write_str(&self.host)?,
        }
        if self.port == self.default_port() { Ok(()) } else { write!(f, ":{}", self.port) }
    }
}

/// The route of requests from one container to one server.
#[derive(Clone)]
pub(super) struct Route {
    pub(super) to: Destination,
    session: Rc<Session>,
    span: Span,
}

impl Route {
    pub(super) fn new(session: Rc<Session>, to: Destination, span: Span) -> Self {
        Self { to, session, span }
    }

    pub(super) fn span(&self) -> &Span {
        &self.span
    }

    /// Reads the container's copy of the login file, as the program has left it.
    pub(super) async fn read_copy(&self, secret: &str) -> Option<String> {
        let (scope, tags) = self.session.run.get()?;
        let answer = scope.open(tags.request(Channel::CopyFile, secret.as_bytes())).one().await;
        String::from_utf8(outcome::decode(&answer.ok()?).ok()?.into()).ok()
    }

    pub(super) fn upstream(&self) -> &Upstream {
        &self.session.upstream
    }

    pub(super) async fn respond(self, request: Request<Incoming>) -> Response<Body> {
        let span = self.span.clone();
        self.dispatch(request).await.unwrap_or_else(|refusal| {
            warn!(parent: &span, "{refusal}");
            refusal.into_response()
        })
    }

    async fn dispatch(mut self, request: Request<Incoming>) -> Result<Response<Body>, Refusal> {
        let session = self.session.clone();
        let _permit = session.requests.try_acquire().map_err(|_| {
            let why = format!("{MAX_REQUESTS} requests wait for an answer, which is the limit");
            Refusal::new(StatusCode::TOO_MANY_REQUESTS, why)
        })?;
        let (mut head, content) = request.into_parts();
        self.address(&mut head)?;
        let to = &self.to;
        if session.secrets_for(to).next().is_none() {
            let why = format!(
                "refused plain HTTP to {to}, since a secret would travel unencrypted; use https, \
                 or write \"http://{to}\" in the secret's `hosts`"
            );
            return Err(Refusal::new(StatusCode::FORBIDDEN, why));
        }
        if head.method == Method::TRACE {
            let why = "refused TRACE, which asks a server to send the request's secrets back";
            return Err(Refusal::new(StatusCode::METHOD_NOT_ALLOWED, why));
        }
        let taker = session.secrets_for(to).find(|(it, _)| it.credential.takes(to, &head));
        let taker = taker.map(|(secret, _)| secret.credential.clone());
        let request = Request::from_parts(head, body::boxed(content));
        match taker {
            Some(credential) => credential.answer(self, request).await,
            None => self.forward(request).await,
        }
    }

    /// Makes the request's URI absolute. The host that it names must be the connection's, or else a
    /// server that hosts several sites would give the value to another of them.
    fn address(&mut self, head: &mut Parts) -> Result<(), Refusal> {
        let to = &mut self.to;
        let header = head.headers.remove(header::HOST);
        let named = match (head.uri.authority(), header) {
            (Some(authority), _) => Some(authority.clone()),
            (None, Some(header)) => Authority::try_from(header.as_bytes()).ok(),
            (None, None) => to.to_string().parse().ok(),
        };
        let host_of = |it: &Authority| it.host().trim_matches(['[', ']', '.']).to_ascii_lowercase();
        let named = named.filter(|named| {
            let host = host_of(named);
            (host == to.host || (is_loopback(&host) && is_loopback(&to.host)))
                && named.port_u16().is_none_or(|port| port == to.port)
                && self.session.lists(&host, to.port)
        });
        let Some(named) = named.filter(|_| head.method != Method::CONNECT) else {
            let why = format!("refused a request for another host on a connection to {to}");
            return Err(Refusal::new(StatusCode::MISDIRECTED_REQUEST, why));
        };
        to.host = host_of(&named);
        head.uri = to.uri(named.as_str(), path_and_query(&head.uri))?;
        Ok(())
    }

    /// Puts the values in, sends the request, and masks the values in its response.
    pub(super) async fn forward(&self, request: Request<Body>) -> Result<Response<Body>, Refusal> {
        let (mut head, mut content) = request.into_parts();
        let (mut swaps, mut carried) = (Vec::new(), Vec::new());
        let sighting = |secret, listed| Sighting::new(&self.session, secret, listed, &self.to);
        for (secret, listed) in self.session.secrets_for(&self.to) {
            if let Some(value) = secret.credential.watched() {
                let sighting = sighting(secret, listed);
                content = sighting.read_body(&value, content);
                carried.extend(sighting.read_head(&value, &head).then_some(sighting));
            }
            let own = secret.credential.swaps(&self.to, &head).await?;
            swaps.extend(own.into_iter().map(|swap| (secret, listed, swap)));
        }
        let signed = aws::Signed::read(&head, &mut content, &self.session.signing_memory).await?;
        let signer = signed.as_ref().and_then(|signed| {
            swaps
                .iter()
                .position(|(.., swap)| swap.is_sent && signed.is_by(&swap.placeholder, &head))
        });

        let upgrade = websocket::Upgrade::take(&mut head);
        head.uri = self.to.uri(&self.to.to_string(), path_and_query(&head.uri))?;
        prepare(&mut head.headers);
        let (mut echoes, mut has_value) = (Echoes::default(), false);
        for (place, (secret, listed, swap)) in swaps.iter().enumerate() {
            let is_put_in = swap.put_in(&mut head, &secret.config, &mut echoes)?;
            has_value |= is_put_in;
            if is_put_in || signer == Some(place) {
                let (name, method, host) = (&secret.name, head.method.as_str(), &self.to);
                info!(parent: &self.span, "secret {name} used: {method:.16} {host}");
                self.session.broker.count_use(name, listed.to_string());
                sighting(secret, listed).note(Place::Brokered);
            }
        }
        if let Some((signed, signer)) = signed.as_ref().zip(signer) {
            signed.sign_again(swaps[signer].2.value.expose_secret(), &mut head)?;
        }
        if upgrade.is_some() {
            websocket::announce(&mut head.headers);
        }

        let mut response = self.upstream().send(Request::from_parts(head, content)).await?;
        // AWS is exempt: S3 serves a file as it was stored, and the only value that a signed request
        // can carry is a session token.
        let is_for_aws =
            signer.is_some_and(|at| swaps[at].0.config.kind == BrokeredKind::SigningKey);
        if has_value && !is_for_aws {
            unmaskable::refuse(&response, &self.to)?;
        }
        if !carried.is_empty() && unmaskable::refuse(&response, &self.to).is_err() {
            carried.iter().for_each(|sighting| sighting.note(Place::Unknown));
        }
        *response.version_mut() = Version::HTTP_11;
        response.extensions_mut().remove::<ReasonPhrase>();
        remove_hop_by_hop(response.headers_mut());
        response.headers_mut().remove(ERROR_HEADER);
        echoes.mask_headers(response.headers_mut());
        if response.status() == StatusCode::SWITCHING_PROTOCOLS {
            let unasked = format!("{} switched to a protocol that was not asked for", self.to);
            let upgrade = upgrade.ok_or_else(|| Refusal::new(StatusCode::BAD_GATEWAY, unasked))?;
            return Ok(upgrade.accept(response, echoes));
        }
        Ok(response.map(|content| body::boxed(Masked::new(content, echoes))))
    }
}

fn path_and_query(uri: &Uri) -> &str {
    uri.path_and_query().map_or("/", |it| it.as_str())
}

/// Makes a request's headers fit either version of HTTP, and asks for a response that can be masked.
pub(super) fn prepare(headers: &mut HeaderMap) {
    remove_hop_by_hop(headers);
    // HTTP/2 may split this header, and HTTP/1.1 may not.
    let cookies: Vec<_> = headers.get_all(header::COOKIE).iter().map(|it| it.as_bytes()).collect();
    if cookies.len() > 1
        && let Ok(joined) = cookies.join(&b"; "[..]).try_into()
    {
        headers.insert(header::COOKIE, joined);
    }
    let identity = HeaderValue::from_static("identity");
    for name in ["grpc-accept-encoding", "connect-accept-encoding"] {
        if let Some(encodings) = headers.get_mut(name) {
            encodings.clone_from(&identity);
        }
    }
    headers.remove(header::ACCEPT_CHARSET);
    // Any other value of `TE` asks for compression.
    if headers.contains_key(header::TE) {
        headers.insert(header::TE, HeaderValue::from_static("trailers"));
    }
    headers.insert(header::ACCEPT_ENCODING, identity);
}

fn remove_hop_by_hop(headers: &mut HeaderMap) {
    if headers.contains_key(header::TRANSFER_ENCODING) {
        headers.remove(header::CONTENT_LENGTH);
    }
    for name in HOP_BY_HOP {
        headers.remove(name);
    }
}
