//! Times the app's waits for the device, which are the only check on forecasts while nothing is traced.

use std::cell::Cell;

use super::queues::SLACK_NS;
use crate::notes::Wait;
use crate::os;

/// Reading a thread's delay takes microseconds, so it is not read for every wait.
const REREAD_NS: u64 = 100_000_000;

thread_local! {
    static SINCE: Cell<Option<u64>> = const { Cell::new(None) };
    /// When this thread's delay was last read, and what it was.
    static DELAY: Cell<(u64, u64)> = const { Cell::new((0, 0)) };
}

/// How long this thread has been kept off a CPU in all. 0 where the kernel does not say.
fn delay() -> u64 {
    let text = std::fs::read_to_string("/proc/thread-self/schedstat").unwrap_or_default();
    text.split(' ').nth(1).and_then(|nanos| nanos.parse().ok()).unwrap_or(0)
}

pub fn begin(is_counting: bool) {
    let now = is_counting.then(os::now);
    SINCE.set(now);
    if let Some(now) = now.filter(|now| *now > DELAY.get().0 + REREAD_NS) {
        DELAY.set((now, delay()));
    }
}

/// The wait, if it says anything of the forecasts. A copy is allowed a nanosecond a byte.
pub fn end(owner: u64, bytes: u64, is_for_all: bool) -> Option<Wait> {
    let (since, at) = (SINCE.take()?, os::now());
    let mut nanos = (at - since).saturating_sub(bytes);
    if nanos > SLACK_NS {
        nanos = nanos.saturating_sub(delay().saturating_sub(DELAY.get().1));
    }
    (is_for_all || nanos > SLACK_NS).then_some(Wait { owner, since, at, nanos, is_for_all })
}
