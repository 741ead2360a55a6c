//! The calls `/secrets` and `/secrets/collect`. The body of an error response is never reported,
//! because it may hold a value.
//!
//! The proxy learns a rotated value only at the collect, and cannot mask it before. So the
//! program's output is held back from each feed until the collect.

use std::cell::Cell;
use std::rc::Rc;

use bytes::Bytes;
use futures_util::future::LocalBoxFuture;
use purser_wire::payload::secret::{CollectFailure, Declaration, Mode, Values, decode_values};
use purser_wire::payload::{Failure, json};

use super::http::Port;
use crate::output::Output;
use crate::program::{Holder, secret_failure};

pub(super) struct Secrets {
    port: Rc<Port>,
    output: Rc<Output>,
    rotating: Vec<String>,
    /// The values that a failed collect did return. They are sent as a checkpoint, because the
    /// error cannot carry values.
    partial: Cell<Values>,
}

impl Secrets {
    pub(super) fn new(port: Rc<Port>, output: Rc<Output>, declaration: &Declaration) -> Self {
        let rotating = declaration.iter().filter(|(_, mode)| **mode == Mode::Rotating);
        let rotating = rotating.map(|(name, _)| name.clone()).collect();
        Self { port, output, rotating, partial: Cell::default() }
    }

    async fn call(&self, path: &str, body: Bytes) -> Result<Bytes, String> {
        match self.port.call_idempotent(path, body).await {
            Ok(answer) if answer.status().is_success() => Ok(answer.into_body()),
            Ok(answer) => Err(format!("the program answered {path} with {}", answer.status())),
            Err(error) => Err(format!("the program did not answer {path}: {error}")),
        }
    }

    /// The rotating values that the program gives, in their declared order.
    async fn ask(&self) -> Result<Values, String> {
        let names = json(&serde_json::json!({ "names": self.rotating }));
        let mut given = decode_values(&self.call("/secrets/collect", names).await?)
            .ok_or("the program's answer to /secrets/collect is not a JSON object")?;
        Ok(self.rotating.iter().filter_map(|name| given.swap_remove_entry(name)).collect())
    }
}

impl Holder for Secrets {
    fn feed(self: Rc<Self>, values: Values) -> LocalBoxFuture<'static, Result<(), Failure>> {
        Box::pin(async move {
            if !self.rotating.is_empty() {
                self.output.withhold();
            }
            if !values.is_empty() {
                let taken = self.call("/secrets", json(&values)).await;
                taken.map_err(|why| Failure::new("secrets", why))?;
            }
            Ok(())
        })
    }

    fn collect(self: Rc<Self>) -> LocalBoxFuture<'static, Result<Values, Failure>> {
        Box::pin(async move {
            let (values, kind, why) = match self.ask().await {
                Ok(values) => (
                    values,
                    CollectFailure::NoValue,
                    "the program's answer to /secrets/collect lacks it".into(),
                ),
                Err(why) => (Values::new(), CollectFailure::NoAnswer, why),
            };
            match self.rotating.iter().find(|name| !values.contains_key(*name)) {
                Some(name) => {
                    self.partial.set(values);
                    Err(secret_failure(name, format!("cannot be collected: {why}"))
                        .with("kind", kind.name()))
                }
                None => Ok(values),
            }
        })
    }

    fn last_values(self: Rc<Self>) -> LocalBoxFuture<'static, Values> {
        Box::pin(async move {
            if self.rotating.is_empty() {
                Values::new()
            } else {
                self.ask().await.unwrap_or_default()
            }
        })
    }

    fn rotated(&self) -> Values {
        self.partial.take()
    }
}
