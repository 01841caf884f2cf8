//! Estimates by how much each way of watching slows the app, from what its recent works launched.
//!
//! Hosts differ in speed by half and more, so the unit is the time of a launch, as timed in this app.
//! docs/measurements.md has the profiles that the multiples of it come from.

use std::collections::VecDeque;

use super::audit::Finding;

/// What a record adds to a kernel or copy on the device: 0.9 µs in a graph, and up to 2 µs outside.
const RECORD_NS: f64 = 1500.0;
/// The figures fade by half over this much work.
const HALF_LIFE_NS: f64 = 2e9;
/// Until launches have been timed, which those that pass no wrapper never are.
const USUAL_LAUNCH_NS: f64 = 5500.0;
/// A launch that took longer has waited for the device, or loaded its kernel.
const LONGEST_LAUNCH_NS: u64 = 50_000;
const TIMINGS: std::ops::RangeInclusive<usize> = 8..=64;
/// In launches: following the tensors of one, and the hook's work each time that a thread takes up a job.
const TENSORS: f64 = 0.04;
const HOOK: f64 = 12.0;

/// From the dearest to the cheapest.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Way {
    Tracing,
    /// Counting, while CUPTI has traced and not been finalized since.
    Lingering,
    /// Counting in CUPTI's callbacks.
    Called,
    /// Counting in the probe's own wrappers.
    Tapped,
}

impl Way {
    /// What it adds to a launch on the host, as a share of that.
    fn surcharge(self) -> f64 {
        match self {
            Self::Tracing => 0.7,
            Self::Lingering => 0.33,
            Self::Called => 0.2,
            Self::Tapped => 0.07,
        }
    }
}

#[derive(Default)]
pub struct Costs {
    /// While the device is busy, a slower host delays nothing, and the other way round.
    launches_while_idle: f64,
    operations_while_busy: f64,
    bindings: f64,
    nanos: f64,
    last_ended: u64,
    /// Of the last launches that were timed, less their surcharge.
    timings: VecDeque<f64>,
}

impl Costs {
    pub fn hear(&mut self, Finding { began, ended, bindings, launches, operations, busy, .. }: Finding) {
        // Works that overlap share the host's time.
        let nanos = ended.saturating_sub(began.max(self.last_ended)) as f64;
        self.last_ended = self.last_ended.max(ended);
        let kept = 0.5_f64.powf(nanos / HALF_LIFE_NS);
        let busy_share = (busy as f64 / ended.saturating_sub(began).max(1) as f64).min(1.0);
        self.launches_while_idle = self.launches_while_idle * kept + launches as f64 * (1.0 - busy_share);
        self.operations_while_busy = self.operations_while_busy * kept + operations as f64 * busy_share;
        self.bindings = self.bindings * kept + bindings as f64;
        self.nanos = self.nanos * kept + nanos;
    }

    /// A launch that was watched in this way took so long.
    pub fn timed(&mut self, way: Way, nanos: u64) {
        if nanos <= LONGEST_LAUNCH_NS {
            self.timings.truncate(TIMINGS.end() - 1);
            self.timings.push_front(nanos as f64 / (1.0 + way.surcharge()));
        }
    }

    fn launch_nanos(&self) -> f64 {
        let mut timings = Vec::from(self.timings.clone());
        timings.sort_unstable_by(f64::total_cmp);
        if TIMINGS.contains(&timings.len()) { timings[timings.len() / 2] } else { USUAL_LAUNCH_NS }
    }

    /// Of watching launches, as a share of the works' time. `None` until one has launched something.
    pub fn of(&self, way: Way) -> Option<f64> {
        let on_device = if way == Way::Tracing { self.operations_while_busy * RECORD_NS } else { 0.0 };
        let on_host = self.launches_while_idle * way.surcharge() * self.launch_nanos();
        (self.nanos > 0.0).then(|| (on_host + on_device) / self.nanos)
    }

    /// With what no way can do without.
    pub fn in_all(&self, way: Way) -> Option<f64> {
        let launches = self.launches_while_idle * TENSORS + self.bindings * HOOK;
        self.of(way).map(|cost| cost + launches * self.launch_nanos() / self.nanos)
    }
}
