//! The calls to CUPTI that start, stop and restart its tracing. `control` decides when they are made.

use std::cell::Cell;
use std::ptr;

use cudarc::driver::result::ctx;

use crate::cupti::{self, Cupti, GET_CONTEXT, SUCCESS};
use crate::forecast::{self, Forecasting};
use crate::{allocations, os, tap};

const KINDS: [u32; 3] = [cupti::KIND_CONCURRENT_KERNEL, cupti::KIND_MEMCPY, cupti::KIND_PEER_MEMCPY];
const MAX_FUNCTION_ID: u32 = 1024;

thread_local! {
    /// Whether this thread's next `cuCtxGetCurrent` is to finalize CUPTI.
    static FINALIZES: Cell<bool> = const { Cell::new(false) };
}

/// CUPTI while it traces for us.
pub struct Tracer {
    cupti: &'static Cupti,
    /// Without a subscription, launches are learnt from API records.
    subscriber: Option<usize>,
}

impl Tracer {
    /// `after_profiler` says that the app's profiler has had CUPTI. It keeps its subscription
    /// and its clock when it stops, but no longer uses them.
    pub fn start(cupti: &'static Cupti, after_profiler: bool) -> Result<Self, String> {
        let tracer = Self::subscribe(cupti, after_profiler)?;
        if after_profiler {
            // SAFETY: the pointer is to a function of this library, which is never unloaded.
            unsafe { (cupti.register_clock)(wall_clock) };
        }
        if let Err(reason) = record(cupti) {
            tracer.stop();
            return Err(reason);
        }
        tracer.watch_launches(true);
        Ok(tracer)
    }

    fn subscribe(cupti: &'static Cupti, after_profiler: bool) -> Result<Self, String> {
        let mut handle = 0;
        // SAFETY: the pointers are to a local and to a function of this library, which is never unloaded.
        match unsafe { (cupti.subscribe)(&mut handle, cupti.callbacks.on_call, ptr::null_mut()) } {
            SUCCESS => Ok(Self { cupti, subscriber: Some(handle) }),
            cupti::HAS_SUBSCRIBER if after_profiler => Ok(Self { cupti, subscriber: None }),
            cupti::HAS_SUBSCRIBER => Err("another tool, such as Nsight or a debugger, is using CUPTI".into()),
            status => Err(cupti::refusal_to_start(status)),
        }
    }

    /// Finalizes CUPTI, whose records must be off, and subscribes again. If CUPTI is not finalized, that is
    /// not tried again. NVIDIA asks that it be done on the way out of a CUDA call, so this makes one.
    pub fn restart_unrecorded(self, forecasting: &Forecasting) -> Result<Self, String> {
        FINALIZES.set(true);
        self.watch_own_call();
        os::contained(|| ctx::get_current().ok());
        if FINALIZES.take() {
            // The callback stays on, since another thread may be in that call.
            forecasting.forbid_finalizing();
            return Ok(self);
        }
        Self::subscribe(self.cupti, false).inspect(|tracer| tracer.watch_launches(true))
    }

    fn watch_own_call(&self) {
        if let Some(subscriber) = self.subscriber {
            // SAFETY: all arguments are plain numbers or our subscription.
            unsafe { (self.cupti.enable_callback)(1, subscriber, cupti::DOMAIN_DRIVER, GET_CONTEXT) };
        }
    }

    /// An older CUPTI rejects the ids that it does not know, which is harmless.
    fn watch_launches(&self, on: bool) {
        let cupti = self.cupti;
        // SAFETY: all arguments are plain numbers or our subscription.
        unsafe {
            if let Some(subscriber) = self.subscriber {
                let others = allocations::ids().chain(forecast::calls::ids()).chain(tap::LOOK_UPS);
                for id in cupti::driver_launch_ids().chain(others) {
                    (cupti.enable_callback)(on.into(), subscriber, cupti::DOMAIN_DRIVER, id);
                }
                return;
            }
            let switch = if on { cupti.enable } else { cupti.disable };
            switch(cupti::KIND_DRIVER);
            switch(cupti::KIND_RUNTIME);
            // After a profiler, enabling single functions has no effect, but muting the rest does.
            let Some([driver, runtime]) = cupti.enable_api.filter(|_| on) else { return };
            for id in 1..MAX_FUNCTION_ID {
                driver(id, cupti::driver_launch_ids().any(|launch| launch == id).into());
                runtime(id, cupti::runtime_launch_ids().any(|launch| launch == id).into());
            }
        }
    }

