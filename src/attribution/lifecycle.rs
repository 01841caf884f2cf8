//! When a job ran and how it ended, from what the wire and the hook each saw.

use super::job::{Job, Work};
use crate::model::{
    Answer, End, Expect, GrpcStatus, MILLISECOND, Nanos, ONGOING, Outcome, Progress, Response, Role, SECOND,
    Via, Window, WorkKind,
};

/// Messages that come this soon after a client starts to listen were waiting for it.
const BACKLOG: Nanos = 25 * MILLISECOND;
/// Until someone listens we cannot see a job start, and presume for this long that it has.
const UNHEARD_RUN: Nanos = 5 * SECOND;
/// A job that nobody listens for, and that the hook does not report, is then given up.
const UNHEARD_LIFE: Nanos = 600 * SECOND;
/// How long the hook's word waits for the stream's.
const STREAM_GRACE: Nanos = 2 * SECOND;
/// A client that leaves may be about to cancel, and a cancelled job may have completed.
const SECOND_THOUGHTS: Nanos = 300 * MILLISECOND;
/// A broken connection or a last word is at most this far from the exit that it belongs to.
const EXIT_REACH: Nanos = 3 * SECOND;
/// The error's type when the app broke the connection off.
const RESET: &str = "upstream_reset";

#[derive(Clone, Debug, PartialEq)]
pub struct Ending {
    pub at: Nanos,
    /// `None` if no source could tell.
    pub outcome: Option<Outcome>,
    pub error_type: Option<String>,
    /// Before this time a later message may still change the ending.
    pub final_at: Nanos,
    pub incomplete: bool,
}

impl Ending {
    fn new(at: Nanos, outcome: Outcome) -> Self {
        let doubt =
            if matches!(outcome, Outcome::Cancelled | Outcome::Abandoned) { SECOND_THOUGHTS } else { 0 };
        Self { at, outcome: Some(outcome), error_type: None, final_at: at + doubt, incomplete: false }
    }

    fn failure(at: Nanos, error_type: impl Into<String>) -> Self {
        Self { error_type: Some(error_type.into()), ..Self::new(at, Outcome::Error) }
    }

    pub fn unknown(at: Nanos) -> Self {
        Self { at, outcome: None, error_type: None, final_at: at, incomplete: true }
    }

    pub fn crash(at: Nanos) -> Self {
        Self { incomplete: true, ..Self::new(at, Outcome::Crashed) }
    }

    fn is_reset(&self) -> bool {
        self.error_type.as_deref() == Some(RESET)
    }
}

/// A job together with its work.
pub struct View<'a> {
    pub job: &'a Job,
    /// Its function's calls. A validator or a cache look-up during the join is not among them.
    pub main: Vec<&'a Work>,
    pub all: Vec<&'a Work>,
}

impl<'a> View<'a> {
    pub fn new(job: &'a Job, mut all: Vec<&'a Work>) -> Self {
        if all.is_empty() {
            return Self { job, main: Vec::new(), all };
        }
        // An app that has Gradio mounted in it sees Gradio's requests as its own too.
        if job.is_gradio() {
            all.retain(|work| work.kind != WorkKind::Http);
        }
        let queued = job.request.as_ref().is_some_and(|request| request.expect == Expect::Queued)
            || all.iter().any(|work| work.kind == WorkKind::Queued);
        let main = all.iter().copied().filter(|work| !queued || work.kind == WorkKind::Queued).collect();
        Self { job, main, all }
    }

    /// As opposed to Gradio's plumbing.
    pub fn is_job(&self) -> bool {
        self.job.is_gradio()
            || match self.job.response() {
                Some(response) => response.role == Role::Plain,
                None => self.job.request.as_ref().is_some_and(|request| request.expect != Expect::Plumbing),
            }
    }

