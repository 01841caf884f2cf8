//! How long a launch of each shape takes, as learnt from exact records.
//!
//! Each launch is learnt three times over: for its site, its place and its function. A forecast comes
//! from the first of these that knows sizes near enough.

use std::cell::Cell;

use rustc_hash::FxHashMap;

use crate::buffers::NO_NAME;
use crate::notes::{Forecast, What};
use crate::shapes::Shape;

/// About 10 MiB in all. Further shapes stay unknown, so they are traced.
const MAX_CURVES: usize = 16_384;
const MAX_POINTS: usize = 262_144;
/// Sizes within this ratio count as one.
const SAME_SIZE: f64 = 1.03;
/// A site is asked only within this ratio of a size that it knows, since its place has seen more.
const NEAR: f64 = 1.25;
/// Past its ends, a curve reaches as far again as it spans, within these ratios.
const LEAST_REACH: f64 = 1.05;
const MOST_REACH: f64 = 2.0;
/// A shorter kernel does not fill the device, so its size hardly matters.
const TINY_NS: f64 = 4000.0;
/// Nor does that of a copy up to this many bytes. Each new prompt has some.
const SMALL_COPY: f64 = 65_536.0;
/// A point is the mean of about this many works.
const MEMORY: u8 = 4;
/// How many works must bear a place out after its first miss. Each further miss doubles it.
const FIRST_DOUBT: u32 = 4;
/// A place's errors are remembered for about this many works. With a larger root mean square, more than one
/// forecast in twenty would be 5% off.
const SPREAD_MEMORY: f64 = 16.0;
const MAX_SPREAD: f64 = 0.025;

#[derive(Clone, Copy)]
struct Point {
    size: f64,
    nanos: f64,
    works: u8,
}

/// Length by size.
struct Curve {
    what: What,
    points: Vec<Point>,
    doubt: u32,
    misses: u32,
    /// Of a site: whether its place learns from it.
    is_typical: bool,
    /// Of a place: the mean square of its errors.
    variance: f64,
    /// The last size that a trusted site answered for, and the length. A model's layers ask for it in turn.
    last_answer: Cell<Option<(u64, f64)>>,
}

#[derive(Default)]
pub struct Forecasts {
    sites: FxHashMap<u64, Curve>,
    places: FxHashMap<u64, Curve>,
    functions: FxHashMap<u64, Curve>,
    points: usize,
}

fn ratio(one: f64, other: f64) -> f64 {
    (one.max(other) + 1.0) / (one.min(other) + 1.0)
}

fn on_line(one: Point, other: Point, size: f64) -> f64 {
    one.nanos + (other.nanos - one.nanos) * (size - one.size) / (other.size - one.size)
}

impl Curve {
    fn unproven(what: What) -> Self {
        Self {
            what,
            points: Vec::new(),
            doubt: 1,
            misses: 0,
            is_typical: true,
            variance: 0.0,
            last_answer: Cell::new(None),
        }
    }

    fn first_above(&self, size: f64) -> usize {
        self.points.partition_point(|point| point.size < size)
    }

    fn point_within(&self, size: f64, limit: f64) -> Option<usize> {
        let above = self.first_above(size);
        let is_near = |index: &usize| self.points.get(*index).is_some_and(|it| ratio(it.size, size) <= limit);
        [above, above.wrapping_sub(1)].into_iter().find(is_near)
    }

    fn nanos(&self, size: f64) -> Option<f64> {
        let (above, first, last) = (self.first_above(size), *self.points.first()?, *self.points.last()?);
        let (end, other_end) = match above {
            0 => (first, last),
            _ if above == self.points.len() => (last, first),
            _ => return Some(on_line(self.points[above - 1], self.points[above], size)),
        };
        let least = if end.nanos < TINY_NS { MOST_REACH } else { LEAST_REACH };
        let reach = ratio(first.size, last.size).clamp(least, MOST_REACH);
        let rises = last.nanos > first.nanos;
        let nanos = if rises { on_line(end, other_end, size).max(end.nanos / reach) } else { end.nanos };
        let is_small_copy = self.what.name.is_none() && size.max(end.size) <= SMALL_COPY;
        (ratio(end.size, size) <= reach).then_some(nanos).or(is_small_copy.then_some(end.nanos))
    }

    fn is_refuted(&self) -> bool {
        self.misses > 0 && self.doubt > 0
    }
}

