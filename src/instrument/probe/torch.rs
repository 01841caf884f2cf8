//! Follows PyTorch's caching allocator, whose pool the driver cannot see into.
//!
//! `libc10_cuda` reports each tensor to two functions of `libc10`, for PyTorch's profiler. The
//! hook loads this library globally before PyTorch, so the dynamic linker binds those calls to the
//! probe's exports of the same names, which pass them on. A C++ name spells out its argument types:
//! if a release changes them, its calls simply do not come to the probe.

use std::cell::Cell;
use std::ffi::{CStr, c_void};
use std::sync::atomic::{AtomicBool, AtomicPtr, Ordering};

use crate::journal::{Journal, Tensor};
use crate::outbox::Outbox;
use crate::tags::Tags;
use crate::wire::{Memory, Room};
use crate::{os, shapes};

/// `c10::Device`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Device {
    kind: i8,
    index: i8,
}

impl Device {
    pub fn cuda_ordinal(self) -> Option<u32> {
        const CUDA: i8 = 1;
        u32::try_from(self.index).ok().filter(|_| self.kind == CUDA)
    }
}

/// A function of `libc10` that one of the probe's exports hides.
struct Original {
    name: &'static CStr,
    address: AtomicPtr<c_void>,
}

impl Original {
    const fn named(name: &'static CStr) -> Self {
        Self { name, address: AtomicPtr::new(std::ptr::null_mut()) }
    }

    fn get(&self) -> Option<*mut c_void> {
        let mut address = self.address.load(Ordering::Relaxed);
        if address.is_null() {
            // SAFETY: the handle is open, and the name is a C string.
            address =
                unsafe { libc::dlsym(os::open_library(c"libc10.so", true)?.as_ptr(), self.name.as_ptr()) };
            self.address.store(address, Ordering::Relaxed);
        }
        (!address.is_null()).then_some(address)
    }
}

static TENSOR: Original = Original::named(c"_ZN3c1027reportMemoryUsageToProfilerEPvlmmNS_6DeviceE");
static SHORTAGE: Original = Original::named(c"_ZN3c1027reportOutOfMemoryToProfilerElmmNS_6DeviceE");
static IS_LOADED: AtomicBool = AtomicBool::new(false);

thread_local! {
    /// The instant of a failure and the holders then, until the hook's observer says more of it.
    static AT_FAILURE: Cell<Option<(u64, Memory)>> = const { Cell::new(None) };
}

/// Looks the originals up now, which later would be under the allocator's lock.
pub fn prepare() {
    IS_LOADED.store(TENSOR.get().and(SHORTAGE.get()).is_some(), Ordering::Relaxed);
}

pub fn is_loaded() -> bool {
    IS_LOADED.load(Ordering::Relaxed)
}

/// Calls `libc10`'s own `reportMemoryUsageToProfiler`.
pub fn pass_on_tensor(address: *mut c_void, size: i64, allocated: usize, reserved: usize, device: Device) {
    if let Some(original) = TENSOR.get() {
        type TensorFunction = extern "C-unwind" fn(*mut c_void, i64, usize, usize, Device);
        // SAFETY: the symbol's name states this signature.
        let original = unsafe { std::mem::transmute::<*mut c_void, TensorFunction>(original) };
        original(address, size, allocated, reserved, device);
    }
}

/// Calls `libc10`'s own `reportOutOfMemoryToProfiler`.
pub fn pass_on_shortage(size: i64, allocated: usize, reserved: usize, device: Device) {
    if let Some(original) = SHORTAGE.get() {
        type ShortageFunction = extern "C-unwind" fn(i64, usize, usize, Device);
        // SAFETY: the symbol's name states this signature.
        let original = unsafe { std::mem::transmute::<*mut c_void, ShortageFunction>(original) };
        original(size, allocated, reserved, device);
    }
}

/// Keeps the ledger for the tensors in PyTorch's pool.
pub struct TorchMemory {
    pub journal: &'static Journal,
    pub outbox: &'static Outbox,
    pub tags: Tags,
}

impl TorchMemory {
    /// A tensor was allocated, or freed if `size` is negative.
    pub fn on_tensor(&self, device: u32, address: *mut c_void, size: i64, allocated: usize, reserved: usize) {
        if size > 0 {
            shapes::note_allocation(size.unsigned_abs());
        }
        let (address, allocated, reserved) = (address.addr() as u64, allocated as u64, reserved as u64);
        self.journal.list(Tensor { address, size, owner: self.tags.owner(), device, allocated, reserved });
    }

    /// An allocation failed. The allocator is still locked, so nobody has let go of memory yet.
    pub fn on_shortage(&self, device: u32, allocated: usize, reserved: usize) {
        let mut ledger = self.journal.ledger();
        ledger.set_pool(device, allocated as u64, reserved as u64);
        let _ = AT_FAILURE.try_with(|slot| slot.set(Some((os::now(), ledger.snapshot(device)))));
    }

    /// Reports the failure once PyTorch's OOM observer, which runs next on the same thread, has described it.
    pub fn on_observed_shortage(&self, device: u32, requested: u64, room: Room) {
        // The observer has waited for the GIL, and meanwhile a holder's job may have ended.
        let (at, memory) =
            AT_FAILURE.take().unwrap_or_else(|| (os::now(), self.journal.ledger().snapshot(device)));
        self.outbox.send_shortage(at, self.tags.owner(), device, requested, Some(room), memory);
    }
}
