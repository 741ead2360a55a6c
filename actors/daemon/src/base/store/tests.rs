use std::fs;
use std::iter::once;

use purser_wire::payload::secret::Secret;
use secrecy::ExposeSecret;
use tempfile::TempDir;

use super::*;

impl Tables {
    pub(crate) fn refuse_writes(&self, refuses: bool) {
        self.sql.pragma_update(None, "query_only", refuses).unwrap();
    }
}

fn open(folder: &TempDir) -> Result<Tables, StoreError> {
    Tables::open(folder.path(), &folder.path().join("vault.key"))
}

fn put(tables: &mut Tables, text: &str, origin: Origin) {
    let insert = Some((1, Secret::from_text(text), origin));
    tables
        .write_secret(&SecretWrite {
            key: "k".parse().unwrap(),
            vacate: vec![],
            insert,
            purge: false,
        })
        .unwrap();
}

fn with_one_value() -> TempDir {
    let folder = TempDir::new().unwrap();
    put(&mut open(&folder).unwrap(), "canary-value", Origin::Set);
    folder
}

/// The folder as a killed daemon leaves it, with three rotations that are only in the log.
fn after_a_kill() -> TempDir {
    let folder = with_one_value();
    let mut tables = open(&folder).unwrap();
    ["2", "3", "4"].into_iter().for_each(|text| put(&mut tables, text, Origin::Rotated));
    copy_of(&folder)
}

fn copy_of(folder: &TempDir) -> TempDir {
    let copy = TempDir::new().unwrap();
    for file in fs::read_dir(folder.path()).unwrap().flatten() {
        fs::copy(file.path(), copy.path().join(file.file_name())).unwrap();
    }
    copy
}

/// The error of opening the folder, which must leave the file and its log as they were.
fn refusal(folder: &TempDir) -> String {
    let contents = || [FILE, LOG].map(|name| fs::read(folder.path().join(name)).ok());
    let before = contents();
    let error = open(folder).err().expect("the folder is refused").to_string();
    assert!(contents() == before);
    error
}

#[test]
fn a_value_survives_reopening_and_is_in_no_file_as_plain_text() {
    let folder = with_one_value();
    let tables = open(&folder).unwrap();
    assert_eq!(tables.current_secrets().unwrap()[0].1.secret, Secret::from_text("canary-value"));
    for file in fs::read_dir(folder.path()).unwrap() {
        assert!(
            !String::from_utf8_lossy(&fs::read(file.unwrap().path()).unwrap()).contains("canary")
        );
    }
}

#[test]
fn the_last_ten_versions_are_kept_and_the_current_one_however_old() {
    let mut tables = open(&with_one_value()).unwrap();
    (0..12).for_each(|n| put(&mut tables, &n.to_string(), Origin::Superseded));
    let history = tables.history(&"k".parse().unwrap()).unwrap();
    let versions: Vec<_> = history.iter().map(|row| (row.version, row.current)).collect();
    let expected: Vec<_> =
        (4..=13).rev().map(|version| (version, false)).chain([(1, true)]).collect();
    assert_eq!(versions, expected);
}

#[test]
fn a_revoked_token_that_the_disk_would_not_delete_is_not_issued_again() {
    let mut tables = open(&with_one_value()).unwrap();
    let old = tables.issue_token("a", false).unwrap();
    tables.refuse_writes(true);
    assert!(tables.revoke_tokens(vec!["a".into()]).is_err());
    assert!(tables.issue_token("a", false).is_err());
    tables.refuse_writes(false);
    assert_ne!(tables.issue_token("a", false).unwrap().expose_secret(), old.expose_secret());
}

#[test]
fn a_second_opener_is_refused_until_the_first_is_gone() {
    let folder = with_one_value();
    let first = open(&folder).unwrap();
    assert!(matches!(open(&folder), Err(StoreError::InUse(_))));
    drop(first);
    assert!(open(&folder).is_ok());
}

#[test]
fn a_wrong_or_missing_key_is_refused_and_no_new_key_is_made() {
    let folder = with_one_value();
    let key_file = folder.path().join("vault.key");
    fs::write(&key_file, "ab".repeat(32)).unwrap();
    assert!(refusal(&folder).contains("holds another key"));
    fs::remove_file(&key_file).unwrap();
    assert!(refusal(&folder).contains("is missing"));
    assert!(!key_file.exists());
}

#[test]
fn a_newer_format_is_refused() {
    let folder = with_one_value();
    open(&folder).unwrap().sql.pragma_update(None, "user_version", 99).unwrap();
    assert!(refusal(&folder).contains("has format 99"));
}

