//! All that is known of a job that has not been emitted yet.

use std::collections::BTreeMap;

use super::devices::DeviceUsage;
use super::memory::WorkMemory;
use super::probes::Coverage;
use super::timeline::Wait;
use super::uploads::Uploaded;
use super::usage::DeviceId;
use crate::model::{
    Answer, Call, Digest, Failure, Function, HostUse, InputSize, Nanos, Outcome, Phase, Request, Response,
    Role, SECOND, SpanContext, SpanId, Tag, TraceId, Verdict, Window, WorkKind,
};

/// How long the app is taken to work on a WebSocket after bytes have passed.
const TRAFFIC_ECHO: Nanos = SECOND;

pub struct Job {
    pub context: SpanContext,
    pub opened_at: Nanos,
    /// `None` for a job that reached the app without passing the proxy.
    pub request: Option<Box<Request>>,
    pub closed: Option<(Nanos, Box<Response>)>,
    pub queue: QueueState,
    pub hook: HookState,
    pub works: Vec<Tag>,
    /// A WebSocket's latest spell of traffic.
    pub traffic: Window,
    /// Whether this is what a job went on to do after its own span was emitted.
    pub is_late: bool,
    pub uploads: Option<Uploaded>,
    pub gpu: GpuState,
    /// Boxed, since the map makes room for eleven at once.
    pub devices: BTreeMap<u32, Box<DeviceUsage>>,
    /// When the app ended, if it did while this was open.
    pub app_exited_at: Option<Nanos>,
    /// Whether the incidents have been told of its answer's error, and of its crash.
    pub is_answer_told: bool,
    pub is_death_told: bool,
}

/// What the streams and the cancel route said.
#[derive(Default)]
pub struct QueueState {
    pub ticket: Option<Digest>,
    /// Since when a client has been listening for it.
    pub heard_at: Option<Nanos>,
    pub started_at: Option<Nanos>,
    pub finished: Option<(Nanos, Box<Verdict>)>,
    pub cancelled_at: Option<Nanos>,
    pub stranded: Option<(Nanos, Outcome)>,
}

#[derive(Default)]
pub struct HookState {
    pub name: Option<String>,
    pub user: Option<String>,
    pub session: Option<Digest>,
    pub queued_at: Option<Nanos>,
    pub slot: Option<Digest>,
    pub refused: bool,
}

/// What the sweep charges to the job itself, not to its work.
#[derive(Default)]
pub struct GpuState {
    pub coverage: Coverage,
    pub shared_ns: BTreeMap<DeviceId, f64>,
    pub most_at_once: u32,
    pub blockers: BTreeMap<SpanId, (JobRef, Wait)>,
    pub wait_caused_ns: f64,
}

/// Enough to point at a job after it is gone.
#[derive(Clone, Debug)]
pub struct JobRef {
    pub trace: TraceId,
    pub span: SpanId,
    pub name: String,
}

/// One call of the app's function, as the hook saw it.
pub struct Work {
    pub tag: Tag,
    pub probe: u32,
    pub kind: WorkKind,
    /// More than one for a batch.
    pub members: Vec<JobRef>,
    pub began_at: Nanos,
    pub ended: Option<WorkEnd>,
    pub phases: BTreeMap<Phase, Steps>,
    pub stages: BTreeMap<Tag, Stage>,
    /// By CUDA events, under the work's own tag and under each stage's.
    pub events_ns: BTreeMap<Tag, Nanos>,
    pub memory: WorkMemory,
    pub input: InputSize,
}

pub struct Stage {
    pub parent: Tag,
    pub name: String,
    pub steps: Steps,
}

#[derive(Default)]
pub struct WorkEnd {
    pub at: Nanos,
    /// `None` if the probe went away first.
    pub outcome: Option<Outcome>,
    pub error_type: Option<String>,
    pub route: Option<String>,
    pub host: Option<HostUse>,
}

/// A phase, which a generator goes through once for each value.
#[derive(Clone, Copy, Debug)]
pub struct Steps {
    pub window: Window,
    pub time: Nanos,
    pub count: u64,
}

impl Steps {
    pub fn one(window: Window) -> Self {
        Self { window, time: window.len(), count: 1 }
    }

    pub fn plus(self, other: Self) -> Self {
        Self {
            window: self.window.hull(other.window),
            time: self.time.saturating_add(other.time),
            count: self.count + other.count,
        }
    }
}

impl Job {
    pub fn new(context: SpanContext, opened_at: Nanos, request: Option<Box<Request>>) -> Self {
        Self {
            context,
            opened_at,
            request,
            closed: None,
            queue: QueueState::default(),
            hook: HookState::default(),
            works: Vec::new(),
            traffic: Window::new(opened_at, opened_at + TRAFFIC_ECHO),
            is_late: false,
            uploads: None,
            gpu: GpuState::default(),
            devices: BTreeMap::new(),
            app_exited_at: None,
            is_answer_told: false,
            is_death_told: false,
        }
    }

    /// Orders jobs by their age.
    pub fn place(&self) -> (Nanos, SpanId) {
        (self.opened_at, self.context.span)
    }

    pub fn response(&self) -> Option<&Response> {
        self.closed.as_ref().map(|(_, response)| &**response)
    }

    pub fn call(&self) -> Option<&Call> {
        match &self.response()?.role {
            Role::Gradio(call) => Some(call),
            _ => None,
        }
    }

    pub fn verdict(&self) -> Option<Verdict> {
        match self.call()?.answer {
            Answer::Result(verdict) => Some(verdict),
            _ => self.queue.finished.as_ref().map(|(_, verdict)| **verdict),
        }
    }

    /// What its client was told of.
    pub fn told_failure(&self) -> Option<Failure> {
        self.verdict().and_then(|verdict| verdict.failure).or(self.response()?.failure.as_deref().copied())
    }

    pub fn is_gradio(&self) -> bool {
        self.call().is_some() || self.hook.name.is_some()
    }

    /// Whether its result comes on a stream, after its own exchange has ended.
    pub fn answers_later(&self) -> bool {
        self.call().is_some_and(|call| match call.answer {
            Answer::Ticket(_) => true,
            Answer::Unread => self.queue.ticket.is_some() && !self.hook.refused && !self.was_turned_away(),
            Answer::Result(_) => false,
        })
    }

    fn was_turned_away(&self) -> bool {
        self.response().and_then(|response| response.status).is_some_and(|status| status >= 400)
    }

    pub fn saw_traffic(&mut self, at: Nanos) {
        let start = if at <= self.traffic.end { self.traffic.start } else { at };
        self.traffic = Window::new(start, at + TRAFFIC_ECHO);
    }

    /// Jobs with the same one take turns. The wire shows only that those of one function do.
    pub fn slot(&self) -> Option<Digest> {
        self.hook.slot.or_else(|| match self.call()?.function {
            Function::Indexed { app, index } if self.answers_later() => {
                Some(Digest(app.0 ^ u64::from(index)))
            }
            _ => None,
        })
    }

    /// A login that the hook saw, or else what `--user-header` said.
    pub fn user(&self) -> Option<String> {
        self.hook.user.clone().or_else(|| self.request.as_ref()?.user.clone())
    }

    pub fn session(&self) -> Option<Digest> {
        self.call().and_then(|call| call.session).or(self.hook.session)
    }

    pub fn listens_on(&self, channel: Digest) -> bool {
        self.session() == Some(channel) || self.queue.ticket == Some(channel)
    }

    /// When the app had the whole request.
    pub fn submitted_at(&self) -> Nanos {
        self.response().and_then(|response| response.received).unwrap_or(self.opened_at)
    }
}
