//! What the guard is asked, what it answers, and what it learns from finished jobs. Sizes of memory are bytes.

use serde::{Deserialize, Serialize};

use super::{JobSummary, Outcome, SpanId, Tag};

/// Who asks the guard: the number of a probe's connection, or [`PROXY`].
pub type AskerId = u32;
pub const PROXY: AskerId = 0;

/// Each asker numbers its own questions.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum GuardEvent {
    /// The job is about to start. The proxy knows the length of its body.
    Ready { question: u64, job: SpanId, body_bytes: Option<u64> },
    /// What a process could have of a device in all, as things stand, and the limit that it has set itself.
    Room { device: String, reach: Option<u64>, limit: Option<u64>, short: Option<Short> },
    /// The job has started or the allocation has succeeded, or else neither ever will.
    Settled { question: u64, is_granted: bool },
    /// Whether the work does nothing but wait for one of the app's locks or thread pools.
    Blocked { tag: Tag, is_blocked: bool },
    /// The process has obeyed [`Ruling::CollectGarbage`].
    Collected,
    /// What PyTorch's pool had cached as an allocation failed, and could not give back.
    Gaps { bytes: u64 },
}

/// An allocation has failed. It asks again, under the same number, at each further failure.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Short {
    pub question: u64,
    pub tag: Tag,
    pub requested: u64,
    pub hindrance: Option<Hindrance>,
    /// As opposed to PyTorch's pool.
    pub is_from_driver: bool,
}

/// Why a thread cannot simply wait.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Hindrance {
    Gil,
    EventLoop,
    GraphCapture,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ruling {
    /// It is repeated many times a second, so that the asker can tell when the sidecar hangs.
    Wait(u64),
    /// Try the allocation, and ask again if it fails.
    Retry(u64),
    /// Do as without a guard.
    GoOn(u64),
    /// Give the driver back what PyTorch has cached, for another process.
    EmptyCache,
    /// As that, after Python's garbage is collected.
    CollectGarbage,
}

/// How large a job's input is, as far as that is known before it starts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct InputMeasure {
    pub audio_seconds: Option<f64>,
    /// Of its uploads and its request's body.
    pub bytes: Option<u64>,
}

/// The memory that a job takes while it runs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Appetite {
    pub peak: u64,
    /// The most that it holds for a while before it asks for more. Jobs that hold nothing cannot deadlock.
    pub holds: u64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Lesson {
    pub function: String,
    pub input: InputMeasure,
    pub appetite: Appetite,
}

impl Lesson {
    /// A job that stopped early would have taken more. What a job keeps, such as a model, the next does not take.
    pub fn of(function: &str, job: &JobSummary) -> Option<Self> {
        let kept = job.memory.retained_bytes?;
        let peak = job.memory.peak_bytes?.saturating_sub(kept);
        let holds = job.guard.held_bytes.unwrap_or(0).saturating_sub(kept).min(peak);
        let body = job.bodies.as_ref().map(|bodies| bodies.request_bytes);
        let bytes = body.map(|body| body.saturating_add(job.upload_bytes.unwrap_or(0)));
        (peak > 0 && job.outcome == Some(Outcome::Ok)).then(|| Self {
            function: function.to_owned(),
            input: InputMeasure { audio_seconds: job.input.audio_seconds, bytes },
            appetite: Appetite { peak, holds },
        })
    }
}
