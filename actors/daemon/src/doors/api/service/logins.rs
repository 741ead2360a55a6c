//! `vault.capture`, which only the operator may call, and the check of a login that is stored.

use std::time::Duration;

use purser_wire::Events;
use purser_wire::payload::Failure;
use purser_wire::payload::secret::Secret;
use tokio::time::timeout;

use super::{Call, disconnected};
use crate::base::config::{TokenFields, VaultKey};
use crate::doors::api::methods::{Capturing, VaultCapture};
use crate::fleet::Fleet;
use crate::resources::logins::Login;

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
    if fields_of(fleet, &key).is_empty() {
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

/// Refuses a value that a secret with `mode = "oauth"` could not use, so that it does not replace the
/// current one.
pub(super) fn check(fleet: &Fleet, key: &VaultKey, value: &Secret) -> Result<(), Failure> {
    let read = |fields| Login::parse(value, &fields).map(drop);
    fields_of(fleet, key).into_iter().try_for_each(read).map_err(|why| {
        Failure::new(
            "vault",
            format!(
                "nothing was stored, since vault key `{key}` is for a login, and this value {why}"
            ),
        )
    })
}

/// The `fields` of each login that is bound to `key`.
fn fields_of(fleet: &Fleet, key: &VaultKey) -> Vec<TokenFields> {
    let plans: Vec<_> = fleet.agents().iter().map(|agent| agent.plan()).collect();
    plans.iter().flat_map(|plan| plan.logins_in(key)).map(|login| login.fields.clone()).collect()
}
