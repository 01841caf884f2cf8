//! The jobs that rules may judge, by function, and the figures that several rules need.

use std::collections::BTreeMap;

use super::{Evidence, examples, stats};
use crate::model::{Gauges, MILLISECOND, Nanos, StoredJob, StoredSpan, TraceId, Window, attr};

/// With fewer, a median would be the warm-up's.
pub const MIN_JOBS: usize = 5;
/// Nobody waits for a shorter request, and a health check is one.
pub const MIN_DURATION_MS: f64 = 100.0;
const MIN_GPU_MS: f64 = 1.0;
/// The driver samples utilization every 200 ms or so, which says little of a shorter job.
const MIN_ESTIMATED_MS: f64 = 500.0;
const ACTIVE_UTILIZATION: f64 = 0.05;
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
        self.jobs().count() >= MIN_JOBS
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
    /// `None` if too few jobs have the figure.
    pub fn measure(&self, figure: impl Fn(&StoredJob) -> Option<f64>) -> Option<Measure<'a>> {
        let known = self.jobs.iter().filter_map(|job| Some((figure(job).filter(|x| x.is_finite())?, *job)));
        let mut each: Vec<_> = known.collect();
        each.sort_by(|a, b| b.0.total_cmp(&a.0));
        let median = stats::median(each.iter().map(|(value, _)| *value))?;
        (each.len() >= MIN_JOBS).then_some(Measure { median, each })
    }

    pub fn median_of(&self, key: &str) -> Option<f64> {
        Some(self.measure(|job| job.number(key))?.median)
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
    for job in jobs.iter().filter(|job| is_sound(job) && job.duration_ms >= MIN_DURATION_MS) {
        by_name.entry(function_name(job)).or_default().push(job);
    }
    let is_only_function = by_name.len() == 1;
    let with_gpu = by_name.into_iter().map(|(name, mut jobs)| {
        // Without kernel records the device's activity may be another function's doing.
        let lone = jobs.iter().filter(|job| job.number(attr::CONCURRENT_REQUESTS) == Some(0.0));
        let wakes_device = stats::median(lone.filter_map(|job| job.number(attr::UTILIZATION_MAX)))
            .map_or(is_only_function, |most| most >= ACTIVE_UTILIZATION);
        jobs.retain(|job| uses_gpu(job, wakes_device));
        Function { name, jobs }
    });
    with_gpu.filter(|function| !function.jobs.is_empty()).collect()
}

fn uses_gpu(job: &StoredJob, function_wakes_device: bool) -> bool {
    let at_least = |key, least| job.number(key).is_some_and(|value| value >= least);
    if has_kernel_records(job) {
        return at_least(attr::GPU_TIME_MS, MIN_GPU_MS) || at_least(attr::COPY_TIME_MS, MIN_GPU_MS);
    }
    at_least(attr::MEMORY_PEAK_BYTES, 1.0)
        || (function_wakes_device && at_least(attr::UTILIZATION_MAX, ACTIVE_UTILIZATION))
}

/// Whether its timings describe a whole, successful call.
pub fn is_sound(job: &StoredJob) -> bool {
    job.text(attr::OUTCOME) == Some("ok") && !is_set(job, attr::INCOMPLETE)
}

pub fn is_set(job: &StoredJob, key: &str) -> bool {
    job.detail.attributes.get(key).is_some_and(|value| value == true)
}

pub fn has_kernel_records(job: &StoredJob) -> bool {
    matches!(job.text(attr::GPU_TIME_METHOD), Some("kernels" | "batch_share" | "sampled"))
}

/// Whether some or all of its kernels were only counted, so that their times are forecasts.
pub fn is_sampled(job: &StoredJob) -> bool {
    job.text(attr::GPU_TIME_METHOD) == Some("sampled")
}

pub fn function_name(job: &StoredJob) -> &str {
    short_name(&job.name)
}

pub fn short_name(span_name: &str) -> &str {
    span_name.strip_prefix("gradio ").unwrap_or(span_name)
}

pub fn device_of(job: &StoredJob) -> Option<u32> {
    job.number(attr::DEVICE_INDEX).map(|index| index as u32)
}

pub fn is_stage(span: &StoredSpan) -> bool {
    span.attributes.contains_key(attr::STAGE)
}

pub fn is_phase(span: &StoredSpan) -> bool {
    span.attributes.contains_key(attr::SOURCE) && !is_stage(span)
}

/// The time inside a phase or stage, without the pauses between its entries.
pub fn step_ms(span: &StoredSpan) -> f64 {
    span.attributes.get(attr::STEP_TIME_MS).and_then(|time| time.as_f64()).unwrap_or(span.duration_ms)
}

/// Its time in the app, after the upload and the queue.
pub fn running_ms(job: &StoredJob) -> f64 {
    let phases = job.detail.children.iter().filter(|span| is_phase(span));
    let working = phases.filter(|span| !matches!(span.name.as_str(), "upload" | "queue"));
    let start = working.map(|span| span.offset_ms).reduce(f64::min).or(job.number(attr::PART_UPLOAD_MS));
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
    let parts = [attr::PART_GPU_MS, attr::PART_COPY_MS, attr::PART_BLOCKED_MS];
    let by_kernels = parts.iter().map(|key| job.number(key)).sum::<Option<f64>>();
    let by_driver = job.number(attr::UTILIZATION_MEAN);
    match by_kernels.map(|ms| (ms / running_ms(job)).min(1.0)) {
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
