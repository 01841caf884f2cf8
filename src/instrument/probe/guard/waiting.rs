//! Asks the sidecar whether a job may start or an allocation may go on, and tells it how much room there is.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::ffi::c_int;
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use super::line::{Answer, Line};
use crate::forecast::{Gate, Visit};
use crate::journal::Journal;
use crate::outbox::Outbox;
use crate::tags::Tags;
use crate::wire::{Hindrance, Message, Short};
use crate::{driver, os};

const BETWEEN_MEASUREMENTS: u64 = 1_000_000_000;
/// Gradio's event loop waits this long for the word on a job, and otherwise asks at its next look at the queue.
const START_PATIENCE: Duration = Duration::from_millis(20);

thread_local! {
    static RUNS_EVENT_LOOP: Cell<bool> = const { Cell::new(false) };
    static IS_CAPTURING: Cell<bool> = const { Cell::new(false) };
}

pub fn note_event_loop() {
    RUNS_EVENT_LOOP.set(true);
}

pub fn note_capture(is_capturing: bool) {
    IS_CAPTURING.set(is_capturing);
}

pub struct Guard {
    pub line: &'static Line,
    outbox: &'static Outbox,
    journal: &'static Journal,
    tags: Tags,
    /// Our own calls to CUDA must not meet CUPTI as it starts again. A chore has a visit for as long as it lasts.
    gate: &'static Gate,
    chore: Mutex<Option<Visit<'static>>>,
    /// What the app allows PyTorch's pool on each device.
    limits: Mutex<BTreeMap<u32, u64>>,
    measured_at: AtomicU64,
    /// The thread, the device and the size of each call to the driver that is on its way.
    claims: Mutex<Vec<([u32; 2], u32, u64)>>,
    /// Whether the process has an allocator that may hold a lock while it asks the driver.
    leaves_driver_alone: AtomicBool,
}

/// A failed allocation that the sidecar has been told of. Dropping it says how that ended.
pub struct Wait<'a> {
    guard: &'a Guard,
    question: u64,
    is_from_driver: bool,
    pub is_granted: bool,
}

impl Guard {
    pub fn new(outbox: &'static Outbox, journal: &'static Journal, tags: Tags, gate: &'static Gate) -> Self {
        let (chore, limits, measured_at, claims, leaves_driver_alone) = Default::default();
        Self {
            line: Box::leak(Box::default()),
            outbox,
            journal,
            tags,
            gate,
            chore,
            limits,
            measured_at,
            claims,
            leaves_driver_alone,
        }
    }

    /// Reads the sidecar's answers from a new connection.
    pub fn listen(&'static self, stream: Arc<UnixStream>) {
        self.line.listen(stream, || self.outbox.send(Message::Collected));
    }

    pub fn set_limit(&self, device: u32, bytes: u64) {
        os::lock(&self.limits).insert(device, bytes);
        self.measured_at.store(0, Ordering::Relaxed);
    }

    pub fn leave_driver_alone(&self) {
        self.leaves_driver_alone.store(true, Ordering::Relaxed);
    }

    /// Call it as PyTorch's allocator fails, which by then has given back all that it can.
    pub fn report_gaps(&self, bytes: u64) {
        self.outbox.send(Message::Gaps { bytes });
    }

    /// The question's number, or `None` if the job may start without asking.
    pub fn ask_to_start(&self, traceparent: String) -> Option<u64> {
        self.line.open().inspect(|&question| self.outbox.send(Message::Ready { question, traceparent }))
    }

    pub fn is_held(&self, question: u64) -> bool {
        self.line.answer(question, START_PATIENCE) == Answer::Wait
    }

    pub fn settle(&self, question: u64, is_granted: bool) {
        self.line.close(question);
        self.outbox.send_ending(Message::Settled { question, is_granted });
    }

    /// As [`Line::next_chore`], after it has said whether the last one collected garbage.
    pub fn next_chore(&self, has_collected: bool) -> bool {
        *os::lock(&self.chore) = None;
        if has_collected {
            self.outbox.send(Message::Collected);
        }
        let collects = self.line.next_chore();
        *os::lock(&self.chore) = self.gate.visit();
        collects
    }

