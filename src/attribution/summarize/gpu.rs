//! A job's own GPU time, its busy periods and its top kernels.

use std::cmp::Reverse;
use std::collections::HashMap;

use super::contention;
use super::sources::Sources;
use crate::attribution::gpu_account::{GpuAccount, KernelTotal, NameId};
use crate::attribution::job::Job;
use crate::attribution::view::View;
use crate::attribution::work::Work;
use crate::model::{
    Child, ChildSummary, FinishedJob, GpuTime, LEAST_JUDGED_NS, Nanos, SECOND, TimeMethod, Window, millis,
};
use crate::protocol::kernel_name;

const HOUR: Nanos = 3600 * SECOND;
const TOP_KERNELS: usize = 10;

/// Each piece of the job's work that CUDA events timed, and that time.
pub fn timed_by_events<'a>(view: &View<'a>) -> impl Iterator<Item = (&'a Work, f64)> {
    view.all.iter().filter_map(|work| Some((*work, *work.events_ns.get(&work.tag)? as f64)))
}

/// Where records were lost and none came, 0 would be a guess.
pub fn has_kernel_records(job: &Job, account: &GpuAccount) -> bool {
    let coverage = job.gpu.coverage;
    let has_none = account.kernels.is_none() && account.stepped_ns == 0 && job.gpu.shared_ns.is_empty();
    coverage.is_whole() && !(coverage.lossy && has_none)
}

/// By the best method there is: kernels, then CUDA events, then the device's `estimate_ns`.
fn time_ns(
    view: &View<'_>,
    account: &GpuAccount,
    estimate_ns: Option<f64>,
    sources: &Sources<'_>,
) -> Option<(f64, TimeMethod)> {
    let job = view.job;
    if !has_kernel_records(job, account) {
        let parts = timed_by_events(view).map(|(work, nanos)| work.portion_of(job).of(nanos));
        let by_events = parts.reduce(|sum, part| sum + part).map(|nanos| (nanos, TimeMethod::Events));
        return by_events.or(estimate_ns.map(|nanos| (nanos, TimeMethod::Estimate)));
    }
    let is_shared = job.gpu.all_shared_ns() > 0.0
        || account.stepped_ns > 0
        || view.all.iter().any(|work| !work.portion_of(job).is_whole());
    let method = match (account.is_forecast, is_shared) {
        (true, _) => TimeMethod::Forecast,
        (false, true) => TimeMethod::BatchShare,
        (false, false) => TimeMethod::Kernels,
    };
    Some((sources.kernel_ns(job), method))
}

pub fn add(
    view: &View<'_>,
    account: &GpuAccount,
    estimate_ns: Option<f64>,
    sources: &Sources<'_>,
    finished: &mut FinishedJob,
) {
    let (job, gpu) = (view.job, &mut finished.summary.gpu);
    gpu.was_probe_paused = job.gpu.coverage.paused;
    let Some((nanos, method)) = time_ns(view, account, estimate_ns, sources) else { return };
    gpu.time = Some(GpuTime { ms: millis(nanos), method });
    let error = sources.probes.forecast_error().filter(|_| method == TimeMethod::Forecast);
    gpu.error_ms = error.map(|share| millis(share * nanos.max(LEAST_JUDGED_NS as f64)));
    gpu.cost = sources.price_per_hour.map(|price| price * nanos / HOUR as f64);
    if !method.lists_kernels() {
        return;
    }
    gpu.shared_ms = Some(job.gpu.all_shared_ns()).filter(|nanos| *nanos > 0.0).map(millis);
    // With a share of untagged kernels and none of its own, its copies and waits are unknown too.
    if account.busy.is_empty() && account.kernels.is_none() && gpu.shared_ms.is_some() {
        return;
    }
    let is_fragment = sources.is_mostly_untagged(job) || account.stepped_ns > 0;
    gpu.kernel_count = (!is_fragment).then(|| account.kernels.map_or(0, |all| all.count));
    if !view.all.is_empty() {
        gpu.copy_ms = Some(millis(sources.own_part(job, |account| account.copy_ns)));
        gpu.copy_bytes = Some(sources.own_part(job, |account| account.copy_bytes) as u64);
        contention::add_waits(job, account, finished);
    }
    add_busy_periods(account, finished);
    if !is_fragment {
        add_top_kernels(account, |id| sources.probes.kernel_name(id), finished);
    }
}

pub fn add_busy_periods(account: &GpuAccount, finished: &mut FinishedJob) {
    finished.children.extend(account.periods.list.iter().map(|period| {
        let summary = ChildSummary { busy_ms: Some(millis(period.busy as f64)), ..ChildSummary::default() };
        Child::new(Child::BUSY_PERIOD, period.window, summary)
    }));
}

/// The longest in total first.
pub fn ranked(totals: &HashMap<NameId, KernelTotal>) -> Vec<(&NameId, &KernelTotal)> {
    let mut ranked: Vec<_> = totals.iter().collect();
    ranked.sort_unstable_by_key(|(id, total)| (Reverse(total.time), **id));
    ranked
}

/// One span for each name, as long as all its kernels. They start together, a microsecond apart
/// so that viewers keep their order, and read as a bar chart.
pub fn add_top_kernels<'a>(
    account: &GpuAccount,
    name_of: impl Fn(NameId) -> &'a str,
    finished: &mut FinishedJob,
) {
    let Some(mut rest) = account.kernels else { return };
    let (mut start, job_end) = (rest.first_start, finished.window.end);
    let mut add = |span_name: String, kernel_name: Option<&str>, total: KernelTotal| {
        start = start.saturating_add(1000).min(job_end);
        let summary = ChildSummary {
            kernel_count: Some(total.count),
            kernel_ms: Some(millis(total.time as f64)),
            kernel_name: kernel_name.map(str::to_owned),
            ..ChildSummary::default()
        };
        let window = Window::new(start, start.saturating_add(total.time).min(job_end));
        finished.children.push(Child::new(span_name, window, summary));
    };
    for (id, total) in ranked(&account.by_name).into_iter().take(TOP_KERNELS) {
        let name = name_of(*id);
        add(format!("kernel {}", kernel_name::short(name)), Some(name), *total);
        rest.count -= total.count;
        rest.time = rest.time.saturating_sub(total.time);
    }
    if rest.count > 0 {
        add("other kernels".to_owned(), None, rest);
    }
}
