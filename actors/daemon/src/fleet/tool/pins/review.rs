//! `purser diff` and `purser approve`.

use std::sync::Arc;

use futures_util::future::join_all;
use tracing::info;

use super::record::{Listed, Record, Texts};
use super::{DefinitionChange, Pins};
use crate::base::store::StoreError;
use crate::fleet::tool::Tool;
use crate::fleet::tool::actor::Event;

#[derive(Debug, thiserror::Error)]
pub(crate) enum ReviewError {
    #[error(
        "tool {0} has not listed its tools since the daemon started; `purser ps` shows its state"
    )]
    NotListed(String),
    #[error(
        "nothing was approved, because tool {0} has changed again since `purser diff {0}`; run that again"
    )]
    ChangedAgain(String),
    #[error("nothing was approved; read `purser diff {0}` first, or add `--yes`")]
    NotShown(String),
    #[error(transparent)]
    Store(#[from] StoreError),
}

/// What a tool's containers list at one moment, beside its record.
pub(crate) struct Review {
    pins: Pins,
    tool: String,
    containers: Vec<Tool>,
    listed: Vec<Listed>,
    record: Arc<Record>,
    texts: Texts,
    /// The [approval](Record::approval) of the changes that the operator was last shown.
    shown: Option<String>,
}

impl Review {
    /// First fetches the lists whose change was announced. It wakes no container.
    pub(crate) async fn begin(
        pins: &Pins,
        tool: String,
        mut containers: Vec<Tool>,
    ) -> Result<Self, ReviewError> {
        containers.retain(|it| it.status().assignment.definition.unique_name() == tool);
        join_all(containers.iter().map(Tool::refresh)).await;
        let mut listed: Vec<_> = containers.iter().filter_map(|it| it.status().listed()).collect();
        if let Some(pin) = pins.tools().get_mut(&tool) {
            pin.gone.retain(|gone| listed.iter().all(|it| it.container != gone.container));
            listed.extend(pin.gone.iter().cloned());
        }
        let Some(record) = pins.record(&tool).filter(|_| !listed.is_empty()) else {
            return Err(ReviewError::NotListed(tool));
        };
        let name = tool.clone();
        let stored = pins.store.run(move |tables| {
            let (texts, shown) = tables.definitions(&name)?;
            // Without its recorded text, a changed definition is shown whole.
            Ok::<_, StoreError>((Texts::decode(&texts), shown))
        });
        let (texts, shown) = stored.await?;
        Ok(Self { pins: pins.clone(), tool, containers, listed, record, texts, shown })
    }

    /// Returns the changes, and notes that the operator has seen them.
    pub(crate) async fn show(self) -> Result<Vec<DefinitionChange>, ReviewError> {
        let changes = self.record.changes(&self.texts, &self.listed);
        let shown = (!changes.is_empty()).then(|| self.record.approval(&self.listed));
        if shown != self.shown {
            self.pins.store.run(move |tables| tables.set_shown(&self.tool, shown)).await?;
        }
        Ok(changes)
    }

    /// Records what is listed now, and returns the changes. It fails unless those are the changes that
    /// the operator was last shown.
    pub(crate) async fn approve(self) -> Result<Vec<DefinitionChange>, ReviewError> {
        let Self { pins, tool, containers, listed, record, texts, shown } = self;
        if listed.iter().all(|it| record.differing(it).next().is_none()) {
            return Ok(Vec::new());
        }
        let changes = record.changes(&texts, &listed);
        match shown {
            None if !changes.is_empty() => return Err(ReviewError::NotShown(tool)),
            Some(shown) if shown != record.approval(&listed) => {
                return Err(ReviewError::ChangedAgain(tool));
            }
            _ => {}
        }
        let (record, texts) = Record::of(&listed, &texts);
        let name = tool.clone();
        let stored = pins.store.run(move |tables| {
            tables.replace_definitions(&name, record.encode(), texts.encode()).map(|()| record)
        });
        let record = stored.await?;
        if let Some(pin) = pins.tools().get_mut(&tool) {
            pin.record = Some(record.into());
        }
        info!(actor = "daemon", tool, changes = changes.len(), "its definitions were approved");
        containers.iter().for_each(|it| it.0.actor.do_send(Event::Approved));
        join_all(containers.iter().map(Tool::flush)).await;
        Ok(changes)
    }
}
