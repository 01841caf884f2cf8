//! What a stretch of history says about an app: pure rules that turn evidence into sentences.
//!
//! Each rule is one function. `docs/reports.md` lists them with their thresholds.

pub mod compare;
mod devices;
mod failures;
mod jobs;
mod memory;
mod patterns;
mod scope;
mod stats;
#[cfg(test)]
mod tests;
mod time;
mod waiting;

use serde::Serialize;

use self::jobs::Workload;
pub use self::jobs::{MIN_DURATION_MS, gpu_stretches, hull, is_sampled};
pub use self::scope::{Scope, scope};
use crate::model::{Gauges, StoredDevice, StoredJob, Tenant, TraceId};

const MAX_EXAMPLES: usize = 3;

#[derive(Clone, Debug, Default)]
pub struct Evidence {
    /// The latest first.
    pub jobs: Vec<StoredJob>,
    /// Whether the period has more jobs, for which there was no room.
    pub has_more_jobs: bool,
    /// By device, then by time.
    pub gauges: Vec<Gauges>,
    pub devices: Vec<StoredDevice>,
    pub tenants: Vec<Tenant>,
    /// Rows of `incidents --json`, the latest first.
    pub incidents: Vec<serde_json::Value>,
    pub has_more_incidents: bool,
}

#[derive(Clone, Debug, Serialize)]
pub struct Finding {
    pub rule: &'static str,
    pub sentence: String,
    pub evidence: Vec<String>,
    pub next_step: String,
    pub trace_ids: Vec<TraceId>,
    #[serde(skip)]
    stake: Stake,
}

/// What is to be gained, in rising order of importance.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
enum Stake {
    /// Bytes that could be freed.
    Memory(f64),
    /// The shape of a loss that another rule measures, and the milliseconds that it covers.
    Detail(f64),
    /// Milliseconds that requests lost.
    Time(f64),
    /// Bytes that each request adds, until one fails.
    Leak(f64),
    /// Requests that were hit.
    Failure(f64),
}

const RULES: [fn(&Workload<'_>) -> Vec<Finding>; 17] = [
    failures::out_of_memory,
    failures::other_incidents,
    memory::leak,
    memory::reserved_unused,
    memory::copy_in_a_request,
    memory::copy_in_a_process,
    memory::forgotten_process,
    time::host_bound,
    time::tiny_kernels,
    time::copies,
    time::dominant_stage,
    waiting::queueing,
    waiting::contention,
    waiting::neighbour,
    patterns::swings,
    devices::throttling,
    devices::uneven,
];

/// The most important first.
pub fn find(evidence: &Evidence) -> Vec<Finding> {
    let workload = Workload::of(evidence);
    let mut findings: Vec<_> = RULES.iter().flat_map(|rule| rule(&workload)).collect();
    findings.sort_by(|a, b| b.stake.partial_cmp(&a.stake).unwrap_or(std::cmp::Ordering::Equal));
    findings
}

fn percent(share: f64) -> String {
    match share * 100.0 {
        small if small > 0.0 && small < 1.0 => format!("{small:.1}%"),
        other => format!("{other:.0}%"),
    }
}

/// The first few that differ: jobs may share their caller's trace.
fn examples(traces: impl IntoIterator<Item = TraceId>) -> Vec<TraceId> {
    let mut chosen = Vec::new();
    for trace in traces {
        if chosen.len() < MAX_EXAMPLES && !chosen.contains(&trace) {
            chosen.push(trace);
        }
    }
    chosen
}
