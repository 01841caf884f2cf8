//! The command's allocator, with the `jemalloc` feature. Much of what a request allocates is freed on
//! another thread, which costs more with glibc's.
//!
//! It is not mimalloc, which stays small only by turning huge pages off for the whole process. The
//! app would inherit that.

use std::ffi::{CStr, c_char};

use tikv_jemallocator::Jemalloc;

#[global_allocator]
static ALLOCATOR: Jemalloc = Jemalloc;

/// For little resident memory: one arena, no huge pages, and what is freed goes back soon.
const SETTINGS: &CStr = c"narenas:1,thp:never,dirty_decay_ms:1000";

// SAFETY: jemalloc declares this symbol weakly, as a pointer to a C string, for programs to define.
#[unsafe(export_name = "_rjem_malloc_conf")]
// SAFETY: the pointer is to the first byte of a string that lives as long as the program.
static SETTINGS_POINTER: &c_char = unsafe { &*SETTINGS.as_ptr() };