impl Forecasts {
    pub fn get(&self, shape: Shape) -> Option<Forecast> {
        let (size, site) = (shape.size as f64, self.sites.get(&shape.site));
        if let Some(site) = site
            && let Some((_, nanos)) = site.last_answer.get().filter(|(size, _)| *size == shape.size)
        {
            return Some(Forecast { what: site.what, nanos, is_trusted: true });
        }
        let near = site.filter(|site| !site.is_typical || site.point_within(size, NEAR).is_some());
        let by_site = near.and_then(|site| Some((site.what, site.nanos(size)?)));
        if let Some((site, (what, nanos))) = site.filter(|site| site.doubt == 0).zip(by_site) {
            site.last_answer.set(Some((shape.size, nanos)));
            return Some(Forecast { what, nanos, is_trusted: true });
        }
        let (place, function) = (self.places.get(&shape.place), self.functions.get(&shape.function));
        let mut wider = [place, function].into_iter().flatten().filter_map(|it| Some((it, it.nanos(size)?)));
        let (curve, nanos) = wider.next()?;
        // The place may have had another kernel, whose name would be wrong.
        let unnamed = What { name: curve.what.name.map(|_| NO_NAME), ..curve.what };
        let (what, nanos) = by_site.unwrap_or((function.map_or(unnamed, |it| it.what), nanos));
        let is_trusted = curve.doubt == 0 && !place.is_some_and(Curve::is_refuted);
        Some(Forecast { what, nanos, is_trusted })
    }

    /// Whether this very shape has been measured, so that a miss cannot be put down to its size.
    pub fn has_measured(&self, shape: Shape) -> bool {
        self.sites.get(&shape.site).is_some_and(|it| it.point_within(shape.size as f64, SAME_SIZE).is_some())
    }

    /// `nanos` is the mean of one work's launches of this shape. A known place learns only from a typical one.
    pub fn learn(&mut self, shape: Shape, what: What, nanos: f64, is_typical: bool) {
        let Self { sites, places, functions, points } = self;
        let is_new = places.get(&shape.place).is_none_or(|place| place.points.is_empty());
        let place = (is_typical || is_new).then_some((places, shape.place));
        for (curves, key) in [(sites, shape.site), (functions, shape.function)].into_iter().chain(place) {
            if curves.len() == MAX_CURVES && !curves.contains_key(&key) {
                continue;
            }
            let curve = curves.entry(key).or_insert(Curve::unproven(what));
            (curve.what, curve.is_typical) = (what, is_typical);
            curve.last_answer.take();
            let size = shape.size as f64;
            if let Some(same) = curve.point_within(size, SAME_SIZE) {
                let point = &mut curve.points[same];
                point.works = MEMORY.min(point.works + 1);
                point.nanos += (nanos - point.nanos) / f64::from(point.works);
            } else if *points < MAX_POINTS {
                curve.points.insert(curve.first_above(size), Point { size, nanos, works: 1 });
                *points += 1;
            }
        }
    }

    /// A work ran as forecast in this place, with these shapes.
    pub fn confirm(&mut self, place: u64, shapes: &[Shape]) {
        let Some(curve) = self.places.get_mut(&place) else { return };
        curve.doubt = curve.doubt.saturating_sub(1);
        for shape in shapes.iter().filter(|_| curve.doubt == 0) {
            self.sites.entry(shape.site).and_modify(|site| site.doubt = 0);
            self.functions.entry(shape.function).and_modify(|function| function.doubt = 0);
        }
    }

    /// The place was to blame for this error, as a share of a work's time. Returns whether it varies too much.
    pub fn blame(&mut self, place: u64, error: f64) -> bool {
        self.places.get_mut(&place).is_some_and(|curve| {
            curve.variance += (error * error - curve.variance) / SPREAD_MEMORY;
            curve.variance.sqrt() > MAX_SPREAD
        })
    }

