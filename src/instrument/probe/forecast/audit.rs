//! Compares each traced work with what would have been forecast for it, and then learns from it.

use rustc_hash::FxHashMap;

use super::table::Forecasts;
use crate::notes::What;
use crate::shapes::Shape;
use crate::wire::{LEAST_JUDGED_NS, Operation};

/// A work whose forecast is this near bears out all its places.
const TOLERANCE: f64 = 0.03;
/// The places that are this far off are to blame for a work's error.
const PLACE_TOLERANCE: f64 = 0.1;
/// A shape is not typical of its place if one of about its size is this many times as frequent. A language
/// model's head is such a one: it follows the same kernels as each layer's first product, and takes far longer.
const FAR_MORE_OFTEN: f64 = 4.0;
const MAX_OPEN_WORKS: usize = 4096;
/// Of all open works: about 12 MiB. A work that finds no room has no forecast.
const MAX_SHAPES: usize = 131_072;

/// A work that has ended.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Finding {
    pub began: u64,
    pub ended: u64,
    /// How often a thread took it up.
    pub bindings: u64,
    pub launches: u64,
    /// Its kernels and copies, traced or forecast, and their time. A graph has many for one launch.
    pub operations: u64,
    pub busy: u64,
    /// The forecast's error, as a share of the truth. `None` unless all was traced, and had a trusted one.
    pub error: Option<f64>,
}

struct Seen {
    what: What,
    count: f64,
    nanos: f64,
    last_launched: u64,
}

#[derive(Default)]
struct Tally {
    began: u64,
    ended: Option<u64>,
    bindings: u64,
    launches: u64,
    operations: u64,
    busy: u64,
    seen: FxHashMap<Shape, Seen>,
    is_unreadable: bool,
    is_counted: bool,
    /// The start of its last kernel and the end of all, by device.
    latest: FxHashMap<u32, (u64, u64)>,
}

#[derive(Default)]
pub struct Audit {
    works: FxHashMap<u64, Tally>,
    /// What no open work launched, such as an engine's copies between its steps. A work that ends takes it.
    stray: Tally,
    shapes: usize,
}

impl Audit {
    pub fn began(&mut self, owner: u64, at: u64) {
        if self.works.len() == MAX_OPEN_WORKS && !self.works.contains_key(&owner) {
            *self = Self::default();
        }
        self.works.entry(owner).or_insert_with(|| Tally { began: at, ..Tally::default() }).bindings += 1;
    }

    pub fn ended(&mut self, owner: u64, at: u64) {
        self.works.entry(owner).and_modify(|work| work.ended = Some(at));
    }

    /// Returns false if no open work has this tag.
    pub fn launched(&mut self, owner: u64) -> bool {
        self.works.get_mut(&owner).unwrap_or(&mut self.stray).launches += 1;
        self.works.contains_key(&owner)
    }

    pub fn was_forecast(&mut self, owner: u64, nanos: u64) {
        let work = self.works.get_mut(&owner).unwrap_or(&mut self.stray);
        work.operations += 1;
        work.busy += nanos;
        work.is_counted = true;
    }

    /// Records are to come in the order in which they started. Returns the time that this one adds.
    pub fn ran(&mut self, owner: u64, shape: Option<Shape>, what: What, operation: Operation) -> u64 {
        let Operation { launched, start, end, .. } = operation;
        let work = self.works.get_mut(&owner).unwrap_or(&mut self.stray);
        // A job's time is the union of its kernels on each device, so each counts for what it adds.
        let mut nanos = end - start;
        if what.name.is_some() {
            let (last_start, last_end) = work.latest.entry(what.device).or_default();
            work.is_unreadable |= start < *last_start;
            nanos = end.saturating_sub(start.max(*last_end));
            (*last_start, *last_end) = (start, end.max(*last_end));
        }
        work.operations += 1;
        work.busy += nanos;
        let Some(shape) = shape.filter(|_| self.shapes < MAX_SHAPES) else {
            work.is_unreadable = true;
            return nanos;
        };
        // A graph's forecast is for its kernels.
        if shape.is_graph && what.name.is_none() {
            return nanos;
        }
        let seen = work.seen.entry(shape).or_insert_with(|| {
            self.shapes += 1;
            Seen { what, count: 0.0, nanos: 0.0, last_launched: 0 }
        });
        if std::mem::replace(&mut seen.last_launched, launched) != launched {
            seen.count += 1.0;
        }
        seen.nanos += nanos as f64;
        nanos
    }

