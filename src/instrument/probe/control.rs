//! Decides what CUPTI does for the probe: trace launches, only count them, or nothing while the app's
//! own profiler has it.
//!
//! Locks are taken in this order: forecasting's gate is shut, then `state`, then the buffers or the ledger.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Mutex, OnceLock};

use crate::buffers::{Buffers, Record};
use crate::cupti::{Callbacks, Cupti};
use crate::forecast::Forecasting;
use crate::journal::Journal;
use crate::os;
use crate::outbox::Outbox;
use crate::tap::Tap;
use crate::tracer::{self, Tracer};
use crate::wire::{Message, Tracing};

pub struct Control {
    cupti: OnceLock<Cupti>,
    state: Mutex<State>,
    outbox: &'static Outbox,
    buffers: &'static Buffers,
    forecasting: &'static Forecasting,
    tap: &'static Tap,
    /// The tracer's subscription, for callbacks, which may not lock `state`. 0 is none.
    subscriber: AtomicUsize,
    journal: &'static Journal,
    /// The probe's exit handler.
    at_exit: extern "C" fn(),
}

#[derive(Default)]
struct State {
    tracer: Option<Tracer>,
    /// Whether CUPTI is ours whenever the app's profiler does not have it.
    usable: bool,
    aside: bool,
    profiler_ran: bool,
}

/// What CUPTI has delivered since the last round.
pub struct Delivery {
    pub records: Vec<Record>,
    /// When the oldest buffer that CUPTI still holds was requested.
    pub oldest_lent: Option<u64>,
    /// From CUPTI's clock to ours. It is measured only while there are records.
    pub clock_offset: Option<i64>,
}

impl Control {
    pub fn new(
        outbox: &'static Outbox,
        buffers: &'static Buffers,
        forecasting: &'static Forecasting,
        tap: &'static Tap,
        journal: &'static Journal,
        at_exit: extern "C" fn(),
    ) -> Self {
        Self {
            cupti: OnceLock::new(),
            state: Mutex::default(),
            outbox,
            buffers,
            forecasting,
            tap,
            subscriber: AtomicUsize::new(0),
            journal,
            at_exit,
        }
    }

    /// `None` until CUPTI is attached.
    pub fn cupti(&self) -> Option<&Cupti> {
        self.cupti.get()
    }

    /// Loads CUPTI and starts tracing, or else tells the operator why not.
    pub fn attach_cupti(&'static self, callbacks: Callbacks) {
        match Cupti::load(callbacks).map(|cupti| self.cupti.set(cupti).is_ok()) {
            Ok(true) => {}
            // It is attached already.
            Ok(false) => return,
            Err(reason) => return self.fall_back(&reason),
        }
        if !self.cupti.get().is_some_and(Cupti::survives_finalizing) {
            self.forecasting.forbid();
        }
        let mut state = os::lock(&self.state);
        state.usable = true;
        if state.aside {
            self.outbox.send(Message::Tracing { at: os::now(), state: Tracing::Paused });
        } else {
            self.start_tracing(&mut state);
        }
        self.finish_before_cupti();
    }

    fn fall_back(&self, reason: &str) {
        self.outbox.notice(format!(
            "{reason}. Until then, GPU time comes from CUDA events and kernels are not listed"
        ));
    }

    fn start_tracing(&'static self, state: &mut State) {
        let Some(cupti) = self.cupti.get() else { return };
        state.tracer =
            Tracer::start(cupti, state.profiler_ran).inspect_err(|reason| self.fall_back(reason)).ok();
        self.announce(state);
    }

    fn announce(&self, state: &mut State) {
        state.usable = state.tracer.is_some();
        self.note_subscriber(state);
        // Without a subscription there are only API records, which carry no sizes.
        self.journal.ledger().follow_driver(self.subscriber.load(SeqCst) != 0);
        let tracing = if state.usable { Tracing::On } else { Tracing::Off };
        self.outbox.send(Message::Tracing { at: os::now(), state: tracing });
    }

    fn note_subscriber(&self, state: &State) {
        let subscriber = state.tracer.as_ref().and_then(Tracer::subscriber);
        self.subscriber.store(subscriber.unwrap_or(0), SeqCst);
        // Only callbacks and wrappers can count launches.
        if subscriber.is_none() {
            self.forecasting.forbid();
        }
    }

    /// Switches from tracing launches to counting them, and returns whether it did.
    pub fn count_launches(&self) -> bool {
        let state = os::lock(&self.state);
        let tracer = state.tracer.as_ref().filter(|_| self.forecasting.is_allowed());
        tracer.is_some_and(|tracer| self.forecasting.begin_counting(|| tracer.stop_recording()))
    }

