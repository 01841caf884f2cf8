//! The table of open jobs, and how the wire's and the hook's events find their job in it.

use std::collections::{BTreeMap, HashMap, VecDeque};

use super::job::{Job, JobRef, Steps, Work, WorkEnd};
use super::lifecycle::View;
use super::uploads::{Uploaded, Uploads};
use crate::model::{
    Answer, Digest, End, Expect, Member, Nanos, Outcome, Phase, QueueEvent, Request, Response, Role,
    SpanContext, SpanId, Tag, TraceId, Window, WorkKind,
};

/// Stream messages for tickets that no join has returned yet.
const MAX_EARLY_MESSAGES: usize = 1024;
/// Calls of the app's functions for one job; a cached generator makes one for each value.
const MAX_WORKS_PER_JOB: usize = 256;

#[derive(Default)]
pub struct Jobs {
    pub open: BTreeMap<SpanId, Job>,
    pub works: HashMap<Tag, Work>,
    /// Version 3 gives repeated calls the same ticket.
    by_ticket: HashMap<Digest, Vec<SpanId>>,
    /// Open streams, by channel.
    listeners: HashMap<Digest, u32>,
    early: VecDeque<(Nanos, QueueEvent)>,
    /// The join that an MCP call made through the proxy, and that call.
    inner_joins: HashMap<SpanId, SpanId>,
    uploads: Uploads,
}

impl Jobs {
    pub fn view<'a>(&'a self, job: &'a Job) -> View<'a> {
        View::new(job, job.works.iter().filter_map(|tag| self.works.get(tag)).collect())
    }

    /// Removes a job, and returns the work that no other job needs.
    pub fn remove(&mut self, id: SpanId) -> Vec<Tag> {
        let Some(job) = self.open.remove(&id) else { return Vec::new() };
        if let Some(ticket) = job.queue.ticket
            && let Some(ids) = self.by_ticket.get_mut(&ticket)
        {
            ids.retain(|other| *other != id);
            if ids.is_empty() {
                self.by_ticket.remove(&ticket);
            }
        }
        self.inner_joins.retain(|_, outer| *outer != id);
        let mut finished = job.works;
        finished.retain(|tag| {
            let needed = |work: &Work| work.members.iter().any(|member| self.open.contains_key(&member.span));
            !self.works.get(tag).is_some_and(needed) && self.works.remove(tag).is_some()
        });
        finished
    }

    pub fn opened(&mut self, at: Nanos, request: Box<Request>) {
        let id = request.context.span;
        let caller = request.context.parent.map(|parent| parent.span);
        let is_tool_call =
            |job: &Job| job.request.as_ref().is_some_and(|outer| outer.expect == Expect::ToolCall);
        match caller.filter(|caller| self.open.get(caller).is_some_and(is_tool_call)) {
            Some(outer) if request.expect == Expect::Queued => drop(self.inner_joins.insert(id, outer)),
            _ => drop(self.open.insert(id, Job::new(request.context.clone(), at, Some(request)))),
        }
    }

    pub fn closed(&mut self, at: Nanos, mut response: Box<Response>) {
        let id = response.id;
        let Some(job) = self.open.get_mut(&id) else { return };
        let Some(client) = job.request.as_ref().map(|request| request.client) else { return };
        let files = std::mem::take(&mut response.files);
        let mut ticket = None;
        if let Role::Gradio(call) = &response.role {
            job.uploads = self.uploads.claim(&files, client, job.opened_at);
            if let Answer::Ticket(issued) = call.answer {
                ticket = Some(issued);
            }
        } else if !files.is_empty() {
            self.uploads.add(files, client, Window::new(job.opened_at, at), response.request_bytes);
        }
        let failed_from = match response.role {
            Role::Plumbing => 500,
            Role::Upload => 400,
            Role::Plain | Role::Gradio(_) => 0,
        };
        let is_traced = matches!(response.end, End::Unreachable | End::Broken)
            || response.status.unwrap_or(0) >= failed_from;
        job.closed = Some((at, response));
        if let Some(ticket) = ticket {
            self.issue(id, ticket, at);
        } else if !is_traced && job.works.is_empty() {
            self.remove(id);
        }
    }

