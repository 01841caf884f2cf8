//! What the commands that read the history share.

use anyhow::{Error, Result, anyhow, bail};
use clap::Args;
use jiff::civil::{DateTime, Time};
use jiff::{Timestamp, Zoned};

use super::folder;
use super::options::DataOptions;
use crate::model::{Period, StoredJob};
use crate::store::{self, Filter, Page, Store};

const LABELS_SHOWN: u32 = 10;

/// `None` if nothing has been stored yet, which is said.
pub fn read<T>(
    options: &DataOptions,
    query: impl FnOnce(&Store) -> Result<T, store::Error>,
) -> Result<Option<T>> {
    let paths: Vec<_> = folder::data_dirs(options).iter().map(|folder| store::path_in(folder)).collect();
    let path = paths.iter().find(|path| path.exists()).unwrap_or(&paths[0]);
    let found = Store::open(path).and_then(|store| store.as_ref().map(query).transpose());
    let found = found.map_err(|error| anyhow!("cannot read the history {path:?}: {error}"))?;
    if found.is_none() {
        tracing::info!("there is no history at {path:?}. Give the --data-dir that the sidecar has");
    }
    Ok(found)
}

/// The jobs of the one trace whose id starts with these digits: at least one, the latest first.
pub fn jobs_of_trace(prefix: &str, options: &DataOptions) -> Result<Vec<StoredJob>> {
    let prefix = prefix.trim().trim_end_matches('…');
    let jobs = read(options, |store| store.jobs_of_trace(prefix))?.unwrap_or_default();
    let Some(first) = jobs.first() else {
        bail!(
            "no request in the history has the trace id {prefix:?}. `gpuspan requests` lists them, a second after they end"
        );
    };
    if jobs.iter().any(|job| job.trace_id != first.trace_id) {
        bail!("several trace ids start with {prefix:?}. Give more digits");
    }
    Ok(jobs)
}

/// A label that no request has is an error: a mistyped one would look like a run in which nothing happened.
pub fn filter(period: Period, label: Option<String>, data: &DataOptions) -> Result<Filter> {
    if let Some(label) = &label {
        require_label(data, label)?;
    }
    Ok(Filter { label, ..period.into() })
}

fn require_label(data: &DataOptions, label: &str) -> Result<()> {
    let filter = Filter { label: Some(label.to_owned()), ..Filter::default() };
    let others = |store: &Store| {
        store.jobs(&filter, Page::latest(1))?.is_empty().then(|| store.labels(LABELS_SHOWN)).transpose()
    };
    match read(data, others)? {
        Some(None) => Ok(()),
        known => Err(unknown_label(label, &known.flatten().unwrap_or_default())),
    }
}

fn unknown_label(label: &str, known: &[String]) -> Error {
    let known: Vec<_> = known.iter().map(|label| format!("{label:?}")).collect();
    let choice =
        if known.is_empty() { String::new() } else { format!(". The history has {}", known.join(", ")) };
    anyhow!("no request has the label {label:?}. Label a run with `gpuspan run --label NAME`{choice}")
}

pub fn local_time(unix_ns: u64) -> String {
    let time = Timestamp::from_nanosecond(unix_ns.into()).unwrap_or_default();
    time.to_zoned(jiff::tz::TimeZone::system()).strftime("%Y-%m-%d %H:%M:%S").to_string()
}

#[derive(Args)]
pub struct PeriodOptions {
    /// From this time: 90m, 2h or 3d ago, 14:30 today, or 2025-06-01T14:30
    #[arg(long, value_name = "TIME", value_parser = moment)]
    pub since: Option<u64>,
    /// Up to this time
    #[arg(long, value_name = "TIME", value_parser = moment)]
    pub until: Option<u64>,
}

impl PeriodOptions {
    pub fn period(&self) -> Period {
        Period {
            since: self.since.unwrap_or(Period::ALL.since),
            until: self.until.unwrap_or(Period::ALL.until),
        }
    }
}

/// In nanoseconds: `500ms`, `1.5s`, `90m`, `2h` or `3d`.
pub fn length(text: &str) -> Result<u64, &'static str> {
    let units = [("ms", 1e6), ("s", 1e9), ("m", 6e10), ("min", 6e10), ("h", 3.6e12), ("d", 8.64e13)];
    let nanos = units
        .iter()
        .find_map(|(unit, nanos)| Some(text.trim().strip_suffix(unit)?.trim().parse::<f64>().ok()? * nanos));
    nanos
        .filter(|nanos| *nanos >= 0.0)
        .map(|nanos| nanos as u64)
        .ok_or("give a number and a unit, as in 500ms, 2s, 90m, 2h or 3d")
}

/// In nanoseconds since 1970. A time with no zone is local.
pub fn moment(text: &str) -> Result<u64, &'static str> {
    let (text, now) = (text.trim(), Zoned::now());
    let unix_ns = |time: Timestamp| time.as_nanosecond().clamp(0, Period::ALL.until.into()) as u64;
    if let Ok(ago) = if text == "now" { Ok(0) } else { length(text) } {
        return Ok(unix_ns(now.timestamp()).saturating_sub(ago));
    }
    // A bare number would pass for an hour, and may be meant as minutes.
    let today = || {
        Time::strptime("%H:%M:%S", text)
            .or_else(|_| Time::strptime("%H:%M", text))
            .map(|time| now.date().to_datetime(time))
    };
    let local = || {
        Ok::<_, jiff::Error>(
            text.parse::<DateTime>().or_else(|_| today())?.to_zoned(now.time_zone().clone())?.timestamp(),
        )
    };
    let time = text.parse::<Timestamp>().or_else(|_| local());
    time.map(unix_ns)
        .map_err(|_| "give a time ago (90m, 2h, 3d), a time today (14:30), or a date as 2025-06-01T14:30")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn times_as_people_write_them() {
        assert_eq!(moment("2025-06-01T14:30:00+02:00"), Ok(1_748_781_000_000_000_000));
        assert_eq!(local_time(moment("2025-06-01 14:30").unwrap()), "2025-06-01 14:30:00");
        assert_eq!(local_time(moment("2025-06-01").unwrap()), "2025-06-01 00:00:00");
        assert!(local_time(moment("9:05").unwrap()).ends_with(" 09:05:00"));
        assert_eq!((moment("1h").unwrap() - moment("90m").unwrap() + 500_000_000) / 1_000_000_000, 1800);
        assert_eq!(["1900-01-01", "9999-01-01"].map(moment), [Ok(0), Ok(Period::ALL.until)]);
        assert!(["30", "01/02/2025", "-5m", "soon"].into_iter().all(|text| moment(text).is_err()));
    }
}
