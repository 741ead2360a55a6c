//! Gets the redirect that ends a sign-in: on this machine's loopback, or pasted by the user when
//! the browser is on another machine.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::time::Duration;

use anyhow::{Context, Result};
use bytes::Bytes;
use hyper::body::Incoming;
use hyper::header::{CONTENT_TYPE, HeaderValue};
use hyper::{Request, Response, StatusCode};
use purser_mcp::front::{self, Body};
use reqwest::Url;
use tokio::net::TcpListener;
use tokio::sync::{mpsc, oneshot};
use tokio::task::{JoinSet, yield_now};
use tokio::time::timeout;

use super::Keyboard;
use crate::cli::output;

/// How long the user has for one sign-in.
pub(super) const PATIENCE: Duration = Duration::from_secs(10 * 60);

/// The redirect URL that Purser uses unless the config sets `callback_url`.
pub(crate) fn callback_url(port: u16) -> Url {
    format!("http://localhost:{port}/callback").parse().expect("any port makes a URL")
}

pub(super) fn parameter(url: &Url, name: &str) -> Option<String> {
    url.query_pairs().find(|(key, _)| key == name).map(|(_, value)| value.into())
}

pub(super) struct Callback {
    url: Url,
    requests: mpsc::Receiver<Redirect>,
    keyboard: Keyboard,
    _listeners: JoinSet<()>,
}

pub(super) struct Redirect {
    pub(super) url: Url,
    /// Gets the text for the browser. `None` if the redirect was pasted.
    page: Option<oneshot::Sender<&'static str>>,
}

impl Callback {
    /// `url` must be on loopback. If its port is 0, a free port is chosen.
    pub(super) async fn listen(mut url: Url) -> Result<Self> {
        let listeners = match bind(&mut url).await {
            Err(error) if url.port() != Some(0) => {
                output::note(format_args!(
                    "Cannot listen for {url} ({error}), so you will have to paste the address."
                ));
                Vec::new()
            }
            bound => bound.context("cannot listen on loopback")?,
        };
        let (arrived, requests) = mpsc::channel(1);
        let mut tasks = JoinSet::new();
        for listener in listeners {
            let (url, arrived) = (url.clone(), arrived.clone());
            let answer = move |request| answer(url.clone(), request, arrived.clone());
            tasks.spawn_local(front::listen(listener, answer));
        }
        Ok(Self { url, requests, keyboard: Keyboard::default(), _listeners: tasks })
    }

    pub(super) fn url(&self) -> &Url {
        &self.url
    }

    /// Waits for the redirect that has this `state`. Other redirects are ignored, because any web
    /// page can send one.
    pub(super) async fn wait(&mut self, state: Option<String>) -> Result<Redirect> {
        let path = self.url.path().to_owned();
        let is_awaited = |url: &Url| {
            url.path() == path && url.query().is_some() && parameter(url, "state") == state
        };
        let awaited = async {
            loop {
                tokio::select! {
                    Some(redirect) = self.requests.recv() => if is_awaited(&redirect.url) {
                        return redirect;
                    },
                    Some(line) = self.keyboard.line() => match Url::parse(line.trim()) {
                        Ok(url) if is_awaited(&url) => return Redirect { url, page: None },
                        _ => output::note(format_args!(
                            "That is not the answer to this link. Paste the whole address, which starts with {}?",
                            self.url
                        )),
                    },
                    else => std::future::pending().await,
                }
            }
        };
        let late = "the browser did not come back within 10 minutes; run the command again";
        timeout(PATIENCE, awaited).await.ok().context(late)
    }
}

impl Redirect {
    /// Tells the browser how it went.
    pub(super) async fn report(self, has_succeeded: bool) {
        let Some(page) = self.page else { return };
        let text = match has_succeeded {
            true => "Done. You can close this tab, and go back to the terminal.",
            false => "The sign-in failed. The terminal says why.",
        };
        page.send(text).ok();
        // Let the connection's task write the page before the listener is dropped.
        yield_now().await;
    }
}

/// For `localhost`, listens on IPv4 and, if the machine has it, on IPv6. A browser may use either.
async fn bind(url: &mut Url) -> io::Result<Vec<TcpListener>> {
    let address = url.host_str().and_then(|host| host.trim_matches(['[', ']']).parse().ok());
    let port = url.port_or_known_default().unwrap_or_default();
    let first =
        TcpListener::bind((address.unwrap_or(IpAddr::V4(Ipv4Addr::LOCALHOST)), port)).await?;
    let port = first.local_addr()?.port();
    url.set_port(Some(port)).ok();
    let mut listeners = vec![first];
    if address.is_none() {
        listeners.extend(TcpListener::bind((Ipv6Addr::LOCALHOST, port)).await);
    }
    Ok(listeners)
}

async fn answer(
    mut url: Url,
    request: Request<Incoming>,
    arrived: mpsc::Sender<Redirect>,
) -> Response<Body> {
    url.set_path(request.uri().path());
    url.set_query(request.uri().query());
    let (page, text) = oneshot::channel();
    arrived.send(Redirect { url, page: Some(page) }).await.ok();
    let (status, text) = match text.await {
        Ok(text) => (StatusCode::OK, text),
        Err(_) => (StatusCode::NOT_FOUND, "This is not the sign-in that Purser is waiting for."),
    };
    let mut response = Response::new(Bytes::from_static(text.as_bytes()).into());
    *response.status_mut() = status;
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("text/plain"));
    response
}
