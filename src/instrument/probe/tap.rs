//! Sees launches without CUPTI, whose callbacks cost a model that decodes over 3%.
//!
//! CUDA's runtime, cuBLAS and the rest each keep the driver's entry points in a table of their own. The
//! probe puts wrappers there, as memory profilers do with `malloc`. It goes without the callbacks only
//! after they have shown that every launch passes a wrapper.

use std::cell::Cell;
use std::ffi::CStr;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::Relaxed, Ordering::SeqCst};
use std::sync::{PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard};

use crate::shapes::Shape;
use crate::{driver, os, pointers};

/// The wrapped functions, and CUPTI's ids for them.
const NAMES: [&CStr; 4] =
    [c"cuLaunchKernel", c"cuLaunchKernel_ptsz", c"cuLaunchKernelEx", c"cuLaunchKernelEx_ptsz"];
pub const IDS: [u32; 4] = [307, 442, 652, 653];
/// The calls that find an entry point or a kernel. A library that is new to the probe makes one first.
pub const LOOK_UPS: [u32; 4] = [23, 626, 677, 681];
/// So many launches in a row must have passed a wrapper.
const PROOF: u64 = 10_000;
/// A launch may have read its table this long before its callback.
const IN_PASSING_NS: u64 = 20_000_000;

/// The driver's own functions. A forked child keeps the wrappers, so these outlive a session.
static ORIGINALS: [AtomicUsize; 4] = [const { AtomicUsize::new(0) }; 4];

#[derive(Clone, Copy)]
pub enum Passing {
    Noted,
    ToNote(Shape),
}

thread_local! {
    /// The launch that a wrapper is passing on, until CUPTI's callback takes it.
    pub static PASSING: Cell<Option<Passing>> = const { Cell::new(None) };
}

/// It is set before that wrapper is put anywhere.
pub fn original(index: usize) -> usize {
    ORIGINALS[index].load(Relaxed)
}

#[derive(Default)]
pub struct Tap {
    proof: AtomicU64,
    missed_at: AtomicU64,
    installed_at: AtomicU64,
    /// Some code keeps an entry point where it cannot be found, as ctypes does on the heap.
    is_hopeless: AtomicBool,
    /// Whether CUPTI's callbacks for these launches may be off.
    pub is_alone: AtomicBool,
    /// Each launch reads it. If a callback goes off between a launch's entry and its exit, CUPTI 13.0 takes that
    /// thread to be in the call for good, and gives all its later launches one correlation id.
    passage: RwLock<()>,
}

impl Tap {
    /// CUPTI's callback has seen a launch.
    pub fn check(&self, was_wrapped: bool) {
        if was_wrapped {
            self.proof.fetch_add(1, SeqCst);
        } else {
            self.doubt();
            self.missed_at.store(os::now(), Relaxed);
        }
    }

    /// The callbacks do not go off until it is dropped.
    pub fn begin_launch(&self) -> RwLockReadGuard<'_, ()> {
        self.passage.read().unwrap_or_else(PoisonError::into_inner)
    }

    /// Keeps launches in their wrappers until it is dropped. It never waits for one, which could take long.
    pub fn hold_if_idle(&self) -> Option<RwLockWriteGuard<'_, ()>> {
        self.passage.try_write().ok()
    }

    pub fn doubt(&self) {
        self.proof.store(0, SeqCst);
    }

    pub fn is_proven(&self) -> bool {
        self.proof.load(SeqCst) >= PROOF && !self.has_missed() && !self.is_hopeless.load(Relaxed)
    }

    fn has_missed(&self) -> bool {
        self.missed_at.load(Relaxed) > self.installed_at.load(Relaxed) + IN_PASSING_NS
    }

    /// Puts the wrappers in place, if a launch has gone past them since the last time.
    pub fn install(&self, wrappers: [usize; 4]) {
        if !self.has_missed() || self.is_hopeless.load(Relaxed) {
            return;
        }
        let mut swaps = Vec::new();
        for ((name, original), wrapper) in NAMES.iter().zip(&ORIGINALS).zip(wrappers) {
            let address = driver::function(name).map_or(0, |it| it.as_ptr().expose_provenance());
            original.store(address, SeqCst);
            swaps.extend((address != 0).then_some((address, wrapper)));
        }
        // SAFETY: each wrapper has its function's signature, calls it, and is never unloaded.
        self.is_hopeless.store(unsafe { pointers::replace(&swaps) } == 0, Relaxed);
        self.installed_at.store(os::now(), Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use cudarc::cupti::sys::CUpti_driver_api_trace_cbid::*;

    use super::*;

    #[test]
    fn numbers_match_nvidias() {
        let theirs = [
            CUPTI_DRIVER_TRACE_CBID_cuLaunchKernel,
            CUPTI_DRIVER_TRACE_CBID_cuLaunchKernel_ptsz,
            CUPTI_DRIVER_TRACE_CBID_cuLaunchKernelEx,
            CUPTI_DRIVER_TRACE_CBID_cuLaunchKernelEx_ptsz,
            CUPTI_DRIVER_TRACE_CBID_cuModuleGetFunction,
            CUPTI_DRIVER_TRACE_CBID_cuGetProcAddress,
            CUPTI_DRIVER_TRACE_CBID_cuGetProcAddress_v2,
            CUPTI_DRIVER_TRACE_CBID_cuLibraryGetKernel,
        ];
        assert_eq!([IDS, LOOK_UPS].concat(), theirs.map(|id| id as u32));
    }
}
