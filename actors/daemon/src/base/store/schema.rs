//! The file's format and its forward migrations. A file that is refused is left as it was.

use std::fs::File;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use rusqlite::config::DbConfig;
use rusqlite::{Connection, ErrorCode, Transaction};

use super::cipher::Cipher;
use super::last_write::LastWrite;
use super::rekey::{self, Resealing};
use super::{LOG, StoreError};

/// "PRSR", in SQLite's header.
const APPLICATION_ID: i32 = 0x5052_5352;

/// Step N takes format N to format N + 1. A released step never changes.
const MIGRATIONS: &[&str] = &[
    "
    CREATE TABLE key_check (sealed BLOB NOT NULL) STRICT;
    CREATE TABLE secrets (
        key        TEXT NOT NULL,
        version    INTEGER NOT NULL,
        slot       INTEGER NOT NULL,
        is_current INTEGER NOT NULL,
        origin     TEXT NOT NULL,
        written_at INTEGER NOT NULL,
        sealed     BLOB NOT NULL,
        PRIMARY KEY (key, version)
    ) STRICT, WITHOUT ROWID;
    CREATE TABLE marks (
        key     TEXT NOT NULL,
        slot    INTEGER NOT NULL,
        unheard TEXT,
        is_out  INTEGER NOT NULL,
        PRIMARY KEY (key, slot)
    ) STRICT, WITHOUT ROWID;
    CREATE TABLE declared_services (agent TEXT PRIMARY KEY, templates TEXT NOT NULL) STRICT;
    CREATE TABLE tokens (agent TEXT PRIMARY KEY, sealed BLOB NOT NULL) STRICT;
    CREATE TABLE databases (scope TEXT PRIMARY KEY, name TEXT NOT NULL) STRICT;
",
    "
    CREATE TABLE lists (
        tool       TEXT NOT NULL,
        scope      TEXT NOT NULL,
        project    TEXT NOT NULL,
        definition TEXT NOT NULL,
        sealed     BLOB NOT NULL,
        PRIMARY KEY (tool, scope, project)
    ) STRICT;
    CREATE TABLE definitions (tool TEXT PRIMARY KEY, shown TEXT) STRICT, WITHOUT ROWID;
    CREATE TABLE definition_parts (
        tool    TEXT NOT NULL,
        content TEXT NOT NULL,
        part    INTEGER NOT NULL,
        sealed  BLOB NOT NULL,
        PRIMARY KEY (tool, content, part)
    ) STRICT;
    CREATE TABLE jobs (
        number          INTEGER PRIMARY KEY,
        id              TEXT NOT NULL UNIQUE,
        agent           TEXT NOT NULL,
        sender          TEXT NOT NULL,
        state           TEXT NOT NULL,
        exit            INTEGER,
        queued_at       INTEGER NOT NULL,
        ended_at        INTEGER,
        idempotency_key TEXT,
        digest          TEXT
    ) STRICT;
    CREATE INDEX jobs_by_agent ON jobs (agent, number);
    CREATE UNIQUE INDEX jobs_by_key ON jobs (agent, idempotency_key) WHERE idempotency_key NOT NULL;
    CREATE TABLE job_messages (id TEXT PRIMARY KEY, is_new INTEGER NOT NULL, sealed BLOB NOT NULL) STRICT;
    CREATE TABLE job_transcripts (
        number INTEGER PRIMARY KEY,
        id     TEXT NOT NULL UNIQUE,
        total  INTEGER NOT NULL,
        sealed BLOB NOT NULL
    ) STRICT;
    CREATE TABLE schedules (name TEXT PRIMARY KEY, done_until INTEGER NOT NULL, job TEXT) STRICT;
    ALTER TABLE marks ADD COLUMN refused TEXT;
    CREATE TABLE observations (
        owner       TEXT NOT NULL,
        observation TEXT NOT NULL,
        first_at    INTEGER NOT NULL,
        PRIMARY KEY (owner, observation)
    ) STRICT, WITHOUT ROWID;
",
];

const KEY_CHECK: &str = "key check";

