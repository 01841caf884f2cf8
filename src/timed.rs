//! Work that may never return, such as a call into a hung driver.

use std::sync::mpsc::{self, Receiver};
use std::time::{Duration, Instant};

/// Runs on a thread of its own, which is left behind if it takes too long.
pub struct Timed<T> {
    result: Receiver<T>,
    deadline: Instant,
}

impl<T: Send + 'static> Timed<T> {
    pub fn start(limit: Duration, work: impl FnOnce() -> T + Send + 'static) -> std::io::Result<Self> {
        let (done, result) = mpsc::sync_channel(1);
        std::thread::Builder::new().spawn(move || done.send(work()))?;
        Ok(Self { result, deadline: Instant::now() + limit })
    }

    /// `None` once the limit has passed.
    pub fn wait(self) -> Option<T> {
        self.result.recv_timeout(self.deadline.saturating_duration_since(Instant::now())).ok()
    }
}
