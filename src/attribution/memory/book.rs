//! The sidecar's copy of one probe's accounts for one device.

use std::collections::{BTreeMap, HashMap};

use crate::model::{MIB, Memory, Party, Pool, Share, Tag};

/// Twice what a probe keeps.
const MAX_SHARES: usize = 8192;

/// One work's own memory.
#[derive(Clone, Copy, Debug, Default)]
pub struct WorkMemory {
    /// Whether its figures come from PyTorch's pool, or from the driver alone. `None` if neither is followed.
    pub is_pooled: Option<bool>,
    pub peak: u64,
    pub retained: u64,
    /// The most that the whole pool had allocated and reserved meanwhile.
    pub pool: Option<(u64, u64)>,
    untagged_growth: u64,
    /// Whether the probe has finished a round of reports since the work's end.
    pub is_reported: bool,
}

impl WorkMemory {
    pub fn see_process(&mut self, pool: Option<Pool>, follows_driver: bool, untagged_growth: u64) {
        self.is_pooled = self.is_pooled.max(pool.map(|_| true).or(follows_driver.then_some(false)));
        self.untagged_growth = self.untagged_growth.max(untagged_growth);
        if let Some(pool) = pool {
            let (allocated, reserved) = self.pool.unwrap_or_default();
            self.pool = Some((allocated.max(pool.most_allocated), reserved.max(pool.most_reserved)));
        }
    }

    /// `held` is the work's total over all processes and devices.
    pub fn see_share(&mut self, share: &Share, held: u64, is_pooled: bool) {
        self.is_pooled = self.is_pooled.max(Some(is_pooled));
        self.peak = self.peak.max(held.saturating_sub(share.held).saturating_add(share.peak));
        self.retained = held;
    }

    /// With none of its own while memory with no tag grew, a worker thread may hold its share.
    pub fn is_known(&self) -> bool {
        self.is_pooled.is_some() && (self.peak > 0 || self.untagged_growth < MIB)
    }
}

/// An emitted job that still holds memory.
pub struct Finished {
    pub party: Party,
    pub has_failed: bool,
    /// At its end. What its tag gains later is the doing of a thread that outlived it.
    pub retained: u64,
}

pub struct Book {
    pub pid: u32,
    /// The latest report, without its shares.
    pub totals: Memory,
    pub shares: BTreeMap<Tag, Share>,
    pub finished: HashMap<Tag, Finished>,
    /// Memory with no tag, when no job ran. It is fixed once a job has allocated.
    pub baseline: u64,
    /// What it had taken from the driver when NVML last listed the processes.
    pub taken_when_listed: Option<u64>,
    has_tags: bool,
    /// For each function, the first work that loaded a model and kept it.
    loaders: HashMap<String, Tag>,
}

/// What is allocated, and what is taken from the driver.
pub fn allocated_and_taken(memory: &Memory) -> (u64, u64) {
    let (allocated, reserved) = memory.pool.map_or((0, 0), |pool| (pool.allocated, pool.reserved));
    let outside = memory.driver_bytes.unwrap_or(0);
    (allocated.saturating_add(outside), reserved.max(allocated).saturating_add(outside))
}

impl Book {
    pub fn new(pid: u32) -> Self {
        let (totals, shares, finished, loaders) = Default::default();
        Self { pid, totals, shares, finished, baseline: 0, taken_when_listed: None, has_tags: false, loaders }
    }

    /// Returns how far memory with no tag rose above what it was.
    pub fn update(&mut self, memory: &Memory, is_idle: bool) -> u64 {
        let before = self.untagged();
        self.totals = Memory { device: String::new(), shares: Vec::new(), ..*memory };
        for share in &memory.shares {
            if share.held == 0 {
                self.shares.remove(&share.tag);
                self.finished.remove(&share.tag);
            } else if self.shares.len() < MAX_SHARES || self.shares.contains_key(&share.tag) {
                self.shares.insert(share.tag, *share);
            }
        }
        if is_idle && !self.has_tags {
            self.baseline = self.untagged();
        }
        self.has_tags |= !memory.shares.is_empty();
        // A rise and a fall within one report show only in the pool's most.
        let passing = memory.pool.filter(|_| memory.shares.is_empty());
        let passing = passing.map_or(0, |pool| pool.most_allocated.saturating_sub(pool.allocated));
        self.untagged().saturating_add(passing).saturating_sub(before)
    }

    pub fn tagged(&self) -> u64 {
        self.shares.values().map(|share| share.held).fold(0, u64::saturating_add)
    }

    pub fn untagged(&self) -> u64 {
        allocated_and_taken(&self.totals).0.saturating_sub(self.tagged())
    }

    pub fn held_by(&self, tag: Tag) -> u64 {
        self.shares.get(&tag).map_or(0, |share| share.held)
    }

    pub fn follows_driver(&self) -> bool {
        self.totals.driver_bytes.is_some()
    }

    pub fn pool_now(&self) -> Option<Pool> {
        self.totals.pool.map(|pool| Pool {
            most_allocated: pool.allocated,
            most_reserved: pool.reserved,
            ..pool
        })
    }

    pub fn remember(&mut self, tag: Tag, describe: impl FnOnce() -> Finished) {
        let Some(share) = self.shares.get(&tag) else { return };
        let finished = self.finished.entry(tag).or_insert_with(describe);
        if share.weights > 0 && !finished.has_failed {
            self.loaders.retain(|_, loader| self.shares.contains_key(loader));
            self.loaders.entry(finished.party.name.clone()).or_insert(tag);
        }
    }

    /// Whether an earlier request's copy of this function's model is still held.
    pub fn has_other_loader(&self, function: &str, tag: Tag) -> bool {
        self.loaders.get(function).is_some_and(|loader| *loader != tag && self.shares.contains_key(loader))
    }

    /// Splits a finished job's share into the app's model and what the job is to answer for.
    pub fn model_and_retained(&self, share: &Share, finished: &Finished) -> (u64, u64) {
        let own = share.held.min(finished.retained);
        let is_loader = self.loaders.get(&finished.party.name) == Some(&share.tag);
        let model = if is_loader { share.weights.min(own) } else { 0 };
        (model, own - model)
    }

    pub fn retained_by(&self, function: &str) -> u64 {
        let theirs = self.finished.iter().filter(|(_, finished)| finished.party.name == function);
        let each = theirs
            .filter_map(|(tag, finished)| Some(self.model_and_retained(self.shares.get(tag)?, finished).1));
        each.fold(0, u64::saturating_add)
    }
}