#[test]
fn a_damaged_file_is_refused() {
    let folder = with_one_value();
    let path = folder.path().join(FILE);
    let mut bytes = fs::read(&path).unwrap();
    bytes[4096..].fill(0xAA);
    fs::write(&path, bytes).unwrap();
    assert!(refusal(&folder).contains("is damaged"));
}

#[test]
fn a_killed_daemons_log_is_read_whole_and_is_not_folded_into_a_store_that_is_refused() {
    assert_eq!(open(&after_a_kill()).unwrap().current_secrets().unwrap()[0].1.version, 4);
    for (name, contents, reason) in [
        ("vault.key", "ab".repeat(32), "holds another key"),
        (FILE, String::new(), "it was emptied"),
        (FILE, "x".into(), "it was emptied"),
    ] {
        let folder = after_a_kill();
        fs::write(folder.path().join(name), contents).unwrap();
        assert!(refusal(&folder).contains(reason));
    }
}

#[test]
fn a_damaged_log_is_refused_until_the_operator_accepts_the_older_values() {
    let folder = after_a_kill();
    let mut log = fs::read(folder.path().join(LOG)).unwrap();
    log[1000] ^= 1;
    fs::write(folder.path().join(LOG), log).unwrap();
    assert!(refusal(&folder).contains("has lost version 4 of `k`"));
    fs::remove_file(folder.path().join(last_write::FILE)).unwrap();
    assert_eq!(open(&folder).unwrap().current_secrets().unwrap()[0].1.version, 1);
}

#[test]
fn a_store_that_was_purged_or_moved_away_opens_empty() {
    let (purged, moved) = (with_one_value(), with_one_value());
    let purge =
        SecretWrite { key: "k".parse().unwrap(), vacate: vec![1], insert: None, purge: true };
    open(&purged).unwrap().edit_secret(&purge).unwrap();
    fs::remove_file(moved.path().join(FILE)).unwrap();
    for folder in [&purged, &moved, &moved] {
        assert!(open(folder).unwrap().current_secrets().unwrap().is_empty());
    }
}

#[test]
fn a_sealed_value_does_not_open_under_another_vault_key() {
    let tables = open(&with_one_value()).unwrap();
    tables.sql.execute("UPDATE secrets SET key = 'other'", []).unwrap();
    assert!(matches!(tables.current_secrets(), Err(StoreError::Tampered(_))));
}

/// Every value of every BLOB column.
fn sealed_values(tables: &Tables) -> Vec<Vec<u8>> {
    let columns = "SELECT format('SELECT %s FROM %s', c.name, t.name)
                   FROM sqlite_schema t, pragma_table_info(t.name) c WHERE c.type = 'BLOB'";
    fn all<T: rusqlite::types::FromSql>(tables: &Tables, query: &str) -> Vec<T> {
        let mut statement = tables.sql.prepare(query).unwrap();
        let values: Vec<_> =
            statement.query_map([], |row| row.get(0)).unwrap().map(Result::unwrap).collect();
        assert!(!values.is_empty(), "the test stores nothing for `{query}`");
        values
    }
    all::<String>(tables, columns).iter().flat_map(|query| all(tables, query)).collect()
}

#[test]
fn after_a_change_of_key_no_file_holds_anything_that_the_old_key_opens() {
    let folder = with_one_value();
    let mut tables = open(&folder).unwrap();
    tables.keep_reserve().unwrap();
    (0..5).for_each(|_| put(&mut tables, "second", Origin::Rotated));
    tables.issue_token("a", false).unwrap();
    ["queued", "ended"].into_iter().for_each(|id| jobs::tests::add(&mut tables, id));
    tables.end_job("ended", &crate::base::job::JobEnd::DONE, &Default::default()).unwrap();
    tables.put_lists(&owner("t", ""), "d", "listed").unwrap();
    tables.add_definitions("t", once(&b"digests"[..]), once(&b"texts"[..])).unwrap();
    let before = sealed_values(&tables);
    let old_key = tables.renew_key(&folder.path().join("vault.key")).unwrap();

    for file in fs::read_dir(folder.path()).unwrap() {
        let bytes = fs::read(file.unwrap().path()).unwrap();
        assert!(!before.iter().any(|old| bytes.windows(old.len()).any(|part| part == old)));
    }
    put(&mut tables, "third", Origin::Rotated);
    assert_eq!(open(&copy_of(&folder)).unwrap().current_secrets().unwrap()[0].1.version, 7);
    drop(tables);
    assert!(matches!(Tables::open(folder.path(), &old_key), Err(StoreError::WrongKey { .. })));
    let tables = open(&folder).unwrap();
    let first = tables.secret_version(&"k".parse().unwrap(), 1).unwrap().unwrap();
    assert_eq!(first.secret, Secret::from_text("canary-value"));
    assert_eq!(tables.tokens().unwrap().len(), 1);
    assert_eq!(lists(&tables, &owner("t", ""), "d").as_deref(), Some("listed"));
    assert_eq!(tables.definition_digests().unwrap()[0].1, b"digests");
    assert_eq!(tables.definitions("t").unwrap().0, b"texts");
}

