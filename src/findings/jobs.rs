//! The jobs that rules may judge, by function, and the figures that several rules need.

use std::collections::BTreeMap;

use super::finding::examples;
use super::{Evidence, stats};
use crate::model::{Gauges, MILLISECOND, Nanos, Outcome, StoredJob, TraceId, Window, function_name};

/// With fewer, a median would be the warm-up's.
pub const MIN_JOBS: usize = 5;
/// Nobody waits for a shorter request, and a health check is one.
pub const MIN_DURATION_MS: f64 = 100.0;
pub const MIN_GPU_MS: f64 = 1.0;
/// The driver samples utilization every 200 ms or so, which says little of a shorter job.
pub const MIN_ESTIMATED_MS: f64 = 500.0;
const ACTIVE_UTILIZATION: f64 = 0.05;
const MIN_TROUBLED_SHARE: f64 = 0.1;
/// Coarser readings mix the time of a request with the time around it.
const MAX_STEP_MS: u64 = 1000;

pub struct Workload<'a> {
    pub evidence: &'a Evidence,
    /// Those that use the GPU.
    pub functions: Vec<Function<'a>>,
    /// When any of their jobs ran, in order.
    running: Vec<Window>,
}

/// A function's jobs that succeeded, were seen whole, were not trivial and used the GPU.
pub struct Function<'a> {
    pub name: &'a str,
    /// The latest first.
    pub jobs: Vec<&'a StoredJob>,
}

/// One figure over those jobs of a function that have it.
pub struct Measure<'a> {
    pub median: f64,
    /// The greatest first.
    pub each: Vec<(f64, &'a StoredJob)>,
}

impl<'a> Workload<'a> {
    pub fn of(evidence: &'a Evidence) -> Self {
        let functions = functions(&evidence.jobs);
        let running = merged(functions.iter().flat_map(|function| &function.jobs).copied(), 0);
        Self { evidence, functions, running }
    }

    pub fn jobs(&self) -> impl Iterator<Item = &'a StoredJob> {
        self.functions.iter().flat_map(|function| &function.jobs).copied()
    }

    pub fn has_enough_jobs(&self) -> bool {
        self.jobs().count() >= MIN_JOBS || self.jobs().any(is_imported)
    }

    /// Applies a rule about one function to each.
    pub fn each_function<T>(&self, rule: impl Fn(&Function<'a>) -> Option<T>) -> Vec<T> {
        self.functions.iter().filter_map(rule).collect()
    }

    /// A device's fine readings that lie wholly within a window.
    pub fn readings(&self, device: u32, window: Window) -> impl Iterator<Item = &'a Gauges> + use<'a> {
        let all = &self.evidence.gauges;
        let first = all.partition_point(|step| (step.device, step.unix_ns) < (device, window.start));
        let is_within = move |step: &&Gauges| {
            step.device == device && step.unix_ns + step.step_ms * MILLISECOND <= window.end
        };
        all[first..].iter().take_while(is_within).filter(|step| step.step_ms <= MAX_STEP_MS)
    }

    /// A device's fine readings whose middle is at a time when a job ran.
    pub fn readings_under_load(&self, device: u32) -> Vec<&'a Gauges> {
        let is_under_load = |step: &&Gauges| {
            let middle = step.unix_ns + step.step_ms * MILLISECOND / 2;
            let next = self.running.partition_point(|window| window.end <= middle);
            self.running.get(next).is_some_and(|window| window.start <= middle)
        };
        self.readings(device, Window::new(0, Nanos::MAX)).filter(is_under_load).collect()
    }
}

impl<'a> Function<'a> {
    /// Whether its jobs are parts of imported files.
    pub fn is_imported(&self) -> bool {
        self.jobs.iter().all(|job| is_imported(job))
    }

    /// How many it takes to judge it. Whoever made a file chose what to record, and may have one step only.
    pub fn least_jobs(&self) -> usize {
        if self.is_imported() { 1 } else { MIN_JOBS }
    }

