//! Tells who holds a device's memory, when that changes.

use std::cmp::Reverse;
use std::time::{Duration, Instant};

use super::processes;
use crate::model::Holding;

const MAX_HOLDERS: usize = 64;
/// Memory can change hands with the total staying the same.
const LONGEST_GAP: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Holders {
    /// When they were last read, and the memory that was used then.
    read: Option<(Instant, Option<u64>)>,
    told: Option<Vec<Holding>>,
}

impl Holders {
    /// Calls `list`, for each process's id and bytes, only if the answer may have changed.
    pub fn news(
        &mut self,
        used_bytes: Option<u64>,
        list: impl FnOnce() -> Option<Vec<(u32, Option<u64>)>>,
    ) -> Option<Vec<Holding>> {
        if self.read.is_some_and(|(at, used)| used == used_bytes && at.elapsed() < LONGEST_GAP) {
            return None;
        }
        self.read = Some((Instant::now(), used_bytes));
        let mut all = list()?;
        all.sort_unstable_by_key(|&(pid, bytes)| (Reverse(bytes), pid));
        let largest = all.into_iter().take(MAX_HOLDERS);
        let now =
            Some(largest.map(|(pid, bytes)| Holding { pid, name: processes::name(pid), bytes }).collect());
        if now == self.told {
            return None;
        }
        self.told.clone_from(&now);
        now
    }
}
