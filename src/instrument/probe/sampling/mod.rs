//! The `sampled` method: for an app that is bound by its launches, kernels are only counted, and
//! their times are forecast from when they were traced.
//!
//! CUPTI slows every CUDA call until it is finalized, even with its records off. So counting
//! starts by finalizing it, while no job runs, and subscribing again. Tracing resumes in microseconds,
//! at the first launch that has no trusted forecast.

mod audit;
mod forecasts;
mod gate;
mod policy;
mod queues;
mod sampler;
pub mod shapes;
#[cfg(test)]
mod tests;
mod waits;

use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicU8, Ordering::SeqCst};

use self::forecasts::Forecasts;
pub use self::forecasts::What;
use self::gate::Gate;
pub use self::sampler::Sampler;
use self::shapes::Shape;
use crate::cupti::CallbackData;
use crate::launches::Note;
use crate::os;
use crate::session::Session;

/// The calls that make a graph, by capture or by hand. CUPTI 13.0 crashes if it is finalized under one.
const GRAPH: [u32; 12] = [495, 496, 501, 513, 539, 540, 578, 643, 656, 657, 720, 721];
/// These show a graph that was made while CUPTI started again.
const LAUNCH_GRAPH: [u32; 3] = [514, 515, 819];
/// The waits for a context or a stream.
const WAIT_FOR_ALL: [u32; 4] = [17, 126, 440, 800];
const WAIT_FOR_EVENT: u32 = 121;

const TRACING: u8 = 0;
const COUNTING: u8 = 1;
const SWITCHING: u8 = 2;

/// What the app's threads and the probe's share.
pub struct Sampling {
    pub gate: Gate,
    forecasts: Mutex<Forecasts>,
    mode: AtomicU8,
    is_allowed: AtomicBool,
}

impl Sampling {
    pub fn new(is_allowed: bool) -> Self {
        let (gate, forecasts) = Default::default();
        Self { gate, forecasts, mode: TRACING.into(), is_allowed: is_allowed.into() }
    }

    pub fn is_allowed(&self) -> bool {
        self.is_allowed.load(SeqCst)
    }

    pub fn forbid(&self) {
        self.is_allowed.store(false, SeqCst);
    }

    pub fn is_tracing(&self) -> bool {
        self.mode.load(SeqCst) == TRACING
    }

    pub fn is_counting(&self) -> bool {
        self.mode.load(SeqCst) == COUNTING
    }

    pub fn begin_counting<T>(&self, restart: impl FnOnce() -> T) -> T {
        self.mode.store(SWITCHING, SeqCst);
        let restarted = restart();
        self.mode.store(COUNTING, SeqCst);
        restarted
    }

    /// Of all threads that ask, one calls `record`. The others do not wait: CUPTI may wait for them.
    pub fn end_counting(&self, record: impl FnOnce()) {
        if self.mode.compare_exchange(COUNTING, SWITCHING, SeqCst, SeqCst).is_ok() {
            record();
            self.mode.store(TRACING, SeqCst);
        }
    }

    pub fn can_forecast(&self, shape: Option<Shape>) -> bool {
        shape.and_then(|shape| os::lock(&self.forecasts).get(shape)).is_some_and(|it| it.is_trusted)
    }
}

pub fn ids() -> impl Iterator<Item = u32> {
    GRAPH.into_iter().chain(WAIT_FOR_ALL).chain([WAIT_FOR_EVENT])
}

/// Returns false for a call that launches something.
///
/// # Safety
/// `call` must be CUPTI's data for the driver function `id`.
pub unsafe fn on_call(session: &Session, id: u32, call: &CallbackData) -> bool {
    if GRAPH.contains(&id) || LAUNCH_GRAPH.contains(&id) {
        session.sampling.forbid();
        session.resume_tracing();
        return GRAPH.contains(&id);
    }
    let is_for_all = WAIT_FOR_ALL.contains(&id);
    let is_sync = is_for_all || id == WAIT_FOR_EVENT;
    // SAFETY: the caller vouches for the data.
    if let Some(bytes) = unsafe { shapes::copied_bytes(id, call) }.or(is_sync.then_some(0)) {
        let is_counting = session.sampling.is_counting();
        if call.site == 0 {
            waits::begin(is_counting);
        } else if let Some(wait) = waits::end(bytes, is_for_all).filter(|_| is_counting) {
            session.note(Note::Waited(wait));
        }
    }
    is_sync
}
