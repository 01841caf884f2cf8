//! Builds the probe's parts once in a process, and handles its forks and its exit.
//!
//! A forked child starts again with no session. Only the functions that C calls look the session up;
//! every other part is given what it needs here.

use std::ptr;
use std::sync::atomic::{AtomicBool, AtomicPtr, Ordering};

use crate::allocations::DriverMemory;
use crate::buffers::Buffers;
use crate::connection::{self, Connection};
use crate::control::Control;
use crate::forecast::Forecasting;
use crate::guard::Guard;
use crate::journal::Journal;
use crate::notes::{Forecast, Launch, Note};
use crate::os::{self, contained};
use crate::outbox::Outbox;
use crate::receipts::Owed;
use crate::shapes::{self, Shape};
use crate::tags::{self, Tags, owner_of};
use crate::tap::Tap;
use crate::timers::Timers;
use crate::torch::TorchMemory;
use crate::wire::{self, Message};
use crate::worker::{Shared, Worker};

static SESSION: AtomicPtr<Session> = AtomicPtr::new(ptr::null_mut());
static WATCHES_FORKS: AtomicBool = AtomicBool::new(false);

/// The parts are never freed, because CUPTI and the app's threads may call in until the process ends.
pub struct Session {
    pub tags: Tags,
    pub outbox: &'static Outbox,
    pub buffers: &'static Buffers,
    pub forecasting: &'static Forecasting,
    pub tap: &'static Tap,
    pub owed: &'static Owed,
    pub journal: &'static Journal,
    pub timers: &'static Timers,
    pub control: &'static Control,
    pub driver_memory: DriverMemory,
    pub torch_memory: TorchMemory,
    /// Only under `--guard`.
    pub guard: Option<&'static Guard>,
}

fn leak<T>(part: T) -> &'static T {
    Box::leak(Box::new(part))
}

impl Session {
    fn new(outbox: Outbox) -> Self {
        let inherited = std::env::var("_GPUSPAN_TAG").ok().and_then(|tag| tag.parse().ok()).unwrap_or(0);
        let is_set = |name| std::env::var_os(name).is_some_and(|value| !value.is_empty());
        let budget = std::env::var("_GPUSPAN_BUDGET").ok().and_then(|share| share.parse().ok());
        let (tags, outbox, forecasting) = (Tags { inherited }, leak(outbox), leak(Forecasting::new(budget)));
        let (buffers, journal, tap) =
            (leak(Buffers::default()), leak(Journal::new(outbox)), leak(Tap::default()));
        let guard =
            is_set("_GPUSPAN_GUARD").then(|| leak(Guard::new(outbox, journal, tags, &forecasting.gate)));
        Self {
            guard,
            tags,
            outbox,
            buffers,
            forecasting,
            tap,
            owed: leak(Owed::default()),
            journal,
            timers: leak(Timers::default()),
            control: leak(Control::new(outbox, buffers, forecasting, tap, journal, at_exit)),
            driver_memory: DriverMemory { journal, outbox, tags, guard },
            torch_memory: TorchMemory { journal, outbox, tags },
        }
    }

    pub fn get() -> Option<&'static Self> {
        // SAFETY: the pointer is null or to a leaked session.
        unsafe { SESSION.load(Ordering::Acquire).as_ref() }
    }

    /// `None` if no sidecar is named. It takes no lock, because a fork could leave one locked for good.
    pub fn get_or_start() -> Option<&'static Self> {
        if let Some(session) = Self::get() {
            return Some(session);
        }
        let connection = Connection::new(std::env::var_os(wire::SOCKET_VARIABLE)?.into());
        let (outbox, inbox) = Outbox::open();
        let session = leak(Self::new(outbox));
        let address = ptr::from_ref(session).cast_mut();
        if SESSION.compare_exchange(ptr::null_mut(), address, Ordering::AcqRel, Ordering::Acquire).is_err() {
            return Self::get();
        }
        // SAFETY: the handlers are functions of this library, which is never unloaded.
        unsafe {
            if !WATCHES_FORKS.swap(true, Ordering::SeqCst) {
                libc::pthread_atfork(None, None, Some(after_fork_in_child));
                // The library has its own copy of the standard library, so this is not the app's hook.
                std::panic::set_hook(Box::new(|panic| {
                    Self::get().inspect(|session| {
                        session.outbox.notice(format!("the probe failed and carries on: {panic}"))
                    });
                }));
            }
            libc::atexit(at_exit);
        }
        let Self { outbox, control, buffers, forecasting, owed, journal, timers, tags, guard, .. } = *session;
        let shared = Shared { outbox, control, buffers, forecasting, owed, journal, timers, tags, guard };
        let worker = Worker::new(shared, inbox, connection);
        let thread = std::thread::Builder::new().name("gpuspan-probe".into());
        if os::with_signals_blocked(|| thread.spawn(move || worker.run())).is_err() {
            outbox.abandon();
        }
        Some(session)
    }

    /// Gives this thread the tag.
    pub fn bind(&self, tag: u64) {
        let (from, to) = (owner_of(self.tags.replace(tag)), owner_of(tag));
        if from != to && self.forecasting.is_allowed() {
            shapes::forget_trail();
            if !self.forecasting.gate.pass(from, to) {
                self.outbox.count_lost(1);
            }
        }
        self.outbox.note(Note::Bound { thread: os::thread_ids(), tag, at: os::now() });
    }

    /// While launches are counted, the forecast for one. If it has none, tracing resumes in time for it.
    pub fn forecast_or_trace(&self, shape: Option<Shape>) -> Option<Forecast> {
        if self.forecasting.is_tracing() {
            return None;
        }
        let forecast = shape.and_then(|shape| self.forecasting.forecast(shape));
        if forecast.is_none() {
            self.control.resume_tracing();
        }
        forecast
    }

    /// For a kernel that only a wrapper saw.
    pub fn note_unseen_launch(&self, shape: Shape, forecast: Option<Forecast>) {
        tags::note_kernel();
        let (tag, at, shape) = (self.tags.current(), os::now(), Some(shape));
        let launch = Launch { correlation: 0, tag, at, shape, forecast, is_traced: false, is_single: true };
        self.outbox.note(Note::Launched(launch));
    }

    /// Sends the hook's message that the work of `owner` has ended.
    pub fn end_work(&self, owner: u64, message: Message) {
        self.forecasting.gate.work_ended(owner);
        self.outbox.note(Note::Ended { owner, at: os::now() });
        self.outbox.send_ending(message);
    }
}

/// Sends what is left, if this process has a session.
pub extern "C" fn at_exit() {
    contained(|| Session::get().map(|session| session.outbox.finish()));
}

/// The parent's threads and locks mean nothing here, and flushing its CUPTI would hang.
extern "C" fn after_fork_in_child() {
    SESSION.store(ptr::null_mut(), Ordering::SeqCst);
    let socket = connection::SOCKET.swap(-1, Ordering::SeqCst);
    if socket >= 0 {
        // SAFETY: its owner was the worker thread, which does not exist in the child.
        unsafe { libc::close(socket) };
    }
}
