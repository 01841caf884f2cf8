//! Forecasts a job's memory from the size of its input, by its function's latest jobs. It errs on the high side.

use std::collections::{HashMap, VecDeque};

use crate::model::{Appetite, InputMeasure, Lesson};

const MAX_FUNCTIONS: usize = 1024;
const MAX_LESSONS: usize = 256;
/// An input that is up to this much larger counts as one of the same size.
const SAME_SIZE: f64 = 1.05;
/// Many functions cut or scale their input, so no forecast is more than this many times the largest peak.
const MOST_GROWTH: f64 = 4.0;
/// In a job with less than this part of the function's largest peak, libraries' workspaces decide what is held.
const TELLING_SHARE: u64 = 4;

#[derive(Default)]
pub struct Forecasts(HashMap<String, VecDeque<(InputMeasure, Appetite)>>);

impl Forecasts {
    pub fn learn(&mut self, Lesson { function, input, appetite }: Lesson) {
        if self.0.len() < MAX_FUNCTIONS || self.0.contains_key(&function) {
            let lessons = self.0.entry(function).or_default();
            lessons.truncate(MAX_LESSONS - 1);
            lessons.push_front((input, appetite));
        }
    }

    /// One of its jobs has run short, having held this much of its peak so far. Its lesson comes only after it has
    /// ended, and others start meanwhile. Until one has finished, they are taken to need the card.
    pub fn suspect(&mut self, function: String, seen: Appetite) {
        let Some(Appetite { peak, holds }) = self.of(&function, InputMeasure::default()) else {
            self.0.extend((self.0.len() < MAX_FUNCTIONS).then(|| (function, VecDeque::new())));
            return;
        };
        let likewise = (peak as f64 * seen.holds as f64 / seen.peak.max(1) as f64) as u64;
        if likewise as f64 > holds as f64 * SAME_SIZE && seen.peak >= peak / TELLING_SHARE {
            self.learn(Lesson {
                function,
                input: InputMeasure::default(),
                appetite: Appetite { peak, holds: likewise },
            });
        }
    }

    pub fn functions(&self) -> impl Iterator<Item = &str> {
        self.0.keys().map(String::as_str)
    }

    /// `None` for a function that has not been seen to take memory.
    pub fn of(&self, function: &str, input: InputMeasure) -> Option<Appetite> {
        let lessons = self.0.get(function)?;
        let Some(largest) = lessons.iter().map(|(_, appetite)| appetite.peak).max() else {
            return Some(Appetite { peak: u64::MAX, holds: u64::MAX });
        };
        let by = |size: fn(&InputMeasure) -> Option<f64>| {
            let points =
                lessons.iter().filter_map(|(input, appetite)| Some((size(input)?, appetite.peak as f64)));
            peak_at(size(&input)?, points)
        };
        let peak =
            by(|input| input.audio_seconds).or_else(|| by(|input| input.bytes.map(|bytes| bytes as f64)));
        let peak = peak.unwrap_or(largest as f64).min(largest as f64 * MOST_GROWTH);
        // A short job's steps can slip between two reports, so the job that held most speaks for all.
        let telling =
            lessons.iter().filter(|(_, appetite)| appetite.peak >= (largest / TELLING_SHARE).max(1));
        let share =
            telling.map(|(_, appetite)| appetite.holds as f64 / appetite.peak as f64).fold(0.0, f64::max);
        Some(Appetite { peak: peak as u64, holds: (peak * share) as u64 })
    }
}

/// No less than any input of that size has taken, and no more than a larger one. Past the largest, it grows with
/// the square of the size, as attention does.
fn peak_at(size: f64, points: impl Iterator<Item = (f64, f64)> + Clone) -> Option<f64> {
    let scaled = points.clone().map(|(known, peak)| peak * (size / known).max(1.0).powi(2));
    let no_larger = points.filter(|(known, _)| *known <= size * SAME_SIZE).map(|(_, peak)| peak);
    Some(no_larger.fold(scaled.reduce(f64::min)?, f64::max))
}
