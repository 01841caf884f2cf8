//! The tables. A released migration is never edited: add another.

use rusqlite::{Connection, TransactionBehavior};

use super::Error;

/// "gspn".
const APPLICATION_ID: u32 = 0x6773_706e;

const MIGRATIONS: [&str; 1] = ["
    CREATE TABLE incidents (
        id TEXT PRIMARY KEY,
        trace_id TEXT NOT NULL,
        start_ns INTEGER NOT NULL,
        row TEXT NOT NULL
    );
    CREATE INDEX incidents_by_start ON incidents (start_ns);
"];

pub const VERSION: u32 = MIGRATIONS.len() as u32;

/// Reads only, so that a file that is not ours to change stays as it is.
fn version_of(connection: &Connection) -> Result<u32, Error> {
    let query = "SELECT user_version, application_id, (SELECT count(*) FROM sqlite_schema)
                 FROM pragma_user_version, pragma_application_id";
    match connection.query_row(query, [], |row| <(i64, i64, i64)>::try_from(row))? {
        (0, 0, 0) => Ok(0),
        (_, id, _) if id != i64::from(APPLICATION_ID) => Err(Error::Damaged),
        (version, ..) => match u32::try_from(version) {
            Ok(version) if version <= VERSION => Ok(version),
            Ok(version) => Err(Error::Newer(version)),
            Err(_) => Err(Error::Damaged),
        },
    }
}

pub fn migrate(connection: &mut Connection) -> Result<(), Error> {
    let found = version_of(connection)?;
    if found == 0 {
        // The first can be set only while the file is empty.
        connection.execute_batch("PRAGMA auto_vacuum = INCREMENTAL; PRAGMA journal_mode = WAL;")?;
    }
    // A commit then survives the death of the process, without a flush of the disk for each.
    connection.execute_batch("PRAGMA synchronous = NORMAL; PRAGMA journal_size_limit = 16777216;")?;
    if found == VERSION {
        return Ok(());
    }
    let transaction = connection.transaction_with_behavior(TransactionBehavior::Immediate)?;
    // Another process may have got there first.
    for migration in &MIGRATIONS[version_of(&transaction)? as usize..] {
        transaction.execute_batch(migration)?;
    }
    transaction.pragma_update(None, "application_id", APPLICATION_ID)?;
    transaction.pragma_update(None, "user_version", VERSION)?;
    Ok(transaction.commit()?)
}
