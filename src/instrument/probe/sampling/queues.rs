//! Says when counted launches ran, if each device takes them one at a time in the order of launch.

use std::collections::{BTreeMap, VecDeque};

use super::forecasts::What;
use crate::wire::Operation;

/// From a launch to its start on an idle device, and from one kernel to the next on a busy one.
const LATENCY_NS: u64 = 4000;
const GAP_NS: u64 = 1000;
/// A wait may outlast the forecasts by this, and by a tenth, before they count as wrong.
pub const SLACK_NS: u64 = 3_000_000;
/// With this much queued, the device is the limit, and tracing costs nothing.
const MAX_BACKLOG_NS: u64 = 2_000_000_000;

#[derive(Default)]
struct Queue {
    free_at: u64,
    unfinished: VecDeque<(What, Operation)>,
}

#[derive(Default)]
pub struct Queues(BTreeMap<u32, Queue>);

impl Queues {
    pub fn push(&mut self, what: What, tag: u64, detail: u64, launched: u64, nanos: u64) {
        let queue = self.0.entry(what.device).or_default();
        let start = queue.free_at.max(launched + LATENCY_NS);
        queue.free_at = start + nanos + GAP_NS;
        queue.unfinished.push_back((what, Operation { tag, detail, launched, start, end: start + nanos }));
    }

    fn free_at(&self) -> u64 {
        self.0.values().map(|queue| queue.free_at).max().unwrap_or(0)
    }

    /// Whether the forecasts account for a thread's wait for the device.
    pub fn explains(&self, since: u64, nanos: u64) -> bool {
        let expected = self.free_at().saturating_sub(since);
        nanos <= expected + expected / 10 + SLACK_NS
    }

    pub fn is_backed_up(&self, now: u64) -> bool {
        self.free_at() > now + MAX_BACKLOG_NS
    }

    /// Emits what has finished by `now`. Returns the earliest launch of what has not.
    pub fn take_finished(&mut self, now: u64, mut emit: impl FnMut(What, Operation)) -> Option<u64> {
        let oldest = self.0.values_mut().filter_map(|queue| {
            let finished = queue.unfinished.partition_point(|(_, operation)| operation.end <= now);
            queue.unfinished.drain(..finished).for_each(|(what, operation)| emit(what, operation));
            queue.unfinished.front().map(|(_, operation)| operation.launched)
        });
        oldest.min()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MS: u64 = 1_000_000;

    #[test]
    fn a_short_kernel_waits_behind_a_long_one_on_its_own_device_only() {
        let mut queues = Queues::default();
        let on = |device| What { device, name: Some(0) };
        queues.push(on(0), 256, 0, 0, 50 * MS);
        queues.push(on(0), 512, 0, MS, MS);
        queues.push(on(1), 768, 0, 2 * MS, MS);
        assert!(queues.explains(2 * MS, 53 * MS) && !queues.explains(2 * MS, 63 * MS));

        let mut ran = Vec::new();
        let mut take =
            |now| queues.take_finished(now, |_, it| ran.push((it.tag, it.start / MS, it.end / MS)));
        assert_eq!([take(10 * MS), take(51 * MS), take(60 * MS)], [Some(0), Some(MS), None]);
        assert_eq!(ran, [(768, 2, 3), (256, 0, 50), (512, 50, 51)]);
    }
}
