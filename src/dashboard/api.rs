//! The routes that read the history. They block, and they are the page's own: they may change.

use clap::ValueEnum;
use serde_json::{Value, json};

use super::query::Query;
use super::reply::{self, Failure, Reply};
use super::{Dashboard, Source, timeline};
use crate::findings;
use crate::model::{Period, StoredJob};
use crate::store::{self, By, Filter, Page, Sort, Store};

const DEFAULT_ROWS: u32 = 50;
const MAX_ROWS: u32 = 200;
const MAX_TOTALS: u32 = 100;
const MAX_INCIDENTS: u32 = 100;
/// The timeline opens on these.
const LATEST_JOBS: u32 = 60;

type Route = fn(&Dashboard, &Query) -> Result<Reply, Failure>;

pub fn route(name: &str) -> Option<Route> {
    Some(match name {
        "status" => status,
        "timeline" => timeline,
        "requests" => requests,
        "totals" => totals,
        "request" => request,
        "incidents" => incidents,
        "incident" => incident,
        "findings" => findings,
        _ => return None,
    })
}

impl Dashboard {
    /// With no history, the answer is empty. `status` says why.
    fn read<T: Default>(
        &self,
        query: impl FnOnce(&Store) -> Result<T, store::Error>,
    ) -> Result<T, store::Error> {
        let store = self.history.as_deref().map(Store::open).transpose()?.flatten();
        store.as_ref().map_or_else(|| Ok(T::default()), query)
    }
}

fn status(dashboard: &Dashboard, _: &Query) -> Result<Reply, Failure> {
    let found = dashboard.read(|store| Ok((store.devices()?, store.extent()?, latest_jobs(store)?)));
    let problem = match (&dashboard.history, &found) {
        (None, _) => Some(
            "Only requests in flight can be shown. Give gpuspan a `--data-dir` that it can write to, and a \
             `--history-size` above 0."
                .to_owned(),
        ),
        (Some(path), Err(error)) => Some(format!("Cannot read {path:?}: {error}.")),
        (Some(_), Ok(_)) => None,
    };
    let (devices, extent, latest) = found.unwrap_or_default();
    let recording = match &dashboard.source {
        Source::Recording(name) => Some(name),
        Source::Live(..) => None,
    };
    reply::json(&json!({
        "recording": recording,
        "live": dashboard.live(),
        "trace_url": dashboard.trace_url,
        "history_problem": problem,
        "devices": devices,
        "extent": extent,
        "latest": latest,
    }))
}

fn latest_jobs(store: &Store) -> Result<Option<Period>, store::Error> {
    let bars = store.bars(Period::ALL, LATEST_JOBS)?;
    let ends = bars.iter().map(|bar| bar.start_unix_ns.saturating_add((bar.duration_ms * 1e6) as u64));
    Ok(bars.first().zip(ends.max()).map(|(first, until)| Period { since: first.start_unix_ns, until }))
}

fn timeline(dashboard: &Dashboard, query: &Query) -> Result<Reply, Failure> {
    let period = query.period()?;
    reply::json(&dashboard.read(|store| timeline::read(store, period))?)
}

fn requests(dashboard: &Dashboard, query: &Query) -> Result<Reply, Failure> {
    let text = |key| query.text(key).map(str::to_owned);
    let filter = Filter {
        period: query.period()?,
        name: text("name"),
        user: text("user"),
        outcome: text("outcome"),
        label: text("label"),
        min_duration_ms: query.parsed("min_ms")?,
    };
    let limit = query.parsed("limit")?.unwrap_or(DEFAULT_ROWS).min(MAX_ROWS);
    let page = Page {
        sort: query.read("sort", |name| Sort::from_str(name, false).ok())?.unwrap_or_default(),
        ascending: query.parsed("ascending")?.unwrap_or(false),
        limit: limit + 1,
        offset: query.parsed("offset")?.unwrap_or(0),
    };
    let jobs = dashboard.read(|store| store.jobs(&filter, page))?;
    first_rows(jobs.iter().map(|job| with_user(job.row(), job)), limit)
}

fn totals(dashboard: &Dashboard, query: &Query) -> Result<Reply, Failure> {
    let period = query.period()?;
    let by = |by| dashboard.read(|store| store.totals(period, by, MAX_TOTALS));
    reply::json(&json!({ "functions": by(By::Function)?, "users": by(By::User)?, "limit": MAX_TOTALS }))
}

fn request(dashboard: &Dashboard, query: &Query) -> Result<Reply, Failure> {
    let jobs = dashboard.read(|store| store.jobs_of_trace(query.text("trace").unwrap_or_default()))?;
    reply::json(&jobs.iter().map(|job| with_user(job.whole(), job)).collect::<Vec<_>>())
}

fn incidents(dashboard: &Dashboard, query: &Query) -> Result<Reply, Failure> {
    let period = query.period()?;
    let rows = dashboard.read(|store| store.incidents(period, MAX_INCIDENTS + 1))?;
    first_rows(rows.into_iter().map(timeline::without_details), MAX_INCIDENTS)
}

fn incident(dashboard: &Dashboard, query: &Query) -> Result<Reply, Failure> {
    reply::json(&dashboard.read(|store| store.incident(query.text("id").unwrap_or_default()))?)
}

fn findings(dashboard: &Dashboard, query: &Query) -> Result<Reply, Failure> {
    let period = query.period()?;
    let evidence = dashboard.read(|store| store::evidence(store, period))?;
    reply::json(&json!({ "looked_at": findings::scope(&evidence), "findings": findings::find(&evidence) }))
}

fn with_user(mut row: Value, job: &StoredJob) -> Value {
    row["user"] = json!(job.user);
    row
}

fn first_rows(mut rows: impl Iterator<Item = Value>, limit: u32) -> Result<Reply, Failure> {
    let first: Vec<_> = rows.by_ref().take(limit as usize).collect();
    reply::json(&json!({ "rows": first, "has_more": rows.next().is_some() }))
}