pub(super) fn open(
    path: &Path,
    key_file: &Path,
    last_write: &LastWrite,
) -> Result<(Connection, Cipher), StoreError> {
    // SQLite gives its journal the mode of the main file.
    private_file(path)?;
    let damaged = |why: String| StoreError::Damaged { path: path.to_owned(), why };
    let has_log = path.with_file_name(LOG).exists();
    let mut sql = Connection::open(path)?;
    // If the file is refused, closing it must not merge a killed daemon's log into it.
    sql.set_db_config(DbConfig::SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, has_log)?;
    let format = read_format(&sql).map_err(|error| match error.sqlite_error_code() {
        Some(ErrorCode::NotADatabase | ErrorCode::DatabaseCorrupt) => damaged(error.to_string()),
        _ => error.into(),
    })?;
    let format = format.map_err(damaged)?;
    if format > MIGRATIONS.len() {
        return Err(StoreError::Newer {
            path: path.to_owned(),
            found: format,
            known: MIGRATIONS.len(),
        });
    }
    last_write.check(&sql, format == 0)?;
    let cipher = if format == 0 {
        Cipher::read_or_create(key_file)?
    } else {
        checked_cipher(&sql, key_file)?
    };

    sql.set_db_config(DbConfig::SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, false)?;
    // With a write-ahead log, a commit that survives a power cut costs one fsync.
    sql.execute_batch(
        "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA secure_delete = ON",
    )?;
    if format < MIGRATIONS.len() {
        let migration = sql.transaction()?;
        MIGRATIONS[format..].iter().try_for_each(|step| migration.execute_batch(step))?;
        if format == 0 {
            migration.execute("INSERT INTO key_check VALUES (?)", [cipher.seal(KEY_CHECK, "")])?;
        }
        migration.pragma_update(None, "application_id", APPLICATION_ID)?;
        migration.pragma_update(None, "user_version", MIGRATIONS.len() as u32)?;
        migration.commit()?;
    }
    Ok((sql, cipher))
}

/// The format version, 0 for an empty file, or what is wrong with the file.
fn read_format(sql: &Connection) -> rusqlite::Result<Result<usize, String>> {
    let check: String = sql.query_row("PRAGMA quick_check(1)", [], |row| row.get(0))?;
    let number = |query| sql.query_row(query, [], |row| row.get::<_, i32>(0));
    let is_empty = number("SELECT count(*) FROM sqlite_schema")? == 0;
    Ok(match (number("PRAGMA application_id")?, usize::try_from(number("PRAGMA user_version")?)) {
        _ if check != "ok" => Err(check),
        (APPLICATION_ID, Ok(format @ 1..)) => Ok(format),
        (0, Ok(0)) if is_empty => Ok(0),
        _ => Err("it is another program's database".to_owned()),
    })
}

pub(super) fn checked_cipher(sql: &Connection, key_file: &Path) -> Result<Cipher, StoreError> {
    let wrong = |problem| StoreError::WrongKey { path: key_file.to_owned(), problem };
    let cipher = Cipher::read(key_file)?.ok_or_else(|| wrong("is missing"))?;
    let sealed = key_check(sql)?;
    let fits = |cipher: &Cipher| cipher.unseal(KEY_CHECK, &sealed).is_ok();
    if fits(&cipher) {
        return Ok(cipher);
    }
    // A change of key may have been interrupted after its commit. If so, complete it.
    let next = Cipher::read(&rekey::pending(key_file))?.filter(fits);
    let next = next.ok_or_else(|| wrong("holds another key"))?;
    rekey::put_in_place(key_file)?;
    Ok(next)
}

fn key_check(sql: &Connection) -> rusqlite::Result<Vec<u8>> {
    sql.query_row("SELECT sealed FROM key_check", [], |row| row.get(0))
}

pub(super) fn reseal(change: &Transaction, keys: &Resealing) -> Result<(), StoreError> {
    let sealed = keys.reseal(KEY_CHECK, &key_check(change)?)?;
    change.execute("UPDATE key_check SET sealed = ?", [sealed])?;
    Ok(())
}

pub(super) fn private_file(path: &Path) -> Result<File, StoreError> {
    File::options()
        .append(true)
        .create(true)
        .mode(0o600)
        .open(path)
        .map_err(StoreError::io("open", path))
}