    /// `None` if too few jobs have the figure.
    pub fn measure(&self, figure: impl Fn(&StoredJob) -> Option<f64>) -> Option<Measure<'a>> {
        self.measure_by(&figure)
    }

    /// Not generic, so that the sort is compiled once and not for each caller.
    fn measure_by(&self, figure: &dyn Fn(&StoredJob) -> Option<f64>) -> Option<Measure<'a>> {
        let known = self.jobs.iter().filter_map(|job| Some((figure(job).filter(|x| x.is_finite())?, *job)));
        let mut each: Vec<_> = known.collect();
        each.sort_by(|a, b| b.0.total_cmp(&a.0));
        let median = stats::median(each.iter().map(|(value, _)| *value))?;
        (each.len() >= self.least_jobs()).then_some(Measure { median, each })
    }

    /// The jobs to judge for a trouble that may come in bursts, which a median would hide: all of them
    /// if most have it, or else those that do. `has_it` is `None` for a job that cannot tell.
    pub fn troubled(&self, has_it: impl Fn(&StoredJob) -> Option<bool>) -> Option<Self> {
        let known = self.jobs.iter().filter_map(|job| has_it(job)).count();
        let hit: Vec<_> = self.jobs.iter().copied().filter(|job| has_it(job) == Some(true)).collect();
        let share = hit.len() as f64 / known as f64;
        let jobs = if share > 0.5 { self.jobs.clone() } else { hit };
        (share >= MIN_TROUBLED_SHARE).then_some(Self { name: self.name, jobs })
    }

    /// How to serve more of its requests together, in Gradio's terms.
    pub fn batch_option(&self) -> &'static str {
        let is_batched = self.jobs.iter().any(|job| job.summary.batch_size.is_some());
        if is_batched { "a larger max_batch_size" } else { "batch=True" }
    }
}

impl Measure<'_> {
    pub fn greatest(&self) -> Vec<TraceId> {
        examples(self.each.iter().map(|(_, job)| job.trace_id))
    }

    /// For a share of each job's running time: all that time, in milliseconds.
    pub fn total_ms(&self) -> f64 {
        self.each.iter().map(|(share, job)| share * running_ms(job)).sum()
    }

    pub fn median_of(&self, figure: impl Fn(&StoredJob) -> Option<f64>) -> Option<f64> {
        stats::median(self.each.iter().filter_map(|(_, job)| figure(job)))
    }
}

fn functions(jobs: &[StoredJob]) -> Vec<Function<'_>> {
    let mut by_name = BTreeMap::<&str, Vec<_>>::new();
    for job in
        jobs.iter().filter(|job| is_imported(job) || (is_sound(job) && job.duration_ms >= MIN_DURATION_MS))
    {
        by_name.entry(function_name(&job.name)).or_default().push(job);
    }
    let with_gpu = by_name.iter().map(|(name, jobs)| {
        let rivals = by_name.iter().filter(|(other, _)| *other != name).flat_map(|(_, jobs)| jobs);
        let wakes_device = wakes_device(jobs, &merged(rivals.copied(), 0));
        Function { name, jobs: jobs.iter().copied().filter(|job| uses_gpu(job, wakes_device)).collect() }
    });
    with_gpu.filter(|function| !function.jobs.is_empty()).collect()
}

/// Without kernel records the device's activity may be another function's doing. So this goes by the
/// function's jobs that ran alone, or else by those that ran outside the times of its `rivals`.
fn wakes_device(jobs: &[&StoredJob], rivals: &[Window]) -> bool {
    let utilization = |counts: &dyn Fn(&StoredJob) -> bool| {
        stats::median(
            jobs.iter().filter(|job| counts(job)).filter_map(|job| job.summary.device.utilization_max),
        )
    };
    utilization(&|job| job.summary.concurrent_requests == Some(0))
        .or_else(|| utilization(&|job| !overlaps(rivals, running(job))))
        .is_some_and(|most| most >= ACTIVE_UTILIZATION)
}

/// `windows` are in order, and apart.
fn overlaps(windows: &[Window], other: Window) -> bool {
    let next = windows.partition_point(|window| window.end <= other.start);
    windows.get(next).is_some_and(|window| window.start < other.end)
}

