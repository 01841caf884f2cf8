//! Rules about where a function's running time goes.

use super::jobs::{Function, Measure, Workload, busy_share, is_phase, is_stage, running_ms, step_ms};
use super::{Finding, Stake, percent, stats};
use crate::model::{StoredJob, StoredSpan, attr, duration, size};

const HOST_BOUND_BELOW: f64 = 0.4;
const MANY_KERNELS: f64 = 1000.0;
/// About what Python and the driver take to launch one.
const TINY_KERNEL_US: f64 = 20.0;
/// A GPU this busy is being fed fast enough, as by a CUDA graph.
const WELL_FED: f64 = 0.7;
const COPY_SHARE: f64 = 0.2;
const STAGE_SHARE: f64 = 0.7;
const CONVERSION_SHARE: f64 = 0.5;

/// For example "Median of 9 requests: 12 ms of copies in 40 ms of running."
pub fn of_running(share: &Measure<'_>, what: &str, ms: impl Fn(&StoredJob) -> Option<f64>) -> Option<String> {
    let (part, whole) = (share.median_of(ms)?, share.median_of(|job| Some(running_ms(job)))?);
    let count = share.each.len();
    Some(format!("Median of {count} requests: {} {what} in {} of running.", duration(part), duration(whole)))
}

pub fn host_bound(workload: &Workload<'_>) -> Vec<Finding> {
    workload.each_function(|function| {
        let idle = function.measure(|job| Some(1.0 - busy_share(job)?))?;
        let busy = idle.median_of(busy_share).filter(|busy| *busy < HOST_BOUND_BELOW)?;
        let own = of_running(&idle, "of its own kernels", |job| job.number(attr::PART_GPU_MS));
        let estimated = || {
            of_running(&idle, "of GPU work, estimated from utilization,", |job| {
                Some(busy_share(job)? * running_ms(job))
            })
        };
        let cpu = function.measure(|job| Some(job.number(attr::CPU_MS)? / running_ms(job)));
        let cpu_share = cpu.map(|cpu| cpu.median);
        let next_step = match cpu_share {
            Some(..0.3) => {
                "Its threads mostly wait: for a file, a download, a subprocess, a lock or the GIL."
            }
            Some(_) => {
                "Move decoding and feature extraction to the GPU, or pass larger batches to the model."
            }
            None => "Look for work on the CPU or waiting for I/O, and pass larger batches to the model.",
        };
        let cpu =
            cpu_share.map(|share| format!("Its threads use the CPU for {} of that time.", percent(share)));
        Some(Finding {
            rule: "host_bound",
            sentence: format!(
                "The GPU is busy only {} of the time while {} runs: the host sets the pace.",
                percent(busy),
                function.name
            ),
            evidence: [own.or_else(estimated), cpu].into_iter().flatten().collect(),
            next_step: format!("{next_step} Name its steps with --stage to see which is slow."),
            trace_ids: idle.greatest(),
            stake: Stake::Time(idle.total_ms()),
        })
    })
}

pub fn tiny_kernels(workload: &Workload<'_>) -> Vec<Finding> {
    // A batch's count is the whole batch's, and so is this part.
    let mean_us =
        |job: &StoredJob| Some(1e3 * job.number(attr::PART_GPU_MS)? / job.number(attr::KERNEL_COUNT)?);
    workload.each_function(|function| {
        let count = function.measure(|job| job.number(attr::KERNEL_COUNT))?;
        let (mean, busy) = (function.measure(mean_us)?.median, function.measure(busy_share)?);
        (count.median >= MANY_KERNELS && mean < TINY_KERNEL_US && busy.median < WELL_FED).then(|| Finding {
            rule: "tiny_kernels",
            sentence: format!(
                "{} runs about {:.0} kernels a request, of {mean:.1} µs each: too short to keep the GPU busy.",
                function.name, count.median
            ),
            evidence: of_running(&count, "of kernels", |job| job.number(attr::PART_GPU_MS)).into_iter().collect(),
            next_step: "Give each launch more to do: use a larger batch (in Gradio, batch=True), or \
                        torch.compile(model, mode=\"reduce-overhead\"), which fuses kernels and replays them as \
                        a CUDA graph."
                .to_owned(),
            trace_ids: count.greatest(),
            stake: Stake::Detail(function.jobs.iter().map(|job| running_ms(job)).sum()),
        })
    })
}

