//! Decides when kernels are only counted, and how far to go to make counting cheap.

use std::collections::VecDeque;

use super::audit::Finding;
use super::cost::{Costs, Way};
use crate::wire::LEAST_JUDGED_NS;

/// Forecasts are used only while their error is known to be within this.
const MAX_ERROR: f64 = 0.05;
/// A work that was further off counts as this far, so that it is outweighed in time.
const WORST_COUNTED: f64 = 0.1;
/// The errors that are remembered: of this many works, or of more while they have few launches.
const ERRORS: std::ops::RangeInclusive<usize> = 12..=256;
const ERRORS_LAUNCHES: u64 = 200_000;
/// The works in a row that must have had a good forecast, and their kernels: a few large ones, or more.
const STREAKS: [Tally; 2] = [Tally { works: 3, operations: 10_000 }, Tally { works: 10, operations: 3000 }];
/// How long counting lasts before forecasts are checked again: a hundred streaks.
const TERM: Tally = Tally { works: 300, operations: 1_000_000 };
/// CUPTI leaks 0.6 MiB of the GPU's memory each time it is finalized. So that these last, each
/// waits for half as many counted works again as the last.
const MAX_FINALIZATIONS: u32 = 32;

#[derive(Clone, Copy, Default)]
struct Tally {
    works: u64,
    operations: u64,
}

impl Tally {
    fn has_reached(self, goal: Self) -> bool {
        self.works >= goal.works && self.operations >= goal.operations
    }
}

#[derive(Default)]
pub struct Policy {
    /// The share of the works' time that watching launches may take.
    allowance: f64,
    pub costs: Costs,
    /// With each work's kernels, the oldest first.
    errors: VecDeque<(f64, u64)>,
    is_counting: bool,
    /// While tracing, the streak. While counting, all since it began.
    tally: Tally,
    finalizations: u32,
}

impl Policy {
    /// Half of the budget is left for the hook and for following memory, which cannot be done without.
    pub fn new(budget: f64) -> Self {
        Self { allowance: budget / 2.0, ..Self::default() }
    }

    pub fn hear(&mut self, finding: Finding) {
        let Finding { operations, busy, error, .. } = finding;
        if operations == 0 {
            return;
        }
        self.costs.hear(finding);
        self.tally = Tally { works: self.tally.works + 1, operations: self.tally.operations + operations };
        if self.is_counting {
            return;
        }
        if error.is_none_or(|error| error.abs() > MAX_ERROR) {
            self.tally = Tally::default();
        }
        // A work that is too short to miss by much says nothing of the others.
        let error = error.filter(|_| busy >= LEAST_JUDGED_NS);
        self.errors.extend(error.map(|error| (error.abs().min(WORST_COUNTED), operations)));
        while self.errors.len() > *ERRORS.end()
            || self.errors.len() > *ERRORS.start()
                && self.errors.iter().map(|(_, operations)| operations).sum::<u64>() > ERRORS_LAUNCHES
        {
            self.errors.pop_front();
        }
    }

    /// The error that 95% of forecasts are within, judging by the traced works. A few prove less than many.
    pub fn error_bound(&self) -> Option<f64> {
        let count = self.errors.len() as f64;
        let squares: f64 = self.errors.iter().map(|(error, _)| error * error).sum();
        (count > 0.0).then(|| (2.0 + 6.0 / count) * (squares / count).sqrt())
    }

    pub fn set_counting(&mut self, is_counting: bool) {
        if std::mem::replace(&mut self.is_counting, is_counting) != is_counting {
            self.tally = Tally::default();
        }
    }

    pub fn is_too_dear(&self, way: Way) -> bool {
        self.costs.of(way).is_some_and(|cost| cost > self.allowance)
    }

    pub fn wants_counting(&self) -> bool {
        STREAKS.into_iter().any(|streak| self.tally.has_reached(streak))
            && self.error_bound().is_some_and(|bound| bound <= MAX_ERROR)
            && self.is_too_dear(Way::Tracing)
    }

    pub fn wants_tracing(&self) -> bool {
        let term = Tally { works: TERM.works.max(20 * self.works_before_finalizing()), ..TERM };
        self.tally.has_reached(term)
            || self.costs.of(Way::Tracing).is_some_and(|cost| cost < self.allowance / 2.0)
    }

    fn works_before_finalizing(&self) -> u64 {
        1.5_f64.powi(self.finalizations as i32) as u64 - 1
    }

    pub fn wants_finalizing(&self) -> bool {
        self.finalizations < MAX_FINALIZATIONS
            && self.tally.works >= self.works_before_finalizing()
            && self.is_too_dear(Way::Lingering)
    }

    pub fn finalized(&mut self) {
        self.finalizations += 1;
    }
}
