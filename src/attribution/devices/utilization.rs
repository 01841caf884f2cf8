//! Ties polled utilization to the time that it describes.
//!
//! The driver updates the figure once a window, and it then stands for the window before.
//! A change between two polls reveals an update; no change means that the old value has held.

use crate::model::{Nanos, SECOND, Window};

/// After a longer gap between polls, nothing is known of the time in between.
const MAX_POLL_GAP: Nanos = SECOND;

#[derive(Default)]
pub struct Windower {
    last_poll: Option<(Nanos, u32)>,
    described_until: Nanos,
}

impl Windower {
    pub fn described_until(&self) -> Nanos {
        self.described_until
    }

    /// Emits windows in order and without overlap, each with its busy fraction.
    pub fn poll(&mut self, at: Nanos, percent: u32, window: Nanos, mut emit: impl FnMut(Window, f64)) {
        let previous = self.last_poll.replace((at, percent));
        let Some((_, previous_percent)) =
            previous.filter(|(then, _)| at.saturating_sub(*then) <= MAX_POLL_GAP)
        else {
            self.described_until = self.described_until.max(at.saturating_sub(window));
            return;
        };
        let mut describe = |until: Nanos, percent: u32| {
            if until > self.described_until {
                emit(Window::new(self.described_until, until), f64::from(percent.min(100)) / 100.0);
                self.described_until = until;
            }
        };
        describe(at.saturating_sub(window), previous_percent);
        if percent != previous_percent {
            describe(at, percent);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_value_describes_the_window_before_its_update() {
        let (mut windower, mut busy) = (Windower::default(), Vec::new());
        for at in (1000..2000).step_by(20) {
            let percent = if (1410..1610).contains(&at) { 30 } else { 0 };
            windower
                .poll(at, percent, 200, |window, fraction| busy.extend((fraction > 0.0).then_some(window)));
        }
        assert_eq!(busy, [Window::new(1220, 1420)]);
        assert_eq!(windower.described_until(), 1780);
    }
}