    /// The works that ended before `watermark`, in that order. `has_served` says that an earlier one has launched.
    pub fn settle(&mut self, watermark: u64, has_served: bool, forecasts: &mut Forecasts) -> Vec<Finding> {
        let is_over = |_: &u64, work: &mut Tally| work.ended.is_some_and(|ended| ended <= watermark);
        let mut over: Vec<_> = self.works.extract_if(is_over).map(|(_, work)| work).collect();
        over.sort_unstable_by_key(|work| work.ended);
        if let Some(busiest) = over.iter_mut().max_by_key(|work| work.launches).filter(|it| it.launches > 0) {
            // Loading and warming up teach shapes, but are no part of what a work costs.
            if !has_served {
                (self.stray.launches, self.stray.operations, self.stray.busy) = (0, 0, 0);
            }
            self.shapes -= busiest.absorb(std::mem::take(&mut self.stray));
        }
        let findings = over.iter().map(|work| {
            self.shapes -= work.seen.len();
            Finding {
                began: work.began,
                ended: work.ended.unwrap_or(watermark),
                bindings: work.bindings,
                launches: work.launches,
                operations: work.operations,
                busy: work.busy,
                error: (!work.is_unreadable).then(|| work.check_and_teach(forecasts)).flatten(),
            }
        });
        findings.collect()
    }
}

/// One work's launches in one place.
#[derive(Default)]
struct Account {
    shapes: Vec<Shape>,
    /// Of the shapes that had been measured before, where a miss shows that the length varies.
    error: f64,
    truth: f64,
}

impl Tally {
    /// Returns how many shapes both had.
    fn absorb(&mut self, other: Self) -> usize {
        let apart = self.seen.len() + other.seen.len();
        for (shape, more) in other.seen {
            let seen = self.seen.entry(shape).or_insert(Seen { count: 0.0, nanos: 0.0, ..more });
            seen.count += more.count;
            seen.nanos += more.nanos;
        }
        self.launches += other.launches;
        self.operations += other.operations;
        self.busy += other.busy;
        self.is_unreadable |= other.is_unreadable;
        self.is_counted |= other.is_counted;
        apart - self.seen.len()
    }

    fn check_and_teach(&self, forecasts: &mut Forecasts) -> Option<f64> {
        let mut by_place = FxHashMap::<u64, Account>::default();
        let (mut is_covered, mut error, mut total) = (true, 0.0, 0.0);
        for (shape, seen) in &self.seen {
            let forecast = forecasts.get(*shape);
            is_covered &= forecast.is_some_and(|forecast| forecast.is_trusted);
            // Copies take as long as the host's memory lets them, and are not judged.
            total += seen.what.name.map_or(0.0, |_| seen.nanos);
            let Some(forecast) = forecast else { continue };
            let miss = seen.what.name.map_or(0.0, |_| forecast.nanos * seen.count - seen.nanos);
            error += miss;
            let account = by_place.entry(shape.place).or_default();
            account.shapes.push(*shape);
            if forecasts.has_measured(*shape) {
                account.error += miss;
                account.truth += seen.nanos;
            }
        }
        let total = f64::max(total, LEAST_JUDGED_NS as f64);
        for (place, account) in by_place {
            // Kernels that overlap trade time among their places, which then cancels out.
            let is_off = account.error.abs() > PLACE_TOLERANCE * account.truth;
            let share = if is_off { account.error.abs().min(error.abs()) / total } else { 0.0 };
            if forecasts.blame(place, share) {
                forecasts.refute(place, &account.shapes);
            } else if error.abs() <= TOLERANCE * total {
                forecasts.confirm(place, &account.shapes);
            }
        }
        self.teach(forecasts);
        (is_covered && !self.is_counted).then_some(error / total)
    }

    fn teach(&self, forecasts: &mut Forecasts) {
        // By the power of two of their size, so that a long work's thousands of sizes are not compared in pairs.
        let mut most = FxHashMap::<(u64, u32), f64>::default();
        let octave = |shape: &Shape| shape.size.max(1).ilog2();
        for (shape, seen) in &self.seen {
            for near in octave(shape).saturating_sub(1)..=octave(shape) + 1 {
                let most = most.entry((shape.place, near)).or_default();
                *most = most.max(seen.count);
            }
        }
        let mut lessons: Vec<_> = self.seen.iter().collect();
        // A new place learns from the first, whatever that is.
        lessons.sort_unstable_by(|(_, one), (_, other)| other.count.total_cmp(&one.count));
        for (shape, seen) in lessons {
            // Where some launches were only counted, the frequent ones may be missing.
            let is_typical = most[&(shape.place, octave(shape))] <= FAR_MORE_OFTEN * seen.count
                && (!self.is_counted || seen.count > FAR_MORE_OFTEN);
            forecasts.learn(*shape, seen.what, seen.nanos / seen.count, is_typical);
        }
    }
}
