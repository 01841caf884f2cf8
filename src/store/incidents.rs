//! Incidents, each stored as the row that `incidents --json` prints.

use rusqlite::{Connection, params};

use super::{Error, Store};
use crate::model::{Incident, Row};

const MAX_INCIDENTS: u32 = 10_000;

/// Replaces what was known of it.
pub fn put(connection: &Connection, incident: &Incident) -> rusqlite::Result<()> {
    let row = Row::of_incident(incident);
    let json =
        serde_json::to_string(&row).map_err(|error| rusqlite::Error::ToSqlConversionFailure(error.into()))?;
    connection.execute(
        "INSERT OR REPLACE INTO incidents (id, trace_id, start_ns, row) VALUES (?, ?, ?, ?)",
        params![row.span_id.to_string(), row.trace_id.to_string(), row.start_unix_ns as i64, json],
    )?;
    let oldest_kept = "SELECT start_ns FROM incidents ORDER BY start_ns DESC LIMIT 1 OFFSET ?";
    connection
        .execute(&format!("DELETE FROM incidents WHERE start_ns < ({oldest_kept})"), [MAX_INCIDENTS - 1])
        .map(drop)
}

impl Store {
    /// The latest ones, the newest first.
    pub fn incidents(&self, limit: u32) -> Result<Vec<serde_json::Value>, Error> {
        let mut query = self.0.prepare("SELECT row FROM incidents ORDER BY start_ns DESC LIMIT ?")?;
        let rows = query.query_map([limit], |row| row.get::<_, String>(0))?;
        rows.map(|json| serde_json::from_str(&json?).map_err(|_| Error::Damaged)).collect()
    }
}
