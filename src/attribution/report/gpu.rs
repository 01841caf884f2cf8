//! A job's own GPU time, its busy periods and its top kernels.

use std::cmp::Reverse;
use std::collections::HashMap;

use super::{Sources, contention};
use crate::attribution::job::Job;
use crate::attribution::lifecycle::View;
use crate::attribution::probes::Probes;
use crate::attribution::timeline::Timeline;
use crate::attribution::usage::{KernelTotal, NameId, Usage};
use crate::model::{Nanos, SECOND, Span, Window, attr, millis};
use crate::protocol::kernel_name;

const HOUR: Nanos = 3600 * SECOND;
const TOP_KERNELS: usize = 10;

pub fn total_usage(view: &View<'_>, timeline: &Timeline) -> Usage {
    let mut total = Usage::default();
    timeline.usages(&view.job.works).for_each(|usage| total.absorb(usage));
    total
}

pub fn events_ns(view: &View<'_>) -> Option<f64> {
    view.all
        .iter()
        .filter_map(|work| work.events_ns.get(&work.tag).copied())
        .reduce(Nanos::saturating_add)
        .map(|nanos| nanos as f64)
}

/// Where records were lost and none came, 0 would be a guess.
pub fn has_kernel_records(job: &Job, usage: &Usage) -> bool {
    let coverage = job.gpu.coverage;
    coverage.is_whole() && !(coverage.lossy && usage.kernels.is_none() && job.gpu.shared_ns.is_empty())
}

/// Uses the best method there is: kernels, then CUDA events, then the device's `estimate_ns`.
pub fn add(view: &View<'_>, usage: &Usage, estimate_ns: Option<f64>, sources: &Sources<'_>, span: &mut Span) {
    let job = view.job;
    let batch_size = view.all.iter().map(|work| work.members.len()).max().unwrap_or(1) as f64;
    let shared_ns: f64 = job.gpu.shared_ns.values().sum();
    let by_kernels = has_kernel_records(job, usage);
    span.attributes.set_known(attr::PROBE_PAUSED, job.gpu.coverage.paused.then_some(true));
    let timed = if by_kernels {
        let method = match (usage.is_sampled, batch_size > 1.0 || shared_ns > 0.0) {
            (true, _) => "sampled",
            (false, true) => "batch_share",
            (false, false) => "kernels",
        };
        Some((usage.busy_ns() as f64 / batch_size + shared_ns, method))
    } else {
        let by_events = events_ns(view).map(|nanos| (nanos / batch_size, "events"));
        by_events.or(estimate_ns.map(|nanos| (nanos, "estimate")))
    };
    let Some((nanos, method)) = timed else { return };
    span.attributes.set(attr::GPU_TIME_MS, millis(nanos));
    span.attributes.set(attr::GPU_TIME_METHOD, method);
    span.attributes.set_known(attr::COST, sources.price_per_hour.map(|price| price * nanos / HOUR as f64));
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
        contention::add_waits(job, usage, span);
    }
    for period in &usage.periods.list {
        span.children
            .push(Span::new("gpu busy", period.window).with(attr::BUSY_MS, millis(period.busy as f64)));
    }
    add_top_kernels(usage, sources.probes, span);
}

/// The longest in total first.
pub fn ranked(totals: &HashMap<NameId, KernelTotal>) -> Vec<(&NameId, &KernelTotal)> {
    let mut ranked: Vec<_> = totals.iter().collect();
    ranked.sort_unstable_by_key(|(id, total)| (Reverse(total.time), **id));
    ranked
}

/// One span for each name, as long as all its kernels. They start together, a microsecond apart
/// so that viewers keep their order, and read as a bar chart.
fn add_top_kernels(usage: &Usage, probes: &Probes, span: &mut Span) {
    let Some(mut rest) = usage.kernels else { return };
    let (mut start, job_end) = (rest.first_start, span.window.end);
    let mut child = |name: String, total: KernelTotal| {
        start = start.saturating_add(1000).min(job_end);
        Span::new(name, Window::new(start, start.saturating_add(total.time).min(job_end)))
            .with(attr::KERNEL_COUNT, total.count)
            .with(attr::KERNEL_TIME_MS, millis(total.time as f64))
    };
    for (id, total) in ranked(&usage.by_name).into_iter().take(TOP_KERNELS) {
        let name = probes.kernel_name(*id);
        span.children.push(
            child(format!("kernel {}", kernel_name::short(name)), *total).with(attr::KERNEL_NAME, name),
        );
        rest.count -= total.count;
        rest.time = rest.time.saturating_sub(total.time);
    }
    if rest.count > 0 {
        span.children.push(child("other kernels".to_owned(), rest));
    }
}
