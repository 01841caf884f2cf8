//! Makes cudarc call the driver that the app has loaded, and no other.
//!
//! cudarc asks for `libcuda.so` first. With the toolkit's stubs on `LD_LIBRARY_PATH`, that is a stub
//! which fails every call, while the app has the real `libcuda.so.1`.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr::{self, NonNull};
use std::sync::atomic::{AtomicBool, AtomicPtr, Ordering};

use crate::os;

/// The loader would compare the name with those of hundreds of libraries, for each event pair.
static DRIVER: AtomicPtr<c_void> = AtomicPtr::new(ptr::null_mut());

fn loaded() -> Option<NonNull<c_void>> {
    NonNull::new(DRIVER.load(Ordering::Relaxed)).or_else(|| {
        os::open_library(c"libcuda.so.1", true).inspect(|it| DRIVER.store(it.as_ptr(), Ordering::Relaxed))
    })
}

/// The address of one of the driver's functions.
pub fn function(name: &CStr) -> Option<NonNull<c_void>> {
    // SAFETY: the handle is open, and the name is a C string.
    NonNull::new(unsafe { libc::dlsym(loaded()?.as_ptr(), name.as_ptr()) })
}

/// Ask this before calling cudarc, which panics without a driver.
pub fn is_loaded() -> bool {
    loaded().is_some()
}

/// Event pairs need `cuCtxGetId`, which came with CUDA 12. cudarc panics without that too.
pub fn can_time_with_events() -> bool {
    static CAN: AtomicBool = AtomicBool::new(false);
    CAN.load(Ordering::Relaxed)
        || function(c"cuCtxGetId").inspect(|_| CAN.store(true, Ordering::Relaxed)).is_some()
}

/// Of the device that this thread is using.
pub fn free_bytes() -> Option<u64> {
    let (free, _) = is_loaded().then(cudarc::driver::result::mem_get_info)?.ok()?;
    Some(free as u64)
}

/// `build.rs` links this in as the probe's own `dlopen`, whose only caller is cudarc.
#[unsafe(no_mangle)]
pub extern "C" fn gpuspan_open_driver(_name: *const c_char, _flags: c_int) -> *mut c_void {
    loaded().map_or(ptr::null_mut(), NonNull::as_ptr)
}
