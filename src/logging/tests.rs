use std::os::unix::process::ExitStatusExt;
use std::process::Command;
use std::sync::mpsc;
use std::time::SystemTime;

use purser_daemon::journal::{Author, OUTPUT, Reader};
use tracing::{debug, info, info_span, trace, warn};

use super::*;

fn parse(line: &Line) -> Record {
    serde_json::from_str(&line.text).unwrap()
}

fn collector() -> (Queue, mpsc::Receiver<Record>) {
    let (sender, records) = mpsc::channel();
    let write = move |batch: &[Line]| {
        batch.iter().for_each(|line| sender.send(parse(line)).unwrap());
        Ok(())
    };
    (Queue::spawn("test", Record::to_json, write).unwrap(), records)
}

/// What `events` leaves in the journal and on the console.
fn capture(level: Level, rust_log: &str, events: fn()) -> [Vec<Record>; 2] {
    // `tracing` keeps one cache of which call sites are on, for all threads.
    static ALONE: std::sync::Mutex<()> = std::sync::Mutex::new(());
    let _alone = ALONE.lock();
    let ((journal, kept), (console, shown)) = (collector(), collector());
    let outlets = Outlets { journal, console: Some(console) };
    let layer = RecordLayer::new(Filter::new(level, rust_log).unwrap(), outlets.clone());
    tracing::subscriber::with_default(tracing_subscriber::registry().with(layer), events);
    drop(Guard(outlets));
    [kept, shown].map(|records| records.try_iter().collect())
}

fn messages(records: Vec<Record>) -> Vec<String> {
    records.into_iter().map(|record| record.message).collect()
}

#[test]
fn a_line_has_the_fields_of_its_spans_and_the_innermost_wins() {
    let [mut kept, _] = capture(Level::WARN, "", || {
        let _outer = info_span!("outer", actor = "agent", agent = "coder").entered();
        let inner = info_span!("inner", actor = "container", run = tracing::field::Empty).entered();
        inner.record("run", "0123456789abcdef");
        warn!(tool = %"github", status = 137, level = "x", reason = "out of memory", "ended");
    });
    kept[0].time = SystemTime::UNIX_EPOCH;
    let line = |format| Style { format, colour: false }.line(&kept[0]);
    assert_eq!(
        line(Format::Text),
        "1970-01-01T00:00:00.000Z WARN  container      coder/github         01234567 \
         ended status=137 level_=x reason=\"out of memory\""
    );
    assert_eq!(serde_json::from_str::<Record>(&line(Format::Json)).unwrap(), kept[0]);
}

#[test]
fn no_setting_shows_a_librarys_line_below_warn() {
    let [kept, shown] = capture(Level::TRACE, "trace,hyper=trace", || {
        info!(target: "hyper", "payload");
        warn!(target: "hyper", "trouble");
        trace!("ours");
    });
    assert_eq!([messages(kept), messages(shown)], [["trouble", "ours"]; 2]);
}

#[test]
fn rust_log_overrides_the_level_only_for_what_it_names() {
    let events = || {
        debug!(target: "purser_daemon::vault", "vault detail");
        debug!(target: "purser_wire", "wire detail");
        info!(target: "purser_wire", "wire state");
    };
    let shown = |rust_log| capture(Level::INFO, rust_log, events).map(messages)[1].join(", ");
    assert_eq!(shown("purser_daemon=debug"), "vault detail, wire state");
    assert_eq!(shown("debug"), "vault detail, wire detail, wire state");
    assert_eq!(shown("warn"), "");
}

#[test]
fn output_is_always_kept_and_is_shown_only_at_debug() {
    for (level, shown) in [(Level::ERROR, 0), (Level::INFO, 0), (Level::DEBUG, 1)] {
        let [journal, console] = capture(level, "", || info!(target: OUTPUT, "hello"));
        assert_eq!((journal[0].author, console.len()), (Author::Output, shown));
    }
}

