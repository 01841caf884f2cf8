//! One failure: whom it hit, and why.

use serde::Serialize;

use super::{Record, SpanId, TraceId};

#[derive(Clone, Debug, PartialEq)]
pub struct Incident {
    /// Its own span, whose id is the incident's.
    pub record: Record,
    pub details: Details,
    /// Lines for the terminal: what has not been said yet.
    pub news: Vec<String>,
    /// True once: a span cannot be changed after its export.
    pub is_due_for_export: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Details {
    pub victims: Vec<Party>,
    pub culprits: Vec<Holder>,
    /// The largest first.
    pub holders: Vec<Holder>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub curve: Option<Curve>,
}

/// A request that an incident concerns.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Party {
    pub trace_id: TraceId,
    pub span_id: SpanId,
    pub name: String,
    /// Its login or session: only for telling users apart.
    #[serde(skip)]
    pub user: Option<String>,
    /// In words, such as "310 MB upload, 53 min of audio".
    #[serde(skip_serializing_if = "Option::is_none")]
    pub input: Option<String>,
}

impl Party {
    pub fn function(&self) -> &str {
        self.name.strip_prefix("gradio ").unwrap_or(&self.name)
    }

    /// For example `transcribe 4bf92f35…`.
    pub fn short_name(&self) -> String {
        format!("{} {:08x}…", self.function(), self.trace_id.0 >> 96)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum HolderKind {
    Victim,
    Running,
    Finished,
    /// The model, and whatever else the app held before it served.
    Baseline,
    /// The app's, but of no known request.
    Untagged,
    /// Reserved by PyTorch and not allocated.
    Cached,
    /// The CUDA context and the libraries' code.
    Overhead,
    Process,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Holder {
    pub kind: HolderKind,
    pub label: String,
    pub bytes: u64,
    /// For several finished requests of one function, the largest.
    #[serde(flatten)]
    pub request: Option<Party>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pid: Option<u32>,
    /// Whether that request had failed.
    #[serde(skip)]
    pub has_failed: bool,
}

impl Holder {
    pub fn new(kind: HolderKind, label: impl Into<String>, bytes: u64) -> Self {
        Self { kind, label: label.into(), bytes, request: None, pid: None, has_failed: false }
    }
}

/// Memory up to the failure. The series stack.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Curve {
    pub ms_before: Vec<u64>,
    pub series: Vec<Series>,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Series {
    pub kind: HolderKind,
    pub label: String,
    pub bytes: Vec<u64>,
}

impl Curve {
    pub fn totals(&self) -> impl Iterator<Item = u64> {
        let total = |place| self.series.iter().map(|series| series.bytes[place]).fold(0, u64::saturating_add);
        (0..self.ms_before.len()).map(total)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cause {
    OwnDemand,
    ConcurrentRequests,
    RetainedMemory,
    OtherProcess,
    Fragmentation,
    MemoryLimit,
    Unknown,
}

impl Cause {
    pub const ALL: [Self; 7] = [
        Self::OwnDemand,
        Self::ConcurrentRequests,
        Self::RetainedMemory,
        Self::OtherProcess,
        Self::Fragmentation,
        Self::MemoryLimit,
        Self::Unknown,
    ];

    pub fn as_str(self) -> &'static str {
        match self {
            Self::OwnDemand => "own_demand",
            Self::ConcurrentRequests => "concurrent_requests",
            Self::RetainedMemory => "retained_memory",
            Self::OtherProcess => "other_process",
            Self::Fragmentation => "fragmentation",
            Self::MemoryLimit => "memory_limit",
            Self::Unknown => "unknown",
        }
    }
}

/// In rising order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Confidence {
    Suspected,
    Probable,
    Confirmed,
}

impl Confidence {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Suspected => "suspected",
            Self::Probable => "probable",
            Self::Confirmed => "confirmed",
        }
    }
}
