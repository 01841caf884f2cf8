//! Rations reports of failed allocations. Each lists every holder, and an app that retries in a
//! loop would fill the queue with them, at the cost of its memory and of the hook's messages.

use std::cell::Cell;
use std::sync::atomic::{AtomicUsize, Ordering};

/// For one work on one thread, from each source. Further ones tell nothing new.
const MAX_PER_SECOND: u32 = 8;
/// Up to 32 MiB.
const MAX_QUEUED: usize = 256;
const SECOND: u64 = 1_000_000_000;

#[derive(Clone, Copy)]
struct Ration {
    owner: u64,
    since: u64,
    /// From the driver, and from PyTorch's observer.
    used: [u32; 2],
}

thread_local! {
    static RATION: Cell<Ration> = const { Cell::new(Ration { owner: 0, since: 0, used: [0; 2] }) };
}

pub fn is_news(owner: u64, is_observed: bool, now: u64) -> bool {
    let mut ration = RATION.get();
    if ration.owner != owner || now >= ration.since + SECOND {
        ration = Ration { owner, since: now, used: [0; 2] };
    }
    let used = &mut ration.used[usize::from(is_observed)];
    *used = used.saturating_add(1);
    let is_news = *used <= MAX_PER_SECOND;
    RATION.set(ration);
    is_news
}

/// A place in the worker's queue, given back when it is dropped.
pub struct Place(&'static AtomicUsize);

impl Place {
    pub fn take(queued: &'static AtomicUsize) -> Option<Self> {
        let (before, place) = (queued.fetch_add(1, Ordering::Relaxed), Self(queued));
        (before < MAX_QUEUED).then_some(place)
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Ordering::Relaxed);
    }
}