    fn issue(&mut self, id: SpanId, ticket: Digest, at: Nanos) {
        let Some(job) = self.open.get_mut(&id) else { return };
        if job.queue.ticket.is_none() {
            job.queue.ticket = Some(ticket);
            self.by_ticket.entry(ticket).or_default().push(id);
        }
        if job.session().is_some_and(|session| self.listeners.contains_key(&session)) {
            job.queue.heard_at.get_or_insert(at.min(job.opened_at));
        }
        let (mine, others) = std::mem::take(&mut self.early)
            .into_iter()
            .partition(|(_, event)| ticket_of(event) == Some(ticket));
        self.early = others;
        let mine: VecDeque<_> = mine;
        mine.into_iter().for_each(|(at, event)| self.queue_event(at, event));
    }

    pub fn queue_event(&mut self, at: Nanos, event: QueueEvent) {
        match event {
            QueueEvent::Listening { channel } => {
                *self.listeners.entry(channel).or_default() += 1;
                self.on_channel(channel, |job| job.queue.heard_at = job.queue.heard_at.or(Some(at)));
            }
            QueueEvent::HungUp { channel, stranded } => {
                match self.listeners.get_mut(&channel) {
                    Some(count) if *count > 1 => *count -= 1,
                    _ => drop(self.listeners.remove(&channel)),
                }
                self.on_channel(channel, |job| match stranded {
                    Some(outcome) => job.queue.stranded = job.queue.stranded.or(Some((at, outcome))),
                    None if job.queue.finished.is_none() => job.queue.heard_at = None,
                    None => {}
                });
            }
            event => self.ticket_event(at, event),
        }
    }

    fn on_channel(&mut self, channel: Digest, mut change: impl FnMut(&mut Job)) {
        for id in self.by_ticket.values().flatten() {
            self.open.get_mut(id).into_iter().filter(|job| job.listens_on(channel)).for_each(&mut change);
        }
    }

    fn ticket_event(&mut self, at: Nanos, event: QueueEvent) {
        let Some(ids) = ticket_of(&event).and_then(|ticket| self.by_ticket.get(&ticket)) else {
            // A cached result can overtake the join's answer. A cancel cannot, and version 3's
            // would hit the next call with the same ticket.
            if matches!(event, QueueEvent::Started { .. } | QueueEvent::Finished { .. }) {
                if self.early.len() == MAX_EARLY_MESSAGES {
                    self.early.pop_front();
                }
                self.early.push_back((at, event));
            }
            return;
        };
        for id in ids {
            let Some(job) = self.open.get_mut(id) else { continue };
            let queue = &mut job.queue;
            match &event {
                QueueEvent::Started { .. } => queue.started_at = queue.started_at.or(Some(at)),
                QueueEvent::Finished { verdict, .. } => {
                    queue.finished = queue.finished.or(Some((at, *verdict)))
                }
                QueueEvent::Cancelled { .. } => queue.cancelled_at = queue.cancelled_at.or(Some(at)),
                QueueEvent::Fed { files, .. } => {
                    let more = job
                        .request
                        .as_ref()
                        .and_then(|request| self.uploads.claim(files, request.client, at));
                    job.uploads = job.uploads.into_iter().chain(more).reduce(Uploaded::plus);
                }
                QueueEvent::Listening { .. } | QueueEvent::HungUp { .. } => {}
            }
        }
    }

    /// The proxied job that a request inside the app belongs to.
    fn job_of(&self, member: &Member) -> Option<SpanId> {
        let span = member.traceparent?.span;
        let id = self.inner_joins.get(&span).copied().unwrap_or(span);
        let job = self.open.get(&id)?;
        (job.request.as_ref()?.expect != Expect::Plumbing).then_some(id)
    }

