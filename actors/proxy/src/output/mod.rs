//! Reads the program's output as it comes, keeps the last lines, and masks secrets before sending.

mod escapes;
mod ring;
mod scrub;

use std::cell::{Cell, OnceCell, Ref, RefCell};
use std::io;
use std::ops::Range;
use std::rc::{Rc, Weak};
use std::time::Duration;

use bytes::Bytes;
use purser_wire::Responder;
use purser_wire::payload::mcp::McpError;
use purser_wire::payload::output::time_for;
use purser_wire::payload::secret::Values;
use purser_wire::payload::{Failure, outcome};
use serde_json::Value;
use tokio::net::unix::pipe::Receiver;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use self::ring::{Line, Ring};
use self::scrub::Scrubber;

/// How many lines go with an error.
const LAST_LINES: u64 = 20;

/// Lines wait this long, since a program may print a new token just before it saves it.
const LINE_DELAY: Duration = Duration::from_millis(25);

const LAST_FLUSH: Duration = Duration::from_secs(1);

/// A line number in the output.
#[derive(Clone, Copy, Default)]
pub(crate) struct Mark(u64);

#[derive(Default)]
pub(crate) struct Output {
    /// Lines stay raw in here, so that a value that is learnt later is still masked.
    ring: RefCell<Ring>,
    scrubber: RefCell<Scrubber>,
    unreported: OnceCell<Box<dyn Fn() -> Values>>,
    /// Readers get no line from this mark on.
    withheld: Cell<Option<Mark>>,
    taps: RefCell<Vec<Weak<Tap>>>,
    /// Each reader holds a receiver.
    grown: watch::Sender<()>,
    closing: CancellationToken,
}

struct Tap {
    pipe: Receiver,
    unfinished: RefCell<Line>,
}

impl Output {
    /// Reads a pipe to its end.
    pub(crate) fn tap(self: &Rc<Self>, pipe: Receiver) {
        let tap = Rc::new(Tap { pipe, unfinished: RefCell::default() });
        self.taps.borrow_mut().retain(|tap| tap.strong_count() > 0);
        self.taps.borrow_mut().push(Rc::downgrade(&tap));
        let output = self.clone();
        actix::spawn(async move {
            while tap.pipe.readable().await.is_ok() {
                match tap.pipe.try_io(|| output.read(&tap)) {
                    Ok(0) => break,
                    // A program that prints without pause must not starve the link.
                    _ => tokio::task::yield_now().await,
                }
            }
        });
    }

    fn read(&self, tap: &Tap) -> io::Result<usize> {
        let mut buffer = [0; 16 << 10];
        let count = rustix::io::read(&tap.pipe, &mut buffer)?;
        match count {
            0 => self.ring.borrow_mut().close(tap.unfinished.take()),
            _ => self.ring.borrow_mut().write(&mut tap.unfinished.borrow_mut(), &buffer[..count]),
        }
        self.grown.send_replace(());
        Ok(count)
    }

    /// Reads what is in the pipes now, and does not wait for more.
    fn catch_up(&self) {
        for tap in self.taps.borrow().iter().filter_map(Weak::upgrade) {
            let mut left = rustix::io::ioctl_fionread(&tap.pipe).unwrap_or(0);
            while let Ok(count @ 1..) = self.read(&tap) {
                let Some(rest) = left.checked_sub(count as u64) else { break };
                left = rest;
            }
        }
    }

    /// Adds whole lines.
    pub(crate) fn print(&self, text: &[u8]) {
        let (mut ring, mut last) = (self.ring.borrow_mut(), Line::default());
        ring.write(&mut last, text);
        ring.close(last);
        self.grown.send_replace(());
    }

    pub(crate) fn mark(&self) -> Mark {
        Mark(self.ring.borrow().end())
    }

    pub(crate) fn last_lines(&self, since: Mark) -> Vec<String> {
        self.catch_up();
        let from = since.0.max(self.mark().0.saturating_sub(LAST_LINES));
        self.lines(Mark(from), self.mark()).1
    }

    /// The error of a program that failed, with what it last printed.
    pub(crate) fn failure(&self, cause: impl std::fmt::Display, since: Mark) -> Failure {
        Failure::new("program", cause).with("output", self.last_lines(since))
    }

