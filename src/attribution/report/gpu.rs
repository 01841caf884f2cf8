//! A job's own GPU time, its busy periods, its top kernels and who made it wait.

use std::cmp::Reverse;

use super::{MAX_LINKS, link};
use crate::attribution::job::Job;
use crate::attribution::lifecycle::View;
use crate::attribution::probes::Probes;
use crate::attribution::timeline::Timeline;
use crate::attribution::usage::{KernelTotal, Usage};
use crate::model::{Nanos, Span, Window, attr, millis};
use crate::protocol::kernel_name;

const TOP_KERNELS: usize = 10;

pub fn total_usage(view: &View<'_>, timeline: &Timeline) -> Usage {
    let mut total = Usage::default();
    view.job.works.iter().filter_map(|tag| timeline.usage(*tag)).for_each(|usage| total.absorb(usage));
    total
}

pub fn events_ns(view: &View<'_>) -> Option<f64> {
    view.all.iter().filter_map(|work| work.events_ns).reduce(Nanos::saturating_add).map(|nanos| nanos as f64)
}

/// Uses the best method there is: kernels, then CUDA events, then the device's `estimate_ns`.
pub fn add(view: &View<'_>, usage: &Usage, estimate_ns: Option<f64>, probes: &Probes, span: &mut Span) {
    let job = view.job;
    let batch_size = view.all.iter().map(|work| work.members.len()).max().unwrap_or(1) as f64;
    let shared_ns: f64 = job.gpu.shared_ns.values().sum();
    let by_kernels = job.gpu.coverage.traced && !job.gpu.coverage.paused;
    let timed = if by_kernels {
        let method = if batch_size > 1.0 || shared_ns > 0.0 { "batch_share" } else { "kernels" };
        Some((usage.busy_ns() as f64 / batch_size + shared_ns, method))
    } else {
        let by_events = events_ns(view).map(|nanos| (nanos / batch_size, "events"));
        by_events.or(estimate_ns.map(|nanos| (nanos, "estimate")))
    };
    let Some((nanos, method)) = timed else { return };
    span.attributes.set(attr::GPU_TIME_MS, millis(nanos));
    span.attributes.set(attr::GPU_TIME_METHOD, method);
    span.attributes
        .set_known(attr::GPU_SHARED_MS, (by_kernels && shared_ns > 0.0).then(|| millis(shared_ns)));
    // With a share of untagged kernels and none of its own, a count of 0 would be false.
    if !by_kernels || (usage.kernels.is_none() && shared_ns > 0.0) {
        return;
    }
    span.attributes.set(attr::KERNEL_COUNT, usage.kernels.map_or(0, |all| all.count));
    if !view.all.is_empty() {
        span.attributes.set(attr::COPY_TIME_MS, millis(usage.copy_ns as f64 / batch_size));
        span.attributes.set(attr::COPY_BYTES, (usage.copy_bytes as f64 / batch_size) as u64);
        add_waits(job, usage, span);
    }
    for period in &usage.periods.list {
        span.children
            .push(Span::new("gpu busy", period.window).with(attr::BUSY_MS, millis(period.busy as f64)));
    }
    add_top_kernels(usage, probes, span);
}

fn add_waits(job: &Job, usage: &Usage, span: &mut Span) {
    span.attributes.set(attr::WAIT_MS, millis(usage.wait_ns as f64));
    span.attributes.set(attr::WAIT_CAUSED_MS, millis(job.gpu.wait_caused_ns));
    let mut blockers: Vec<_> = job.gpu.blockers.values().collect();
    blockers.sort_by(|a, b| b.1.total_cmp(&a.1));
    if let Some((main, _)) = blockers.first() {
        span.attributes.set(attr::BLOCKER_NAME, main.name.as_str());
        span.attributes.set(attr::BLOCKER_TRACE_ID, main.trace.to_string());
    }
    for (blocker, nanos) in blockers.into_iter().take(MAX_LINKS) {
        let mut link = link(blocker, "gpu");
        link.attributes.set(attr::WAIT_MS, millis(*nanos));
        span.links.push(link);
    }
}

/// One span for each name. It starts with the first such kernel and is as long as all of them.
fn add_top_kernels(usage: &Usage, probes: &Probes, span: &mut Span) {
    let Some(mut rest) = usage.kernels else { return };
    let job_window = span.window;
    let child = |name: String, total: KernelTotal| {
        let end = total.first_start.saturating_add(total.time).min(job_window.end);
        Span::new(name, Window::new(total.first_start, end))
            .with(attr::KERNEL_COUNT, total.count)
            .with(attr::KERNEL_TIME_MS, millis(total.time as f64))
    };
    let mut ranked: Vec<_> = usage.by_name.iter().collect();
    ranked.sort_unstable_by_key(|(id, total)| (Reverse(total.time), **id));
    for (id, total) in ranked.into_iter().take(TOP_KERNELS) {
        let name = probes.kernel_name(*id);
        span.children.push(
            child(format!("kernel {}", kernel_name::short(name)), *total).with(attr::KERNEL_NAME, name),
        );
        rest.count -= total.count;
        rest.time -= total.time;
    }
    if rest.count > 0 {
        span.children.push(child("other kernels".to_owned(), rest));
    }
}
