//! Tells the threads that read devices whether any job wants their figures.

use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

#[derive(Default)]
pub struct Demand {
    has_jobs: Mutex<bool>,
    risen: Condvar,
}

impl Demand {
    fn lock(&self) -> MutexGuard<'_, bool> {
        self.has_jobs.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn set(&self, has_jobs: bool) {
        if !std::mem::replace(&mut *self.lock(), has_jobs) && has_jobs {
            self.risen.notify_all();
        }
    }

    /// Waits at most `patience` for a job, and returns whether there is one.
    pub(super) fn wait(&self, patience: Duration) -> bool {
        let waited = self.risen.wait_timeout_while(self.lock(), patience, |has_jobs| !*has_jobs);
        *waited.unwrap_or_else(PoisonError::into_inner).0
    }
}
