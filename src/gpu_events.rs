//! Times GPU work with pairs of CUDA events, and never waits for the device.
//!
//! A pair measures all that its stream did between the two events, idle gaps and other
//! threads' kernels included, so it is an upper bound. It is within 2% of the kernel's own
//! time from about 3 ms up, and says little about tiny kernels.

use std::ptr;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use cudarc::driver::result::{self, event};
use cudarc::driver::sys::{self, CUcontext, CUevent, CUresult, CUstream};
use cudarc::driver::{CudaContext, CudaStream, DriverError};

/// With this many pairs unfinished, further work goes untimed.
const MAX_PENDING: usize = 4096;

/// Times work on the streams of one CUDA context. Each timing carries a label of type `T`.
///
/// ```no_run
/// # fn main() -> Result<(), cudarc::driver::DriverError> {
/// let context = cudarc::driver::CudaContext::new(0)?;
/// let stream = context.default_stream();
/// let timer = gpuspan::gpu_events::EventTimer::new(&context)?;
/// let zeros = timer.time(&stream, "clear", || stream.alloc_zeros::<f32>(1 << 20))?;
/// // Later, and on any thread:
/// for (label, elapsed) in timer.harvest() {
///     println!("{label}: {elapsed:?}");
/// }
/// # Ok(())
/// # }
/// ```
pub struct EventTimer<T> {
    context: Context,
    state: Mutex<State<T>>,
}

struct State<T> {
    pool: Vec<Pair>,
    pending: Vec<(Pair, T)>,
}

/// Two events, of which the first may have been recorded.
pub(crate) struct Pair(CUevent, CUevent);

// SAFETY: the driver lets any thread use an event.
unsafe impl Send for Pair {}

struct Context {
    handle: CUcontext,
    /// A reset keeps a primary context's handle, but changes its id and destroys its events.
    id: u64,
    _owner: Option<Arc<CudaContext>>,
}

// SAFETY: the driver lets a context be current on several threads at once.
unsafe impl Send for Context {}
// SAFETY: as above; the handle is never written.
unsafe impl Sync for Context {}

impl Context {
    /// # Safety
    /// `handle` must outlive the result, as a primary context's handle always does.
    unsafe fn new(handle: CUcontext, owner: Option<Arc<CudaContext>>) -> Result<Self, DriverError> {
        let mut id = 0;
        // SAFETY: the caller vouches for the handle.
        unsafe { sys::cuCtxGetId(handle, &mut id) }.result()?;
        Ok(Self { handle, id, _owner: owner })
    }

    fn is_alive(&self) -> bool {
        // SAFETY: the handle outlives `self`.
        unsafe { Self::new(self.handle, None) }.is_ok_and(|now| now.id == self.id)
    }

    /// Runs `calls` with this context current, and leaves the thread as it was.
    fn enter<R>(&self, calls: impl FnOnce() -> Result<R, DriverError>) -> Result<R, DriverError> {
        if !self.is_alive() {
            return Err(DriverError(CUresult::CUDA_ERROR_CONTEXT_IS_DESTROYED));
        }
        // In the default mode, querying an event would invalidate any other thread's graph capture.
        let mut mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        // SAFETY: the context is alive, the pointers are to locals, and both changes are undone.
        unsafe {
            sys::cuCtxPushCurrent_v2(self.handle).result()?;
            let relaxed = sys::cuThreadExchangeStreamCaptureMode(&mut mode).result();
            let outcome = relaxed.and_then(|()| calls());
            if relaxed.is_ok() {
                let _ = sys::cuThreadExchangeStreamCaptureMode(&mut mode);
            }
            let _ = sys::cuCtxPopCurrent_v2(&mut ptr::null_mut());
            outcome
        }
    }
}

impl<T> EventTimer<T> {
    /// Makes a timer for the streams of `context`.
    pub fn new(context: &Arc<CudaContext>) -> Result<Self, DriverError> {
        // SAFETY: the clone keeps the context alive.
        Ok(Self::within(unsafe { Context::new(context.cu_ctx(), Some(context.clone())) }?))
    }

    fn within(context: Context) -> Self {
        Self { context, state: Mutex::new(State { pool: Vec::new(), pending: Vec::new() }) }
    }

    /// Calls `launch` and times what it puts on `stream`. If that cannot be done, as when the
    /// stream is being captured into a graph, `launch` is still called and `label` is dropped.
    pub fn time<R>(&self, stream: &CudaStream, label: T, launch: impl FnOnce() -> R) -> R {
        self.time_with(stream, || label, launch)
    }

    /// Makes no label during a capture, when nothing runs. The check in [`Self::record`] comes too
    /// late for that: a label that was made after the first event would be timed with the launch.
    pub(crate) fn time_with<R>(
        &self,
        stream: &CudaStream,
        label: impl FnOnce() -> T,
        launch: impl FnOnce() -> R,
    ) -> R {
        // SAFETY: the borrow keeps the stream alive.
        if self.context.enter(|| unsafe { is_capturing(stream.cu_stream()) }).unwrap_or(false) {
            return launch();
        }
        let label = label();
        // SAFETY: the borrow keeps the stream alive.
        let pair = unsafe { self.start(stream.cu_stream()) };
        let launched = launch();
        if let Some(pair) = pair {
            // SAFETY: as above.
            unsafe { self.stop(pair, stream.cu_stream(), label) };
        }
        launched
    }

