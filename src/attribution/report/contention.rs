//! Who made a job wait: in the queue, on the GPU, or from another process.

use std::cmp::Reverse;

use super::{MAX_LINKS, Sources, gradio_names, link};
use crate::attribution::devices::DeviceUsage;
use crate::attribution::job::{Job, JobRef};
use crate::attribution::lifecycle::View;
use crate::attribution::usage::Usage;
use crate::model::{Attributes, DeviceInfo, MILLISECOND, Mark, Nanos, Span, Window, attr, millis, rounded};

/// Gradio looks at its queue every 50 ms, so a shorter wait is nobody's doing.
const QUEUE_POLL: Nanos = 60 * MILLISECOND;
/// A quieter process, such as a display server, does not measurably slow anything.
const MIN_NEIGHBOUR_UTILIZATION: f64 = 0.02;

pub fn add_waits(job: &Job, usage: &Usage, span: &mut Span) {
    span.attributes.set(attr::WAIT_MS, millis(usage.wait_ns as f64));
    span.attributes.set(attr::COPY_WAIT_MS, millis(usage.copy_wait_ns as f64));
    span.attributes.set(attr::WAIT_CAUSED_MS, millis(job.gpu.wait_caused_ns));
    let mut blockers: Vec<_> = job.gpu.blockers.values().collect();
    blockers.sort_by(|a, b| b.1.total().total_cmp(&a.1.total()));
    if let Some((main, _)) = blockers.first() {
        span.attributes.set(attr::BLOCKER_NAME, main.name.as_str());
        span.attributes.set(attr::BLOCKER_TRACE_ID, main.trace.to_string());
    }
    for (blocker, wait) in blockers.into_iter().take(MAX_LINKS) {
        let mut link = link(blocker, "gpu");
        link.attributes.set(attr::WAIT_MS, millis(wait.kernel));
        link.attributes.set(attr::COPY_WAIT_MS, millis(wait.copy));
        span.links.push(link);
    }
}

pub fn add_slot_holders(view: &View<'_>, queue: Window, sources: &Sources<'_>, span: &mut Span) {
    let Some(slot) = view.job.slot().filter(|_| queue.len() > QUEUE_POLL) else { return };
    let rivals = sources
        .jobs
        .open
        .values()
        .filter(|job| job.slot() == Some(slot) && job.context.span != view.job.context.span);
    let open = rivals.filter_map(|job| {
        let held = sources.jobs.view(job).running().filter(|held| held.overlap(queue).is_some())?;
        Some((
            JobRef {
                trace: job.context.trace,
                span: job.context.span,
                name: gradio_names(job, sources.functions).1,
            },
            held,
        ))
    });
    let mut holders: Vec<_> = open.chain(sources.slots.holders(slot, queue)).collect();
    // A job that started though none of them had ended was not waiting for a slot.
    if view.running().is_some() && !holders.iter().any(|(_, held)| held.end <= queue.end + QUEUE_POLL) {
        return;
    }
    let in_the_way = |held: Window| held.overlap(queue).map_or(0, Window::len);
    holders.sort_by_key(|(holder, held)| (Reverse(in_the_way(*held)), holder.span));
    if let Some((main, _)) = holders.first() {
        span.attributes.set(attr::QUEUE_BLOCKER_NAME, main.name.as_str());
        span.attributes.set(attr::QUEUE_BLOCKER_TRACE_ID, main.trace.to_string());
    }
    for (holder, held) in holders.iter().take(MAX_LINKS) {
        let mut link = link(holder, "queue");
        link.attributes.set(attr::QUEUE_MS, millis(in_the_way(*held) as f64));
        span.links.push(link);
    }
}

/// The busiest is named on the span, and each gets an event.
pub fn add_neighbours(used: &[(&DeviceInfo, &DeviceUsage)], running: Window, span: &mut Span) {
    let all = used.iter().flat_map(|(_, figures)| figures.neighbours());
    let mut neighbours: Vec<_> =
        all.filter(|(.., utilization)| *utilization >= MIN_NEIGHBOUR_UTILIZATION).collect();
    neighbours.sort_by(|a, b| b.2.total_cmp(&a.2));
    for (place, (pid, name, utilization)) in neighbours.into_iter().take(MAX_LINKS).enumerate() {
        let mut attributes = Attributes::default();
        attributes.set(attr::NEIGHBOUR_PID, pid);
        attributes.set_known(attr::NEIGHBOUR_NAME, name);
        attributes.set(attr::NEIGHBOUR_UTILIZATION, rounded(utilization));
        if place == 0 {
            span.attributes.0.extend(attributes.0.clone());
            span.attributes.set(attr::INFLATED, true);
        }
        span.marks.push(Mark { name: "gpu.time_sliced", at: running.start, attributes });
    }
}