    /// Rids the app of what tracing has left in CUPTI, and returns whether it tried. Call it while launches
    /// are counted, between rounds, and with no kernel in flight.
    pub fn finalize_cupti(&self) -> bool {
        let Some(_shut) = self.forecasting.gate.shut_if_idle() else { return false };
        let mut state = os::lock(&self.state);
        let tried = self.forecasting.while_counting(|| {
            let is_safe = |_: &mut Tracer| self.forecasting.may_finalize() && !self.buffers.are_lent();
            let Some(tracer) = state.tracer.take_if(is_safe) else { return false };
            // A new subscription has all its callbacks on.
            self.hear_kernels();
            self.subscriber.store(0, SeqCst);
            let restarted = tracer.restart_unrecorded(self.forecasting);
            state.tracer = restarted.inspect_err(|reason| self.fall_back(reason)).ok();
            self.note_subscriber(&state);
            self.finish_before_cupti();
            true
        });
        if tried == Some(true) && state.tracer.is_none() {
            self.forecasting.end_counting(|| ());
            self.announce(&mut state);
        }
        tried == Some(true)
    }

    /// This is done from the start, so that no launch which goes past the wrappers is ever overlooked.
    pub fn wrap_launches(&self) {
        if let Some(cupti) = self.cupti.get().filter(|_| self.forecasting.is_allowed()) {
            self.tap.install((cupti.callbacks.wrappers)());
        }
    }

    /// While launches are counted, switches their callbacks off, if the wrappers are known to see them all.
    pub fn rely_on_wrappers(&self) {
        let Some(cupti) = self.cupti.get() else { return };
        let _state = os::lock(&self.state);
        let may_be_alone = || self.tap.is_proven() && self.forecasting.is_counting();
        let subscriber = self.subscriber.load(SeqCst);
        if subscriber == 0 || self.is_tapped() || !may_be_alone() {
            return;
        }
        // The next round tries again.
        let Some(_no_launches) = self.tap.hold_if_idle() else { return };
        self.tap.is_alone.store(true, SeqCst);
        tracer::watch_kernels(cupti, subscriber, false);
        // A thread of the app may have switched them on meanwhile.
        if !may_be_alone() {
            tracer::watch_kernels(cupti, subscriber, true);
            self.tap.is_alone.store(false, SeqCst);
        }
    }

    pub fn is_tapped(&self) -> bool {
        self.tap.is_alone.load(SeqCst)
    }

    /// Brings the callbacks back, until the wrappers have again been shown to miss no launch. It takes no lock.
    pub fn watch_all_launches(&self) {
        self.tap.doubt();
        self.hear_kernels();
    }

    fn hear_kernels(&self) {
        let subscriber = self.subscriber.load(SeqCst);
        if let Some(cupti) = self.cupti.get().filter(|_| subscriber != 0 && self.is_tapped()) {
            tracer::watch_kernels(cupti, subscriber, true);
            self.tap.is_alone.store(false, SeqCst);
        }
    }

    /// Switches from counting back to tracing. CUPTI's callbacks call this, so it takes no lock.
    pub fn resume_tracing(&self) {
        self.forecasting.end_counting(|| {
            self.watch_all_launches();
            if let Some(Err(reason)) = self.cupti.get().map(tracer::record) {
                self.forecasting.forbid();
                self.fall_back(&reason);
                self.outbox.send(Message::Tracing { at: os::now(), state: Tracing::Off });
            }
        });
    }

    /// Leaves CUPTI to the app's own profiler, or takes it back.
    pub fn step_aside(&'static self, aside: bool) {
        let mut state = os::lock(&self.state);
        if std::mem::replace(&mut state.aside, aside) == aside {
            return;
        }
        state.profiler_ran = true;
        // The profiler keeps state in CUPTI, which must not be finalized under it.
        self.forecasting.forbid();
        self.forecasting.end_counting(|| ());
        if !aside && state.usable {
            return self.start_tracing(&mut state);
        }
        if let Some(tracer) = state.tracer.take() {
            self.outbox.send(Message::Tracing { at: os::now(), state: Tracing::Paused });
            self.subscriber.store(0, SeqCst);
            self.tap.is_alone.store(false, SeqCst);
            tracer.stop();
            self.buffers.write_off();
            self.journal.ledger().follow_driver(false);
        }
    }

    /// Flushes CUPTI and takes the finished records.
    pub fn collect(&self) -> Delivery {
        let state = os::lock(&self.state);
        let has_records = self.forecasting.is_tracing() || self.buffers.are_lent();
        let clock_offset = state.tracer.as_ref().filter(|_| has_records).map(|tracer| {
            tracer.flush();
            tracer.clock_offset()
        });
        let (records, oldest_lent) = self.buffers.take();
        Delivery { records, oldest_lent, clock_offset }
    }

    /// Exit handlers run in reverse order, so ours then runs before those that CUPTI has set so far.
    fn finish_before_cupti(&self) {
        // SAFETY: the handler is a function of this library, which is never unloaded.
        unsafe { libc::atexit(self.at_exit) };
    }
}