    /// Takes the timings that have finished. The time is `None` if the device failed.
    pub fn harvest(&self) -> Vec<(T, Option<Duration>)> {
        // The driver is not called under the lock, which launching threads need.
        let pending = std::mem::take(&mut self.state().pending);
        let (mut finished, mut waiting, mut free) = (Vec::new(), Vec::new(), Vec::new());
        for (pair, label) in pending {
            // SAFETY: both events are ours, of a live context, and have been recorded.
            let read = || unsafe { event::query(pair.1).and_then(|()| event::elapsed(pair.0, pair.1)) };
            match self.context.enter(read) {
                Err(DriverError(CUresult::CUDA_ERROR_NOT_READY)) => waiting.push((pair, label)),
                elapsed => {
                    let seconds = elapsed.ok().map(|millis| f64::from(millis) / 1000.0);
                    finished
                        .push((label, seconds.and_then(|seconds| Duration::try_from_secs_f64(seconds).ok())));
                    free.push(pair);
                }
            }
        }
        let mut state = self.state();
        state.pool.append(&mut free);
        state.pending.splice(0..0, waiting);
        finished
    }

    /// The least `key` among unfinished timings.
    pub(crate) fn least_pending(&self, key: impl Fn(&T) -> u64) -> Option<u64> {
        self.state().pending.iter().map(|(_, label)| key(label)).min()
    }

    /// # Safety
    /// `stream` must be alive, or null for the default stream.
    pub(crate) unsafe fn start(&self, stream: CUstream) -> Option<Pair> {
        let pooled = {
            let mut state = self.state();
            (state.pending.len() < MAX_PENDING).then(|| state.pool.pop())?
        };
        let create = || event::create(sys::CUevent_flags::CU_EVENT_DEFAULT);
        let pair = pooled.or_else(|| self.context.enter(|| Ok(Pair(create()?, create()?))).ok())?;
        // SAFETY: the caller vouches for the stream.
        if unsafe { self.record(pair.0, stream) } {
            return Some(pair);
        }
        self.state().pool.push(pair);
        None
    }

    /// # Safety
    /// As for [`Self::start`], which must have given `pair`.
    pub(crate) unsafe fn stop(&self, pair: Pair, stream: CUstream, label: T) {
        // SAFETY: the caller vouches for the stream.
        if unsafe { self.record(pair.1, stream) } {
            self.state().pending.push((pair, label));
        } else {
            self.state().pool.push(pair);
        }
    }

    /// Refuses during a capture: the event would become a node of the app's graph.
    ///
    /// # Safety
    /// As for [`Self::start`], and `event` must be one of this timer's.
    unsafe fn record(&self, event: CUevent, stream: CUstream) -> bool {
        // SAFETY: the event is ours and the caller vouches for the stream.
        let recorded = self.context.enter(|| unsafe {
            if is_capturing(stream)? { Ok(false) } else { event::record(event, stream).map(|()| true) }
        });
        recorded.unwrap_or(false)
    }

    fn state(&self) -> MutexGuard<'_, State<T>> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// # Safety
/// `stream` must be alive, or null for the default stream.
unsafe fn is_capturing(stream: CUstream) -> Result<bool, DriverError> {
    // SAFETY: the caller vouches for the stream.
    Ok(unsafe { result::stream::is_capturing(stream) }?
        != sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE)
}

/// For the probe, which is a guest in a process whose contexts are not its own.
#[allow(dead_code, reason = "the library and the probe share this file")]
impl<T> EventTimer<T> {
    /// A timer for the primary context that this thread uses or, on a thread that has made no
    /// CUDA call yet, the first one in use. It never creates a context: one takes 500 MiB.
    pub(crate) fn for_context_in_use() -> Option<Self> {
        let current = result::ctx::get_current().ok()?;
        let mut in_use = (0..result::device::get_count().ok()?).filter_map(|ordinal| {
            let device = result::device::get(ordinal).ok()?;
            let (mut flags, mut active) = (0, 0);
            // SAFETY: the device is the driver's and the pointers are to locals. The app has
            // retained the context, so retaining and releasing it only yields its handle.
            unsafe {
                sys::cuDevicePrimaryCtxGetState(device, &mut flags, &mut active).result().ok()?;
                let handle = (active != 0).then(|| result::primary_ctx::retain(device).ok())??;
                result::primary_ctx::release(device).ok().map(|()| handle)
            }
        });
        let handle = in_use.find(|handle| current.is_none_or(|current| current == *handle))?;
        // SAFETY: it is a primary context.
        Some(Self::within(unsafe { Context::new(handle, None) }.ok()?))
    }

    pub(crate) fn context_id(&self) -> u64 {
        self.context.id
    }
}

impl<T> Drop for EventTimer<T> {
    fn drop(&mut self) {
        let state = self.state.get_mut().unwrap_or_else(PoisonError::into_inner);
        for pair in state.pool.iter().chain(state.pending.iter().map(|(pair, _)| pair)) {
            // SAFETY: the events are ours and are not used again; the driver allows destroying
            // one that has not completed.
            let _ = self.context.enter(|| unsafe { event::destroy(pair.0).and(event::destroy(pair.1)) });
        }
    }
}