fn uses_gpu(job: &StoredJob, function_wakes_device: bool) -> bool {
    let summary = &job.summary;
    let at_least = |figure: Option<f64>, least| figure.is_some_and(|value| value >= least);
    if summary.gpu.lists_kernels() && is_imported(job) {
        return true;
    }
    if summary.gpu.lists_kernels() {
        return at_least(summary.gpu.time_ms(), MIN_GPU_MS) || at_least(summary.gpu.copy_ms, MIN_GPU_MS);
    }
    summary.memory.peak_bytes.is_some_and(|bytes| bytes > 0)
        || (function_wakes_device && at_least(summary.device.utilization_max, ACTIVE_UTILIZATION))
}

/// Whether the job's timings describe a whole, successful call.
pub fn is_sound(job: &StoredJob) -> bool {
    is_imported(job) || (job.summary.outcome == Some(Outcome::Ok) && !job.summary.is_incomplete)
}

/// Whether it is a part of an imported file, and no request.
pub fn is_imported(job: &StoredJob) -> bool {
    job.summary.import.is_some()
}

/// Its time in the app, after the upload and the queue.
pub fn running_ms(job: &StoredJob) -> f64 {
    let phases = job.children.iter().filter(|span| span.attributes.is_phase());
    let working = phases.filter(|span| !matches!(span.name.as_str(), "upload" | "queue"));
    let start = working.map(|span| span.offset_ms).reduce(f64::min).or(job.summary.parts.upload_ms);
    job.duration_ms - start.unwrap_or(0.0).max(0.0).min(job.duration_ms)
}

pub fn running(job: &StoredJob) -> Window {
    let end = end_of(job);
    Window::new(end.saturating_sub((running_ms(job) * MILLISECOND as f64) as Nanos), end)
}

pub fn end_of(job: &StoredJob) -> Nanos {
    job.start_unix_ns.saturating_add((job.duration_ms * MILLISECOND as f64) as Nanos)
}

/// The share of its running time in which the GPU worked for anyone. Both sources can miss work, so
/// the greater counts.
pub fn busy_share(job: &StoredJob) -> Option<f64> {
    let parts = &job.summary.parts;
    // A file's kernels are all that ran, so nothing blocked them.
    let blocked_ms = parts.blocked_ms.or(is_imported(job).then_some(0.0));
    let by_kernels = [parts.gpu_ms, parts.copy_ms, blocked_ms].into_iter().sum::<Option<f64>>();
    let by_driver = job.summary.device.utilization_mean;
    // What the GPU did while it waited in the app is not in its own records.
    let own_turn_ms = running_ms(job)
        - job.summary.app_wait.as_ref().map_or(0.0, |wait| wait.ms)
        - job.summary.guard.running_wait_ms();
    match by_kernels.map(|ms| (ms / own_turn_ms.max(0.0)).min(1.0)) {
        Some(own) => Some(by_driver.map_or(own, |mean| mean.max(own))),
        None => by_driver.filter(|_| running_ms(job) >= MIN_ESTIMATED_MS),
    }
}

/// From the first job's start to the last one's end.
pub fn hull(jobs: &[StoredJob]) -> Option<Window> {
    jobs.iter().map(|job| Window::new(job.start_unix_ns, end_of(job))).reduce(Window::hull)
}

/// When the jobs that rules judge ran, in order. Pauses up to `gap` are bridged.
pub fn gpu_stretches(jobs: &[StoredJob], gap: Nanos) -> Vec<Window> {
    merged(functions(jobs).into_iter().flat_map(|function| function.jobs), gap)
}

fn merged<'a>(jobs: impl Iterator<Item = &'a StoredJob>, gap: Nanos) -> Vec<Window> {
    let mut windows: Vec<_> = jobs.map(running).collect();
    windows.sort_by_key(|window| window.start);
    windows.dedup_by(|next, kept| {
        let is_joined = next.start <= kept.end.saturating_add(gap);
        if is_joined {
            *kept = kept.hull(*next);
        }
        is_joined
    });
    windows
}
