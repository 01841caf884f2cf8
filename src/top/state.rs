//! What the view knows.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use super::figures;
use crate::device::survey::{Card, Survey};
use crate::model::Live;

/// One for each column of a graph on a very wide terminal.
const MAX_READINGS: usize = 256;

/// Percents, the newest first.
pub type Trend = VecDeque<Option<u32>>;

#[derive(Default)]
pub struct Trends {
    pub utilization: Trend,
    pub memory: Trend,
}

#[derive(Default)]
pub struct State {
    /// `None` until the first answer.
    pub survey: Option<Result<Survey, String>>,
    pub live: Option<Result<Live, String>>,
    /// By device.
    pub trends: BTreeMap<u32, Trends>,
    /// How long the driver has been silent, if that is too long.
    pub silence: Option<Duration>,
    /// The place of the device whose details are shown when there is no room for all.
    pub selected: usize,
    pub is_plain: bool,
}

impl State {
    pub fn cards(&self) -> &[Card] {
        self.survey.iter().flatten().next().map_or(&[], |survey| &survey.devices)
    }

    pub fn surveyed(&mut self, survey: Result<Survey, String>) {
        let cards = survey.as_ref().map_or(&[][..], |survey| &survey.devices);
        cards.iter().for_each(|card| _ = self.trends.entry(card.index).or_default());
        for (index, trends) in &mut self.trends {
            let card = cards.iter().find(|card| card.index == *index);
            for (trend, percent) in [
                (&mut trends.utilization, card.and_then(|card| card.utilization_percent)),
                (&mut trends.memory, card.and_then(figures::memory_percent)),
            ] {
                trend.push_front(percent);
                trend.truncate(MAX_READINGS);
            }
        }
        self.survey = Some(survey);
        self.select(0);
    }

    pub fn select(&mut self, step: isize) {
        self.selected = self.selected.saturating_add_signed(step).min(self.cards().len().saturating_sub(1));
    }
}
