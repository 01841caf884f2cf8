//! A Gradio job's phases: upload, queue, preprocess, run and postprocess.

use std::collections::BTreeMap;

use crate::attribution::job::Steps;
use crate::attribution::lifecycle::{Ending, View};
use crate::model::{Answer, Nanos, Outcome, Phase, Span, Via, Window, attr, millis};

/// Returns when the job was in the queue.
pub fn add(view: &View<'_>, ending: &Ending, span: &mut Span) -> Option<Window> {
    let job = view.job;
    if let Some(upload) = job.uploads {
        let steps = Steps { window: upload.window, time: upload.time, count: upload.count };
        span.children.push(child("upload", steps, "wire").with(attr::UPLOAD_BYTES, upload.bytes));
        span.attributes.set(attr::UPLOAD_BYTES, upload.bytes);
    }
    let hooked = job.hook.name.is_some();
    let source = if hooked { "hook" } else { "wire" };
    let (queue, phases) = if hooked { by_hook(view, ending) } else { by_wire(view, ending) };
    span.attributes.set(attr::SOURCE, source);
    if let Some(queue) = queue {
        span.attributes.set(attr::QUEUE_MS, millis(queue.len() as f64));
        span.children.push(child("queue", Steps::one(queue), source));
    }
    for (phase, steps) in phases {
        let mut child = child(phase.as_str(), steps, source);
        if phase == Phase::Run {
            child.attributes.set_known(attr::GPU_EVENTS_MS, super::gpu::events_ns(view).map(millis));
        }
        span.children.push(child);
    }
    queue
}

pub fn child(name: &str, steps: Steps, source: &str) -> Span {
    let span = Span::new(name, steps.window).with(attr::SOURCE, source);
    if steps.count == 1 {
        return span;
    }
    span.with(attr::STEP_COUNT, steps.count).with(attr::STEP_TIME_MS, millis(steps.time as f64))
}

type Phases = (Option<Window>, BTreeMap<Phase, Steps>);

/// Whether a job that never started spent its life in the queue, unlike a cached result.
fn died_waiting(ending: &Ending) -> bool {
    matches!(ending.outcome, Some(Outcome::Cancelled | Outcome::Abandoned | Outcome::Crashed))
}

fn by_hook(view: &View<'_>, ending: &Ending) -> Phases {
    let left_queue =
        view.main.first().map(|work| work.began_at).or(died_waiting(ending).then_some(ending.at));
    let queue = view.job.hook.queued_at.zip(left_queue).map(|(start, end)| Window::new(start.min(end), end));
    let works = if view.main.is_empty() && queue.is_none() { &view.all } else { &view.main };
    let mut phases = BTreeMap::<Phase, Steps>::new();
    for (phase, steps) in works.iter().flat_map(|work| &work.phases) {
        phases.entry(*phase).and_modify(|sum| *sum = sum.plus(*steps)).or_insert(*steps);
    }
    // The hook reports a phase when it ends, so the one that the app died in is missing.
    let cut_short =
        view.main.last().is_some_and(|work| work.ended.as_ref().is_none_or(|end| end.outcome.is_none()));
    if let Some(prepared) = phases.get(&Phase::Preprocess).filter(|_| cut_short).map(|steps| steps.window.end)
    {
        let rest = Window::new(prepared, ending.at);
        phases
            .entry(Phase::Run)
            .and_modify(|run| run.window = run.window.hull(rest))
            .or_insert(Steps::one(rest));
    }
    (queue, phases)
}

/// The wire cannot tell preprocessing and postprocessing from the function: all are `run`.
fn by_wire(view: &View<'_>, ending: &Ending) -> Phases {
    let job = view.job;
    let run = |start: Nanos| BTreeMap::from([(Phase::Run, Steps::one(Window::new(start, ending.at)))]);
    let submitted = job.submitted_at().min(ending.at);
    let Some(call) = job.call() else { return Phases::default() };
    match (call.via, job.queue.started_at) {
        (Via::Queue, Some(started)) => {
            // Messages lag, by much if the client listens late; the function's own time does not.
            let function_ns = job.queue.finished.as_ref().and_then(|(_, verdict)| verdict.function_ns);
            // Gradio takes it from the wall clock, which may have been set ahead.
            let function_ns =
                function_ns.filter(|nanos| job.opened_at.saturating_add(*nanos) <= ending.at).unwrap_or(0);
            let start = started.min(ending.at.saturating_sub(function_ns)).max(submitted);
            (Some(Window::new(submitted, start)), run(start))
        }
        (Via::Queue, None) => {
            let waited = job.queue.heard_at.is_some() || job.queue.cancelled_at.is_some();
            ((waited && died_waiting(ending)).then(|| Window::new(submitted, ending.at)), BTreeMap::new())
        }
        // These routes do not say when the job left the queue.
        _ if matches!(call.answer, Answer::Result(_)) || job.queue.finished.is_some() => {
            (None, run(submitted))
        }
        _ => Phases::default(),
    }
}
