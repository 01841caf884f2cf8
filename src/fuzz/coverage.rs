//! Reads LLVM's counters of the edges that have run. A build without them has no coverage.
//!
//! libFuzzer would need a target crate of its own, and the parsers are private.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicU8, Ordering};

static COUNTERS: OnceLock<&'static [AtomicU8]> = OnceLock::new();

/// Instrumented code calls this before `main`.
#[unsafe(no_mangle)]
unsafe extern "C" fn __sanitizer_cov_8bit_counters_init(start: *const AtomicU8, end: *const AtomicU8) {
    // SAFETY: LLVM passes the bounds of one static array of bytes.
    COUNTERS.get_or_init(|| unsafe { std::slice::from_raw_parts(start, end.offset_from_unsigned(start)) });
}

/// For each edge, a bit for each order of magnitude of its count in one round.
#[derive(Default)]
pub struct Coverage(Vec<u8>);

impl Coverage {
    /// Only one test may run at a time.
    pub fn restart(&mut self) {
        let counters = COUNTERS.get().copied().unwrap_or_default();
        // SAFETY: atomics may be written through a shared reference, and no other thread runs.
        unsafe { counters.as_ptr().cast_mut().write_bytes(0, counters.len()) };
    }

    /// Since the restart.
    pub fn has_grown(&mut self) -> bool {
        const BLOCK: usize = 256;
        let counters = COUNTERS.get().copied().unwrap_or_default();
        self.0.resize(counters.len(), 0);
        let mut has_grown = false;
        for (counters, seen) in counters.chunks(BLOCK).zip(self.0.chunks_mut(BLOCK)) {
            // Nearly all are zero, and the C library has no counters to slow it down.
            // SAFETY: both have at least this length.
            if unsafe {
                libc::memcmp(counters.as_ptr().cast(), [0_u8; BLOCK].as_ptr().cast(), counters.len())
            } == 0
            {
                continue;
            }
            for (counter, seen) in counters.iter().zip(seen) {
                if let Some(magnitude) = counter.load(Ordering::Relaxed).checked_ilog2() {
                    has_grown |= *seen & 1 << magnitude == 0;
                    *seen |= 1 << magnitude;
                }
            }
        }
        has_grown
    }

    pub fn edges(&self) -> usize {
        self.0.iter().filter(|seen| **seen != 0).count()
    }
}
