//! The sidecar's clock: the same one that the probe and the hook read.

use std::time::SystemTime;

use rustix::time::{ClockId, clock_gettime};

use crate::model::{Event, Fact, Nanos, SECOND};

pub fn now() -> Nanos {
    let time = clock_gettime(ClockId::Monotonic);
    time.tv_sec as u64 * SECOND + time.tv_nsec as u64
}

/// Pairs the monotonic clock with the wall clock, which is read through the C library, as the app reads it.
pub fn anchor() -> Event {
    let unix_ns = SystemTime::UNIX_EPOCH.elapsed().map_or(0, |since| since.as_nanos() as u64);
    Event { at: now(), fact: Fact::Clock { unix_ns } }
}
