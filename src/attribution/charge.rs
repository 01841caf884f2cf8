//! Advances over time, charging what happened on the GPU to the jobs that were running.

use super::Engine;
use super::devices::Running;
use super::share::{Occupancy, time_within};
use crate::model::{Nanos, SpanId, Tag, Window};

/// Waiting for any further job still counts in the total.
const MAX_BLOCKERS: usize = 256;

impl Engine {
    pub(super) fn charge_until(&mut self, until: Nanos) {
        let range = Window::new(self.timeline.swept_until(), until);
        let works = &self.jobs.works;
        // A thread can outlive the job that started it; what it launches then is nobody's.
        let swept = self.timeline.advance(range.end, |tag, launched| {
            works.get(&tag).is_some_and(|work| work.ended.as_ref().is_none_or(|end| launched <= end.at))
        });
        for (&(waiter, blocker), &nanos) in &swept.waits {
            self.charge_wait(waiter, blocker, nanos);
        }

        let windows: Vec<(SpanId, Option<Window>)> =
            self.jobs.open.iter().map(|(id, job)| (*id, self.jobs.view(job).running())).collect();
        let mut running: Vec<_> = self
            .jobs
            .open
            .values_mut()
            .zip(windows)
            .filter_map(|(job, (_, window))| Some((job, window?)))
            .collect();

        let occupancy = Occupancy::new(range, running.iter().map(|(_, window)| *window));
        for (device, untagged) in &swept.untagged {
            let split = occupancy.split(|segment| time_within(untagged, segment) as f64);
            self.background_ns += split.unclaimed;
            for ((job, _), share) in running.iter_mut().zip(split.shares).filter(|(_, share)| *share > 0.0) {
                *job.gpu.shared_ns.entry(*device).or_default() += share;
            }
        }
        let coverage = self.probes.take_coverage(range.end);
        for (place, (job, window)) in running.iter_mut().enumerate() {
            let Some(ran) = window.overlap(range) else { continue };
            job.gpu.most_at_once = job.gpu.most_at_once.max(occupancy.most_at_once(place));
            for (_, stretch) in coverage.iter().filter(|(stretch, _)| stretch.overlap(ran).is_some()) {
                job.gpu.coverage.add(*stretch);
            }
        }

        let mut running: Vec<_> =
            running.into_iter().map(|(job, window)| Running { window, devices: &mut job.devices }).collect();
        self.devices.charge(range.end, &mut running);
    }

    /// Every member of a batch waits in full; the blame for a batch is split.
    fn charge_wait(&mut self, waiter: Tag, blocker: Tag, nanos: f64) {
        let (Some(waiter), Some(blocker)) = (self.jobs.works.get(&waiter), self.jobs.works.get(&blocker))
        else {
            return;
        };
        let share = nanos / blocker.members.len() as f64;
        for victim in &waiter.members {
            for culprit in blocker.members.iter().filter(|culprit| culprit.span != victim.span) {
                self.jobs.open.entry(culprit.span).and_modify(|job| job.gpu.wait_caused_ns += share);
                let Some(job) = self.jobs.open.get_mut(&victim.span) else { continue };
                let blockers = &mut job.gpu.blockers;
                if blockers.len() < MAX_BLOCKERS || blockers.contains_key(&culprit.span) {
                    blockers.entry(culprit.span).or_insert_with(|| (culprit.clone(), 0.0)).1 += share;
                }
            }
        }
    }
}
