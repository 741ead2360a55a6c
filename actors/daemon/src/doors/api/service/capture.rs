//! `vault.capture`, which only the operator may call.

use std::time::Duration;

use purser_wire::Events;
use purser_wire::payload::Failure;
use tokio::time::timeout;

use super::{Call, disconnected};
use crate::base::config::BrokeredKind;
use crate::doors::api::methods::{Capturing, VaultCapture};
use crate::fleet::Fleet;

/// How long a program has to save its file once it has its tokens.
const SAVE_TIME: Duration = Duration::from_secs(15);

pub(super) async fn answer(fleet: &Fleet, call: Call<'_>, events: Events) -> Result<(), Failure> {
    tokio::select! {
        captured = capture(fleet, call) => captured,
        () = disconnected(events) => Ok(()),
    }
}

async fn capture(fleet: &Fleet, call: Call<'_>) -> Result<(), Failure> {
    let VaultCapture { key, seconds } = call.params()?;
    let fail = |why: String| Failure::new("vault", why);
    let is_login = |kind: &BrokeredKind| matches!(kind, BrokeredKind::OAuth(_));
    if !fleet.brokered_with(&key).await.iter().any(|secret| is_login(&secret.kind)) {
        return Err(fail(format!(
            "no secret with mode = \"oauth\" is bound to vault key `{key}`; add it to an agent's `bind`, and run `purser reload`"
        )));
    }
    let capture = fleet.logins().capture(&key);
    let mut capture = capture.ok_or_else(|| {
        fail(format!("another `purser vault capture {key}` is waiting; use that one, or end it"))
    })?;
    call.respond::<VaultCapture>([Capturing::Waiting])?;
    let Ok(Ok(captured)) =
        timeout(Duration::from_secs(seconds.into()), &mut capture.captured).await
    else {
        return Err(fail(format!(
            "no program logged in within {seconds} s, so `{key}` is unchanged; `purser logs` shows any login that was refused"
        )));
    };
    captured.stored.map_err(fail)?;
    let has_file = matches!(timeout(SAVE_TIME, captured.saved).await, Ok(Ok(())));
    call.respond::<VaultCapture>([Capturing::Stored { holder: captured.holder, has_file }])
}
