//! Keeps the history within its age and size. The oldest goes first, and incidents go last.

use rusqlite::Connection;

use super::{devices, totals};
use crate::model::SECOND;

const DAY: f64 = 86_400.0 * SECOND as f64;
/// Incidents are kept this many times longer.
const INCIDENT_AGE: i64 = 12;
/// Kernel detail is kept for this many of the latest jobs, of the slowest, and of the latest that failed.
const KERNEL_LOGS: [(&str, u32); 3] =
    [("ORDER BY id DESC", 100), ("ORDER BY duration_ms DESC", 50), ("WHERE has_failed ORDER BY id DESC", 50)];
/// So that a backlog never holds up a commit for long.
const MAX_JOBS_AT_ONCE: u32 = 20_000;
const MAX_ROUNDS: u32 = 8;

#[derive(Clone, Copy, Debug)]
pub struct Limits {
    pub days: f64,
    pub bytes: u64,
}

fn pages(connection: &Connection) -> rusqlite::Result<(u64, u64, u64)> {
    let query = "SELECT page_count, freelist_count, page_size FROM pragma_page_count, pragma_freelist_count, pragma_page_size";
    let (all, free, size): (i64, i64, i64) =
        connection.prepare_cached(query)?.query_row([], |row| row.try_into())?;
    Ok(((all - free) as u64, free as u64, size as u64))
}

fn end_of_oldest_jobs(connection: &Connection, count: u32) -> rusqlite::Result<Option<i64>> {
    connection.query_row(
        "SELECT max(id) + 1 FROM (SELECT id FROM jobs ORDER BY id LIMIT ?)",
        [count],
        |row| row.get(0),
    )
}

fn forget(connection: &Connection, before: i64, now: i64) -> rusqlite::Result<()> {
    let last: Option<i64> =
        connection.query_row("SELECT max(id) FROM jobs WHERE id < ?", [before], |row| row.get(0))?;
    if let Some(last) = last {
        connection.execute("DELETE FROM jobs WHERE id < ?", [before])?;
        connection.execute("DELETE FROM details WHERE id < ?", [before])?;
        connection.execute("DELETE FROM kernels WHERE id < ?", [before])?;
        // Not `before`, which a wrong clock can put ahead of the jobs that are still to come.
        connection.execute("UPDATE forgotten SET before_ns = max(before_ns, ?)", [last + 1])?;
    }
    totals::forget(connection)?;
    devices::forget(connection, before, now)
}

pub fn trim_kernel_logs(connection: &Connection) -> rusqlite::Result<()> {
    let kept =
        KERNEL_LOGS.map(|(which, count)| format!("id NOT IN (SELECT id FROM kernels {which} LIMIT {count})"));
    connection
        .prepare_cached(&format!("DELETE FROM kernels WHERE {}", kept.join(" AND ")))?
        .execute([])
        .map(drop)
}

impl Limits {
    pub fn enforce_age(self, connection: &Connection, now: i64) -> rusqlite::Result<()> {
        let age = (self.days * DAY) as i64;
        let query = "SELECT id FROM jobs ORDER BY id LIMIT 1 OFFSET ?";
        let at_most =
            rusqlite::OptionalExtension::optional(
                connection.query_row(query, [MAX_JOBS_AT_ONCE], |row| row.get(0)),
            )?;
        forget(connection, now.saturating_sub(age).min(at_most.unwrap_or(i64::MAX)), now)?;
        connection
            .execute(
                "DELETE FROM incidents WHERE start_ns < ?",
                [now.saturating_sub(age.saturating_mul(INCIDENT_AGE))],
            )
            .map(drop)
    }

    pub fn enforce_size(self, connection: &Connection, now: i64) -> rusqlite::Result<()> {
        // About a fiftieth of what fits.
        let count = (self.bytes / 50_000).clamp(10, (MAX_JOBS_AT_ONCE / MAX_ROUNDS).into()) as u32;
        for _ in 0..MAX_ROUNDS {
            let (used, _, size) = pages(connection)?;
            if used * size <= self.bytes {
                break;
            }
            // Readings keep coming, so the last few do not count as something older to give up.
            let readings =
                devices::end_of_oldest(connection, count)?.filter(|end| *end < now - 10 * SECOND as i64);
            match end_of_oldest_jobs(connection, count)?.into_iter().chain(readings).min() {
                Some(before) => forget(connection, before, now)?,
                None => drop(connection.execute(
                    "DELETE FROM incidents WHERE id IN (SELECT id FROM incidents ORDER BY start_ns LIMIT ?)",
                    [count],
                )?),
            }
        }
        let (used, free, size) = pages(connection)?;
        if free > 0 && (used + free) * size > self.bytes.saturating_add(self.bytes / 20) {
            // Each step of this statement gives one page back.
            let mut vacuum = connection.prepare("PRAGMA incremental_vacuum(4096)")?;
            let mut steps = vacuum.query([])?;
            while steps.next()?.is_some() {}
        }
        Ok(())
    }
}
