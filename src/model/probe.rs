//! What the probe and the hook report from inside the app.

use serde::{Deserialize, Serialize};

use super::{
    Digest, Failure, GuardEvent, Memory, Nanos, Outcome, Shortage, SpanId, Tag, TraceParent, Window,
};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ProbeEvent {
    Connected {
        pid: u32,
    },
    Disconnected,
    Tracing(Tracing),
    /// All that was launched or said before this time has been delivered.
    Watermark {
        until: Nanos,
    },
    /// The probe had to drop records.
    Lost {
        count: u64,
    },
    KernelName {
        id: u32,
        name: String,
    },
    Activity(Activity),
    /// An estimate of the share by which watching slows the works, and the bound on the error of
    /// the forecasts that follow.
    Cost {
        overhead: f64,
        error: Option<f64>,
    },
    /// A CUDA event pair around one pass through the function or a stage.
    Timed {
        tag: Tag,
        elapsed: Nanos,
    },
    /// Gradio took a job into its queue, or refused to.
    Queued {
        member: Member,
        name: String,
        ticket: Option<Digest>,
        refused: bool,
        #[serde(default)]
        purpose: Purpose,
    },
    /// ComfyUI took a prompt into its queue.
    Prompted {
        member: Member,
    },
    /// That prompt was removed before it ran.
    Withdrawn {
        member: Member,
    },
    Began {
        tag: Tag,
        name: String,
        kind: WorkKind,
        members: Vec<Member>,
        #[serde(default)]
        purpose: Purpose,
    },
    /// A bookkeeping step has called a function of the app.
    Called {
        tag: Tag,
        name: String,
        purpose: Purpose,
    },
    /// The server answers this exchange for itself, and no code of the app does.
    Machinery {
        exchange: SpanId,
    },
    Phase {
        tag: Tag,
        phase: Phase,
        window: Window,
    },
    /// One pass through a stage, which lies within the stage or work `parent`.
    Stage {
        tag: Tag,
        parent: Tag,
        name: String,
        window: Window,
    },
    /// One of the user's `--stage` options. A process tells of it after its first job, and when it first runs.
    StageOption {
        name: String,
        target: String,
        has_run: bool,
    },
    Input {
        tag: Tag,
        size: InputSize,
    },
    /// What has changed on one device.
    Memory(Memory),
    Shortage(Shortage),
    /// The driver granted what it had just refused.
    Recovered {
        tag: Tag,
    },
    /// The work's exception tells of this failure.
    Raised {
        tag: Tag,
        failure: Failure,
        /// Whether it is of a class that may only quote the user's input.
        #[serde(default)]
        is_quoted: bool,
    },
    /// The server has the work's result. It may tidy up for a while before the work ends.
    Answered {
        tag: Tag,
    },
    /// The exception that the work failed of has left this phase, or else the stage or work `tag`.
    Threw {
        tag: Tag,
        phase: Option<Phase>,
        origin: Origin,
    },
    /// A shared worker or an engine bears this tag until it is `Ended`, and works for all the `members`.
    /// Each is the tag of a work or of an earlier step. In an engine it may be a `Submitted` key, or 0 for no job.
    Step {
        tag: Tag,
        members: Vec<Tag>,
        /// Tells the engines of a process apart. An engine gives a sequence for each member.
        #[serde(default)]
        engine: Option<u64>,
        #[serde(default)]
        sequences: Vec<Sequence>,
    },
    /// The work has given an engine a request, which that engine's steps will name by `key`.
    Submitted {
        tag: Tag,
        key: Tag,
    },
    /// The work waited for a lock, a semaphore or a worker, while other works or steps had it.
    Waited {
        tag: Tag,
        behind: Vec<(Tag, Window)>,
    },
    /// When each thread did the work. It is told only while a profiler runs, whose file has no tags.
    Stints {
        tag: Tag,
        stints: Vec<Stint>,
    },
    Ended {
        tag: Tag,
        outcome: Outcome,
        error_type: Option<String>,
        route: Option<String>,
        host: Option<HostUse>,
    },
    Guard(GuardEvent),
}

/// A time for which one thread did a piece of work.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Stint {
    /// The kernel's number for the thread.
    pub thread: u32,
    /// The number that PyTorch's profiler gives a thread that it does not know: see `_hook/stints.py`.
    pub handle: u32,
    pub start: Nanos,
    pub end: Nanos,
}

/// The error of a shorter forecast is given as a share of this.
pub const LEAST_JUDGED_NS: Nanos = 200_000;

/// Of one piece of work.
pub const MAX_STINTS: usize = 4096;

