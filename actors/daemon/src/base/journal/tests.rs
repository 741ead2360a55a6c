use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::time::{Duration, SystemTime};

use super::stream::Stream;
use super::writer::SEGMENTS_KEPT;
use super::*;

const SEGMENT: u64 = 1000;

fn line(author: Author, number: u64) -> Record {
    let time = SystemTime::UNIX_EPOCH + Duration::from_micros(number);
    Record { time, author, ..Record::new(Level::Info, "agent", number.to_string()) }
}

fn lines(records: &[Record]) -> Vec<Line> {
    records.iter().map(|record| Line { author: record.author, text: record.to_json() }).collect()
}

fn write(writer: &mut Writer, author: Author, numbers: impl IntoIterator<Item = u64>) {
    let records: Vec<_> = numbers.into_iter().map(|number| line(author, number)).collect();
    writer.write(&lines(&records)).unwrap();
}

fn read(reader: &mut Reader) -> Vec<u64> {
    reader.read(|_| true).unwrap().iter().map(|record| record.message.parse().unwrap()).collect()
}

#[test]
fn all_streams_read_back_whole_and_in_order_of_time() {
    let state = tempfile::tempdir().unwrap();
    let mut records = [line(Author::Output, 1), line(Author::Actor, 2), line(Author::Call, 3)];
    records[1].agent = Some("a,b".into());
    records[1].fields.insert("reason".into(), "two\nlines".into());
    Writer::open(state.path()).unwrap().write(&lines(&records)).unwrap();
    assert_eq!(Reader::new(state.path()).read(|_| true).unwrap(), records);
}

#[test]
fn a_chatty_container_stays_within_its_bound_and_evicts_no_other_line() {
    let state = tempfile::tempdir().unwrap();
    let mut writer = Writer::with_segments_of(SEGMENT, state.path()).unwrap();
    write(&mut writer, Author::Actor, [0]);
    write(&mut writer, Author::Call, [1]);
    write(&mut writer, Author::Output, 2..=1000);

    let kept = read(&mut Reader::new(state.path()));
    assert_eq!(kept, [0, 1].into_iter().chain(kept[2]..=1000).collect::<Vec<_>>());
    let files = fs::read_dir(state.path().join("logs")).unwrap();
    let files: Vec<_> = files.map(|file| file.unwrap().metadata().unwrap()).collect();
    assert_eq!(files.len(), SEGMENTS_KEPT + 2);
    for file in files {
        assert!(file.len() < SEGMENT + 200);
        assert_eq!(file.permissions().mode() & 0o777, 0o600);
    }
}

#[test]
fn a_chatty_container_evicts_only_its_own_output() {
    let state = tempfile::tempdir().unwrap();
    let mut writer = Writer::with_segments_of(SEGMENT, state.path()).unwrap();
    let of =
        |tool: &str, number| Record { tool: Some(tool.into()), ..line(Author::Output, number) };
    let mut records = vec![of("quiet", 0), of("other", 1), of("quiet", 2)];
    records.extend((3..=1000).map(|number| of("chatty", number)));
    writer.write(&lines(&records)).unwrap();

    let kept = read(&mut Reader::new(state.path()));
    assert_eq!(kept, (0..3).chain(kept[3]..=1000).collect::<Vec<_>>());
    assert!(kept[3] > 900);
}

#[test]
fn a_follower_gets_each_line_once_across_rotations_and_restarts() {
    let state = tempfile::tempdir().unwrap();
    let mut reader = Reader::new(state.path());
    let mut seen = read(&mut reader);
    for start in (0..300).step_by(20) {
        let mut writer = Writer::with_segments_of(SEGMENT, state.path()).unwrap();
        write(&mut writer, Author::Actor, start..start + 20);
        seen.extend(read(&mut reader));
    }
    assert_eq!(seen, (0..300).collect::<Vec<_>>());
}

#[test]
fn half_a_line_is_awaited_and_spoils_no_other_if_it_is_never_finished() {
    let state = tempfile::tempdir().unwrap();
    let mut writer = Writer::open(state.path()).unwrap();
    let mut reader = Reader::new(state.path());
    let path = Stream::new(state.path(), Author::Actor).path(1);
    let mut file = File::options().append(true).open(path).unwrap();
    let text = serde_json::to_string(&line(Author::Actor, 1)).unwrap();
    let (start, end) = text.split_at(20);

    write!(file, "{start}").unwrap();
    assert!(read(&mut reader).is_empty());
    write!(file, "{end}\n{start}").unwrap();
    write(&mut writer, Author::Actor, [2]);
    assert_eq!(read(&mut reader), [1, 2]);
}

#[test]
fn the_journal_carries_on_after_its_folder_is_deleted() {
    let state = tempfile::tempdir().unwrap();
    let mut writer = Writer::open(state.path()).unwrap();
    fs::remove_dir_all(state.path().join("logs")).unwrap();
    write(&mut writer, Author::Actor, [1]);
    assert_eq!(read(&mut Reader::new(state.path())), [1]);
}

#[test]
fn the_last_lines_are_found_without_parsing_older_ones_and_a_follower_goes_on_from_them() {
    let state = tempfile::tempdir().unwrap();
    let mut writer = Writer::with_segments_of(SEGMENT, state.path()).unwrap();
    write(&mut writer, Author::Actor, (0..60).step_by(2));
    write(&mut writer, Author::Output, (1..60).step_by(2));

    for count in [0, 1, 14] {
        let (mut reader, mut parsed) = (Reader::new(state.path()), 0);
        let last = reader.read_last(count, |record| {
            parsed += 1;
            record.message.parse::<usize>().ok()
        });
        assert_eq!(last.unwrap(), Vec::from_iter(60 - count..60));
        assert_eq!(parsed, 2 * count);
        assert!(read(&mut reader).is_empty());
    }
}

#[test]
fn a_name_finds_the_lines_about_it_and_not_those_that_only_mention_it() {
    let state = tempfile::tempdir().unwrap();
    let of =
        |agents: &str, number| Record { agent: Some(agents.into()), ..line(Author::Call, number) };
    let records = [of("a,2", 0), of("22", 1), of("a", 2), of("2", 3), of("\"é\"", 4)];
    Writer::open(state.path()).unwrap().write(&lines(&records)).unwrap();
    let about = |name: &str| read(&mut Reader::new(state.path()).about(Some(name.into())));
    assert_eq!([about("2"), about("\"é\"")], [vec![0, 3], vec![4]]);
}