    /// What was learnt in the place is of no use.
    pub fn refute(&mut self, place: u64, shapes: &[Shape]) {
        let mut clear = |curve: &mut Curve| {
            self.points -= std::mem::take(&mut curve.points).len();
            curve.last_answer.take();
            curve.doubt = FIRST_DOUBT << curve.misses.min(16);
        };
        for shape in shapes {
            self.sites.get_mut(&shape.site).map(&mut clear);
            self.functions.get_mut(&shape.function).map(&mut clear);
        }
        if let Some(curve) = self.places.get_mut(&place) {
            clear(curve);
            (curve.misses, curve.variance) = (curve.misses + 1, 0.0);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const KERNEL: What = What { device: 0, name: Some(0) };

    fn shape(key: u64, size: u64) -> Shape {
        Shape { site: key, place: key, function: key, size, is_graph: false }
    }

    fn taught(known: &[(u64, f64)]) -> Forecasts {
        let mut forecasts = Forecasts::default();
        known.iter().for_each(|&(size, nanos)| forecasts.learn(shape(1, size), KERNEL, nanos, true));
        forecasts
    }

    #[test]
    fn only_sizes_between_known_ones_or_within_reach_are_forecast() {
        let forecasts = taught(&[(1200, 70.0), (1000, 50.0), (4000, 300.0), (9000, 450.0)]);
        let nanos = |size| forecasts.get(shape(1, size)).map(|forecast| forecast.nanos);
        let known = [600, 1100, 4000, 6500, 10_000].map(|size| nanos(size).unwrap());
        assert_eq!(known, [30.0, 60.0, 300.0, 375.0, 500.0]);
        assert_eq!([400, 19_000].map(nanos), [None; 2]);
        assert_eq!(taught(&[(1000, 50_000.0)]).get(shape(1, 1100)), None);
    }

    #[test]
    fn a_site_that_is_not_typical_of_its_place_answers_for_itself() {
        let (mut forecasts, head) =
            (taught(&[(1000, 5.0), (4000, 8.0)]), |size| Shape { place: 1, ..shape(2, size) });
        [1000, 4000].into_iter().for_each(|size| forecasts.learn(head(size), KERNEL, 100.0, false));
        forecasts.confirm(1, &[head(1000)]);
        let nanos = |shape| forecasts.get(shape).map(|forecast| forecast.nanos);
        assert_eq!([head(2000), shape(1, 2000)].map(nanos), [Some(100.0), Some(6.0)]);
    }

    #[test]
    fn one_small_copy_stands_for_all_small_ones() {
        let mut forecasts = Forecasts::default();
        forecasts.learn(shape(1, 12), What { name: None, ..KERNEL }, 1500.0, true);
        let nanos = |size| forecasts.get(shape(1, size)).map(|forecast| forecast.nanos);
        assert_eq!([4, 1540, 1 << 20].map(nanos), [Some(1500.0), Some(1500.0), None]);
    }

    #[test]
    fn a_new_kernel_in_a_known_place_gets_its_time_but_not_its_name() {
        let mut forecasts = taught(&[(1000, 50.0), (3000, 150.0)]);
        forecasts.confirm(1, &[shape(1, 1000)]);
        let what = What { name: Some(NO_NAME), ..KERNEL };
        let forecast = forecasts.get(Shape { place: 1, ..shape(2, 2000) });
        assert_eq!(forecast, Some(Forecast { what, nanos: 100.0, is_trusted: true }));
    }

    #[test]
    fn a_function_that_varies_in_one_place_is_not_trusted_in_a_new_one() {
        let (mut forecasts, elsewhere) = (taught(&[(1000, 50.0)]), Shape { function: 1, ..shape(2, 1000) });
        forecasts.confirm(1, &[shape(1, 1000)]);
        assert!(forecasts.get(elsewhere).unwrap().is_trusted);
        forecasts.refute(1, &[shape(1, 1000)]);
        forecasts.learn(shape(1, 1000), KERNEL, 500.0, true);
        assert_eq!([elsewhere, shape(1, 1000)].map(|it| forecasts.get(it).unwrap().is_trusted), [false; 2]);
    }

    #[test]
    fn an_answer_is_not_repeated_once_the_site_has_learnt_more_or_missed() {
        let mut forecasts = taught(&[(1000, 50.0), (1200, 70.0)]);
        forecasts.confirm(1, &[shape(1, 1000)]);
        let nanos = |forecasts: &Forecasts, size| forecasts.get(shape(1, size)).map(|it| it.nanos);
        assert_eq!([1200, 1000, 1000].map(|size| nanos(&forecasts, size)), [70.0, 50.0, 50.0].map(Some));
        forecasts.learn(shape(1, 1000), KERNEL, 60.0, true);
        assert_eq!(nanos(&forecasts, 1000), Some(55.0));
        forecasts.refute(1, &[shape(1, 1000)]);
        assert_eq!(nanos(&forecasts, 1000), None);
    }

    #[test]
    fn the_table_stops_growing() {
        let mut forecasts = Forecasts::default();
        for key in 0..MAX_CURVES as u64 + 10 {
            (5..15).for_each(|power| forecasts.learn(shape(key, 1 << power), KERNEL, 1.0, true));
        }
        let all = [&forecasts.sites, &forecasts.places, &forecasts.functions];
        let points: usize = all.iter().flat_map(|it| it.values()).map(|curve| curve.points.len()).sum();
        assert_eq!((all.map(FxHashMap::len), points), ([MAX_CURVES; 3], MAX_POINTS));
    }
}
