//! The few system calls that the standard library does not wrap, and the probe's handling of panics.

use std::ffi::{CStr, c_void};
use std::mem::MaybeUninit;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr::{self, NonNull};
use std::sync::{Mutex, MutexGuard, PoisonError};

pub fn clock(id: libc::clockid_t) -> u64 {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: the pointer is to a local.
    unsafe { libc::clock_gettime(id, &mut time) };
    time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64
}

pub fn now() -> u64 {
    clock(libc::CLOCK_MONOTONIC)
}

/// The two ways in which CUPTI may name this thread.
pub fn thread_ids() -> [u32; 2] {
    // SAFETY: neither call has preconditions. Old C libraries lack a `gettid` function.
    unsafe { [libc::pthread_self() as u32, libc::syscall(libc::SYS_gettid) as u32] }
}

/// A thread started by `spawn` inherits a full mask, so the app's signals never land on it.
pub fn with_signals_blocked<T>(spawn: impl FnOnce() -> T) -> T {
    let (mut all, mut before) = (MaybeUninit::uninit(), MaybeUninit::uninit());
    // SAFETY: `sigfillset` and the first `pthread_sigmask` initialize the sets before they are read.
    unsafe {
        libc::sigfillset(all.as_mut_ptr());
        libc::pthread_sigmask(libc::SIG_SETMASK, all.as_ptr(), before.as_mut_ptr());
        let spawned = spawn();
        libc::pthread_sigmask(libc::SIG_SETMASK, before.as_ptr(), ptr::null_mut());
        spawned
    }
}

/// The handle keeps the library loaded. With `only_if_loaded`, nothing new enters the process.
pub fn open_library(name: &CStr, only_if_loaded: bool) -> Option<NonNull<c_void>> {
    let flags = libc::RTLD_LAZY | if only_if_loaded { libc::RTLD_NOLOAD } else { 0 };
    // This equals `dlopen`, a name that in the probe stands for `driver::gpuspan_open_driver`.
    // SAFETY: the name is a C string, and the only library that is newly loaded is CUPTI.
    NonNull::new(unsafe { libc::dlmopen(libc::LM_ID_BASE, name.as_ptr(), flags) })
}

/// Runs `body`, and turns a panic into `None`. A panic that reached a C caller would abort the app.
pub fn contained<T>(body: impl FnOnce() -> Option<T>) -> Option<T> {
    catch_unwind(AssertUnwindSafe(body)).ok().flatten()
}

/// The probe's data stays usable after a panic, and going on is better than a second one.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
