//! Jobs, and how far each schedule has got. A job has an encrypted message until it ends, and an
//! encrypted transcript from then on.

use jiff::Timestamp;
use rusqlite::types::{FromSql, FromSqlError, FromSqlResult, ValueRef};
use rusqlite::{OptionalExtension, Row, Transaction, params};
use secrecy::ExposeSecret;
use serde::Deserialize;
use serde::de::value::StrDeserializer;
use sha2::{Digest, Sha256};

use super::rekey::Resealing;
use super::{StoreError, Tables};
use crate::base::job::{JobEnd, JobRow, JobState, Prompt, Transcript};

/// How many ended jobs are kept, and how many bytes of their transcripts.
const MAX_ENDED: i64 = 100_000;
const MAX_TRANSCRIPTS: i64 = 256 << 20;

const ROW: &str = "SELECT id, agent, state, exit, queued_at, ended_at, sender FROM jobs";

/// What keeps a job from being added twice.
#[derive(Clone)]
pub(crate) enum Once {
    /// The `Idempotency-Key` of its request.
    Key(String),
    /// The name of its schedule, which is recorded as done up to the job's time.
    Schedule(String),
}

pub(crate) enum Added {
    New,
    /// The agent has a job with the same key and the same message. This is its id.
    Earlier(String),
    /// The agent has a job with the same key and another message.
    Conflict,
}

impl Tables {
    pub(crate) fn add_job(
        &mut self,
        job: &JobRow,
        Prompt { text, is_new }: &Prompt,
        once: Option<&Once>,
    ) -> Result<Added, StoreError> {
        let JobRow { id, agent, state, queued_at, sender, .. } = job;
        let key = if let Some(Once::Key(key)) = once { Some(key) } else { None };
        let digest = key.map(|_| hex::encode(Sha256::digest(format!("{is_new} {text}"))));
        let query = "SELECT id, digest = ? FROM jobs WHERE agent = ? AND idempotency_key = ?";
        let earlier = self.sql.prepare_cached(query)?.query_row((&digest, agent, key), |row| {
            Ok(if row.get(1)? { Added::Earlier(row.get(0)?) } else { Added::Conflict })
        });
        if let Some(earlier) = earlier.optional()? {
            return Ok(earlier);
        }
        let sealed = self.cipher.seal(&message_place(id), text);
        self.make_room(sealed.len())?;
        let (change, now) = (self.sql.transaction()?, queued_at.as_millisecond());
        change.execute(
            "INSERT INTO jobs (id, agent, sender, state, queued_at, idempotency_key, digest)
            VALUES (?, ?, ?, ?, ?, ?, ?)",
            (id, agent, sender, state.to_string(), now, key, digest),
        )?;
        change.execute("INSERT INTO job_messages VALUES (?, ?, ?)", (id, is_new, sealed))?;
        if let Some(Once::Schedule(name)) = once {
            change.execute("REPLACE INTO schedules VALUES (?, ?, ?)", (name, now, id))?;
        }
        change.commit()?;
        Ok(Added::New)
    }

    pub(crate) fn job_prompt(&self, id: &str) -> Result<Prompt, StoreError> {
        let query = "SELECT is_new, sealed FROM job_messages WHERE id = ?";
        let (is_new, sealed) =
            self.sql.query_row(query, [id], |row| <(bool, Vec<u8>)>::try_from(row))?;
        let text = self.cipher.unseal(&message_place(id), &sealed)?.expose_secret().into();
        Ok(Prompt { text, is_new })
    }

    /// For a job that has not ended.
    pub(crate) fn set_job_state(&self, id: &str, state: JobState) -> Result<(), StoreError> {
        self.sql.execute("UPDATE jobs SET state = ? WHERE id = ?", (state.to_string(), id))?;
        Ok(())
    }

    /// Records a job's end, unless it already has one. If too many ended jobs are stored, deletes those
    /// that ended first.
    pub(crate) fn end_job(
        &mut self,
        id: &str,
        end: &JobEnd,
        transcript: &Transcript,
    ) -> Result<(), StoreError> {
        let sealed = self.seal_transcript(id, transcript);
        self.store_ends(vec![(id, end, sealed)])
    }

    /// Ends jobs that have no reply, all in one write to the disk.
    pub(crate) fn end_jobs(&mut self, ends: &[(String, JobEnd)]) -> Result<(), StoreError> {
        let ends = ends.iter().map(|(id, end)| {
            let transcript = Transcript { chunks: Vec::new(), failure: end.failure.clone() };
            (id.as_str(), end, self.seal_transcript(id, &transcript))
        });
        self.store_ends(ends.collect())
    }

    fn seal_transcript(&self, id: &str, transcript: &Transcript) -> Vec<u8> {
        let transcript = serde_json::to_string(transcript).expect("it has only JSON in it");
        self.cipher.seal(&transcript_place(id), &transcript)
    }

