//! The probe's state in one process. A forked child starts again with none.

use std::cell::Cell;
use std::ptr;
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64, AtomicUsize, Ordering};
use std::sync::mpsc::{self, SyncSender, TrySendError};
use std::sync::{Mutex, OnceLock};
use std::time::Duration;

use crate::buffers::Buffers;
use crate::cupti::Cupti;
use crate::launches::{Launch, Note};
use crate::ledger::Ledger;
use crate::link::{self, Link};
use crate::sampling::{Sampling, shapes};
use crate::shortages::{self, Place};
use crate::timers::Timers;
use crate::tracer::{self, Tracer};
use crate::wire::{self, Memory, Message, Room, Tracing};
use crate::worker::{Command, Worker};
use crate::{contained, os};

/// Enough for 1.3 million launches a second.
const MAX_NOTES: usize = 65_536;
const MAX_COMMANDS: usize = 8192;
/// More than the jobs that the sidecar keeps open.
const MAX_LATE_ENDINGS: usize = 65_536;
/// The most that the app waits for the worker at its exit.
const WORKER_PATIENCE: Duration = Duration::from_millis(500);

static SESSION: AtomicPtr<Session> = AtomicPtr::new(ptr::null_mut());
static WATCHES_FORKS: AtomicBool = AtomicBool::new(false);

thread_local! {
    static TAG: Cell<u64> = const { Cell::new(0) };
}

pub struct Session {
    pub cupti: OnceLock<Cupti>,
    pub control: Mutex<Control>,
    pub buffers: Buffers,
    pub timers: Timers,
    pub sampling: Sampling,
    pub ledger: Mutex<Ledger>,
    pub lost: AtomicU64,
    /// Those that the queue had no room for.
    pub late_endings: Mutex<Vec<Command>>,
    /// For threads with no tag, in a process that a job started.
    pub inherited_tag: u64,
    notes: SyncSender<Note>,
    commands: SyncSender<Command>,
    queued_shortages: AtomicUsize,
    finished: AtomicBool,
}

#[derive(Default)]
pub struct Control {
    pub tracer: Option<Tracer>,
    /// Whether CUPTI is ours whenever the app's profiler does not have it.
    usable: bool,
    aside: bool,
    profiler_ran: bool,
}

/// A tag without its stage.
pub const fn owner_of(tag: u64) -> u64 {
    tag & !0xff
}

