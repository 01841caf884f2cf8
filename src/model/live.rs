//! What a running sidecar knows now, which `/api/live` serves.

use serde::{Deserialize, Serialize};

use super::{Lanes, TraceId, Tracing};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Live {
    pub now_unix_ns: u64,
    /// The oldest first, and not all if there are very many.
    pub jobs: Vec<LiveJob>,
    pub open_jobs: u64,
    /// Those of them that have not ended.
    #[serde(skip)]
    pub active_jobs: u64,
    /// The app's processes that are connected.
    pub probes: Vec<LiveProbe>,
    /// Whether the hook has told of a job.
    pub has_hook: bool,
    /// Whether a device has been read in the last seconds.
    pub has_readings: bool,
    pub losses: Losses,
}

/// A job that has not been emitted.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct LiveJob {
    pub trace_id: TraceId,
    pub name: String,
    pub user: Option<String>,
    pub state: JobState,
    pub start_unix_ns: u64,
    pub duration_ms: f64,
    /// So far, by its kernels.
    pub gpu_ms: Option<f64>,
    pub memory_bytes: Option<u64>,
    #[serde(flatten)]
    pub lanes: Lanes,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum JobState {
    Queued,
    Running,
    /// It only waits for its figures.
    Ended,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct LiveProbe {
    pub pid: u32,
    pub tracing: Tracing,
}

/// Counts since the start.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Losses {
    pub events: u64,
    pub probe_records: u64,
    pub spans: u64,
    pub history: u64,
}