    fn store_ends(&mut self, ends: Vec<(&str, &JobEnd, Vec<u8>)>) -> Result<(), StoreError> {
        self.make_room(ends.iter().map(|(.., sealed)| sealed.len()).sum())?;
        let change = self.sql.transaction()?;
        ends.iter().try_for_each(|(id, end, sealed)| store_end(&change, id, end, sealed))?;
        Ok(change.commit()?)
    }

    /// The jobs that are queued or running, oldest first, each with the size of its message.
    pub(crate) fn unfinished_jobs(&self) -> Result<Vec<(JobRow, usize)>, StoreError> {
        let mut query = self.sql.prepare(
            "SELECT id, agent, state, exit, queued_at, ended_at, sender, length(sealed)
            FROM job_messages CROSS JOIN jobs USING (id) ORDER BY number",
        )?;
        let jobs = query.query_map([], |it| Ok((row(it)?, it.get::<_, u32>(7)? as usize)))?;
        Ok(jobs.collect::<Result<_, _>>()?)
    }

    /// The newest jobs, oldest first.
    pub(crate) fn jobs(&self, agent: Option<&str>, limit: u32) -> Result<Vec<JobRow>, StoreError> {
        let filter = if agent.is_some() { "agent = ?" } else { "? IS NULL" };
        let mut query =
            self.sql.prepare(&format!("{ROW} WHERE {filter} ORDER BY number DESC LIMIT ?"))?;
        let mut jobs = query.query_map((agent, limit), row)?.collect::<Result<Vec<_>, _>>()?;
        jobs.reverse();
        Ok(jobs)
    }

    /// The transcript is empty until the job has ended.
    pub(crate) fn job(&self, id: &str) -> Result<Option<(JobRow, Transcript)>, StoreError> {
        let job = self.sql.query_row(&format!("{ROW} WHERE id = ?"), [id], row).optional()?;
        let query = "SELECT sealed FROM job_transcripts WHERE id = ?";
        let sealed: Option<Vec<u8>> = self.sql.query_row(query, [id], |it| it.get(0)).optional()?;
        let transcript = sealed.map(|sealed| {
            let json = self.cipher.unseal(&transcript_place(id), &sealed)?;
            serde_json::from_str(json.expose_secret())
                .map_err(|_| StoreError::Tampered(transcript_place(id)))
        });
        Ok(job.zip(Some(transcript.transpose()?.unwrap_or_default())))
    }

    /// The time up to which a schedule is done, and its latest job. A new schedule starts now.
    pub(crate) fn schedule(&self, name: &str) -> Result<(Timestamp, Option<String>), StoreError> {
        let now = Timestamp::now().as_millisecond();
        self.sql.execute("INSERT OR IGNORE INTO schedules VALUES (?, ?, NULL)", (name, now))?;
        let query = "SELECT done_until, job FROM schedules WHERE name = ?";
        Ok(self.sql.query_row(query, [name], |it| Ok((it.get::<_, Time>(0)?.0, it.get(1)?)))?)
    }

    /// Records that a schedule is done up to now, without a job.
    pub(crate) fn skip_schedule(&self, name: &str) -> Result<(), StoreError> {
        let now = Timestamp::now().as_millisecond();
        self.sql.execute("UPDATE schedules SET done_until = ? WHERE name = ?", (now, name))?;
        Ok(())
    }

    /// Forgets every schedule not in `names`, so that one which is added again has no missed jobs.
    pub(crate) fn keep_schedules(&self, names: &[String]) -> Result<(), StoreError> {
        self.sql.execute(
            "DELETE FROM schedules WHERE name NOT IN (SELECT value FROM json_each(?))",
            [serde_json::json!(names).to_string()],
        )?;
        Ok(())
    }

    /// Prepares a backup for a restore. Its queued jobs may have run since it was made, so they are
    /// marked as running, and the next daemon ends them as interrupted. Its schedules are forgotten, so
    /// that they have no missed jobs.
    pub(super) fn prevent_repeats(&self) -> Result<(), StoreError> {
        Ok(self.sql.execute_batch(
            "UPDATE jobs SET state = 'running' WHERE id IN (SELECT id FROM job_messages);
            DELETE FROM schedules",
        )?)
    }
}

fn store_end(change: &Transaction, id: &str, end: &JobEnd, sealed: &[u8]) -> rusqlite::Result<()> {
    if change.prepare_cached("DELETE FROM job_messages WHERE id = ?")?.execute([id])? == 0 {
        return Ok(());
    }
    change
        .prepare_cached("UPDATE jobs SET state = ?, exit = ?, ended_at = ? WHERE id = ?")?
        .execute((end.state.to_string(), end.exit, Timestamp::now().as_millisecond(), id))?;
    // `total` is the size of all transcripts up to this one, so nothing has to be summed.
    let mut insert = change.prepare_cached(
        "INSERT INTO job_transcripts (id, sealed, total) VALUES (?1, ?2, length(?2) +
            ifnull((SELECT total FROM job_transcripts ORDER BY number DESC LIMIT 1), 0))
        RETURNING number, total",
    )?;
    let (number, total) = insert.query_row((id, sealed), |row| <(i64, i64)>::try_from(row))?;
    delete_oldest(change, number - MAX_ENDED, total - MAX_TRANSCRIPTS)
}