/// What an engine computes for one sequence in one step.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Sequence {
    /// 0 if the step leaves it out, and it waits.
    pub new_tokens: u32,
    /// Those that are in its KV cache already.
    pub past_tokens: u32,
    /// As opposed to generating.
    pub is_prefill: bool,
    pub entry: Option<Entry>,
    pub cache_bytes: Option<u64>,
}

impl Sequence {
    pub fn is_computed(&self) -> bool {
        self.new_tokens > 0
    }
}

/// How a sequence comes into the batch.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Entry {
    /// Its past tokens are those that the prefix cache had.
    First,
    /// After a preemption.
    Resumed,
}

/// Whether a process's kernels are being recorded.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Tracing {
    Off,
    On,
    /// The app's own profiler has CUPTI, or a forecast has proved wrong.
    Paused,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum WorkKind {
    /// A Gradio function, taken from the queue.
    Queued,
    /// A Gradio function called without the queue; validators and cache look-ups too.
    Direct,
    /// A request to an ASGI or WSGI app.
    Http,
    /// One run of a Streamlit script or fragment.
    Rerun,
    /// One prompt of ComfyUI.
    Prompt,
    /// One stretch of speech on a WebSocket of FunASR.
    Utterance,
    /// What a shared worker or an engine does for several works at once. No job lists it as its own.
    #[serde(skip)]
    Step,
}

/// What one of a Gradio app's functions is for.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Purpose {
    /// The app's author added it.
    #[default]
    Own,
    /// Gradio added it to keep the page in order, as when it clears a chat's text box.
    Bookkeeping,
    /// Gradio added it to call a chat's function, which has this name.
    Chat(String),
}

/// An exception's class, and the line that raised it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Origin {
    pub error_type: String,
    pub file: Option<String>,
    pub line: Option<u32>,
}

/// What the threads that did the work used, by the kernel's accounts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct HostUse {
    pub cpu_ns: u64,
    pub voluntary_switches: u64,
    pub involuntary_switches: u64,
    pub minor_faults: u64,
    pub major_faults: u64,
    pub read_bytes: u64,
    pub written_bytes: u64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct InputSize {
    pub audio_seconds: Option<f64>,
    /// The width and height of the largest.
    pub image: Option<(u32, u32)>,
}

impl InputSize {
    /// A stream brings its input in pieces.
    pub fn plus(self, more: Self) -> Self {
        let images = self.image.into_iter().chain(more.image);
        Self {
            audio_seconds: self
                .audio_seconds
                .into_iter()
                .chain(more.audio_seconds)
                .reduce(|sum, more| sum + more),
            image: images.max_by_key(|(width, height)| u64::from(*width) * u64::from(*height)),
        }
    }
}

/// One of the requests that a piece of work serves.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Member {
    pub traceparent: Option<TraceParent>,
    pub session: Option<Digest>,
    pub user: Option<String>,
    pub queued_at: Option<Nanos>,
    /// Jobs with the same one take turns.
    pub slot: Option<Digest>,
    /// The WebSocket that it came through, if that is not the job itself.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub connection: Option<SpanId>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Phase {
    Preprocess,
    Run,
    Postprocess,
}

impl Phase {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Preprocess => "preprocess",
            Self::Run => "run",
            Self::Postprocess => "postprocess",
        }
    }
}

/// Finished kernels and copies of one device, in no particular order.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Activity {
    /// The device's UUID, as NVML writes it.
    pub device: String,
    /// `detail` is the id of the kernel's name.
    pub kernels: Vec<Operation>,
    /// `detail` is the number of bytes.
    pub copies: Vec<Operation>,
    /// They were only counted, and when they ran is a forecast.
    #[serde(rename = "is_sampled", default, skip_serializing_if = "std::ops::Not::not")]
    pub is_forecast: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(from = "Packed", into = "Packed")]
pub struct Operation {
    pub tag: Tag,
    pub detail: u64,
    pub launched: Nanos,
    pub ran: Window,
}

/// Tag, detail, launch time, delay until the start, duration: recordings are mostly these.
type Packed = (Tag, u64, Nanos, Nanos, Nanos);

impl From<Packed> for Operation {
    fn from((tag, detail, launched, delay, duration): Packed) -> Self {
        let start = launched.saturating_add(delay);
        Self { tag, detail, launched, ran: Window::new(start, start.saturating_add(duration)) }
    }
}

impl From<Operation> for Packed {
    fn from(op: Operation) -> Self {
        let launched = op.launched.min(op.ran.start);
        (op.tag, op.detail, launched, op.ran.start - launched, op.ran.len())
    }
}
