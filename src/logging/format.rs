//! Formats a record as one line. Text is escaped, so it cannot start a new line or control a
//! terminal.

use std::borrow::Cow;
use std::env;
use std::fmt::{Display, Write};
use std::io::IsTerminal;

use purser_daemon::journal::{Author, Level, Line, Record};
use serde_json::Value;

/// The `format` of the `[log]` table.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Format {
    Text,
    Json,
}

/// A format, and whether the output stream takes colour.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Style {
    pub(super) format: Format,
    pub(super) colour: bool,
}

impl Style {
    pub(crate) fn new(format: Format, stream: &impl IsTerminal) -> Self {
        let colour = stream.is_terminal() && env::var_os("NO_COLOR").is_none_or(|it| it.is_empty());
        Self { format, colour }
    }

    /// The line, without its newline.
    pub(crate) fn line(self, record: &Record) -> String {
        match self.format {
            Format::Text => self.text(record),
            Format::Json => json(record),
        }
    }

    fn text(self, record: &Record) -> String {
        const DIM: u8 = 2;
        const SPACES: &str = "                    ";
        let (level, colour) = match record.level {
            Level::Error => ("ERROR", 31),
            Level::Warn => ("WARN ", 33),
            Level::Info => ("INFO ", 32),
            Level::Debug => ("DEBUG", 34),
            Level::Trace => ("TRACE", 35),
        };
        let subject = match (&record.agent, &record.tool) {
            (Some(agent), Some(tool)) => &format!("{agent}/{tool}"),
            (Some(name), None) | (None, Some(name)) => name,
            (None, None) => "-",
        };
        let mut line = String::with_capacity(Line::USUAL_LENGTH);
        self.paint(&mut line, DIM, humantime::format_rfc3339_millis(record.time));
        line.push(' ');
        self.paint(&mut line, colour, level);
        let run = printable(record.run.as_deref().unwrap_or("-"));
        let run = &run[..run.floor_char_boundary(8)];
        for (column, width) in
            [(&*printable(&record.actor), 14), (&printable(subject), 20), (run, 8)]
        {
            line.extend([" ", column, &SPACES[..width - column.chars().count().min(width)]]);
        }
        line += if record.author == Author::Output { " | " } else { " " };
        line += &printable(&record.message);
        let is_word = |text: &str| !text.is_empty() && !text.contains([' ', '\t', '"', '=']);
        for (name, value) in &record.fields {
            line.push(' ');
            self.paint(&mut line, DIM, format_args!("{}=", printable(name)));
            match value {
                Value::String(word) if is_word(word) => line += &printable(word),
                quoted => line += &printable(&quoted.to_string()),
            }
        }
        line
    }

    fn paint(self, line: &mut String, code: u8, text: impl Display) {
        let written = match self.colour {
            true => write!(line, "\x1b[{code}m{text}\x1b[0m"),
            false => write!(line, "{text}"),
        };
        // Only a time past the year 9999 cannot be written.
        written.ok();
    }
}

fn json(record: &Record) -> String {
    let line = record.to_json();
    // `serde_json` escapes only the control characters below U+0020. The other dangerous characters
    // can occur only inside strings, where `\u` escapes are valid.
    escape(&line, |c| format!("\\u{:04x}", u32::from(c))).into()
}

/// `text` with newlines, other control characters and bidirectional overrides written as escapes.
pub(crate) fn printable(text: &str) -> Cow<'_, str> {
    escape(text, |c| c.escape_default().to_string())
}

fn escape(text: &str, spell: impl Fn(char) -> String) -> Cow<'_, str> {
    if !text.contains(is_dangerous) {
        return text.into();
    }
    let mut escaped = String::with_capacity(text.len());
    for c in text.chars() {
        if is_dangerous(c) { escaped.push_str(&spell(c)) } else { escaped.push(c) }
    }
    escaped.into()
}

fn is_dangerous(c: char) -> bool {
    // Marks, embeddings and isolates that reorder text, and Unicode's own line breaks.
    let moves_text = matches!(c, '\u{61c}' | '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    moves_text || (c.is_control() && c != '\t')
}
