//! Estimates by how much each way of watching slows the app, from what its recent works launched.

use super::audit::Finding;

/// What a record adds to a kernel or copy on the device: 0.9 µs in a graph, and up to 2 µs outside.
const RECORD_NS: f64 = 1500.0;
/// The figures fade by half over this much work.
const HALF_LIFE_NS: f64 = 2e9;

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
    /// What it adds to a launch from PyTorch, on the host. docs/measurements.md has the figures.
    fn launch_nanos(self) -> f64 {
        match self {
            Self::Tracing => 4000.0,
            Self::Lingering => 1700.0,
            Self::Called => 1000.0,
            Self::Tapped => 300.0,
        }
    }
}

#[derive(Default)]
pub struct Costs {
    /// While the device is busy, a slower host delays nothing, and the other way round.
    launches_while_idle: f64,
    operations_while_busy: f64,
    nanos: f64,
    last_ended: u64,
}

impl Costs {
    pub fn hear(&mut self, Finding { began, ended, launches, operations, busy, .. }: Finding) {
        // Works that overlap share the host's time.
        let nanos = ended.saturating_sub(began.max(self.last_ended)) as f64;
        self.last_ended = self.last_ended.max(ended);
        let kept = 0.5_f64.powf(nanos / HALF_LIFE_NS);
        let busy_share = (busy as f64 / ended.saturating_sub(began).max(1) as f64).min(1.0);
        self.launches_while_idle = self.launches_while_idle * kept + launches as f64 * (1.0 - busy_share);
        self.operations_while_busy = self.operations_while_busy * kept + operations as f64 * busy_share;
        self.nanos = self.nanos * kept + nanos;
    }

    /// As a share of the works' time. `None` until one has launched something.
    pub fn of(&self, way: Way) -> Option<f64> {
        let on_device = if way == Way::Tracing { self.operations_while_busy * RECORD_NS } else { 0.0 };
        (self.nanos > 0.0).then(|| (self.launches_while_idle * way.launch_nanos() + on_device) / self.nanos)
    }
}
