//! The probe: the library that CUDA (`CUDA_INJECTION64_PATH`) and the Python hook load into the app.
//!
//! It is a guest. On the app's threads it only writes to bounded queues and tables, no panic leaves it,
//! and whatever fails makes it do less, never the app. Only `guard`, which must be asked for, makes the app wait.
//!
//! Imports point one way, as `tests/test_layers.py` checks. This file, `callbacks` and `wrappers` hold the
//! functions that C calls, and `session` builds the parts. No part below them knows of the session.

mod allocations;
mod buffers;
mod callbacks;
mod connection;
mod control;
mod cupti;
mod discovery;
mod driver;
mod forecast;
#[path = "../../gpu_events.rs"]
pub mod gpu_events;
mod guard;
mod journal;
mod launches;
mod ledger;
mod notes;
mod os;
mod outbox;
mod pointers;
mod receipts;
mod session;
mod shapes;
mod shortages;
mod tags;
mod tap;
mod timers;
mod torch;
mod tracer;
#[path = "../wire.rs"]
mod wire;
mod worker;
mod wrappers;

use std::ffi::{CStr, c_char, c_int, c_void};

use guard::{Guard, allocator};
use os::contained;
use session::Session;

fn with_session(body: impl FnOnce(&'static Session)) {
    contained(|| Session::get_or_start().map(body));
}

fn with_guard<T>(body: impl FnOnce(&'static Guard) -> Option<T>) -> Option<T> {
    contained(|| body(Session::get_or_start()?.guard?))
}

/// Called by the CUDA driver while it initializes. Anything but 1 would fail the app's `cuInit`.
#[unsafe(no_mangle)]
pub extern "C" fn InitializeInjection() -> c_int {
    with_session(|session| session.control.attach_cupti(callbacks::CALLBACKS));
    1
}

/// Gives this thread's launches the tag, from now on. 0 is no tag.
#[unsafe(no_mangle)]
pub extern "C" fn gpuspan_bind(tag: u64) {
    with_session(|session| session.bind(tag));
}

/// Whether this thread has launched a kernel since [`gpuspan_bind`]. It is 0 where launches are not seen.
#[unsafe(no_mangle)]
pub extern "C" fn gpuspan_has_launched() -> c_int {
    tags::has_launched().into()
}

/// Passes a message from the hook to the sidecar. `ended` is the tag of the work that it ends, or 0.
///
/// # Safety
/// `json` must be a NUL-terminated string.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpuspan_send(json: *const c_char, ended: u64) {
    // SAFETY: the caller vouches for the string.
    let json = unsafe { CStr::from_ptr(json) };
    with_session(|session| {
        let message = wire::Message::Hook(json.to_string_lossy().into_owned());
        if ended == 0 { session.outbox.send(message) } else { session.end_work(ended, message) }
    });
}

/// Records a CUDA event on the default stream. Null if the app is not using CUDA.
#[unsafe(no_mangle)]
pub extern "C" fn gpuspan_timer_start() -> *mut c_void {
    let started = contained(|| {
        let session = Session::get_or_start()?;
        let _visit = session.forecasting.gate.visit()?;
        session.timers.start()
    });
    started.map_or(std::ptr::null_mut(), |started| Box::into_raw(Box::new(started)).cast())
}

/// Records the second event. The time between the two is reported under `tag`.
///
/// # Safety
/// `started` must come from [`gpuspan_timer_start`], not be null, and not be used again.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpuspan_timer_stop(started: *mut c_void, tag: u64) {
    // SAFETY: the caller hands back the box.
    let started = unsafe { Box::from_raw(started.cast::<timers::Started>()) };
    with_session(|session| {
        // Two events are a smaller loss than a call to CUDA while CUPTI is finalized.
        if let Some(_visit) = session.forecasting.gate.visit() {
            session.timers.stop(*started, tag);
        }
    });
}

/// Leaves CUPTI to the app's own profiler (`1`), or takes it back (`0`).
#[unsafe(no_mangle)]
pub extern "C" fn gpuspan_step_aside(aside: c_int) {
    with_session(|session| session.control.step_aside(aside != 0));
}

/// Says that PyTorch has been loaded.
#[unsafe(no_mangle)]
pub extern "C" fn gpuspan_follow_torch() {
    torch::prepare();
}

/// PyTorch's OOM observer, with its arguments.
#[unsafe(no_mangle)]
pub extern "C" fn gpuspan_out_of_memory(device: u32, requested: u64, allowed: u64, free: u64) {
    with_session(|session| {
        session.torch_memory.on_observed_shortage(device, requested, wire::Room { allowed, free })
    });
}

/// Says that the tensor at this address is part of a model.
#[unsafe(no_mangle)]
pub extern "C" fn gpuspan_mark_weights(address: u64) {
    with_session(|session| session.journal.ledger().mark_weights(address));
}