    /// When the app was working on it, as far as is known so far.
    pub fn running(&self) -> Option<Window> {
        let windows = |works: &[&Work]| {
            let each = works
                .iter()
                .map(|work| Window::new(work.began_at, work.ended.as_ref().map_or(ONGOING, |end| end.at)));
            each.reduce(Window::hull)
        };
        let job = self.job;
        if job.request.as_ref().is_some_and(|request| request.expect == Expect::Socket) {
            let closed_at = job.closed.as_ref().map_or(ONGOING, |(at, _)| *at);
            return Some(Window::new(job.traffic.start, job.traffic.end.min(closed_at)));
        }
        if !self.main.is_empty() {
            return windows(&self.main);
        }
        if job.hook.name.is_some() {
            return windows(&self.all);
        }
        let Some((closed_at, response)) = &job.closed else {
            let works_now = matches!(job.request.as_ref()?.expect, Expect::Work | Expect::ToolCall);
            return works_now.then(|| Window::new(job.opened_at, ONGOING));
        };
        if job.answers_later() {
            return self.running_by_stream();
        }
        let is_job = match &response.role {
            Role::Plain => true,
            Role::Gradio(call) => matches!(call.via, Via::Run | Via::Mcp),
            Role::Plumbing | Role::Upload => false,
        };
        (is_job && response.end != End::Unreachable).then(|| Window::new(job.opened_at, *closed_at))
    }

    fn running_by_stream(&self) -> Option<Window> {
        let (queue, submitted) = (&self.job.queue, self.job.submitted_at());
        let end = self.stream_ending().map_or(ONGOING, |ending| ending.at);
        let reports_start = self.job.call()?.via == Via::Queue;
        match (queue.heard_at, queue.started_at) {
            (None, None) => Some(Window::new(submitted, end.min(submitted + UNHEARD_RUN))),
            (Some(heard), Some(started)) if heard > submitted && started < heard + BACKLOG => {
                Some(Window::new(submitted, end))
            }
            (_, Some(started)) => Some(Window::new(started, end)),
            (Some(_), None) => (!reports_start).then(|| Window::new(submitted, end)),
        }
    }

    /// Whether the app is still working on it, as it may be after a cancel.
    pub fn is_working(&self) -> bool {
        self.all.iter().any(|work| work.ended.is_none())
    }

    /// For the live view: when it ended, unless it is still worked on or may yet be heard of.
    pub fn ended_at(&self, now: Nanos) -> Option<Nanos> {
        let ending = self.ending().filter(|ending| ending.final_at <= now || !ending.incomplete)?;
        (!self.is_working()).then_some(ending.at)
    }

    /// As opposed to a job that never reached the app.
    pub fn has_failed_in_app(&self, ending: &Ending) -> bool {
        ending.outcome.is_some_and(Outcome::is_failure)
            && self.is_job()
            && self.job.response().is_none_or(|response| response.end != End::Unreachable)
    }

    /// `None` while the job goes on.
    pub fn ending(&self) -> Option<Ending> {
        let Some(exited_at) = self.job.app_exited_at else { return self.own_ending() };
        Some(match self.own_ending() {
            Some(ending) if ending.is_reset() && ending.at + EXIT_REACH > exited_at => {
                Ending { outcome: Some(Outcome::Crashed), error_type: None, ..ending }
            }
            Some(ending) if ending.outcome.is_some() && ending.final_at <= exited_at + EXIT_REACH => ending,
            // The app took with it the jobs that were still waiting for it.
            _ => Ending::crash(exited_at),
        })
    }

    fn own_ending(&self) -> Option<Ending> {
        let job = self.job;
        let wire = match &job.closed {
            None if job.request.is_some() => return None,
            None => None,
            Some(_) if job.answers_later() => self.stream_ending(),
            Some((at, response)) if response.status == Some(101) && self.job.is_gradio() => {
                self.socket_ending(*at)
            }
            Some((at, response)) => Some(self.exchange_ending(*at, response)),
        };
        match (wire, self.hook_ending()) {
            (Some(wire), Some(hook)) => Some(reconcile(wire, hook)),
            (Some(wire), None) => Some(wire),
            (None, Some(hook)) if job.answers_later() => {
                Some(Ending { final_at: hook.at + STREAM_GRACE, ..hook })
            }
            (None, Some(hook)) => Some(hook),
            (None, None) => {
                let (closed_at, _) =
                    job.closed.as_ref().filter(|_| job.queue.heard_at.is_none() && self.main.is_empty())?;
                let given_up = Ending::new(*closed_at, Outcome::Abandoned);
                Some(Ending { final_at: closed_at + UNHEARD_LIFE, incomplete: true, ..given_up })
            }
        }
    }

    fn hook_ending(&self) -> Option<Ending> {
        let end = self.main.last()?.ended.as_ref()?;
        Some(match end.outcome {
            Some(outcome) => Ending { error_type: end.error_type.clone(), ..Ending::new(end.at, outcome) },
            // The wire needs a moment to show whether the app died or only the probe left.
            None => Ending { final_at: end.at + SECOND, ..Ending::unknown(end.at) },
        })
    }

