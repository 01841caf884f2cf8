//! The state of forecasting that the app's threads share with the worker: whether launches are traced
//! or only counted, and what has been learnt of them.

use std::cell::Cell;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU64, Ordering::SeqCst};
use std::time::Duration;

use rustc_hash::FxHashMap;

use super::gate::Gate;
use super::table::Forecasts;
use crate::notes::Forecast;
use crate::os;
use crate::shapes::{self, Shape};

const TRACING: u8 = 0;
const COUNTING: u8 = 1;
const SWITCHING: u8 = 2;
/// A launch takes microseconds, unless it waits for the device.
const PATIENCE_MS: u64 = 20;

thread_local! {
    static IS_IN_CALL: Cell<bool> = const { Cell::new(false) };
}

#[derive(Default)]
pub struct Forecasting {
    pub gate: Gate,
    /// The share of the app's time that watching may take.
    pub(super) budget: f64,
    pub(super) forecasts: Mutex<Forecasts>,
    mode: AtomicU8,
    is_allowed: AtomicBool,
    is_finalizing_unsafe: AtomicBool,
    traced_calls: AtomicU64,
    open_captures: AtomicU64,
    /// A number for each graph, by its handle, which the driver will use again. And the last number.
    graphs: Mutex<(FxHashMap<usize, u64>, u64)>,
}

impl Forecasting {
    /// With no budget, every kernel is traced.
    pub fn new(budget: Option<f64>) -> Self {
        Self { budget: budget.unwrap_or(0.0), is_allowed: budget.is_some().into(), ..Self::default() }
    }

    pub fn is_allowed(&self) -> bool {
        self.is_allowed.load(SeqCst)
    }

    pub fn forbid(&self) {
        self.is_allowed.store(false, SeqCst);
    }

    pub fn may_finalize(&self) -> bool {
        self.is_allowed() && !self.is_finalizing_unsafe.load(SeqCst)
    }

    pub fn forbid_finalizing(&self) {
        self.is_finalizing_unsafe.store(true, SeqCst);
    }

    pub fn is_tracing(&self) -> bool {
        self.mode.load(SeqCst) == TRACING
    }

    pub fn is_counting(&self) -> bool {
        self.mode.load(SeqCst) == COUNTING
    }

    /// Of all threads that ask, one calls `change`. The others do not wait: CUPTI may wait for them.
    fn switch<T>(&self, from: u8, to: u8, change: impl FnOnce() -> T) -> Option<T> {
        self.mode.compare_exchange(from, SWITCHING, SeqCst, SeqCst).ok()?;
        let changed = change();
        self.mode.store(to, SeqCst);
        Some(changed)
    }

    /// Records go off only once every launch that was noted as traced has got its own. Returns whether they did.
    pub fn begin_counting(&self, stop_recording: impl FnOnce()) -> bool {
        if self.mode.compare_exchange(TRACING, SWITCHING, SeqCst, SeqCst).is_err() {
            return false;
        }
        let is_clear = (0..PATIENCE_MS).any(|waited| {
            std::thread::sleep(Duration::from_millis(waited.min(1)));
            self.traced_calls.load(SeqCst) == 0
        });
        is_clear.then(stop_recording);
        self.mode.store(if is_clear { COUNTING } else { TRACING }, SeqCst);
        is_clear
    }

    /// Whether the launch that this thread is making is traced. If so, it stays so until [`Self::end_call`].
    pub fn begin_call(&self) -> bool {
        if !IS_IN_CALL.replace(true) {
            self.traced_calls.fetch_add(1, SeqCst);
        }
        let is_traced = self.is_tracing();
        if !is_traced {
            self.end_call();
        }
        is_traced
    }

    pub fn end_call(&self) {
        if IS_IN_CALL.take() {
            self.traced_calls.fetch_sub(1, SeqCst);
        }
    }

    /// `None` if launches are no longer counted. Tracing cannot resume until `change` returns.
    pub fn while_counting<T>(&self, change: impl FnOnce() -> T) -> Option<T> {
        self.switch(COUNTING, COUNTING, change)
    }

    pub fn end_counting(&self, record: impl FnOnce()) {
        self.switch(COUNTING, TRACING, record);
    }

    /// A trusted one. During a capture there is none, since a launch may only be adding to a graph.
    pub fn forecast(&self, shape: Shape) -> Option<Forecast> {
        let forecast = os::lock(&self.forecasts).get(shape);
        forecast.filter(|forecast| forecast.is_trusted && !self.is_capturing())
    }

    pub fn is_capturing(&self) -> bool {
        self.open_captures.load(SeqCst) > 0
    }

    pub(super) fn capture_began(&self) {
        self.open_captures.fetch_add(1, SeqCst);
    }

    pub(super) fn capture_ended(&self) {
        let _ = self.open_captures.fetch_update(SeqCst, SeqCst, |open| open.checked_sub(1));
    }

    pub fn shape_of_graph(&self, handle: usize) -> Shape {
        let (serials, last) = &mut *os::lock(&self.graphs);
        shapes::of_graph(*serials.entry(handle).or_insert_with(|| {
            *last += 1;
            *last
        }))
    }

    pub(super) fn forget_graph(&self, handle: usize) {
        os::lock(&self.graphs).0.remove(&handle);
    }
}
