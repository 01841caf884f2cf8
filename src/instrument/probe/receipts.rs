//! Notices when launches get no records.
//!
//! Once its records have been off, CUPTI 13.0 may take the order to resume them and yet make none. That was
//! seen on an H100 and an H200, after an order from the callback of a small copy.

use std::cell::Cell;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

thread_local! {
    /// The time of the launch that this thread is making, if that is to have a record. 0 is none.
    static UNDER_WAY: Cell<u64> = const { Cell::new(0) };
}

/// The app's side: the last launch that has returned, and so has a record if CUPTI makes any.
#[derive(Default)]
pub struct Owed(AtomicU64);

impl Owed {
    pub fn launching(&self, at: u64) {
        UNDER_WAY.set(at);
    }

    pub fn returned(&self, has_launched: bool) {
        let at = UNDER_WAY.take();
        if has_launched {
            self.0.fetch_max(at, SeqCst);
        }
    }

    pub fn latest(&self) -> u64 {
        self.0.load(SeqCst)
    }
}

/// The worker's side.
#[derive(Default)]
pub struct Receipts {
    /// Launches up to this time are accounted for.
    settled: u64,
    checked: u64,
}

impl Receipts {
    /// The launch of that time has its record, or all until then have been given up.
    pub fn settle(&mut self, launched: u64) {
        self.settled = self.settled.max(launched);
    }

    /// Call it when CUPTI holds no buffer. `owed` and `now` are from before it was flushed. If records are
    /// missing, returns since when.
    pub fn check(&mut self, owed: u64, now: u64) -> Option<u64> {
        let missing_since = (owed > self.settled).then(|| self.settled.max(self.checked).min(owed));
        self.checked = now;
        missing_since
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_launch_that_has_succeeded_is_owed_a_record() {
        let owed = Owed::default();
        owed.launching(100);
        assert_eq!(owed.latest(), 0);
        owed.returned(true);
        owed.launching(200);
        owed.returned(false);
        // A copy, which is not announced.
        owed.returned(true);
        assert_eq!(owed.latest(), 100);
    }

    #[test]
    fn records_are_missing_since_the_last_check_and_are_missed_once() {
        let mut receipts = Receipts::default();
        receipts.settle(100);
        assert_eq!([receipts.check(100, 500), receipts.check(100, 1000)], [None; 2]);
        assert_eq!(receipts.check(1200, 1500), Some(1000));
        receipts.settle(1600);
        assert_eq!(receipts.check(1550, 2000), None);
    }
}
