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

#[derive(Clone)]
pub struct Bus {
    small: SyncSender<Event>,
    probe: SyncSender<Event>,
    lost: Arc<AtomicU64>,
}

pub struct Inbox {
    small: Receiver<Event>,
    probe: Receiver<Event>,
    lost: Arc<AtomicU64>,
    /// Keeps the queues connected, so that waiting on them always takes its time.
    _bus: Bus,
}

pub fn channel() -> (Bus, Inbox) {
    let (small, small_queue) = mpsc::sync_channel(MAX_SMALL_EVENTS);
    let (probe, probe_queue) = mpsc::sync_channel(MAX_PROBE_EVENTS);
    let bus = Bus { small, probe, lost: Arc::default() };
    (bus.clone(), Inbox { small: small_queue, probe: probe_queue, lost: bus.lost.clone(), _bus: bus })
}

impl Bus {
    /// Never waits: when the queue is full the event is dropped and counted.
    pub fn send(&self, fact: Fact) {
        if self.small.try_send(Event { at: clock::now(), fact }).is_err() {
            self.lost.fetch_add(1, Ordering::Relaxed);
        }
    }

    /// Waits for room. The probe, which must not wait, drops and counts on its own side.
    pub fn send_from_probe(&self, event: Event) {
        let _ = self.probe.send(event);
    }
}

impl Inbox {
    /// Waits up to `patience` for a probe's event; the small ones wake nobody. They are given
    /// first, so a request's arrival always precedes what the hook says of it.
    pub fn receive(&self, patience: Duration, mut handle: impl FnMut(Event)) {
        let from_probe = self.probe.recv_timeout(patience).ok();
        self.small.try_iter().take(MAX_SMALL_EVENTS).for_each(&mut handle);
        from_probe.into_iter().for_each(handle);
    }

    pub fn take_lost(&self) -> u64 {
        self.lost.swap(0, Ordering::Relaxed)
    }
}
