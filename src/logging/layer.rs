//! Merges an event and the spans around it into one [`Record`].

use std::fmt;

use purser_daemon::journal::{Author, CALL, OUTPUT, Record};
use serde_json::Value;
use tracing::field::{Field, Visit};
use tracing::{Event, Metadata, Subscriber, span};
use tracing_subscriber::layer::{Context, Layer};
use tracing_subscriber::registry::LookupSpan;

use super::filter::{Filter, is_ours};
use super::queue::Queue;

/// The most bytes of a message or a field that are kept.
pub(super) const LONGEST_TEXT: usize = 16 << 10;

/// Where records go.
#[derive(Clone)]
pub(super) struct Outlets {
    pub(super) journal: Queue,
    pub(super) console: Option<Queue>,
}

impl Outlets {
    pub(super) fn send(&self, record: &Record, to_console: bool) {
        if let Some(console) = self.console.as_ref().filter(|_| to_console) {
            console.push(record);
        }
        self.journal.push(record);
    }

    pub(super) fn flush(&self) {
        [&self.journal].into_iter().chain(&self.console).for_each(Queue::flush);
    }
}

pub(super) struct RecordLayer {
    shows_output: bool,
    filter: Filter,
    outlets: Outlets,
}

impl RecordLayer {
    pub(super) fn new(filter: Filter, outlets: Outlets) -> Self {
        Self { shows_output: filter.shows_output(), filter, outlets }
    }
}

impl<S: Subscriber + for<'a> LookupSpan<'a>> Layer<S> for RecordLayer {
    fn enabled(&self, metadata: &Metadata<'_>, _: Context<'_, S>) -> bool {
        self.filter.admits(metadata)
    }

    fn register_callsite(
        &self,
        metadata: &'static Metadata<'static>,
    ) -> tracing::subscriber::Interest {
        use tracing::subscriber::Interest;
        if self.filter.admits(metadata) { Interest::always() } else { Interest::never() }
    }

    fn on_new_span(
        &self,
        attributes: &span::Attributes<'_>,
        id: &span::Id,
        context: Context<'_, S>,
    ) {
        let mut fields = Fields::default();
        attributes.record(&mut fields);
        if let Some(span) = context.span(id) {
            span.extensions_mut().insert(fields);
        }
    }

    fn on_record(&self, id: &span::Id, values: &span::Record<'_>, context: Context<'_, S>) {
        if let Some(span) = context.span(id)
            && let Some(fields) = span.extensions_mut().get_mut::<Fields>()
        {
            values.record(fields);
        }
    }

    fn on_event(&self, event: &Event<'_>, context: Context<'_, S>) {
        let mut fields = Fields(Vec::with_capacity(event.fields().count()));
        for span in context.event_scope(event).into_iter().flat_map(|scope| scope.from_root()) {
            fields.0.extend(
                span.extensions().get::<Fields>().into_iter().flat_map(|it| it.0.iter().cloned()),
            );
        }
        event.record(&mut fields);
        let record = fields.into_record(event.metadata());
        let to_console = record.author != Author::Output || self.shows_output;
        self.outlets.send(&record, to_console);
    }
}

/// Values by name. Of two with one name, the later counts.
#[derive(Default)]
struct Fields(Vec<(&'static str, Value)>);

impl Fields {
    fn into_record(self, metadata: &Metadata<'_>) -> Record {
        let target = metadata.target();
        let mut record = Record::new((*metadata.level()).into(), "daemon", "");
        if target == OUTPUT {
            record.author = Author::Output;
        } else if target == CALL {
            record.author = Author::Call;
        } else if !is_ours(target) {
            record.fields.insert("library".into(), target.into());
        }
        let text = |value| match value {
            Value::String(text) => text,
            other => other.to_string(),
        };
        let name = |value| Some(text(value)).filter(|name| !name.is_empty());
        for (field, value) in self.0 {
            match field {
                "message" => record.message = text(value),
                "actor" => record.actor = text(value),
                "agent" => record.agent = name(value),
                "tool" => record.tool = name(value),
                "run" => record.run = name(value),
                "time" | "level" | "origin" => {
                    drop(record.fields.insert(format!("{field}_"), value))
                }
                _ => drop(record.fields.insert(field.into(), value)),
            }
        }
        record
    }

    fn set(&mut self, field: &Field, value: impl Into<Value>) {
        // A long-lived span may record a field many times.
        self.0.retain(|(name, _)| *name != field.name());
        self.0.push((field.name(), value.into()));
    }
}

impl Visit for Fields {
    fn record_str(&mut self, field: &Field, text: &str) {
        match text.split_at(text.floor_char_boundary(LONGEST_TEXT)) {
            (whole, "") => self.set(field, whole),
            (kept, rest) => self.set(field, format!("{kept}… ({} more bytes)", rest.len())),
        }
    }

    fn record_debug(&mut self, field: &Field, value: &dyn fmt::Debug) {
        self.record_str(field, &format!("{value:?}"));
    }

    fn record_bool(&mut self, field: &Field, value: bool) {
        self.set(field, value);
    }

    fn record_i64(&mut self, field: &Field, value: i64) {
        self.set(field, value);
    }

    fn record_u64(&mut self, field: &Field, value: u64) {
        self.set(field, value);
    }

    fn record_f64(&mut self, field: &Field, value: f64) {
        self.set(field, value);
    }
}