    /// `None` if no sidecar would answer.
    pub fn begin_wait(&self, is_from_driver: bool) -> Option<Wait<'_>> {
        Some(Wait { guard: self, question: self.line.open()?, is_from_driver, is_granted: false })
    }

    /// Says how much room there is, once a second. This thread must be using the device.
    pub fn measure_if_due(&self, device: u32) {
        let (now, last) = (os::now(), self.measured_at.load(Ordering::Relaxed));
        if now >= last + BETWEEN_MEASUREMENTS && !IS_CAPTURING.get() {
            self.measured_at.store(now, Ordering::Relaxed);
            self.gate.visit().inspect(|_| self.report(device, None));
        }
    }

    fn report(&self, device: u32, short: Option<Short>) {
        // Another thread's allocation between the two would be counted twice, or not at all.
        let taken = || self.journal.ledger().taken(device);
        let mut attempts = (0..3).map(|_| (taken(), driver::free_bytes(), taken()));
        let steady = attempts.find(|(before, _, after)| before == after);
        let reach = steady.and_then(|(taken, free, _)| Some(free? + taken));
        let limit = os::lock(&self.limits).get(&device).copied();
        self.outbox.send_room(device, Message::Room { device: String::new(), reach, limit, short });
    }

    /// A refusal of the driver's cannot be taken back, so this waits before the call, while there is no room.
    pub fn before_driver_call(&self, device: u32, bytes: u64) {
        // PyTorch asks with its pool locked, and no other job could free anything.
        if self.leaves_driver_alone.load(Ordering::Relaxed) || self.journal.ledger().has_pool(device) {
            return;
        }
        self.measure_if_due(device);
        if self.claim(device, bytes) {
            return;
        }
        // So does this one.
        if os::open_library(c"libonnxruntime_providers_cuda.so", true).is_some() {
            self.leave_driver_alone();
            return self.outbox.notice(
                "the guard cannot make ONNX Runtime's allocations wait, since no other request could free memory meanwhile".into(),
            );
        }
        let Some(mut wait) = self.begin_wait(true) else { return };
        while !wait.is_granted && wait.may_retry(device, bytes) {
            wait.is_granted = self.claim(device, bytes);
        }
    }

    /// Sets the bytes aside until this thread's call returns, if they are free.
    fn claim(&self, device: u32, bytes: u64) -> bool {
        let (mut claims, thread) = (os::lock(&self.claims), os::thread_ids());
        claims.retain(|(claimant, ..)| *claimant != thread);
        let claimed = claims
            .iter()
            .filter(|claim| claim.1 == device)
            .fold(bytes, |sum, claim| sum.saturating_add(claim.2));
        let fits = driver::free_bytes().is_none_or(|free| claimed <= free);
        claims.extend(fits.then_some((thread, device, bytes)));
        fits
    }

    pub fn after_driver_call(&self) {
        let thread = os::thread_ids();
        os::lock(&self.claims).retain(|(claimant, ..)| *claimant != thread);
    }
}

impl Wait<'_> {
    /// Reports the failure, and waits. Returns false if there is to be no more waiting.
    pub fn may_retry(&self, device: u32, requested: u64) -> bool {
        let Self { guard, question, is_from_driver, .. } = *self;
        guard.line.reopen(question);
        guard.report(
            device,
            Some(Short {
                question,
                tag: guard.tags.owner(),
                requested,
                hindrance: hindrance(),
                is_from_driver,
            }),
        );
        guard.line.final_answer(question) == Answer::Retry
    }
}

impl Drop for Wait<'_> {
    fn drop(&mut self) {
        self.guard.settle(self.question, self.is_granted);
    }
}

fn hindrance() -> Option<Hindrance> {
    let all = [
        (IS_CAPTURING.get(), Hindrance::GraphCapture),
        (holds_gil(), Hindrance::Gil),
        (RUNS_EVENT_LOOP.get(), Hindrance::EventLoop),
    ];
    all.into_iter().find_map(|(is_present, hindrance)| is_present.then_some(hindrance))
}

fn holds_gil() -> bool {
    static CHECK: OnceLock<Option<extern "C" fn() -> c_int>> = OnceLock::new();
    // SAFETY: the name is a C string. The result is null, or Python's function, which any thread may call.
    let find =
        || unsafe { std::mem::transmute(libc::dlsym(libc::RTLD_DEFAULT, c"PyGILState_Check".as_ptr())) };
    CHECK.get_or_init(find).is_some_and(|check| check() == 1)
}
