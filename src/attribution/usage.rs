//! What one piece of work did on the GPU, in memory that does not grow with its kernels.

use std::collections::{BTreeMap, HashMap};

use crate::model::{MILLISECOND, Nanos, Window};

const MAX_PERIODS: usize = 24;
/// Kernels with further names still count in the totals.
const MAX_KERNEL_NAMES: usize = 2048;

/// Index into the engine's table of kernel names.
pub type NameId = u32;
/// Index into the engine's table of device UUIDs.
pub type DeviceId = u8;

#[derive(Clone, Debug, Default)]
pub struct Usage {
    /// The union of its kernels, on each device.
    pub busy: BTreeMap<DeviceId, Nanos>,
    pub periods: Periods,
    pub kernels: Option<KernelTotal>,
    pub by_name: HashMap<NameId, KernelTotal>,
    pub copy_ns: Nanos,
    pub copy_bytes: u64,
    pub wait_ns: Nanos,
    /// When its last kernel or copy ended.
    pub last_end: Nanos,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct KernelTotal {
    pub count: u64,
    pub time: Nanos,
    pub first_start: Nanos,
}

impl KernelTotal {
    pub fn plus(self, other: Self) -> Self {
        Self {
            count: self.count + other.count,
            time: self.time + other.time,
            first_start: self.first_start.min(other.first_start),
        }
    }
}

impl Usage {
    pub fn busy_ns(&self) -> Nanos {
        self.busy.values().sum()
    }

    pub fn count_kernel(&mut self, name: Option<NameId>, ran: Window) {
        let one = KernelTotal { count: 1, time: ran.len(), first_start: ran.start };
        self.kernels = Some(self.kernels.map_or(one, |all| all.plus(one)));
        if let Some(name) = name {
            self.add_named(name, one);
        }
    }

    fn add_named(&mut self, name: NameId, more: KernelTotal) {
        if let Some(total) = self.by_name.get_mut(&name) {
            *total = total.plus(more);
        } else if self.by_name.len() < MAX_KERNEL_NAMES {
            self.by_name.insert(name, more);
        }
    }

    /// Adds work that ran after this one.
    pub fn absorb(&mut self, other: &Self) {
        for (device, time) in &other.busy {
            *self.busy.entry(*device).or_default() += time;
        }
        other.periods.list.iter().for_each(|period| self.periods.add(*period));
        self.kernels = self.kernels.into_iter().chain(other.kernels).reduce(KernelTotal::plus);
        other.by_name.iter().for_each(|(name, total)| self.add_named(*name, *total));
        self.copy_ns += other.copy_ns;
        self.copy_bytes += other.copy_bytes;
        self.wait_ns += other.wait_ns;
        self.last_end = self.last_end.max(other.last_end);
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Period {
    pub window: Window,
    pub busy: Nanos,
}

/// Busy periods. When there are too many, the shortest gap is closed.
#[derive(Clone, Debug, Default)]
pub struct Periods {
    pub list: Vec<Period>,
}

impl Periods {
    const SHORTEST_GAP: Nanos = MILLISECOND;

    /// Periods are to be added in order.
    pub fn add(&mut self, period: Period) {
        self.list.push(period);
        let gap_before =
            |index: usize| self.list[index].window.start.saturating_sub(self.list[index - 1].window.end);
        let last = self.list.len() - 1;
        let closed = if last > 0 && gap_before(last) < Self::SHORTEST_GAP {
            Some(last)
        } else if self.list.len() > MAX_PERIODS {
            (1..=last).min_by_key(|&index| gap_before(index))
        } else {
            None
        };
        if let Some(index) = closed {
            let later = self.list.remove(index);
            let earlier = &mut self.list[index - 1];
            *earlier = Period { window: earlier.window.hull(later.window), busy: earlier.busy + later.busy };
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::SECOND;

    #[test]
    fn periods_stay_few_and_keep_the_long_pause() {
        let mut periods = Periods::default();
        for index in 0..10_000 {
            let start = index * 5 * MILLISECOND + if index >= 7000 { SECOND } else { 0 };
            periods.add(Period { window: Window::new(start, start + 10), busy: 10 });
        }
        assert_eq!(periods.list.len(), MAX_PERIODS);
        assert_eq!(periods.list.iter().map(|period| period.busy).sum::<Nanos>(), 100_000);
        assert!(periods.list.iter().any(|period| period.window.start == 36 * SECOND));
    }
}
