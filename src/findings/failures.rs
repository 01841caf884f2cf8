//! Incidents, gathered by cause. One is enough: a failure needs no median.

use std::collections::BTreeMap;

use serde_json::Value;

use super::jobs::Workload;
use super::{Finding, Stake, examples};
use crate::model::{TraceId, attr, counted};

const GPU_OOM: &str = "gpu_out_of_memory";

/// For each `gpu.oom.cause`: the rule, the reason and the next step. The last stands for any other.
const CAUSES: [(&str, &str, &str); 7] = [
    (
        "oom_own_demand",
        "because one request needed more than the card has",
        "Limit the input's size, split it into pieces, or use a smaller batch or half precision.",
    ),
    (
        "oom_concurrent_requests",
        "because other requests held it at that moment",
        "Set concurrency_limit=1 on the functions that take much memory, with one concurrency_id for all of them.",
    ),
    (
        "oom_retained_memory",
        "because finished requests still held it",
        "Free what the culprit leaves in a global, a cache or gr.State. Gradio also keeps a failed request's \
         tensors: catch the exception, and raise a new one after the except block.",
    ),
    (
        "oom_other_process",
        "because another process held it",
        "Stop that process, or give the app another card with CUDA_VISIBLE_DEVICES.",
    ),
    (
        "oom_fragmentation",
        "because PyTorch's cache was in pieces too small",
        "Set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True.",
    ),
    (
        "oom_memory_limit",
        "at the process's own limit, with room left on the card",
        "Raise the fraction given to torch.cuda.set_per_process_memory_fraction, or use smaller inputs.",
    ),
    (
        "oom_unknown",
        "for a reason that could not be told",
        "Start the app with `gpuspan run`, which follows each request's memory. `gpuspan incidents` lists what \
         is known.",
    ),
];

pub fn out_of_memory(workload: &Workload<'_>) -> Vec<Finding> {
    let cause = |row: &Value| {
        let cause = row["attributes"][attr::OOM_CAUSE].as_str();
        let known = CAUSES.iter().find(|(rule, ..)| rule.strip_prefix("oom_") == cause);
        (kind(row) == Some(GPU_OOM)).then(|| *known.unwrap_or(&CAUSES[CAUSES.len() - 1]))
    };
    let finding = |((rule, reason, next_step), rows): (_, Vec<_>)| {
        gathered(rule, format!("The GPU ran out of memory {} {reason}.", times(&rows)), next_step, &rows)
    };
    grouped(workload, cause).map(finding).collect()
}

pub fn other_incidents(workload: &Workload<'_>) -> Vec<Finding> {
    let wording = |row: &Value| match kind(row) {
        Some(GPU_OOM) => None,
        Some("host_out_of_memory") => Some((
            "host_out_of_memory",
            "The machine ran out of RAM",
            "Raise the container's memory limit, lower concurrency_limit, or read large inputs in pieces.",
        )),
        Some("gpu_fault") => Some((
            "gpu_fault",
            "The GPU faulted",
            "Run the failing input with CUDA_LAUNCH_BLOCKING=1 to find the kernel.",
        )),
        _ => Some((
            "app_crash",
            "The app died",
            "Read its last output. `gpuspan run --restart` brings it back meanwhile.",
        )),
    };
    let finding = |((rule, what, next_step), rows): (_, Vec<_>)| {
        gathered(rule, format!("{what} {}.", times(&rows)), next_step, &rows)
    };
    grouped(workload, wording).map(finding).collect()
}

fn kind(row: &Value) -> Option<&str> {
    row["attributes"][attr::ERROR_TYPE].as_str()
}

fn grouped<'a, K: Ord>(
    workload: &Workload<'a>,
    key: impl Fn(&Value) -> Option<K>,
) -> impl Iterator<Item = (K, Vec<&'a Value>)> {
    let mut groups = BTreeMap::<K, Vec<_>>::new();
    for (key, row) in workload.evidence.incidents.iter().filter_map(|row| Some((key(row)?, row))) {
        groups.entry(key).or_default().push(row);
    }
    groups.into_iter()
}

fn times(rows: &[&Value]) -> String {
    let count = if rows.len() == 1 { "once".to_owned() } else { format!("{} times", rows.len()) };
    let is_suspicion = |row: &&Value| row["attributes"][attr::INCIDENT_CONFIDENCE] == "suspected";
    match rows.iter().copied().filter(is_suspicion).count() {
        0 => count,
        suspected => format!("{count} ({suspected} only suspected)"),
    }
}

fn gathered(rule: &'static str, sentence: String, next_step: &str, rows: &[&Value]) -> Finding {
    let (handled, unhandled): (Vec<&Value>, Vec<&Value>) =
        rows.iter().partition(|row| row["attributes"][attr::INCIDENT_HANDLED] == true);
    let victims: u64 =
        unhandled.iter().filter_map(|row| row["attributes"][attr::INCIDENT_VICTIMS].as_u64()).sum();
    let evidence = [
        (victims > 0).then(|| format!("It hit {}.", counted(victims as usize, "request"))),
        (!handled.is_empty()).then(|| format!("The app caught {} of them and went on.", handled.len())),
        rows[0]["attributes"][attr::INCIDENT_EXPLANATION].as_str().map(|text| format!("The latest: {text}")),
    ];
    let victims_of = rows.iter().filter_map(|row| row["victims"].as_array()).flatten();
    let traces =
        victims_of.filter_map(|victim| TraceId::try_from(victim["trace_id"].as_str()?.to_owned()).ok());
    Finding {
        rule,
        sentence,
        evidence: evidence.into_iter().flatten().collect(),
        next_step: next_step.to_owned(),
        trace_ids: examples(traces),
        stake: Stake::Failure(victims as f64),
    }
}
