//! What the timeline draws for one period.

use serde::Serialize;
use serde_json::Value;

use crate::model::{Bar, Gauges, Period, SECOND, StoredJob, StoredLink, TraceId, attr};
use crate::store::{Error, Filter, Page, Sort, Store};

const MAX_BARS: u32 = 2000;
/// For each device: about one for every other pixel.
const MAX_READINGS: u32 = 700;
const MAX_INCIDENTS: u32 = 100;
/// Of each kind.
const MAX_WAITS: u32 = 24;

#[derive(Default, Serialize)]
pub struct Timeline {
    bars: Vec<Bar>,
    /// Whether earlier jobs in the period were left out.
    is_cut: bool,
    /// The longest first.
    waits: Vec<Wait>,
    gauges: Vec<Gauges>,
    incidents: Vec<Value>,
}

/// How long a job waited for the one that was most in its way.
#[derive(Serialize)]
struct Wait {
    kind: &'static str,
    ms: f64,
    victim: Party,
    blocker: Party,
}

#[derive(Serialize)]
struct Party {
    trace_id: TraceId,
    name: String,
    user: Option<String>,
}

pub fn read(store: &Store, period: Period) -> Result<Timeline, Error> {
    let mut bars = store.bars(period, MAX_BARS + 1)?;
    let is_cut = bars.len() > MAX_BARS as usize;
    bars.drain(..usize::from(is_cut));
    // The lines run to the edges only with a reading beyond each.
    let margin = (period.until - period.since) / 100 + SECOND;
    let wider = Period { since: period.since.saturating_sub(margin), until: period.until + margin };
    Ok(Timeline {
        waits: waits(store, &bars, period.until)?,
        bars,
        is_cut,
        gauges: store.gauges(wider, MAX_READINGS)?,
        incidents: store.incidents(period, MAX_INCIDENTS)?.into_iter().map(without_details).collect(),
    })
}

/// An incident's row, less what only its own page shows.
pub fn without_details(mut incident: Value) -> Value {
    if let Some(row) = incident.as_object_mut() {
        row.retain(|key, _| !["curve", "holders", "culprits", "victims"].contains(&key.as_str()));
    }
    incident
}

/// Only between jobs that are drawn.
fn waits(store: &Store, bars: &[Bar], until: u64) -> Result<Vec<Wait>, Error> {
    let Some(first) = bars.first() else { return Ok(Vec::new()) };
    let filter = Filter { period: Period { since: first.start_unix_ns, until }, ..Filter::default() };
    let party = |trace_id| {
        let bar = bars.iter().find(|bar| bar.trace_id == trace_id)?;
        Some(Party { trace_id, name: bar.name.clone(), user: bar.user.clone() })
    };
    let mut waits = Vec::new();
    for (kind, sort) in [("gpu", Sort::Wait), ("queue", Sort::Queue)] {
        let jobs = store.jobs(&filter, Page { sort, ..Page::latest(MAX_WAITS) })?;
        waits.extend(jobs.iter().filter_map(|job| {
            let link = main_blocker(job, kind)?;
            Some(Wait {
                kind,
                ms: waited(link),
                victim: party(job.trace_id)?,
                blocker: party(link.trace_id)?,
            })
        }));
    }
    waits.sort_by(|a, b| b.ms.total_cmp(&a.ms));
    Ok(waits)
}

fn main_blocker<'a>(job: &'a StoredJob, kind: &str) -> Option<&'a StoredLink> {
    let is_of_kind = |link: &&StoredLink| link.attributes.get(attr::LINK_KIND).is_some_and(|its| its == kind);
    job.detail.links.iter().filter(is_of_kind).max_by(|a, b| waited(a).total_cmp(&waited(b)))
}

fn waited(link: &StoredLink) -> f64 {
    link.waited_ms().unwrap_or(0.0)
}