    pub fn queued(&mut self, at: Nanos, member: Member, name: String, ticket: Option<Digest>, refused: bool) {
        let Some(id) = self.job_of(&member) else { return };
        let Some(job) = self.open.get_mut(&id) else { return };
        job.hook.refused = refused;
        let joined_here = job.request.as_ref().is_some_and(|request| request.expect == Expect::Queued);
        learn(job, member, name);
        if let Some(ticket) = ticket.filter(|_| joined_here) {
            self.issue(id, ticket, at);
        }
    }

    pub fn began(
        &mut self,
        at: Nanos,
        probe: u32,
        tag: Tag,
        name: &str,
        kind: WorkKind,
        members: Vec<Member>,
    ) {
        let mut refs = Vec::new();
        for (place, member) in members.into_iter().enumerate() {
            let id = self
                .job_of(&member)
                .unwrap_or_else(|| self.open_unproxied(at, SpanId(tag).derive(place as u64), &member));
            let Some(job) = self.open.get_mut(&id).filter(|job| job.works.len() < MAX_WORKS_PER_JOB) else {
                continue;
            };
            if kind == WorkKind::Queued || job.hook.name.is_none() {
                learn(job, member, name.to_owned());
            }
            job.works.push(tag);
            refs.push(JobRef { trace: job.context.trace, span: id, name: format!("gradio {name}") });
        }
        if !refs.is_empty() {
            let phases = BTreeMap::new();
            self.works.insert(
                tag,
                Work { probe, kind, members: refs, began_at: at, ended: None, phases, events_ns: None },
            );
        }
    }

    /// A job that came by a share link or straight to the app's port still uses the GPU.
    fn open_unproxied(&mut self, at: Nanos, span: SpanId, member: &Member) -> SpanId {
        let fresh = TraceId(u128::from(span.derive(u64::from(u32::MAX)).0) << 64 | u128::from(span.0));
        let parent = member.traceparent;
        let context = SpanContext {
            trace: parent.map_or(fresh, |parent| parent.trace),
            span,
            parent,
            tracestate: None,
        };
        self.open.insert(span, Job::new(context, member.queued_at.unwrap_or(at).min(at), None));
        span
    }

    pub fn phase(&mut self, tag: Tag, phase: Phase, window: Window) {
        if let Some(work) = self.works.get_mut(&tag) {
            let step = Steps::one(window);
            work.phases.entry(phase).and_modify(|steps| *steps = steps.plus(step)).or_insert(step);
        }
    }

    pub fn ended(&mut self, at: Nanos, tag: Tag, outcome: Outcome, error_type: Option<String>) {
        if let Some(work) = self.works.get_mut(&tag) {
            work.ended.get_or_insert(WorkEnd { at, outcome: Some(outcome), error_type });
        }
    }

    pub fn probe_left(&mut self, at: Nanos, probe: u32) {
        for work in self.works.values_mut().filter(|work| work.probe == probe) {
            work.ended.get_or_insert(WorkEnd { at, outcome: None, error_type: None });
        }
    }
}

fn learn(job: &mut Job, member: Member, name: String) {
    let hook = &mut job.hook;
    hook.name = Some(name);
    hook.user = member.user.or(hook.user.take());
    hook.session = member.session.or(hook.session);
    hook.queued_at = hook.queued_at.or(member.queued_at);
}

fn ticket_of(event: &QueueEvent) -> Option<Digest> {
    match event {
        QueueEvent::Started { ticket }
        | QueueEvent::Finished { ticket, .. }
        | QueueEvent::Cancelled { ticket }
        | QueueEvent::Fed { ticket, .. } => Some(*ticket),
        QueueEvent::Listening { .. } | QueueEvent::HungUp { .. } => None,
    }
}
