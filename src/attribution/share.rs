//! Splits something that belongs to no one job evenly among the jobs running at each instant.

use std::ops::Range;

use crate::model::{Nanos, Window};

/// A stretch of time, cut wherever a job starts or stops running.
pub struct Occupancy {
    cuts: Vec<Nanos>,
    /// Jobs running between each cut and the next.
    counts: Vec<u32>,
    /// The segments that each job covers.
    jobs: Vec<Range<usize>>,
    most: u32,
}

pub struct Split {
    /// In the order in which the jobs were given.
    pub shares: Vec<f64>,
    /// What fell while no job ran.
    pub unclaimed: f64,
}

impl Occupancy {
    pub fn new(range: Window, running: impl Iterator<Item = Window>) -> Self {
        let clipped: Vec<_> = running.map(|window| window.overlap(range)).collect();
        let mut cuts = vec![range.start, range.end];
        cuts.extend(clipped.iter().flatten().flat_map(|window| [window.start, window.end]));
        cuts.sort_unstable();
        cuts.dedup();
        let place = |at| cuts.partition_point(|&cut| cut < at);
        let jobs: Vec<_> =
            clipped.iter().map(|window| window.map_or(0..0, |w| place(w.start)..place(w.end))).collect();
        let mut changes = vec![0_i32; cuts.len()];
        for segments in &jobs {
            changes[segments.start] += 1;
            changes[segments.end] -= 1;
        }
        let mut count = 0_u32;
        let mut counts = Vec::with_capacity(cuts.len());
        for change in &changes[..cuts.len() - 1] {
            count = count.saturating_add_signed(*change);
            counts.push(count);
        }
        let most = counts.iter().copied().max().unwrap_or(0);
        Self { cuts, counts, jobs, most }
    }

    /// `amount` says how much there is to split in a segment.
    pub fn split(&self, mut amount: impl FnMut(Window) -> f64) -> Split {
        let mut unclaimed = 0.0;
        let mut per_job_so_far = vec![0.0];
        for (index, &count) in self.counts.iter().enumerate() {
            let amount = amount(Window::new(self.cuts[index], self.cuts[index + 1]));
            let each = if count == 0 { 0.0 } else { amount / f64::from(count) };
            unclaimed += if count == 0 { amount } else { 0.0 };
            per_job_so_far.push(per_job_so_far[index] + each);
        }
        let shares = self.jobs.iter().map(|job| per_job_so_far[job.end] - per_job_so_far[job.start]);
        Split { shares: shares.collect(), unclaimed }
    }

    /// The most jobs at once while this one ran, itself included; 0 if it did not run.
    pub fn most_at_once(&self, job: usize) -> u32 {
        let counts = &self.counts[self.jobs[job].clone()];
        if counts.len() == self.counts.len() { self.most } else { counts.iter().copied().max().unwrap_or(0) }
    }
}

/// How much of `segment` lies in `windows`, which are sorted by start and do not overlap.
pub fn time_within(windows: &[Window], segment: Window) -> Nanos {
    let first = windows.partition_point(|window| window.end <= segment.start);
    windows[first..].iter().map_while(|window| window.overlap(segment)).map(Window::len).sum()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn overlapping_jobs_split_evenly() {
        let running = [Window::new(0, 30), Window::new(20, 40), Window::new(70, 80)];
        let occupancy = Occupancy::new(Window::new(10, 50), running.into_iter());
        let split = occupancy.split(|segment| segment.len() as f64);
        assert_eq!((split.shares, split.unclaimed), (vec![15.0, 15.0, 0.0], 10.0));
        assert_eq!([0, 1, 2].map(|job| occupancy.most_at_once(job)), [2, 2, 0]);
    }
}