/// Has failures of PyTorch's allocator wait. Returns whether they will.
///
/// # Safety
/// As for [`allocator::install`].
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpuspan_guard_torch() -> bool {
    unsafe extern "C-unwind" fn stand_in(this: *mut c_void, bytes: usize) -> allocator::DataPtr {
        // SAFETY: only the allocator's table leads here.
        unsafe { allocator::allocate(with_guard(Some), this, bytes) }
    }
    // SAFETY: the caller vouches for PyTorch.
    torch::is_loaded() && unsafe { allocator::install(stand_in) }.is_some()
}

/// Says that the process has an allocator that the guard does not know.
#[unsafe(no_mangle)]
pub extern "C" fn gpuspan_guard_stay_out() {
    with_guard(Some).map(Guard::leave_driver_alone);
}

/// Says how much of a device the app allows PyTorch.
#[unsafe(no_mangle)]
pub extern "C" fn gpuspan_guard_limit(device: u32, bytes: u64) {
    with_guard(Some).inspect(|guard| guard.set_limit(device, bytes));
}

/// Says what PyTorch's pool has left of a device, after its cache was emptied.
#[unsafe(no_mangle)]
pub extern "C" fn gpuspan_guard_reserved(device: u32, bytes: u64) {
    with_session(|session| session.journal.ledger().set_reserved(device, bytes));
}

/// Says that this thread runs an event loop.
#[unsafe(no_mangle)]
pub extern "C" fn gpuspan_guard_event_loop() {
    guard::note_event_loop();
}

/// Says whether this thread is capturing a CUDA graph.
#[unsafe(no_mangle)]
pub extern "C" fn gpuspan_guard_capture(is_capturing: bool) {
    guard::note_capture(is_capturing);
}

/// Asks whether a request's job may start. Returns the question's number, or 0 if there is nobody to ask.
///
/// # Safety
/// `traceparent` must be a NUL-terminated string.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpuspan_guard_ask(traceparent: *const c_char) -> u64 {
    // SAFETY: the caller vouches for the string.
    let traceparent = unsafe { CStr::from_ptr(traceparent) }.to_string_lossy().into_owned();
    with_guard(|guard| guard.ask_to_start(traceparent)).unwrap_or(0)
}

/// Whether the job of that question must stay in the queue for now.
#[unsafe(no_mangle)]
pub extern "C" fn gpuspan_guard_is_held(question: u64) -> bool {
    with_guard(|guard| Some(guard.is_held(question))) == Some(true)
}

/// Ends a question whose job has left the queue, or may.
#[unsafe(no_mangle)]
pub extern "C" fn gpuspan_guard_settle(question: u64) {
    with_guard(Some).inspect(|guard| guard.settle(question, true));
}

/// Waits until PyTorch's cache is to be emptied. Returns whether garbage is to be collected first, which the
/// caller reports by passing that to its next call.
#[unsafe(no_mangle)]
pub extern "C" fn gpuspan_guard_next_chore(has_collected: bool) -> bool {
    with_guard(|guard| Some(guard.next_chore(has_collected))) == Some(true)
}

/// Sends what is left, for a process that is about to end without running exit handlers.
#[unsafe(no_mangle)]
pub extern "C" fn gpuspan_finish() {
    session::at_exit();
}

/// Stands in for `c10::reportMemoryUsageToProfiler`. A negative size is a free.
#[unsafe(export_name = "_ZN3c1027reportMemoryUsageToProfilerEPvlmmNS_6DeviceE")]
pub extern "C-unwind" fn torch_tensor(
    address: *mut c_void,
    size: i64,
    allocated: usize,
    reserved: usize,
    device: torch::Device,
) {
    if let Some(device) = device.cuda_ordinal().filter(|_| size >= 0 || Session::get().is_some()) {
        allocator::note_device(device);
        with_session(|session| session.torch_memory.on_tensor(device, address, size, allocated, reserved));
    }
    torch::pass_on_tensor(address, size, allocated, reserved, device);
}

/// Stands in for `c10::reportOutOfMemoryToProfiler`.
#[unsafe(export_name = "_ZN3c1027reportOutOfMemoryToProfilerElmmNS_6DeviceE")]
pub extern "C-unwind" fn torch_shortage(size: i64, allocated: usize, reserved: usize, device: torch::Device) {
    if let Some(device) = device.cuda_ordinal() {
        with_session(|session| session.torch_memory.on_shortage(device, allocated, reserved));
        with_guard(Some).inspect(|guard| guard.report_gaps(reserved.saturating_sub(allocated) as u64));
        // SAFETY: this is that report, and nothing here is to be dropped.
        unsafe { allocator::call_off_attempt(device) };
    }
    torch::pass_on_shortage(size, allocated, reserved, device);
}
