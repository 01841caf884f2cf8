//! Turns a finished job into its span and that span's children.

mod breakdown;
mod contention;
mod device;
mod gpu;
mod grpc;
mod http;
mod inference;
pub mod lanes;
pub mod memory;
mod phases;
mod stages;

use std::collections::HashMap;

use super::devices::Devices;
use super::job::{Job, JobRef};
use super::jobs::Jobs;
use super::lifecycle::{Ending, View};
use super::probes::Probes;
use super::routes::{self, Routes};
use super::slots::Slots;
use super::timeline::Timeline;
use crate::model::{
    Attributes, Digest, FailureKind, Function, Link, Mark, Nanos, Outcome, Party, SECOND, Span, Window, attr,
};

/// A job starts with its upload if it follows this closely. A longer pause is the user's.
const UPLOAD_PAUSE: Nanos = 2 * SECOND;
/// Of each kind. OpenTelemetry keeps 128 links on a span.
const MAX_LINKS: usize = 32;
/// What a plain request has without a GPU, and a few more.
const USUAL_ATTRIBUTES: usize = 20;

/// By app and index. Hidden functions have none.
pub type FunctionNames = HashMap<(Digest, u32), Option<String>>;

pub struct Sources<'a> {
    pub jobs: &'a Jobs,
    pub slots: &'a Slots,
    pub timeline: &'a Timeline,
    pub probes: &'a Probes,
    pub devices: &'a Devices,
    pub functions: &'a FunctionNames,
    pub price_per_hour: Option<f64>,
}

/// `None` for plumbing that has not failed.
pub fn span(view: &View<'_>, ending: &Ending, sources: &Sources<'_>, routes: &mut Routes) -> Option<Span> {
    let job = view.job;
    let is_job = view.is_job();
    if !is_job && job.closed.is_none() {
        return None;
    }
    let usage = gpu::total_usage(view, sources.timeline);
    let start = match job.uploads {
        Some(upload) if upload.window.end + UPLOAD_PAUSE > job.opened_at => {
            upload.window.start.min(job.opened_at)
        }
        _ => job.opened_at,
    };
    // The span covers work that goes on after a cancel, since it keeps the GPU and its slot.
    let steps = view.all.iter().flat_map(|work| work.phases.values());
    let end = steps.map(|steps| steps.window.end).fold(ending.at.max(usage.last_end), Nanos::max);
    let mut span = Span::new("", Window::new(start, end));
    span.attributes.0.reserve(USUAL_ATTRIBUTES);

    if let Some(request) = &job.request {
        let told = view.all.iter().find_map(|work| work.ended.as_ref()?.route.clone());
        span.name = if request.is_grpc {
            grpc::describe(request, job.response(), routes, &mut span.attributes)
        } else {
            http::describe(request, job.response(), told, routes, &mut span.attributes)
        };
    }
    span.failed = ending.outcome.is_some_and(Outcome::is_failure);
    if span.failed {
        let fallback =
            if ending.outcome == Some(Outcome::Crashed) { FailureKind::Crash.error_type() } else { "_OTHER" };
        span.attributes.set(attr::ERROR_TYPE, ending.error_type.as_deref().unwrap_or(fallback));
    }
    if !is_job {
        return Some(span);
    }

    span.attributes.set(if job.is_late { attr::LATE } else { attr::JOB }, true);
    span.attributes.set_known(attr::OUTCOME, ending.outcome.map(Outcome::as_str));
    span.attributes.set_known(attr::USER_ID, job.user());
    if ending.incomplete || job.gpu.coverage.lossy || view.is_working() {
        span.attributes.set(attr::INCOMPLETE, true);
    }
    if let Some(outcome @ (Outcome::Cancelled | Outcome::Abandoned)) = ending.outcome {
        span.marks.push(Mark { name: outcome.as_str(), at: ending.at, attributes: Attributes::default() });
    }
    let mut queue = None;
    if job.is_gradio() {
        describe_gradio(view, sources, &mut span);
        queue = phases::add(view, ending, &mut span);
    }
    if let Some(queue) = queue {
        contention::add_slot_holders(view, queue, sources, &mut span);
    }
    stages::add(view, &usage, sources.probes, &mut span);
    breakdown::add_host_use(view, &mut span.attributes);
    memory::add(view, &mut span.attributes);
    if let Some(running) = view.running().and_then(|running| running.overlap(span.window)) {
        span.attributes.set(attr::CONCURRENT_REQUESTS, job.gpu.most_at_once.saturating_sub(1));
        let estimate = device::add(job, &usage, running, sources, &mut span);
        gpu::add(view, &usage, estimate, sources, &mut span);
        if gpu::has_kernel_records(job, &usage) {
            breakdown::add_parts(job, &usage, queue, &mut span);
        }
    }
    inference::add(job, &mut span.attributes);
    Some(span)
}

/// The function's name if it is known, and the name of the job's span.
fn gradio_names(job: &Job, functions: &FunctionNames) -> (Option<String>, String) {
    let name = job.hook.name.clone().or_else(|| match &job.call()?.function {
        Function::Named(name) => Some(name.clone()),
        Function::Indexed { app, index } => functions.get(&(*app, *index)).cloned().flatten(),
        Function::Unknown => None,
    });
    let span_name = match (&name, job.call().map(|call| &call.function)) {
        (Some(name), _) if job.is_late => format!("late {name}"),
        (Some(name), _) => format!("gradio {name}"),
        (None, Some(Function::Indexed { index, .. })) => format!("gradio fn_{index}"),
        (None, _) => "gradio".to_owned(),
    };
    (name, span_name)
}

fn describe_gradio(view: &View<'_>, sources: &Sources<'_>, span: &mut Span) {
    let job = view.job;
    let name;
    (name, span.name) = gradio_names(job, sources.functions);
    span.attributes.set_known(attr::API_NAME, name);
    span.attributes.set_known(attr::VIA, job.call().map(|call| call.via.as_str()));
    span.attributes.set_known(attr::SESSION_ID, job.session().map(String::from));
    if let Some(batch) = view.main.iter().find(|work| work.members.len() > 1) {
        span.attributes.set(attr::BATCH_SIZE, batch.members.len());
        let others = batch.members.iter().filter(|member| member.span != job.context.span);
        span.links.extend(others.take(MAX_LINKS).map(|member| link(member, "batch")));
    }
}

/// Enough to tell of a job in an incident, also before it has ended.
pub fn party(view: &View<'_>, functions: &FunctionNames) -> Party {
    let job = view.job;
    let name = match &job.request {
        Some(request) if !job.is_gradio() => routes::rough_name(request),
        _ => gradio_names(job, functions).1,
    };
    let user = job.user().or(job.session().map(String::from));
    Party {
        trace_id: job.context.trace,
        span_id: job.context.span,
        name,
        user,
        input: memory::input_in_words(view),
    }
}

fn link(target: &JobRef, kind: &str) -> Link {
    Link::new(target.trace, target.span, kind, &target.name)
}
