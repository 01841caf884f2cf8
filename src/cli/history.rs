//! What the commands that read the history share.

use anyhow::{Result, anyhow};

use super::options::DataOptions;
use super::sidecar;
use crate::store::{self, Store};

/// `None` if nothing has been stored yet, which is said.
pub fn read<T>(
    options: &DataOptions,
    query: impl FnOnce(&Store) -> Result<T, store::Error>,
) -> Result<Option<T>> {
    let paths: Vec<_> = sidecar::data_dirs(options).iter().map(|folder| store::path_in(folder)).collect();
    let path = paths.iter().find(|path| path.exists()).unwrap_or(&paths[0]);
    let found = Store::open(path).and_then(|store| store.as_ref().map(query).transpose());
    let found = found.map_err(|error| anyhow!("cannot read the history {path:?}: {error}"))?;
    if found.is_none() {
        tracing::info!("there is no history at {path:?}. Give the --data-dir that the sidecar has");
    }
    Ok(found)
}

pub fn local_time(unix_ns: u64) -> String {
    let time = jiff::Timestamp::from_nanosecond(unix_ns.into()).unwrap_or_default();
    time.to_zoned(jiff::tz::TimeZone::system()).strftime("%Y-%m-%d %H:%M:%S").to_string()
}
