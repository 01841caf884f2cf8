//! Finds a moment when no thread works for a job, and keeps it so while CUPTI starts again.

use std::sync::{Condvar, Mutex, PoisonError};
use std::time::Duration;

use rustc_hash::FxHashMap;

use crate::os;

/// Starting again takes about 20 ms.
const PATIENCE: Duration = Duration::from_millis(100);

#[derive(Default)]
pub struct Gate {
    state: Mutex<State>,
    opened: Condvar,
}

#[derive(Default)]
struct State {
    /// How many threads have each open work's tag.
    threads: FxHashMap<u64, u32>,
    is_shut: bool,
}

/// Opens the gate when it is dropped.
pub struct Shut<'a>(&'a Gate);

impl Gate {
    /// Moves this thread from one work to another; 0 is none. Returns false if the gate stayed shut.
    pub fn pass(&self, from: u64, to: u64) -> bool {
        let mut state = os::lock(&self.state);
        if state.threads.get_mut(&from).is_some_and(|threads| std::mem::replace(threads, *threads - 1) == 1) {
            state.threads.remove(&from);
        }
        if to == 0 {
            return true;
        }
        *state.threads.entry(to).or_default() += 1;
        let waited = self.opened.wait_timeout_while(state, PATIENCE, |state| state.is_shut);
        !waited.unwrap_or_else(PoisonError::into_inner).0.is_shut
    }

    /// A thread that a job started can keep its tag for good.
    pub fn work_ended(&self, owner: u64) {
        os::lock(&self.state).threads.remove(&owner);
    }

    pub fn shut_if_idle(&self) -> Option<Shut<'_>> {
        let mut state = os::lock(&self.state);
        state.is_shut = state.threads.is_empty();
        state.is_shut.then(|| Shut(self))
    }
}

impl Drop for Shut<'_> {
    fn drop(&mut self) {
        os::lock(&self.0.state).is_shut = false;
        self.0.opened.notify_all();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_shuts_only_between_works_and_holds_nobody_for_long() {
        let gate = Gate::default();
        assert!(gate.pass(0, 256) && gate.pass(0, 256) && gate.pass(256, 0));
        assert!(gate.shut_if_idle().is_none());
        gate.work_ended(256);
        let shut = gate.shut_if_idle().unwrap();
        assert!(gate.pass(256, 0) && !gate.pass(0, 512));
        drop(shut);
        assert!(gate.pass(512, 768));
    }
}
