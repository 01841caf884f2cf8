//! Carries events from their sources to the pipeline, through two bounded queues.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::time::Duration;

use crate::clock;
use crate::model::{Event, Fact};

const MAX_SMALL_EVENTS: usize = 65_536;
/// One of these can hold 4,096 kernels.
const MAX_PROBE_EVENTS: usize = 256;

/// A channel does not tell its length. Each event is counted before it is sent, so none goes below 0.
#[derive(Default)]
struct Counts {
    small: AtomicU64,
    probe: AtomicU64,
    lost: AtomicU64,
}

#[derive(Clone)]
pub struct Bus {
    small: SyncSender<Event>,
    probe: SyncSender<Event>,
    counts: Arc<Counts>,
}

pub struct Inbox {
    small: Receiver<Event>,
    probe: Receiver<Event>,
    counts: Arc<Counts>,
    /// Keeps the queues connected, so that waiting on them always takes its time.
    _bus: Bus,
}

pub fn channel() -> (Bus, Inbox) {
    let (small, small_queue) = mpsc::sync_channel(MAX_SMALL_EVENTS);
    let (probe, probe_queue) = mpsc::sync_channel(MAX_PROBE_EVENTS);
    let bus = Bus { small, probe, counts: Arc::default() };
    (bus.clone(), Inbox { small: small_queue, probe: probe_queue, counts: bus.counts.clone(), _bus: bus })
}

impl Bus {
    /// Never waits: when the queue is full the event is dropped and counted.
    pub fn send(&self, fact: Fact) {
        self.counts.small.fetch_add(1, Ordering::Relaxed);
        if self.small.try_send(Event { at: clock::now(), fact }).is_err() {
            self.counts.small.fetch_sub(1, Ordering::Relaxed);
            self.counts.lost.fetch_add(1, Ordering::Relaxed);
        }
    }

    /// Waits for room. The probe, which must not wait, drops and counts on its own side.
    pub fn send_from_probe(&self, event: Event) {
        self.counts.probe.fetch_add(1, Ordering::Relaxed);
        let _ = self.probe.send(event);
    }
}

impl Inbox {
    /// Waits up to `patience` for a probe's event; the small ones wake nobody. They are given
    /// first, so a request's arrival always precedes what the hook says of it.
    pub fn receive(&self, patience: Duration, mut handle: impl FnMut(Event)) {
        let from_probe = self.probe.recv_timeout(patience).ok();
        for event in self.small.try_iter().take(MAX_SMALL_EVENTS) {
            self.counts.small.fetch_sub(1, Ordering::Relaxed);
            handle(event);
        }
        self.counts.probe.fetch_sub(from_probe.is_some().into(), Ordering::Relaxed);
        from_probe.into_iter().for_each(handle);
    }

    /// How many small events, and how many of the probes', are waiting.
    pub fn queued(&self) -> (u64, u64) {
        (self.counts.small.load(Ordering::Relaxed), self.counts.probe.load(Ordering::Relaxed))
    }

    pub fn take_lost(&self) -> u64 {
        self.counts.lost.swap(0, Ordering::Relaxed)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_waits_and_what_is_lost_are_counted() {
        let (bus, inbox) = channel();
        (0..MAX_SMALL_EVENTS + 3).for_each(|_| bus.send(Fact::Tick));
        (0..2).for_each(|at| bus.send_from_probe(Event { at, fact: Fact::Tick }));
        assert_eq!((inbox.queued(), inbox.take_lost()), ((MAX_SMALL_EVENTS as u64, 2), 3));
        inbox.receive(Duration::ZERO, drop);
        assert_eq!(inbox.queued(), (0, 1));
    }
}
