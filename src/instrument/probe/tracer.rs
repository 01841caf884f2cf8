//! Starts and stops CUPTI's tracing.

use std::ffi::c_void;
use std::ptr;

use crate::cupti::{self, CallbackData, Cupti, SUCCESS};
use crate::session::Session;
use crate::{allocations, buffers, contained, os};

const KINDS: [u32; 3] = [cupti::KIND_CONCURRENT_KERNEL, cupti::KIND_MEMCPY, cupti::KIND_PEER_MEMCPY];
const MAX_FUNCTION_ID: u32 = 1024;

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
        let mut handle = 0;
        // SAFETY: the pointers are to locals and to functions of this library, which is never unloaded.
        unsafe {
            let subscriber = match (cupti.subscribe)(&mut handle, on_call, ptr::null_mut()) {
                SUCCESS => Some(handle),
                cupti::HAS_SUBSCRIBER if after_profiler => None,
                cupti::HAS_SUBSCRIBER => {
                    return Err("another tool, such as Nsight or a debugger, is using CUPTI".into());
                }
                status => {
                    return Err(format!(
                        "CUPTI refused to start (error {status}). Check that it is not newer than the driver"
                    ));
                }
            };
            let tracer = Self { cupti, subscriber };
            if after_profiler {
                (cupti.register_clock)(wall_clock);
            }
            // With one shared buffer, nothing is delivered for as long as any thread has a kernel in flight.
            (cupti.set_attribute)(cupti::PER_THREAD_BUFFERS, &mut 1, ptr::from_mut(&mut 1_u8).cast());
            let registered = (cupti.register_buffers)(buffers::requested, buffers::completed);
            let status = if registered == SUCCESS { (cupti.enable)(KINDS[0]) } else { registered };
            if status != SUCCESS {
                tracer.stop();
                return Err(format!("CUPTI would not record kernels (error {status})"));
            }
            KINDS[1..].iter().for_each(|kind| _ = (cupti.enable)(*kind));
            tracer.watch_launches(true);
            Ok(tracer)
        }
    }

    /// An older CUPTI rejects the ids that it does not know, which is harmless.
    fn watch_launches(&self, on: bool) {
        let cupti = self.cupti;
        // SAFETY: all arguments are plain numbers or our subscription.
        unsafe {
            if let Some(subscriber) = self.subscriber {
                for id in cupti::driver_launch_ids().chain(allocations::ids()) {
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

    /// API records carry no sizes.
    pub fn sees_allocations(&self) -> bool {
        self.subscriber.is_some()
    }

    /// Has CUPTI deliver the buffers whose records are complete. It does not wait for the device.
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

    /// Never finalizes CUPTI: that has crashed apps that use graphs.
    pub fn stop(self) {
        self.watch_launches(false);
        // SAFETY: all arguments are plain numbers or our subscription.
        unsafe {
            KINDS.iter().for_each(|kind| _ = (self.cupti.disable)(*kind));
            (self.cupti.flush)(1);
            self.subscriber.map(|subscriber| (self.cupti.unsubscribe)(subscriber));
        }
    }
}

/// CUPTI's default clock.
extern "C" fn wall_clock() -> u64 {
    os::clock(libc::CLOCK_REALTIME)
}

/// Runs on the app's thread, before and after every launch and allocation.
unsafe extern "C" fn on_call(_: *mut c_void, domain: u32, id: u32, data: *const CallbackData) {
    contained(|| {
        let session = Session::get().filter(|_| domain == cupti::DOMAIN_DRIVER)?;
        // SAFETY: for the driver's domain, CUPTI passes its callback data for that function.
        let (call, is_memory) =
            unsafe { (&*data, allocations::on_call(session, session.cupti.get()?, id, &*data)) };
        (!is_memory && call.site == 0).then(|| session.launched(call.correlation))
    });
}