    fn lines(&self, since: Mark, until: Mark) -> (u64, Vec<String>) {
        let scrubber = self.scrubber();
        let ring = self.ring.borrow();
        let (lost, lines) = ring.since(since.0);
        let wanted = until.0.saturating_sub(since.0);
        let lines = lines.take(wanted.saturating_sub(lost) as usize);
        (lost.min(wanted), lines.map(|line| scrubber.text(&line.bytes, line.cut)).collect())
    }

    /// Serves an output channel until it is cancelled or the output is closed.
    pub(crate) fn serve(self: &Rc<Self>, mut responder: Responder) {
        let (output, mut grown) = (self.clone(), self.grown.subscribe());
        let cancelled = responder.cancelled();
        let serve = async move {
            let mut read = Mark::default();
            loop {
                let last = output.closing.is_cancelled();
                grown.mark_unchanged();
                let until = output.withheld.get().filter(|_| !last).unwrap_or(output.mark());
                let (lost, mut lines) = output.lines(read, until);
                read = until;
                if lost > 0 {
                    lines.insert(0, format!("{lost} lines dropped"));
                }
                let mut rest = Duration::ZERO;
                for line in lines {
                    rest += time_for(&line);
                    responder.send_paced(outcome::ok(line.as_bytes())).await;
                }
                if last {
                    return;
                }
                let more = async {
                    sleep(rest).await;
                    grown.changed().await.ok();
                    sleep(LINE_DELAY).await;
                };
                output.closing.run_until_cancelled(more).await;
            }
        };
        actix::spawn(async {
            tokio::select! { () = serve => {}, () = cancelled => {} }
        });
    }

    /// Sends each reader the remaining lines.
    pub(crate) async fn close(&self) {
        self.catch_up();
        self.closing.cancel();
        timeout(LAST_FLUSH, self.grown.closed()).await.ok();
    }

    /// From now on these values are masked.
    pub(crate) fn hide(&self, values: &Values) {
        let mut scrubber = self.scrubber.borrow_mut();
        for (name, value) in values {
            if scrubber.remember(name, value) {
                self.ring.borrow_mut().rewrite(|line| scrubber.text(&line.bytes, line.cut));
                scrubber.forget();
            }
        }
    }

    /// Holds back all further lines from readers, because the lines may show a value that cannot be
    /// masked yet.
    pub(crate) fn withhold(&self) {
        self.catch_up();
        self.withheld.update(|since| since.or(Some(self.mark())));
    }

    pub(crate) fn release(&self) {
        self.withheld.take();
        self.grown.send_replace(());
    }

    /// Sets a function that is called before any text is sent, to get newly rotated values.
    pub(crate) fn also_hide(&self, unreported: impl Fn() -> Values + 'static) {
        self.unreported.get_or_init(|| Box::new(unreported));
    }

    fn scrubber(&self) -> Ref<'_, Scrubber> {
        if let Some(unreported) = self.unreported.get() {
            self.hide(&unreported());
        }
        self.scrubber.borrow()
    }

    /// The part of a text from the first byte that would be masked to the last.
    pub(crate) fn secret_part(&self, text: &str) -> Option<Range<usize>> {
        let Some(found) = self.scrubber().find(text.as_bytes()) else { return Some(0..text.len()) };
        Some(found.first()?.start..found.last()?.end)
    }

    pub(crate) fn scrub(&self, value: Value) -> Value {
        self.scrubber().json(value)
    }

    /// JSON that holds no secret is returned unchanged. `None` if it cannot be searched.
    pub(crate) fn scrub_json(&self, json: Bytes) -> Option<Bytes> {
        let scrubber = self.scrubber();
        if scrubber.is_idle() {
            return Some(json);
        }
        let value: Value = serde_json::from_slice(&json).ok()?;
        let clean = scrubber.json(value.clone());
        Some(if clean == value { json } else { clean.to_string().into() })
    }

    pub(crate) fn scrub_error(&self, error: McpError) -> McpError {
        let scrubber = self.scrubber();
        let message = scrubber.text(error.message.as_bytes(), false);
        McpError { code: error.code, message, data: error.data.map(|data| scrubber.json(data)) }
    }
}
