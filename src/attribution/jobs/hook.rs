//! How the hook's events find their job.

use std::collections::BTreeMap;

use super::Jobs;
use crate::attribution::job::{Job, JobRef, Stage, Steps, Work, WorkEnd};
use crate::attribution::memory::WorkMemory;
use crate::attribution::routes;
use crate::model::{
    Digest, Expect, InputSize, Member, Nanos, Phase, SpanContext, SpanId, Tag, TraceId, Window, WorkKind,
    work_of,
};

/// Calls of the app's functions for one job; a cached generator makes one for each value.
const MAX_WORKS_PER_JOB: usize = 256;

impl Jobs {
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
        job.hook.name.get_or_insert(name);
        learn(job, member);
        let joined_here = job.request.as_ref().is_some_and(|request| request.expect == Expect::Queued);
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
            let id = self.job_of(&member).or_else(|| {
                (kind != WorkKind::Http)
                    .then(|| self.open_unproxied(at, SpanId(tag).derive(place as u64), &member))
            });
            let Some(job) =
                id.and_then(|id| self.open.get_mut(&id)).filter(|job| job.works.len() < MAX_WORKS_PER_JOB)
            else {
                continue;
            };
            let label = match &job.request {
                Some(request) if kind == WorkKind::Http => routes::rough_name(request),
                _ => {
                    // A validator is called first, and must not name the job.
                    if kind == WorkKind::Queued || job.hook.name.is_none() {
                        job.hook.name = Some(name.to_owned());
                    }
                    format!("gradio {name}")
                }
            };
            learn(job, member);
            job.works.push(tag);
            refs.push(JobRef { trace: job.context.trace, span: job.context.span, name: label });
        }
        if !refs.is_empty() {
            let (phases, stages, events_ns) = (BTreeMap::new(), BTreeMap::new(), BTreeMap::new());
            self.works.insert(
                tag,
                Work {
                    tag,
                    probe,
                    kind,
                    members: refs,
                    began_at: at,
                    ended: None,
                    phases,
                    stages,
                    events_ns,
                    memory: WorkMemory::default(),
                    input: InputSize::default(),
                },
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
        let mut job = Job::new(context, member.queued_at.unwrap_or(at).min(at), None);
        job.is_late = parent.is_some_and(|parent| self.never_started.contains(&parent.span));
        self.open.insert(span, Box::new(job));
        span
    }

    pub fn phase(&mut self, tag: Tag, phase: Phase, window: Window) {
        if let Some(work) = self.works.get_mut(&tag) {
            let step = Steps::one(window);
            work.phases.entry(phase).and_modify(|steps| *steps = steps.plus(step)).or_insert(step);
        }
    }

    pub fn stage(&mut self, tag: Tag, parent: Tag, name: String, window: Window) {
        if let Some(work) = self.works.get_mut(&work_of(tag)) {
            let steps = Steps::one(window);
            work.stages
                .entry(tag)
                .and_modify(|stage| stage.steps = stage.steps.plus(steps))
                .or_insert(Stage { parent, name, steps });
        }
    }

    pub fn timed(&mut self, tag: Tag, elapsed: Nanos) {
        if let Some(work) = self.works.get_mut(&work_of(tag)) {
            let total = work.events_ns.entry(tag).or_default();
            *total = total.saturating_add(elapsed);
        }
    }

    pub fn input(&mut self, tag: Tag, size: InputSize) {
        self.works.entry(tag).and_modify(|work| work.input = work.input.plus(size));
    }

    pub fn ended(&mut self, tag: Tag, end: WorkEnd) {
        if let Some(work) = self.works.get_mut(&tag) {
            work.ended.get_or_insert(end);
        }
    }

    pub fn probe_left(&mut self, at: Nanos, probe: u32) {
        for work in self.works.values_mut().filter(|work| work.probe == probe) {
            work.ended.get_or_insert(WorkEnd { at, ..WorkEnd::default() });
        }
    }
}

fn learn(job: &mut Job, member: Member) {
    let hook = &mut job.hook;
    hook.user = member.user.or(hook.user.take());
    hook.session = member.session.or(hook.session);
    hook.queued_at = member.queued_at.or(hook.queued_at);
    hook.slot = member.slot.or(hook.slot);
}