#[test]
fn a_record_in_many_parts_is_read_whole_or_not_at_all() {
    let folder = with_one_value();
    let mut tables = open(&folder).unwrap();
    let bytes: Vec<_> = (0..100_000_u32).flat_map(u32::to_le_bytes).collect();
    tables.add_definitions("t", bytes.chunks(33), once(&bytes[..])).unwrap();
    tables.add_definitions("t", once(&b"later"[..]), once(&b"later"[..])).unwrap();
    assert!(tables.definition_digests().unwrap() == [("t".to_owned(), bytes.clone())]);
    assert!(tables.definitions("t").unwrap().0 == bytes);

    tables.sql.execute("DELETE FROM definition_parts WHERE part = 1", []).unwrap();
    assert_eq!(tables.definition_digests().unwrap(), [("t".to_owned(), Vec::new())]);
}

fn owner(tool: &str, project: &str) -> ListOwner {
    ListOwner { tool: tool.into(), scope: "global".into(), project: project.into() }
}

fn lists(tables: &Tables, owner: &ListOwner, definition: &str) -> Option<String> {
    tables.lists(owner, definition).unwrap().map(|it| it.json.expose_secret().to_owned())
}

#[test]
fn lists_are_found_only_for_their_scope_and_definition_and_their_own_project_comes_first() {
    let folder = with_one_value();
    let mut tables = open(&folder).unwrap();
    for project in ["/a", "/b"] {
        tables.put_lists(&owner("t", project), "d", project).unwrap();
    }
    let found = ["/a", "/c"].map(|project| lists(&tables, &owner("t", project), "d").unwrap());
    assert_eq!(found, ["/a", "/b"]);
    let other_scope = ListOwner { scope: "agent:a".into(), ..owner("t", "/a") };
    assert_eq!(lists(&tables, &other_scope, "d"), None);
    assert_eq!(lists(&tables, &owner("t", "/a"), "other"), None);
    tables.retain_lists(|owner| owner.tool != "t").unwrap();
    assert!(!tables.has_lists(&owner("t", "/a")).unwrap());
}

#[test]
fn lists_that_are_too_large_remove_the_earlier_ones_and_the_oldest_make_room() {
    let folder = with_one_value();
    let mut tables = open(&folder).unwrap();
    let fill = "WITH n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < 32)
                INSERT INTO lists SELECT i, 'global', '', 'd', zeroblob(1 << 20) FROM n";
    tables.sql.execute(fill, []).unwrap();
    tables.put_lists(&owner("t", ""), "d", "small").unwrap();
    let has = |tables: &Tables, tool| tables.has_lists(&owner(tool, "")).unwrap();
    assert_eq!(["1", "2", "t"].map(|tool| has(&tables, tool)), [false, true, true]);
    tables.put_lists(&owner("t", ""), "d", &" ".repeat(2 << 20)).unwrap();
    assert!(!has(&tables, "t"));
}

#[test]
fn the_last_edit_of_a_key_changes_when_the_operator_replaces_it_and_not_when_it_rotates() {
    let folder = with_one_value();
    let mut tables = open(&folder).unwrap();
    let origins =
        [Origin::Rotated, Origin::Rotated, Origin::Set, Origin::Restored, Origin::Captured];
    let edits = origins.map(|origin| {
        put(&mut tables, "next", origin);
        tables.last_edit(&"k".parse().unwrap()).unwrap()
    });
    let changed: Vec<_> = edits.windows(2).map(|pair| pair[0] != pair[1]).collect();
    assert_eq!(changed, [false, true, true, true]);
    assert_ne!(tables.last_edit(&"unset".parse().unwrap()).unwrap(), edits[2]);
}

#[test]
fn a_change_of_key_that_is_cut_off_before_or_after_its_commit_leaves_a_vault_that_opens() {
    let folder = with_one_value();
    let key_file = folder.path().join("vault.key");
    let (old_key, next) = (fs::read(&key_file).unwrap(), rekey::pending(&key_file));
    fs::write(&next, "ab".repeat(32)).unwrap();
    open(&folder).unwrap().reseal_under(&next).unwrap();

    assert_eq!(open(&folder).unwrap().current_secrets().unwrap().len(), 1);
    assert_eq!(fs::read_to_string(&key_file).unwrap(), "ab".repeat(32));
    assert_eq!(fs::read(folder.path().join("vault.key.old-1")).unwrap(), old_key);
}
