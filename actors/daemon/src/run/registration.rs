//! The registration channel, on which a program declares its tools and secrets.

use bytes::Bytes;
use futures_util::future::LocalBoxFuture;
use purser_wire::Responder;
use purser_wire::payload::secret::{Declaration, Values};
use purser_wire::payload::{Failure, json, outcome, run};
use serde_json::value::RawValue;

use crate::run::fault::{Cause, Fault};

/// The most that a program may declare, its tools and its secrets together.
const MAX_REGISTRATION: usize = 1 << 20;

/// Deploys the dependencies that an agent's program declared, for the run with this id. It is called
/// once, whether or not the program registers.
pub(crate) type Deploy = Box<dyn FnOnce(String, Option<Box<RawValue>>) -> Deployed>;
type Deployed = LocalBoxFuture<'static, Result<(), Fault>>;

pub(super) struct Registration {
    deploy: Option<Deploy>,
    dependencies: Option<Box<RawValue>>,
    was_opened: bool,
    unanswered: Option<Responder>,
}

impl Registration {
    pub(super) fn new(deploy: Option<Deploy>) -> Self {
        Self { deploy, dependencies: None, was_opened: false, unanswered: None }
    }

    /// The run's id and the declared secrets. `None` for any registration but the first.
    pub(super) fn read(
        &mut self,
        request: &Bytes,
        responder: Responder,
    ) -> Option<Result<(String, Declaration), Fault>> {
        if std::mem::replace(&mut self.was_opened, true) {
            return None;
        }
        self.unanswered = Some(responder);
        Some(self.decode(request).map_err(|failure| Cause::Failed(failure).into()))
    }

    fn decode(&mut self, request: &Bytes) -> Result<(String, Declaration), Failure> {
        if request.len() > MAX_REGISTRATION {
            let limit = MAX_REGISTRATION >> 20;
            let text = format!("the program declares more than the limit of {limit} MiB");
            return Err(Failure::new("program", text));
        }
        let malformed = |error: serde_json::Error| {
            let text = "the program must declare each secret as \"fixed\" or \"rotating\"";
            Failure::new("secrets", format!("{text}: {error}"))
        };
        let run::Registration { id, dependencies, secrets } =
            serde_json::from_slice(request).map_err(malformed)?;
        self.dependencies = dependencies;
        let secrets = secrets.map(|secrets| serde_json::from_str(secrets.get())).transpose();
        Ok((id, secrets.map_err(malformed)?.unwrap_or_default()))
    }

    /// `None` for a tool, which has no dependencies.
    pub(super) fn deploy(&mut self, run: String) -> Option<Deployed> {
        Some(self.deploy.take()?(run, self.dependencies.take()))
    }

    pub(super) fn answer(&mut self, values: Result<Values, Fault>) {
        let Some(registration) = self.unanswered.take() else { return };
        registration.answer(match values {
            Ok(values) => outcome::ok(&json(&values)),
            Err(Fault { cause: cause @ (Cause::BindingError(_) | Cause::Vault(_)), .. }) => {
                outcome::error(&Failure::new("secrets", cause))
            }
            Err(Fault { cause, .. }) => outcome::error(&Failure::new("dependency", cause)),
        });
    }
}
