//! Rules about waiting for others: in the queue, on the GPU, or for another process.

use super::jobs::{Function, Workload, busy_share, running_ms, short_name};
use super::time::of_running;
use super::{Finding, Stake, examples, percent, stats};
use crate::model::{StoredJob, attr, duration};

const QUEUE_SHARE: f64 = 0.5;
/// Gradio looks at its queue only every 50 ms.
const MIN_QUEUE_MS: f64 = 250.0;
/// Above this, running more at once would only move the wait to the GPU.
const NO_ROOM: f64 = 0.7;
const BLOCKED_SHARE: f64 = 0.3;
const NEIGHBOUR_UTILIZATION: f64 = 0.2;

pub fn queueing(workload: &Workload<'_>) -> Vec<Finding> {
    workload.each_function(|function| {
        let queued = function.measure(|job| job.number(attr::QUEUE_MS))?;
        let share = queued.median_of(|job| Some(job.number(attr::QUEUE_MS)? / job.duration_ms))?;
        if share < QUEUE_SHARE || queued.median < MIN_QUEUE_MS {
            return None;
        }
        let figures = format!(
            "Median of {} requests: {} queued, of {} in all. The longest wait was {}.",
            queued.each.len(),
            duration(queued.median),
            duration(queued.median_of(|job| Some(job.duration_ms))?),
            duration(queued.each[0].0),
        );
        let busy = function.measure(busy_share).map(|busy| busy.median);
        let next_step = match busy {
            Some(NO_ROOM..) => {
                "The GPU has little time to spare, so a higher concurrency_limit would not help. Make each \
                 request cheaper (batch=True, half precision), or add a GPU."
            }
            _ => "Raise the function's concurrency_limit as far as the card's memory allows, or use batch=True.",
        };
        let busy = busy.map(|busy| format!("The GPU is busy {} of the time while it runs.", percent(busy)));
        let evidence = [Some(figures), main_blocker(function, attr::QUEUE_BLOCKER_NAME), busy];
        Some(Finding {
            rule: "queueing",
            sentence: format!("{} spends {} of its time in Gradio's queue.", function.name, percent(share)),
            evidence: evidence.into_iter().flatten().collect(),
            next_step: next_step.to_owned(),
            trace_ids: queued.greatest(),
            stake: Stake::Time(queued.each.iter().map(|(ms, _)| ms).sum()),
        })
    })
}

pub fn contention(workload: &Workload<'_>) -> Vec<Finding> {
    let blocked_ms = |job: &StoredJob| job.number(attr::PART_BLOCKED_MS);
    workload.each_function(|function| {
        let share = function.measure(|job| Some(blocked_ms(job)? / running_ms(job)))?;
        let evidence =
            [of_running(&share, "blocked", blocked_ms), main_blocker(function, attr::BLOCKER_NAME)];
        (share.median >= BLOCKED_SHARE).then(|| Finding {
            rule: "contention",
            sentence: format!(
                "{} spends {} of its running time behind other requests' kernels.",
                function.name,
                percent(share.median)
            ),
            evidence: evidence.into_iter().flatten().collect(),
            next_step:
                "They take turns on the GPU anyway. Lower the concurrency_limit of the function that is \
                        in the way, serve its requests together with batch=True, or give it another GPU."
                    .to_owned(),
            trace_ids: share.greatest(),
            stake: Stake::Time(share.total_ms()),
        })
    })
}

pub fn neighbour(workload: &Workload<'_>) -> Vec<Finding> {
    let taken = |job: &StoredJob| job.number(attr::NEIGHBOUR_UTILIZATION);
    let is_shared = |job: &&StoredJob| taken(job).is_some_and(|share| share >= NEIGHBOUR_UTILIZATION);
    let (shared, all): (Vec<_>, _) = (workload.jobs().filter(is_shared).collect(), workload.jobs().count());
    let finding = || {
        let named = |job: &&StoredJob| {
            Some((job.number(attr::NEIGHBOUR_PID)? as u32, job.text(attr::NEIGHBOUR_NAME).map(str::to_owned)))
        };
        let ((pid, name), _) = stats::mode(shared.iter().filter_map(named))?;
        let share = stats::median(shared.iter().filter_map(|job| taken(job)))?;
        Some(Finding {
            rule: "busy_neighbour",
            sentence: format!(
                "Another process, {}, takes turns on the GPU with the app.",
                super::memory::process_name(pid, name.as_deref())
            ),
            evidence: vec![format!(
                "During {} of {all} requests a neighbour used about {} of the GPU. Their GPU times include its turns.",
                shared.len(),
                percent(share)
            )],
            next_step: "Stop it, or give it another card with CUDA_VISIBLE_DEVICES.".to_owned(),
            trace_ids: examples(shared.iter().map(|job| job.trace_id)),
            stake: Stake::Time(shared.iter().map(|job| share * running_ms(job)).sum()),
        })
    };
    (workload.has_enough_jobs() && 2 * shared.len() >= all).then(finding).flatten().into_iter().collect()
}

fn main_blocker(function: &Function<'_>, key: &str) -> Option<String> {
    let (name, count) = stats::mode(function.jobs.iter().filter_map(|job| job.text(key)))?;
    Some(format!("{count} of them waited longest for a request to {}.", short_name(name)))
}
