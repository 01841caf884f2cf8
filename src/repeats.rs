//! Warnings of what a client can repeat without end.

use std::fmt::Arguments;
use std::sync::atomic::{AtomicU64, Ordering};

/// Counts every time, and warns ever more rarely.
pub struct Repeats(AtomicU64);

impl Repeats {
    pub const fn new() -> Self {
        Self(AtomicU64::new(0))
    }

    pub fn warn(&self, problem: Arguments<'_>) {
        let count = self.0.fetch_add(1, Ordering::Relaxed) + 1;
        if count.is_power_of_two() {
            tracing::warn!("{problem} ({count} so far)");
        }
    }
}
