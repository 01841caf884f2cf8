//! What the history takes and gives back. Times are nanoseconds since 1970.
//!
//! The serialized forms of [`Detail`], [`Lanes`] and [`KernelLog`] are stored. The first two
//! may gain defaulted fields; any other change needs a migration.

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::record::wait_ms;
use super::{MILLISECOND, Nanos, Record, SpanId, TraceId, attr};

/// The finest step of readings: as often as the driver updates utilization.
pub const GAUGES_STEP: Nanos = 200 * MILLISECOND;

pub type AttributeMap = serde_json::Map<String, serde_json::Value>;

/// From `since` up to, but not including, `until`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Period {
    pub since: u64,
    pub until: u64,
}

impl Period {
    pub const ALL: Self = Self { since: 0, until: i64::MAX as u64 };
}

#[derive(Clone, Debug, PartialEq)]
pub struct FinishedJob {
    pub record: Record,
    pub user: Option<String>,
    pub lanes: Lanes,
    pub kernels: Option<KernelLog>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum DeviceNews {
    Found(StoredDevice),
    Gauges(Gauges),
    Tenant(Tenant),
}

#[derive(Clone, Debug, PartialEq)]
pub struct StoredJob {
    /// Its key in this history.
    pub id: u64,
    pub trace_id: TraceId,
    pub name: String,
    /// Its login, or else its session, or else its address.
    pub user: Option<String>,
    pub start_unix_ns: u64,
    pub duration_ms: f64,
    pub detail: Detail,
}

impl StoredJob {
    pub fn number(&self, key: &str) -> Option<f64> {
        self.detail.attributes.get(key)?.as_f64()
    }

    pub fn wait_ms(&self) -> Option<f64> {
        wait_ms(|key| self.number(key))
    }

    pub fn text(&self, key: &str) -> Option<&str> {
        self.detail.attributes.get(key)?.as_str()
    }

    /// A row of `requests --json`.
    pub fn row(&self) -> Value {
        json!({
            "trace_id": self.trace_id,
            "span_id": self.detail.span_id,
            "name": self.name,
            "start_unix_ns": self.start_unix_ns,
            "duration_ms": self.duration_ms,
            "attributes": self.detail.attributes,
        })
    }

    /// The object of `show --json`.
    pub fn whole(&self) -> Value {
        let mut whole = self.row();
        whole["children"] = json!(self.detail.children);
        whole["links"] = json!(self.detail.links);
        whole["events"] = json!(self.detail.events);
        whole
    }
}

/// The rest of a job's span. Offsets are from the job's start, and an upload's may be negative.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(bound(deserialize = "A: Deserialize<'de>"))]
pub struct Detail<A = AttributeMap> {
    pub span_id: SpanId,
    pub attributes: A,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub children: Vec<StoredSpan<A>>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub links: Vec<StoredLink<A>>,
    /// As spans of no length.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub events: Vec<StoredSpan<A>>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(bound(deserialize = "A: Deserialize<'de>"))]
pub struct StoredSpan<A = AttributeMap> {
    pub name: String,
    pub offset_ms: f64,
    pub duration_ms: f64,
    pub attributes: A,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub children: Vec<StoredSpan<A>>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct StoredLink<A = AttributeMap> {
    pub trace_id: TraceId,
    pub span_id: SpanId,
    pub attributes: A,
}

impl StoredLink {
    /// How long the job waited for the other one, on the GPU or in the queue.
    pub fn waited_ms(&self) -> Option<f64> {
        let number = |key: &str| self.attributes.get(key)?.as_f64();
        wait_ms(number).into_iter().chain(number(attr::QUEUE_MS)).reduce(|gpu, queue| gpu + queue)
    }
}

/// What a job was doing when, in milliseconds from its start.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Lanes {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub queued: Option<(f64, f64)>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub running: Option<(f64, f64)>,
    /// Start, end, and how much of that its kernels ran.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub busy: Vec<(f64, f64, f64)>,
    /// Start, end, and how much of that it waited behind other jobs' kernels.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub blocked: Vec<(f64, f64, f64)>,
    /// Whether `busy` and `blocked` are forecasts, in whole or in part.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub is_sampled: bool,
}

/// A job on the timeline.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Bar {
    pub trace_id: TraceId,
    pub name: String,
    pub user: Option<String>,
    /// Absent while it is open, and if no source could tell.
    pub outcome: Option<String>,
    pub start_unix_ns: u64,
    pub duration_ms: f64,
    #[serde(flatten)]
    pub lanes: Lanes,
}

/// A job's kernels and copies, one by one.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct KernelLog {
    pub names: Vec<String>,
    /// UUIDs.
    pub devices: Vec<String>,
    /// In the order that they started.
    pub runs: Vec<KernelRun>,
    /// Later ones, for which there was no room.
    pub omitted: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct KernelRun {
    /// A place in `names`. A copy is named `copy`.
    pub name: u32,
    /// A place in `devices`.
    pub device: u8,
    /// From the job's start.
    pub offset: Nanos,
    pub duration: Nanos,
    /// From its launch to its start.
    pub delay: Nanos,
}

/// A device over one step of time.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Gauges {
    pub device: u32,
    /// The step's start.
    pub unix_ns: u64,
    pub step_ms: u64,
    /// The mean, from 0 to 1.
    pub utilization: Option<f64>,
    /// The most.
    pub memory_used_bytes: Option<u64>,
    /// The mean.
    pub power_w: Option<f64>,
    /// The most.
    pub temperature_c: Option<u32>,
    /// The least.
    pub sm_clock_mhz: Option<u32>,
    /// All that were seen, as in [`super::THROTTLE_REASONS`].
    pub throttle: Option<u64>,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct StoredDevice {
    pub index: u32,
    pub uuid: Option<String>,
    pub name: Option<String>,
    pub memory_total_bytes: Option<u64>,
}

/// A process that has held memory on a device.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Tenant {
    pub device: u32,
    pub pid: u32,
    pub name: Option<String>,
    /// Whether it has our probe. Unknown while no process has.
    pub is_app: Option<bool>,
    /// The latest figure.
    pub bytes: Option<u64>,
    pub first_seen_ns: u64,
    pub last_seen_ns: u64,
    /// When it was last seen to run kernels. That is looked at only while jobs are open.
    pub last_busy_ns: Option<u64>,
}

/// The sums for one function or user. A figure that no job had is absent.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Total {
    pub key: String,
    pub requests: u64,
    pub failures: u64,
    pub duration_ms: f64,
    pub queue_ms: Option<f64>,
    pub gpu_ms: Option<f64>,
    /// Behind others on the GPU, and others behind it.
    pub wait_ms: Option<f64>,
    pub wait_caused_ms: Option<f64>,
    pub energy_j: Option<f64>,
    pub cost: Option<f64>,
    /// The part of `gpu_ms` that is estimates, forecasts and upper bounds.
    pub rough_gpu_ms: Option<f64>,
}
