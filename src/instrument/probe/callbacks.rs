//! The functions that CUPTI calls. Each finds the session and hands the call to the part that it concerns.

use std::ffi::c_void;

use crate::buffers::{self, Completed};
use crate::cupti::{self, CallbackData, Callbacks};
use crate::notes::{Launch, Note};
use crate::os::{self, contained};
use crate::session::Session;
use crate::{forecast, shapes, tags, tap, tracer, wrappers};

pub const CALLBACKS: Callbacks =
    Callbacks { on_call, buffer_requested, buffer_completed, wrappers: wrappers::addresses };

/// Runs on the app's thread, before and after every launch and allocation.
unsafe extern "C" fn on_call(_: *mut c_void, domain: u32, id: u32, data: *const CallbackData) {
    contained(|| {
        let session = Session::get().filter(|_| domain == cupti::DOMAIN_DRIVER)?;
        let Session { control, forecasting, outbox, driver_memory, .. } = session;
        let cupti = control.cupti()?;
        // SAFETY: for the driver's domain, CUPTI passes its callback data for that function. The data
        // is not read after CUPTI is finalized.
        unsafe {
            let call = &*data;
            if id == cupti::GET_CONTEXT {
                tracer::finalize_if_due(cupti, forecasting, call.site != 0);
                return None;
            }
            if tap::LOOK_UPS.contains(&id) {
                control.watch_all_launches();
                return None;
            }
            let is_launch = !driver_memory.on_call(cupti, id, call)
                && !forecast::calls::on_call(forecasting, outbox, session.tags, id, call, || {
                    control.resume_tracing()
                });
            if is_launch && call.site == 0 {
                note_launch(session, id, call);
            } else if is_launch {
                session.owed.returned(call.status.read() == 0);
                forecasting.end_call();
            }
            Some(())
        }
    });
}

/// Tells the worker whose launch this is.
///
/// # Safety
/// `call` must be CUPTI's data for the driver function `id`.
unsafe fn note_launch(session: &Session, id: u32, call: &CallbackData) {
    let Session { tags, forecasting, outbox, tap, .. } = session;
    let mut wrapped = None;
    if cupti::KERNEL_LAUNCHES.contains(&id) {
        tags::note_kernel();
    }
    if tap::IDS.contains(&id) {
        wrapped = match tap::PASSING.take() {
            // If tracing has resumed since, it may be recorded as well.
            Some(tap::Passing::Noted) => return outbox.count_lost((!forecasting.is_counting()).into()),
            Some(tap::Passing::ToNote(shape)) => Some(shape),
            None => None,
        };
        tap.check(wrapped.is_some());
    }
    // SAFETY: the caller vouches for the data.
    let read = || unsafe {
        let graph = forecast::calls::launched_graph(id, call);
        graph.map(|graph| forecasting.shape_of_graph(graph)).or_else(|| shapes::of_launch(id, call))
    };
    let shape = forecasting.is_allowed().then(|| wrapped.or_else(read)).flatten();
    let forecast = session.forecast_or_trace(shape);
    let is_traced = forecast.is_none() && forecasting.begin_call();
    let at = os::now();
    if is_traced && cupti::KERNEL_LAUNCHES.contains(&id) && !forecasting.is_capturing() {
        session.owed.launching(at);
    }
    outbox.note(Note::Launched(Launch {
        correlation: call.correlation,
        tag: tags.current(),
        at,
        shape,
        forecast,
        is_traced,
        is_single: shapes::is_one_kernel(id),
    }));
}

/// Always gives a buffer: CUPTI before 12.9 can crash on a null one.
unsafe extern "C" fn buffer_requested(buffer: *mut *mut u8, size: *mut usize, max_records: *mut usize) {
    let (empty, bytes) = buffers::allocate();
    // SAFETY: the buffer comes from `allocate`.
    contained(|| Session::get().map(|session| unsafe { session.buffers.lend(empty) }));
    // SAFETY: CUPTI passes three valid pointers.
    unsafe { (*buffer, *size, *max_records) = (empty, bytes, 0) };
}

unsafe extern "C" fn buffer_completed(
    context: *mut c_void,
    stream: u32,
    buffer: *mut u8,
    _size: usize,
    used: usize,
) {
    contained(|| {
        let Session { buffers, control, outbox, .. } = Session::get()?;
        // SAFETY: the arguments are CUPTI's own.
        unsafe { buffers.take_back(control.cupti()?, outbox, Completed { context, stream, buffer, used }) };
        Some(())
    });
}