#[test]
fn a_very_long_message_is_cut_between_characters() {
    let [kept, _] = capture(Level::INFO, "", || info!("{}", "€".repeat(100_000)));
    assert!(kept[0].message.len() < layer::LONGEST_TEXT + 50);
    assert!(kept[0].message.ends_with("€… (283617 more bytes)"));
}

#[test]
fn no_text_can_start_a_line_or_drive_the_terminal() {
    let text = "a\r\n\x1b[2J\x7f\u{9b}\u{202e}\u{2028}b";
    assert_eq!(printable(text), r"a\r\n\u{1b}[2J\u{7f}\u{9b}\u{202e}\u{2028}b");
    assert_eq!(printable("naïve 日本語 C:\\dir"), "naïve 日本語 C:\\dir");

    let mut record = Record::new(journal::Level::Info, text, text);
    (record.agent, record.tool, record.run) =
        (Some(text.into()), Some(text.into()), Some(text.into()));
    record.fields.insert(text.into(), text.into());
    let lines =
        [Format::Text, Format::Json].map(|format| Style { format, colour: false }.line(&record));
    assert!(lines.concat().chars().all(|c| c == ' ' || c.is_ascii_graphic()), "{lines:?}");
    assert_eq!(serde_json::from_str::<Record>(&lines[1]).unwrap().message, text);
}

#[test]
fn a_stalled_writer_holds_nobody_up_and_drops_output_before_actors_lines() {
    const FLOOD: u64 = 50_000;
    let (resume, stall) = mpsc::channel::<()>();
    let (sender, written) = mpsc::channel();
    let write = move |batch: &[Line]| {
        stall.recv().unwrap_err();
        sender.send(Vec::from_iter(batch.iter().map(parse))).map_err(io::Error::other)
    };
    let queue = Queue::spawn("test", Record::to_json, write).unwrap();
    let state = Record::new(journal::Level::Info, "agent", "state");
    let output = Record { author: Author::Output, ..state.clone() };
    (0..FLOOD).for_each(|_| queue.push(&output));
    queue.push(&state);
    drop(resume);
    queue.flush();

    let written: Vec<_> = written.try_iter().flatten().collect();
    let kept = written.iter().filter(|record| record.author == Author::Output).count() as u64;
    let dropped: u64 =
        written.iter().filter_map(|record| record.fields.get("lines")?.as_u64()).sum();
    assert!(dropped > 0);
    assert_eq!(kept + dropped, FLOOD);
    assert!(
        written.iter().any(|record| (record.author, &*record.message) == (Author::Actor, "state"))
    );
}

#[test]
fn a_panic_is_logged_and_then_aborts_the_process() {
    const CHILD: &str = "PURSER_TEST_PANIC_IN";
    if let Some(state) = env::var_os(CHILD) {
        let _guard = start(&LogConfig::default(), Path::new(&state), true).unwrap();
        let core = rustix::process::Resource::Core;
        let maximum = rustix::process::getrlimit(core).maximum;
        rustix::process::setrlimit(core, rustix::process::Rlimit { current: maximum, maximum })
            .unwrap();
        // Without the panic hook, a task's panic would end only that task.
        actix_rt::System::new()
            .block_on(async { actix_rt::spawn(async { panic!("on purpose") }).await })
            .ok();
        return;
    }
    let state = tempfile::tempdir().unwrap();
    let child = Command::new(env::current_exe().unwrap())
        .arg("a_panic_is_logged_and_then_aborts_the_process")
        .env(CHILD, state.path())
        .current_dir(&state)
        .output()
        .unwrap();
    assert_eq!(child.status.signal(), Some(rustix::process::Signal::ABORT.as_raw()));
    assert!(!child.status.core_dumped());
    assert!(String::from_utf8_lossy(&child.stderr).contains("on purpose"));
    assert!(Reader::new(state.path()).read(|_| true).unwrap()[0].message.ends_with("on purpose"));
}