    pub fn subscriber(&self) -> Option<usize> {
        self.subscriber
    }

    /// Makes CUPTI deliver the buffers whose records are complete. It does not wait for the device.
    pub fn flush(&self) {
        // SAFETY: no arguments but a flag.
        unsafe { (self.cupti.flush)(0) };
    }

    /// Add this to a time on CUPTI's clock to get one on ours.
    pub fn clock_offset(&self) -> i64 {
        let readings = (0..3).map(|_| {
            let (before, mut theirs) = (os::now(), 0);
            // SAFETY: the pointer is to a local.
            unsafe { (self.cupti.timestamp)(&mut theirs) };
            let took = os::now() - before;
            (took, (before + took / 2).wrapping_sub(theirs) as i64)
        });
        readings.min().map_or(0, |(_, offset)| offset)
    }

    /// Records that were begun are still delivered.
    pub fn stop_recording(&self) {
        // SAFETY: the argument is a plain number.
        KINDS.iter().for_each(|kind| _ = unsafe { (self.cupti.disable)(*kind) });
    }

    pub fn stop(self) {
        self.watch_launches(false);
        self.stop_recording();
        // SAFETY: no arguments but a flag.
        unsafe { (self.cupti.flush)(1) };
        // SAFETY: the subscription is ours.
        self.subscriber.map(|subscriber| unsafe { (self.cupti.unsubscribe)(subscriber) });
    }
}

/// Switches the callbacks for the launches that `tap` can see.
pub fn watch_kernels(cupti: &Cupti, subscriber: usize, on: bool) {
    for id in tap::IDS {
        // SAFETY: all arguments are plain numbers or our subscription.
        unsafe { (cupti.enable_callback)(on.into(), subscriber, cupti::DOMAIN_DRIVER, id) };
    }
}

/// Makes CUPTI record kernels and copies. From a launch's callback, that includes the launch.
pub fn record(cupti: &Cupti) -> Result<(), String> {
    // SAFETY: the pointers are to locals and to functions of this library, which is never unloaded.
    unsafe {
        // With one shared buffer, nothing is delivered for as long as any thread has a kernel in flight.
        (cupti.set_attribute)(cupti::PER_THREAD_BUFFERS, &mut 1, ptr::from_mut(&mut 1_u8).cast());
        let registered =
            (cupti.register_buffers)(cupti.callbacks.buffer_requested, cupti.callbacks.buffer_completed);
        let status = if registered == SUCCESS { (cupti.enable)(KINDS[0]) } else { registered };
        if status != SUCCESS {
            return Err(format!("CUPTI would not record kernels (error {status})"));
        }
        KINDS[1..].iter().for_each(|kind| _ = (cupti.enable)(*kind));
    }
    Ok(())
}

/// Finalizes CUPTI on the way out of the call that [`Tracer::restart_unrecorded`] makes.
///
/// # Safety
/// It must be called from CUPTI's callback for `cuCtxGetCurrent`, which may not read its data afterwards.
pub unsafe fn finalize_if_due(cupti: &Cupti, forecasting: &Forecasting, is_exit: bool) {
    if is_exit && FINALIZES.get() && forecasting.may_finalize() {
        // SAFETY: this is the way out of a CUDA call, as NVIDIA asks.
        FINALIZES.set(unsafe { (cupti.finalize)() } != SUCCESS);
    }
}

/// CUPTI's default clock.
extern "C" fn wall_clock() -> u64 {
    os::clock(libc::CLOCK_REALTIME)
}