impl Session {
    pub fn get() -> Option<&'static Self> {
        // SAFETY: the pointer is null or to a leaked session.
        unsafe { SESSION.load(Ordering::Acquire).as_ref() }
    }

    /// Takes no lock, because a fork could leave one locked for good.
    pub fn get_or_start() -> Option<&'static Self> {
        if let Some(session) = Self::get() {
            return Some(session);
        }
        let link = Link::new(std::env::var_os(wire::SOCKET_VARIABLE)?.into());
        let (notes, note_queue) = mpsc::sync_channel(MAX_NOTES);
        let (commands, command_queue) = mpsc::sync_channel(MAX_COMMANDS);
        let session: &'static Self = Box::leak(Box::new(Self {
            cupti: OnceLock::new(),
            control: Mutex::default(),
            buffers: Buffers::default(),
            timers: Timers::default(),
            sampling: Sampling::new(std::env::var_os("_GPUSPAN_SAMPLE").is_some_and(|set| !set.is_empty())),
            ledger: Mutex::default(),
            lost: AtomicU64::new(0),
            late_endings: Mutex::default(),
            inherited_tag: std::env::var("_GPUSPAN_TAG").ok().and_then(|tag| tag.parse().ok()).unwrap_or(0),
            notes,
            commands,
            queued_shortages: AtomicUsize::new(0),
            finished: AtomicBool::new(false),
        }));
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
                        session.notice(format!("the probe failed and carries on: {panic}"))
                    });
                }));
            }
            libc::atexit(at_exit);
        }
        let worker = Worker::new(session, link, note_queue, command_queue);
        let thread = std::thread::Builder::new().name("gpuspan-probe".into());
        if os::with_signals_blocked(|| thread.spawn(move || worker.run())).is_err() {
            session.finished.store(true, Ordering::SeqCst);
        }
        Some(session)
    }

    pub fn bind(&self, tag: u64) {
        let (from, to) = (owner_of(TAG.replace(tag)), owner_of(tag));
        if from != to && self.sampling.is_allowed() {
            shapes::forget_trail();
            if !self.sampling.gate.pass(from, to) {
                self.count_lost(1);
            }
        }
        self.note(Note::Bound { thread: os::thread_ids(), tag, at: os::now() });
    }

    fn tag(&self) -> u64 {
        Some(TAG.get()).filter(|tag| *tag != 0).unwrap_or(self.inherited_tag)
    }

    /// This thread's tag without its stage.
    pub fn owner(&self) -> u64 {
        owner_of(self.tag())
    }

    pub fn launched(&self, correlation: u32, shape: Option<shapes::Shape>, is_single: bool) {
        let tag = self.tag();
        if self.sampling.is_counting() && (tag == 0 || !self.sampling.can_forecast(shape)) {
            self.resume_tracing();
        }
        let is_traced = self.sampling.is_tracing();
        self.note(Note::Launched(Launch { correlation, tag, at: os::now(), shape, is_traced, is_single }));
    }

    pub fn report_shortage(&'static self, device: u32, requested: u64, room: Option<Room>, memory: Memory) {
        let (at, tag) = (os::now(), self.owner());
        if !shortages::is_news(tag, room.is_some(), at) {
            return;
        }
        let shortage = Message::Shortage { at, tag, requested, room, memory };
        match Place::take(&self.queued_shortages) {
            Some(place) => self.command(Command::SendAbout(device, shortage, place)),
            None => self.count_lost(1),
        }
    }

    pub fn note(&self, note: Note) {
        if self.notes.try_send(note).is_err() {
            self.count_lost(1);
        }
    }

    pub fn send(&self, message: Message) {
        self.command(Command::Send(message));
    }

    /// The message outlasts a full queue, or the sidecar would go on waiting for the work.
    pub fn end_work(&self, owner: u64, message: Message) {
        self.sampling.gate.work_ended(owner);
        self.note(Note::Ended { owner, at: os::now() });
        if let Err(TrySendError::Full(command)) = self.commands.try_send(Command::Send(message)) {
            let mut late = os::lock(&self.late_endings);
            if late.len() < MAX_LATE_ENDINGS { late.push(command) } else { self.count_lost(1) }
        }
    }

    fn command(&self, command: Command) {
        if self.commands.try_send(command).is_err() {
            self.count_lost(1);
        }
    }

    fn notice(&self, text: String) {
        self.send(Message::Notice(text));
    }

    pub fn count_lost(&self, count: u64) {
        self.lost.fetch_add(count, Ordering::Relaxed);
    }

    pub fn attach_cupti(&'static self) {
        let supported = Cupti::load().and_then(|cupti| match cupti.is_supported() {
            true => Ok(cupti),
            false => Err(format!(
                "CUPTI's API version is {}, and gpuspan reads those of CUDA 12 and 13",
                cupti.version
            )),
        });
        match supported.map(|cupti| self.cupti.set(cupti).is_ok()) {
            Ok(true) => {}
            // It is attached already.
            Ok(false) => return,
            Err(reason) => return self.fall_back(&reason),
        }
        if !self.cupti.get().is_some_and(Cupti::survives_finalizing) {
            self.sampling.forbid();
        }
        let mut control = os::lock(&self.control);
        control.usable = true;
        if control.aside {
            self.send(Message::Tracing { at: os::now(), state: Tracing::Paused });
        } else {
            self.start_tracing(&mut control);
        }
        finish_before_cupti();
    }

    fn fall_back(&self, reason: &str) {
        self.notice(format!(
            "{reason}. Until then, GPU time comes from CUDA events and kernels are not listed"
        ));
    }

    fn start_tracing(&'static self, control: &mut Control) {
        let Some(cupti) = self.cupti.get() else { return };
        control.tracer =
            Tracer::start(cupti, control.profiler_ran).inspect_err(|reason| self.fall_back(reason)).ok();
        self.announce(control);
    }

    fn announce(&self, control: &mut Control) {
        control.usable = control.tracer.is_some();
        os::lock(&self.ledger).follow_driver(control.tracer.as_ref().is_some_and(Tracer::sees_allocations));
        let state = if control.usable { Tracing::On } else { Tracing::Off };
        self.send(Message::Tracing { at: os::now(), state });
    }

    /// Call it between rounds, with no kernel in flight. Returns whether counting has begun.
    pub fn count_launches(&self) -> bool {
        let Some(_shut) = self.sampling.gate.shut_if_idle() else { return false };
        let mut control = os::lock(&self.control);
        let Some(tracer) = control.tracer.take_if(|tracer| {
            tracer.flush();
            self.sampling.is_allowed() && !self.buffers.are_lent()
        }) else {
            return false;
        };
        let restarted = self.sampling.begin_counting(|| tracer.restart_unrecorded(&self.sampling));
        control.tracer = restarted.inspect_err(|reason| self.fall_back(reason)).ok();
        finish_before_cupti();
        if control.tracer.is_none() {
            self.sampling.forbid();
            self.sampling.end_counting(|| ());
            self.announce(&mut control);
        } else if !self.sampling.is_allowed() {
            self.resume_tracing();
        }
        true
    }

    /// It may be called from CUPTI's callbacks, so it takes no lock.
    pub fn resume_tracing(&self) {
        self.sampling.end_counting(|| {
            if let Some(Err(reason)) = self.cupti.get().map(tracer::record) {
                self.sampling.forbid();
                self.fall_back(&reason);
                self.send(Message::Tracing { at: os::now(), state: Tracing::Off });
            }
        });
    }

    pub fn step_aside(&'static self, aside: bool) {
        let mut control = os::lock(&self.control);
        if std::mem::replace(&mut control.aside, aside) == aside {
            return;
        }
        control.profiler_ran = true;
        // The profiler keeps state in CUPTI, which must not be finalized under it.
        self.sampling.forbid();
        self.sampling.end_counting(|| ());
        if !aside && control.usable {
            return self.start_tracing(&mut control);
        }
        if let Some(tracer) = control.tracer.take() {
            self.send(Message::Tracing { at: os::now(), state: Tracing::Paused });
            tracer.stop();
            self.buffers.write_off();
            os::lock(&self.ledger).follow_driver(false);
        }
    }

    pub fn finish(&self) {
        let (done, wait) = mpsc::sync_channel(1);
        if !self.finished.swap(true, Ordering::SeqCst)
            && self.commands.try_send(Command::Finish(done)).is_ok()
        {
            let _ = wait.recv_timeout(WORKER_PATIENCE);
        }
    }
}

/// Handlers run in reverse order, so this one runs before those that CUPTI has set so far.
fn finish_before_cupti() {
    // SAFETY: the handler is a function of this library, which is never unloaded.
    unsafe { libc::atexit(at_exit) };
}

extern "C" fn at_exit() {
    contained(|| Session::get().map(Session::finish));
}

/// The parent's threads and locks mean nothing here, and flushing its CUPTI would hang.
extern "C" fn after_fork_in_child() {
    SESSION.store(ptr::null_mut(), Ordering::SeqCst);
    let socket = link::SOCKET.swap(-1, Ordering::SeqCst);
    if socket >= 0 {
        // SAFETY: its owner was the worker thread, which does not exist in the child.
        unsafe { libc::close(socket) };
    }
}
