//! Reads failures out of what programs print.

use crate::model::{Failure, FailureKind};

/// The last failure in one whole message, such as an exception or an error body.
pub fn read(message: &[u8]) -> Option<Failure> {
    memchr::memmem::find(message, b"CUDA out of memory").map(|_| Failure::of(FailureKind::DeviceOom))
}

/// Reads a log as its bytes pass, in constant memory.
#[derive(Default)]
pub struct Scanner(());

impl Scanner {
    pub fn feed(&mut self, bytes: &[u8], emit: &mut impl FnMut(Failure)) {
        read(bytes).into_iter().for_each(emit);
    }

    /// The log has ended, or has been quiet for a while: gives what was waiting for more lines.
    pub fn flush(&mut self, _emit: &mut impl FnMut(Failure)) {}
}