pub fn copies(workload: &Workload<'_>) -> Vec<Finding> {
    let copy_ms = |job: &StoredJob| job.number(attr::PART_COPY_MS);
    workload.each_function(|function| {
        let share = function.measure(|job| Some(copy_ms(job)? / running_ms(job)))?;
        let moved = function.median_of(attr::COPY_BYTES);
        let moved = moved.map(|bytes| format!("A request copies {}.", size(bytes as u64)));
        (share.median >= COPY_SHARE).then(|| Finding {
            rule: "copies",
            sentence: format!(
                "{} spends {} of its running time copying memory, with no kernel of its own running.",
                function.name,
                percent(share.median)
            ),
            evidence: [of_running(&share, "of copies", copy_ms), moved].into_iter().flatten().collect(),
            next_step: "Move the model to the GPU once, when the app starts, and keep tensors there between \
                        steps. Send inputs from pinned memory with non_blocking=True."
                .to_owned(),
            trace_ids: share.greatest(),
            stake: Stake::Time(share.total_ms()),
        })
    })
}

pub fn dominant_stage(workload: &Workload<'_>) -> Vec<Finding> {
    workload.each_function(|function| slow_conversion(function).or_else(|| slow_stage(function)))
}

/// Gradio's own work on a function's inputs and outputs.
fn slow_conversion(function: &Function<'_>) -> Option<Finding> {
    let advice = [
        ("preprocess", "Gradio is decoding the input. Take it with type=\"filepath\", or limit its size."),
        ("postprocess", "Gradio is encoding the output. Return a file's path, or a smaller result."),
    ];
    advice.into_iter().find_map(|(phase, next_step)| {
        let ms = |job: &StoredJob| {
            job.detail.children.iter().find(|span| is_phase(span) && span.name == phase).map(step_ms)
        };
        dominating(function, &format!("Gradio's {phase} step"), ms, CONVERSION_SHARE, next_step)
    })
}

fn slow_stage(function: &Function<'_>) -> Option<Finding> {
    let longest = function.jobs.iter().filter_map(|job| {
        rival_stages(&job.detail.children).into_iter().max_by(|a, b| step_ms(a).total_cmp(&step_ms(b)))
    });
    let (name, _) = stats::mode(longest.map(|span| span.name.as_str()))?;
    let ms = |job: &StoredJob| {
        let rivals = rival_stages(&job.detail.children);
        rivals.into_iter().filter(|span| span.name == name).map(step_ms).reduce(|a, b| a + b)
    };
    let next_step = "Tune this stage first, since the others hardly count: try a larger batch, half precision \
                     or a smaller model for it, and check the gain with `gpuspan compare`.";
    dominating(function, &format!("The stage {name}"), ms, STAGE_SHARE, next_step)
}

/// The outermost level that has several stages. A lone stage dominates nothing.
fn rival_stages(spans: &[StoredSpan]) -> Vec<&StoredSpan> {
    let stages: Vec<_> = spans.iter().filter(|span| is_stage(span)).collect();
    if let [only] = stages[..] { rival_stages(&only.children) } else { stages }
}

fn dominating(
    function: &Function<'_>,
    subject: &str,
    ms: impl Fn(&StoredJob) -> Option<f64>,
    least: f64,
    next_step: &str,
) -> Option<Finding> {
    let share = function.measure(|job| Some((ms(job)? / running_ms(job)).min(1.0)))?;
    (share.median >= least).then(|| Finding {
        rule: "dominant_stage",
        sentence: format!(
            "{subject} takes {} of the running time of {}.",
            percent(share.median),
            function.name
        ),
        evidence: of_running(&share, "there", ms).into_iter().collect(),
        next_step: next_step.to_owned(),
        trace_ids: share.greatest(),
        stake: Stake::Detail(share.total_ms()),
    })
}
