//! One side of a comparison: its figures, taken from jobs one at a time.

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;

use crate::findings::jobs::{has_kernel_records, is_phase, is_sampled, is_set, is_sound, is_stage, step_ms};
use crate::model::{StoredJob, StoredSpan, attr};

const PHASES: [&str; 5] = ["upload", "queue", "preprocess", "run", "postprocess"];

/// In the order that they are shown.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Step {
    Request,
    /// Its place in a job's life, and its name.
    Phase(usize, String),
    /// After the stages that it is within, as in `asr/decode`.
    Stage(String),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Figure {
    LatencyMs,
    GpuTimeMs,
    PeakMemoryBytes,
    EnergyJ,
}

/// Values are compared only with those of the same step, figure and method.
pub type Key = (Step, Figure, Option<String>);

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
pub struct Counts {
    pub requests: usize,
    /// Those that succeeded and were seen whole. No other is in any figure.
    pub timed: usize,
    pub failed: usize,
    /// Of those that failed.
    pub out_of_memory: usize,
}

#[derive(Default)]
pub struct Tally {
    pub counts: Counts,
    pub values: BTreeMap<Key, Vec<f64>>,
    pub time_methods: BTreeSet<String>,
    pub sampled: usize,
    pub inflated: usize,
    pub audio_seconds: Vec<f64>,
}

/// By span name.
#[derive(Default)]
pub struct Side(pub(super) BTreeMap<String, Tally>);

impl Side {
    pub fn add(&mut self, job: &StoredJob) {
        let tally = self.0.entry(job.name.clone()).or_default();
        tally.counts.requests += 1;
        if matches!(job.text(attr::OUTCOME), Some("error" | "crashed")) {
            tally.counts.failed += 1;
            let is_oom =
                matches!(job.text(attr::ERROR_TYPE), Some("gpu_out_of_memory" | "host_out_of_memory"));
            tally.counts.out_of_memory += usize::from(is_oom);
        }
        if is_sound(job) {
            tally.time(job);
        }
    }

    pub fn requests(&self) -> usize {
        self.0.values().map(|tally| tally.counts.requests).sum()
    }
}

impl Tally {
    fn time(&mut self, job: &StoredJob) {
        self.counts.timed += 1;
        self.sampled += usize::from(is_sampled(job));
        self.inflated += usize::from(is_set(job, attr::INFLATED));
        self.audio_seconds.extend(job.number(attr::AUDIO_SECONDS));
        self.time_methods.extend(job.text(attr::GPU_TIME_METHOD).map(str::to_owned));
        // A batch of one is `kernels`, and so is a job before sampling starts: apart, each would be a biased part.
        let time_method = job
            .text(attr::GPU_TIME_METHOD)
            .map(|method| if has_kernel_records(job) { "kernels" } else { method }.to_owned());
        let memory_method = job.text(attr::MEMORY_METHOD).map(str::to_owned);
        let mut own = BTreeMap::from([((Step::Request, Figure::LatencyMs, None), job.duration_ms)]);
        let figures = [
            (Figure::GpuTimeMs, time_method, attr::GPU_TIME_MS),
            (Figure::PeakMemoryBytes, memory_method, attr::MEMORY_PEAK_BYTES),
            (Figure::EnergyJ, None, attr::ENERGY_J),
        ];
        for (figure, method, key) in figures {
            own.extend(job.number(key).map(|value| ((Step::Request, figure, method), value)));
        }
        for span in job.detail.children.iter().filter(|span| is_phase(span)) {
            let place = PHASES.iter().position(|name| *name == span.name).unwrap_or(PHASES.len());
            own.insert((Step::Phase(place, span.name.clone()), Figure::LatencyMs, None), step_ms(span));
        }
        add_stages(&job.detail.children, "", &mut own);
        own.into_iter().for_each(|(key, value)| self.values.entry(key).or_default().push(value));
    }
}

/// A stage that several threads of a job entered has several spans, and counts once.
fn add_stages(spans: &[StoredSpan], outer: &str, own: &mut BTreeMap<Key, f64>) {
    for span in spans.iter().filter(|span| is_stage(span)) {
        let path = format!("{outer}{}", span.name);
        *own.entry((Step::Stage(path.clone()), Figure::LatencyMs, None)).or_default() += step_ms(span);
        let timed = [("kernels", attr::KERNEL_TIME_MS), ("events", attr::GPU_EVENTS_MS)]
            .into_iter()
            .find_map(|(method, key)| Some((method, span.attributes.get(key)?.as_f64()?)));
        if let Some((method, ms)) = timed {
            *own.entry((Step::Stage(path.clone()), Figure::GpuTimeMs, Some(method.to_owned())))
                .or_default() += ms;
        }
        add_stages(&span.children, &(path + "/"), own);
    }
}
