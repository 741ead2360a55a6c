//! A program's own login at the token endpoint, such as the end of a device flow.

use std::rc::Rc;
use std::time::{Duration, SystemTime};

use hyper::{Response, StatusCode};
use purser_wire::payload::secret::Secret;
use serde_json::Value;
use tracing::{error, info, warn};

use super::super::body::Body;
use super::super::route::Route;
use super::grant::{self, Grant};
use super::{Bound, OAuthLogin, Shown};
use crate::resources::logins::{Answer, Failure, Kind, Login, Unsaved, in_time};

/// How often the program's file is read while the operator waits for it.
const READ_PERIOD: Duration = Duration::from_millis(200);

impl OAuthLogin {
    /// Lets the program log in, if the operator has asked for that.
    pub(super) async fn capture(
        self: Rc<Self>,
        bound: Bound,
        route: Route,
        grant: Grant,
    ) -> Response<Body> {
        let (key, fields) = (&bound.key, &self.config.fields);
        let refuse = || {
            let why = format!(
                "a new login would replace the one in vault key `{key}`; to allow that, run `purser vault capture {key}`, and log in again"
            );
            warn!(parent: route.span(), "{why}");
            grant::error(403, "access_denied", &why)
        };
        if !self.logins.is_capturing(key) {
            return refuse();
        }
        let old = self.current(key).await.ok().map(|current| current.login);
        let sent = SystemTime::now();
        let reply = in_time(grant.send(&self.config, old.as_deref())).await;
        let answer = match reply.read(fields, sent) {
            Ok(answer) => answer,
            // A device flow gets errors until its user has agreed, so pass them on.
            Err(Failure::Declined { status, code }) => {
                return grant::error(status, &code, "this is the issuer's answer");
            }
            Err(why) => return grant::error(502, "temporarily_unavailable", &why.to_string()),
        };
        // An old token must not stay beside new ones, which may be those of another account.
        let old = old.map(|old| {
            let blank = |kind, text: &str| {
                if Kind::TOKENS.contains(&kind) { String::new() } else { text.into() }
            };
            old.map_secrets(blank)
        });
        let form = old.filter(|old| old.has_place_for(Kind::Refresh)).or(Login::blank(fields).ok());
        let Some(value) = form.map(|form| form.refreshed(&answer, sent).to_secret()) else {
            return refuse();
        };
        self.is_saving.set(true);
        let Some(unsaved) = self.logins.store_captured(key, self.holder.clone(), value).await
        else {
            self.is_saving.set(false);
            return refuse();
        };
        info!(parent: route.span(), "its login is captured in vault key `{key}`");
        let Answer { tokens, encoding, .. } = answer;
        let (tokens, shown) = bound.conceal(&tokens);
        actix::spawn(async move {
            self.store_file(&route, unsaved, shown).await;
            self.is_saving.set(false);
        });
        grant::response(StatusCode::OK, encoding, tokens.json())
    }

    /// Waits until the program has saved the tokens that it was `shown`, and stores its file.
    async fn store_file(&self, route: &Route, unsaved: Unsaved, mut shown: Vec<Shown>) {
        let needed = [Kind::Refresh, Kind::Access]
            .iter()
            .find_map(|kind| shown.iter().find(|it| it.kind == *kind));
        let Some(needed) = needed.map(|it| it.placeholder.clone()) else { return };
        let mut last = None;
        let mut text = loop {
            tokio::time::sleep(READ_PERIOD).await;
            if !unsaved.is_awaited() {
                return;
            }
            let text = route.read_copy(&self.name).await.filter(|text| text.contains(&needed));
            // Some programs save in several steps, so wait until two reads in a row are equal.
            match text {
                Some(text) if last.as_ref() == Some(&text) => break text,
                text => last = text,
            }
        };
        shown.extend(self.copy.borrow().iter().flat_map(|copy| copy.shown.clone()));
        for Shown { placeholder, secret, .. } in shown {
            let quoted = Value::from(secret.expose_text()).to_string();
            text = text.replace(&placeholder, &quoted[1..quoted.len() - 1]);
        }
        let stored =
            self.logins.store_saved(unsaved, Secret::from_text(&text), &self.config.fields);
        if let Err(cause) = stored.await {
            error!(parent: route.span(), "the file of its new login is not stored: {cause}");
        }
    }
}
