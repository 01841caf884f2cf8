//! Time is `CLOCK_MONOTONIC` everywhere; it becomes wall time only on export.

use serde::{Deserialize, Serialize};

/// An instant on the monotonic clock, or a length of time.
pub type Nanos = u64;

pub const MILLISECOND: Nanos = 1_000_000;
pub const SECOND: Nanos = 1_000 * MILLISECOND;
/// The end of something that is still going on.
pub const ONGOING: Nanos = Nanos::MAX;

/// Milliseconds, to the nanosecond.
pub fn millis(nanos: f64) -> f64 {
    nanos.round() / MILLISECOND as f64
}

/// A half-open stretch of time.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Window {
    pub start: Nanos,
    pub end: Nanos,
}

impl Window {
    /// An `end` before `start` gives an empty window at `start`.
    pub fn new(start: Nanos, end: Nanos) -> Self {
        Self { start, end: end.max(start) }
    }

    pub fn len(self) -> Nanos {
        self.end.saturating_sub(self.start)
    }

    /// The time that both cover, if any.
    pub fn overlap(self, other: Self) -> Option<Self> {
        let (start, end) = (self.start.max(other.start), self.end.min(other.end));
        (start < end).then_some(Self { start, end })
    }

    /// The smallest window that covers both.
    pub fn hull(self, other: Self) -> Self {
        Self::new(self.start.min(other.start), self.end.max(other.end))
    }

    pub fn earlier_by(self, shift: Nanos) -> Self {
        Self::new(self.start.saturating_sub(shift), self.end.saturating_sub(shift))
    }
}