    fn stream_ending(&self) -> Option<Ending> {
        let queue = &self.job.queue;
        let finished = queue.finished.as_ref().map(|(at, verdict)| (*at, verdict.outcome));
        let (at, outcome) =
            finished.or(queue.cancelled_at.map(|at| (at, Outcome::Cancelled))).or(queue.stranded)?;
        Some(if outcome == Outcome::Crashed { Ending::crash(at) } else { Ending::new(at, outcome) })
    }

    /// Version 3's socket is compressed and not read: all it shows is when it closed.
    fn socket_ending(&self, closed_at: Nanos) -> Option<Ending> {
        if self.job.hook.refused {
            return Some(Ending::new(closed_at, Outcome::Rejected));
        }
        if self.hook_ending().is_some_and(|ending| ending.outcome.is_none()) {
            return Some(Ending::crash(closed_at));
        }
        let last_step =
            self.main.iter().flat_map(|work| work.phases.values()).map(|steps| steps.window.end).max();
        let left_early = self.is_working() || last_step.is_none_or(|end| end > closed_at);
        let cancelled = self.job.queue.cancelled_at.filter(|at| left_early || Some(*at) < last_step);
        match cancelled {
            Some(at) => Some(Ending::new(at, Outcome::Cancelled)),
            None => left_early.then(|| Ending::new(closed_at, Outcome::Abandoned)),
        }
    }

    fn exchange_ending(&self, at: Nanos, response: &Response) -> Ending {
        let call = self.job.call();
        let joins = call.is_some_and(|call| matches!(call.via, Via::Queue | Via::Call));
        if let Some(Answer::Result(verdict)) = call.map(|call| call.answer) {
            return Ending::new(at, verdict.outcome);
        }
        let is_grpc = self.job.request.as_ref().is_some_and(|request| request.is_grpc);
        let progress = response.inference.as_ref().map(|inference| inference.progress);
        match (response.end, response.status) {
            (End::Unreachable, _) => Ending::failure(at, "upstream_unreachable"),
            (End::Broken, _) => Ending::failure(at, RESET),
            (_, None | Some(200)) if is_grpc => grpc_ending(at, response),
            // Gradio's queue is full.
            (_, Some(503)) if joins => Ending::new(at, Outcome::Rejected),
            (_, Some(status @ 500..)) => Ending::failure(at, status.to_string()),
            (_, Some(400..)) => Ending::new(at, Outcome::Rejected),
            _ if progress == Some(Progress::Failed) => Ending::failure(at, "stream_error"),
            _ if progress == Some(Progress::Finished) => Ending::new(at, Outcome::Ok),
            (End::ClientLeft, _) => Ending::new(at, Outcome::Abandoned),
            _ if progress == Some(Progress::Midway) => Ending::failure(at, "stream_cut_short"),
            // Here a status of 200 says nothing about the job.
            (End::Complete, Some(200..300)) if call.is_some_and(|call| call.via != Via::Run) => {
                Ending::unknown(at)
            }
            (End::Complete, _) => Ending::new(at, Outcome::Ok),
        }
    }
}

fn grpc_ending(at: Nanos, response: &Response) -> Ending {
    match response.grpc_status {
        Some(GrpcStatus::OK) => Ending::new(at, Outcome::Ok),
        Some(GrpcStatus::CANCELLED) => Ending::new(at, Outcome::Cancelled),
        // RESOURCE_EXHAUSTED is a quota, unless its message tells of a failure.
        Some(status) if status.is_server_error() || response.failure.is_some() => {
            Ending::failure(at, status.name())
        }
        Some(_) => Ending::new(at, Outcome::Rejected),
        None if response.end == End::ClientLeft => Ending::new(at, Outcome::Cancelled),
        None => Ending::failure(at, "stream_cut_short"),
    }
}

/// The wire knows what the client got; the hook knows what the function did.
fn reconcile(wire: Ending, hook: Ending) -> Ending {
    let connection_died = wire.outcome == Some(Outcome::Crashed) || wire.is_reset();
    match (wire.outcome, hook.outcome) {
        (_, None) if connection_died => Ending::crash(wire.at),
        (_, None) => Ending { incomplete: true, ..wire },
        (Some(Outcome::Crashed), _) => wire,
        // The app turned the exception into a refusal.
        (Some(Outcome::Rejected), _) => wire,
        (None, _) | (_, Some(Outcome::Error)) => Ending { at: wire.at, ..hook },
        _ => wire,
    }
}
