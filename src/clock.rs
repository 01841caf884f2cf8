//! The sidecar's clock: the same one that the probe and the hook read.

use rustix::time::{ClockId, clock_gettime};

use crate::model::{Event, Fact, Nanos, SECOND};

fn read(clock: ClockId) -> u64 {
    let time = clock_gettime(clock);
    time.tv_sec as u64 * SECOND + time.tv_nsec as u64
}

pub fn now() -> Nanos {
    read(ClockId::Monotonic)
}

/// Pairs the monotonic clock with the wall clock.
pub fn anchor() -> Event {
    Event { at: now(), fact: Fact::Clock { unix_ns: read(ClockId::Realtime) } }
}
