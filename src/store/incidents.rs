//! Incidents, each stored as the row that `incidents --json` prints.

use rusqlite::{Connection, params};

use super::jobs::bounds;
use super::{Error, Store, packing};
use crate::model::{Incident, Period, Row};

const MAX_INCIDENTS: u32 = 10_000;

/// Replaces what was known of it.
pub fn put(connection: &Connection, incident: &Incident) -> rusqlite::Result<()> {
    let row = Row::of_incident(incident);
    let text = serde_json::to_string(&row).map_err(packing::unwritable)?;
    connection.execute(
        "INSERT OR REPLACE INTO incidents (id, trace_id, start_ns, row) VALUES (?, ?, ?, ?)",
        params![
            row.span_id.to_string(),
            row.trace_id.to_string(),
            row.start_unix_ns as i64,
            packing::json(&text)?.cell()
        ],
    )?;
    let oldest_kept = "SELECT start_ns FROM incidents ORDER BY start_ns DESC LIMIT 1 OFFSET ?";
    connection
        .execute(&format!("DELETE FROM incidents WHERE start_ns < ({oldest_kept})"), [MAX_INCIDENTS - 1])
        .map(drop)
}

impl Store {
    /// The latest ones, the newest first.
    pub fn incidents(&self, period: Period, limit: u32) -> Result<Vec<serde_json::Value>, Error> {
        let (since, until) = bounds(period);
        let mut query = self.0.prepare(
            "SELECT row FROM incidents WHERE start_ns >= ? AND start_ns < ? ORDER BY start_ns DESC LIMIT ?",
        )?;
        query
            .query_and_then(params![since, until, limit], |row| packing::read_json(row.get_ref(0)?))?
            .collect()
    }

    pub fn incident(&self, id: &str) -> Result<Option<serde_json::Value>, Error> {
        let mut query = self.0.prepare("SELECT row FROM incidents WHERE id = ?")?;
        query.query_and_then([id], |row| packing::read_json(row.get_ref(0)?))?.next().transpose()
    }
}