fn delete_oldest(change: &Transaction, up_to: i64, below_total: i64) -> rusqlite::Result<()> {
    let mut delete = change.prepare_cached(
        "DELETE FROM job_transcripts WHERE number = (SELECT min(number) FROM job_transcripts)
        AND (number <= ? OR total - length(sealed) < ?) RETURNING id",
    )?;
    while let Some(id) =
        delete.query_row([up_to, below_total], |row| row.get::<_, String>(0)).optional()?
    {
        change.execute("DELETE FROM jobs WHERE id = ?", [id])?;
    }
    Ok(())
}

fn row(row: &Row) -> rusqlite::Result<JobRow> {
    Ok(JobRow {
        id: row.get(0)?,
        agent: row.get(1)?,
        state: row.get(2)?,
        exit: row.get(3)?,
        queued_at: row.get::<_, Time>(4)?.0,
        ended_at: row.get::<_, Option<Time>>(5)?.map(|time| time.0),
        sender: row.get(6)?,
    })
}

/// A column of milliseconds since 1970.
struct Time(Timestamp);

impl FromSql for Time {
    fn column_result(value: ValueRef) -> FromSqlResult<Self> {
        let number = value.as_i64()?;
        Timestamp::from_millisecond(number).map(Self).map_err(|_| FromSqlError::OutOfRange(number))
    }
}

impl FromSql for JobState {
    fn column_result(value: ValueRef) -> FromSqlResult<Self> {
        Self::deserialize(StrDeserializer::<serde::de::value::Error>::new(value.as_str()?))
            .map_err(|error| FromSqlError::Other(error.into()))
    }
}

pub(super) fn reseal(change: &Transaction, keys: &Resealing) -> Result<(), StoreError> {
    let tables = [
        ("job_messages", message_place as fn(&str) -> String),
        ("job_transcripts", transcript_place),
    ];
    for (table, place) in tables {
        let mut ids = change.prepare(&format!("SELECT id FROM {table}"))?;
        let mut read = change.prepare(&format!("SELECT sealed FROM {table} WHERE id = ?"))?;
        let mut write = change.prepare(&format!("UPDATE {table} SET sealed = ? WHERE id = ?"))?;
        for id in ids.query_map([], |row| row.get(0))?.collect::<Result<Vec<String>, _>>()? {
            let sealed: Vec<u8> = read.query_row([&id], |row| row.get(0))?;
            write.execute(params![keys.reseal(&place(&id), &sealed)?, id])?;
        }
    }
    Ok(())
}

fn message_place(id: &str) -> String {
    format!("the message of job {id}")
}

fn transcript_place(id: &str) -> String {
    format!("the reply of job {id}")
}

#[cfg(test)]
pub(super) mod tests {
    use super::*;

    pub(in crate::base::store) fn add(tables: &mut Tables, id: &str) {
        let job = JobRow {
            id: id.into(),
            agent: "coder".into(),
            state: JobState::Queued,
            exit: None,
            queued_at: Timestamp::now(),
            ended_at: None,
            sender: "operator".into(),
        };
        tables.add_job(&job, &Prompt { text: id.into(), is_new: false }, None).unwrap();
    }

    #[test]
    fn the_jobs_that_ended_first_are_deleted_by_count_and_by_size_and_a_queued_one_never() {
        let folder = tempfile::tempdir().unwrap();
        let mut tables = Tables::open(folder.path(), &folder.path().join("key")).unwrap();
        ["queued", "a", "b", "c", "d"].into_iter().for_each(|id| add(&mut tables, id));
        for id in ["b", "a", "c", "d"] {
            tables.end_job(id, &JobEnd::DONE, &Transcript::default()).unwrap();
        }
        let query = "SELECT length(sealed) FROM job_transcripts";
        let size: i64 = tables.sql.query_row(query, [], |row| row.get(0)).unwrap();
        let mut left_after = |up_to, below_total| {
            let change = tables.sql.transaction().unwrap();
            delete_oldest(&change, up_to, below_total).unwrap();
            change.commit().unwrap();
            Vec::from_iter(tables.jobs(None, 10).unwrap().into_iter().map(|job| job.id))
        };
        assert_eq!(left_after(1, 0), ["queued", "a", "c", "d"]);
        assert_eq!(left_after(1, 2 * size + 1), ["queued", "d"]);
    }
}
