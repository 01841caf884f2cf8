//! What a running sidecar knows now, which `/api/live` serves.

use serde::{Deserialize, Serialize};

use super::{End, Exit, Fact, Lanes, ProbeEvent, Role, TraceId, Tracing};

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
    #[serde(skip)]
    pub app: AppSigns,
}

/// What the events have told of the app as a whole.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct AppSigns {
    /// How it ended, unless it has answered since.
    pub exit: Option<Exit>,
    /// By the latest news. `None` before there is any.
    pub is_reachable: Option<bool>,
    pub has_answered: bool,
    /// Whether a request has come since it ended.
    is_asked_again: bool,
    has_worked: bool,
    has_had_probe: bool,
}

impl AppSigns {
    pub fn note(&mut self, fact: &Fact) {
        match fact {
            Fact::AppEnded(exit) => {
                (self.exit, self.is_reachable, self.is_asked_again) = (Some(*exit), Some(false), false);
            }
            Fact::Opened(_) => self.is_asked_again = true,
            Fact::Closed(response) if response.end == End::Unreachable => self.is_reachable = Some(false),
            Fact::Closed(response) if response.end == End::Complete => {
                // A dead app's last answer may still be on its way, which is no sign of life.
                if self.exit.is_none() || self.is_asked_again {
                    (self.exit, self.is_reachable) = (None, Some(true));
                }
                self.has_answered = true;
                self.has_worked |= matches!(response.role, Role::Plain | Role::Gradio(_));
            }
            Fact::Probe { event, .. } => {
                self.has_had_probe |= matches!(**event, ProbeEvent::Connected { .. })
            }
            _ => {}
        }
    }

    /// A probe connects with its process's first job, so none is missed before that.
    pub fn lacks_probe(self) -> bool {
        self.has_worked && !self.has_had_probe
    }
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
    /// Its own part so far, by its kernels.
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

impl Live {
    /// That of the process which is slowed most.
    pub fn overhead(&self) -> Option<f64> {
        self.probes.iter().filter_map(|probe| probe.overhead).reduce(f64::max)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct LiveProbe {
    pub pid: u32,
    pub tracing: Tracing,
    /// An estimate of the share by which watching its launches slows its jobs.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub overhead: Option<f64>,
}

/// Counts since the start.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Losses {
    pub events: u64,
    pub probe_records: u64,
    pub spans: u64,
    pub history: u64,
    /// Incidents that did not reach the webhook.
    pub webhook: u64,
}
