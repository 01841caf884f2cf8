//! Says when counted launches ran, if each device takes them one at a time in the order of launch.

use std::collections::{BTreeMap, VecDeque};

use crate::notes::{Wait, What};
use crate::tags::owner_of;
use crate::wire::Operation;

/// From a launch to its start on an idle device, and from one kernel to the next on a busy one.
const LATENCY_NS: u64 = 4000;
const GAP_NS: u64 = 1000;
/// A wait may differ from the forecasts by this, and by a tenth, before they count as wrong.
pub const SLACK_NS: u64 = 3_000_000;
/// With this much queued, the device is the limit, and tracing costs nothing.
const MAX_BACKLOG_NS: u64 = 2_000_000_000;

#[derive(Default)]
struct Queue {
    /// With no gaps between kernels, so that no forecast lies past what really follows it.
    free_at: u64,
    free_at_latest: u64,
    unfinished: VecDeque<(What, Operation)>,
}

impl Queue {
    /// Other works' launches may be on other streams, or not have reached the driver yet.
    fn end_of_awaited(&self, Wait { owner, since, .. }: Wait) -> u64 {
        let last = self.unfinished.iter().rfind(|(_, it)| it.launched < since && owner_of(it.tag) == owner);
        last.map_or(0, |(_, operation)| operation.end)
    }
}

#[derive(Default)]
pub struct Queues(BTreeMap<u32, Queue>);

impl Queues {
    pub fn push(&mut self, what: What, tag: u64, detail: u64, launched: u64, nanos: u64) {
        let queue = self.0.entry(what.device).or_default();
        let start = queue.free_at.max(launched + LATENCY_NS);
        queue.free_at = start + nanos;
        queue.free_at_latest = queue.free_at_latest.max(start) + nanos + GAP_NS;
        queue.unfinished.push_back((what, Operation { tag, detail, launched, start, end: start + nanos }));
    }

    /// The device runs a traced kernel until then.
    pub fn start_after(&mut self, device: u32, end: u64) {
        let queue = self.0.entry(device).or_default();
        (queue.free_at, queue.free_at_latest) = (queue.free_at.max(end), queue.free_at_latest.max(end));
    }

    fn free_at_latest(&self) -> u64 {
        self.0.values().map(|queue| queue.free_at_latest).max().unwrap_or(0)
    }

    /// Whether the wait is as long as the forecasts say.
    pub fn explains(&self, wait: Wait) -> bool {
        let Wait { since, at, nanos, is_for_all, .. } = wait;
        let is_near = |longer: u64, shorter: u64| longer <= shorter + shorter / 10 + SLACK_NS;
        // Which device it was for is not known, so the one that is done first counts.
        let due = self.0.values().map(|queue| queue.end_of_awaited(wait)).min().unwrap_or(0);
        is_near(nanos, self.free_at_latest().saturating_sub(since))
            && (!is_for_all || is_near(due.saturating_sub(since), at - since))
    }

    /// The device has done all that was launched before the wait, so forecasts that ran long leave no backlog.
    pub fn catch_up(&mut self, wait: Wait) {
        let Wait { since, at, .. } = wait;
        for queue in self.0.values_mut() {
            let ahead = queue.end_of_awaited(wait).saturating_sub(at);
            queue.free_at = queue.free_at.saturating_sub(ahead).max(queue.free_at.min(at));
            let is_idle = queue
                .unfinished
                .back()
                .is_none_or(|(_, last)| last.launched < since && owner_of(last.tag) == wait.owner);
            if is_idle {
                queue.free_at_latest = queue.free_at_latest.min(at);
            }
        }
    }

    pub fn is_backed_up(&self, now: u64) -> bool {
        self.free_at_latest() > now + MAX_BACKLOG_NS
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
    fn a_wait_must_be_as_long_as_what_was_launched_before_it() {
        let (mut queues, kernel) = (Queues::default(), What { device: 0, name: Some(0) });
        queues.push(kernel, 256, 0, 0, 50 * MS);
        queues.push(kernel, 512, 0, 2 * MS, 10 * MS);
        let explains = |ms, is_for_all| {
            queues.explains(Wait { owner: 256, since: MS, at: (1 + ms) * MS, nanos: ms * MS, is_for_all })
        };
        assert_eq!([35, 45, 65, 75].map(|ms| explains(ms, true)), [false, true, true, false]);
        assert!(explains(5, false));
    }

    #[test]
    fn a_backlog_of_tiny_kernels_may_run_with_gaps_or_without() {
        let mut queues = Queues::default();
        (0..20_000).for_each(|_| queues.push(What { device: 0, name: Some(0) }, 256, 0, 0, 1000));
        let wait = |ms| Wait { owner: 256, since: 1, at: ms * MS, nanos: ms * MS, is_for_all: true };
        assert_eq!([10, 20, 40, 50].map(|ms| queues.explains(wait(ms))), [false, true, true, false]);
    }

    #[test]
    fn a_traced_kernel_in_flight_explains_a_wait_and_a_finished_wait_clears_the_backlog() {
        let (mut queues, kernel) = (Queues::default(), What { device: 0, name: Some(0) });
        queues.start_after(0, 100 * MS);
        queues.push(kernel, 256, 0, MS, 10 * MS);
        let wait = Wait { owner: 256, since: 2 * MS, at: 105 * MS, nanos: 103 * MS, is_for_all: true };
        assert!(queues.explains(wait));
        queues.catch_up(wait);
        queues.push(kernel, 512, 0, 106 * MS, MS);
        let mut starts = Vec::new();
        queues.take_finished(200 * MS, |_, it| starts.push(it.start / MS));
        assert_eq!(starts, [100, 106]);
    }

    #[test]
    fn a_short_kernel_waits_behind_a_long_one_on_its_own_device_only() {
        let mut queues = Queues::default();
        let on = |device| What { device, name: Some(0) };
        queues.push(on(0), 256, 0, 0, 50 * MS);
        queues.push(on(0), 512, 0, MS, MS);
        queues.push(on(1), 768, 0, 2 * MS, MS);

        let mut ran = Vec::new();
        let mut take =
            |now| queues.take_finished(now, |_, it| ran.push((it.tag, it.start / MS, it.end / MS)));
        assert_eq!([take(10 * MS), take(51 * MS), take(60 * MS)], [Some(0), Some(MS), None]);
        assert_eq!(ran, [(768, 2, 3), (256, 0, 50), (512, 50, 51)]);
    }
}
