//! Follows PyTorch's caching allocator, whose pool the driver cannot see into.
//!
//! `libc10_cuda` reports each tensor to two functions of `libc10`, for PyTorch's profiler. The
//! hook loads this library globally before PyTorch, so the dynamic linker binds those calls here,
//! and they are passed on. A C++ name spells out its argument types: if a release changes them,
//! its calls simply do not come here.

use std::cell::Cell;
use std::ffi::{CStr, c_void};
use std::sync::atomic::{AtomicBool, AtomicPtr, Ordering};

use crate::ledger::Block;
use crate::sampling::shapes;
use crate::session::Session;
use crate::wire::{Memory, Room};
use crate::{os, with_session};

/// `c10::Device`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Device {
    kind: i8,
    index: i8,
}

impl Device {
    fn cuda_ordinal(self) -> Option<u32> {
        const CUDA: i8 = 1;
        u32::try_from(self.index).ok().filter(|_| self.kind == CUDA)
    }
}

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

static USAGE: Original = Original::named(c"_ZN3c1027reportMemoryUsageToProfilerEPvlmmNS_6DeviceE");
static SHORTAGE: Original = Original::named(c"_ZN3c1027reportOutOfMemoryToProfilerElmmNS_6DeviceE");
static IS_LOADED: AtomicBool = AtomicBool::new(false);

thread_local! {
    /// The holders at the instant of a failure, until the hook's observer says more of it.
    static AT_FAILURE: Cell<Option<Memory>> = const { Cell::new(None) };
}

/// Looks the originals up now, which later would be under the allocator's lock.
pub fn prepare() {
    IS_LOADED.store(USAGE.get().and(SHORTAGE.get()).is_some(), Ordering::Relaxed);
}

pub fn is_loaded() -> bool {
    IS_LOADED.load(Ordering::Relaxed)
}

/// `c10::reportMemoryUsageToProfiler`. A negative size is a free.
#[unsafe(export_name = "_ZN3c1027reportMemoryUsageToProfilerEPvlmmNS_6DeviceE")]
pub extern "C-unwind" fn report_usage(
    address: *mut c_void,
    size: i64,
    allocated: usize,
    reserved: usize,
    device: Device,
) {
    if let Some(device) = device.cuda_ordinal().filter(|_| size >= 0 || Session::get().is_some()) {
        with_session(|session| {
            let mut ledger = os::lock(&session.ledger);
            // A forked child can drop its parent's tensors, but the pool is not its own.
            if size < 0 && !ledger.has_pool(device) {
                return;
            }
            shapes::note_allocation(size.max(0).unsigned_abs());
            ledger.set_pool(device, allocated as u64, reserved as u64);
            let (address, owner) = (address.addr() as u64, session.owner());
            match u64::try_from(size) {
                Ok(bytes) if ledger.pool_gave(address, Block { owner, bytes, device, is_weights: false }) => {
                }
                Ok(_) => session.count_lost(1),
                Err(_) => ledger.pool_took_back(address),
            }
        });
    }
    if let Some(original) = USAGE.get() {
        type Report = extern "C-unwind" fn(*mut c_void, i64, usize, usize, Device);
        // SAFETY: the symbol's name states this signature.
        let original = unsafe { std::mem::transmute::<*mut c_void, Report>(original) };
        original(address, size, allocated, reserved, device);
    }
}

/// `c10::reportOutOfMemoryToProfiler`. The allocator is still locked, so nobody has let go yet.
#[unsafe(export_name = "_ZN3c1027reportOutOfMemoryToProfilerElmmNS_6DeviceE")]
pub extern "C-unwind" fn report_shortage(size: i64, allocated: usize, reserved: usize, device: Device) {
    if let Some(device) = device.cuda_ordinal() {
        with_session(|session| {
            let mut ledger = os::lock(&session.ledger);
            ledger.set_pool(device, allocated as u64, reserved as u64);
            let _ = AT_FAILURE.try_with(|slot| slot.set(Some(ledger.snapshot(device))));
        });
    }
    if let Some(original) = SHORTAGE.get() {
        type Report = extern "C-unwind" fn(i64, usize, usize, Device);
        // SAFETY: the symbol's name states this signature.
        let original = unsafe { std::mem::transmute::<*mut c_void, Report>(original) };
        original(size, allocated, reserved, device);
    }
}

/// For PyTorch's OOM observer, which runs next on the same thread.
pub fn observed_shortage(session: &'static Session, device: u32, requested: u64, room: Room) {
    let memory = AT_FAILURE.take().unwrap_or_else(|| os::lock(&session.ledger).snapshot(device));
    session.report_shortage(device, requested, Some(room), memory);
}
