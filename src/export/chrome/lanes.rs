//! The format lets the slices of one track follow or contain each other, and nothing else.

use crate::model::{Nanos, Window};

/// Viewers read times as floating-point microseconds, which can move an edge by this much.
const ROUNDING: Nanos = 2;

/// For kernels: one that runs within another's time is not a part of it. Give them by their start.
#[derive(Default)]
pub struct FlatLanes(Vec<Nanos>);

impl FlatLanes {
    pub fn place(&mut self, window: Window) -> usize {
        let lane = self.0.iter().position(|free_at| *free_at <= window.start).unwrap_or_else(|| {
            self.0.push(0);
            self.0.len() - 1
        });
        self.0[lane] = window.end + ROUNDING;
        lane
    }
}

/// For a request's steps. Give them by their start, and the longer of two first.
#[derive(Default)]
pub struct NestedLanes(Vec<Vec<Nanos>>);

impl NestedLanes {
    pub fn place(&mut self, window: Window) -> usize {
        let fits = |open_ends: &mut Vec<Nanos>| {
            open_ends.retain(|end| *end > window.start);
            open_ends.last().is_none_or(|end| window.end <= *end)
        };
        let lane = self.0.iter_mut().position(fits).unwrap_or_else(|| {
            self.0.push(Vec::new());
            self.0.len() - 1
        });
        self.0[lane].push(window.end);
        lane
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SLICES: [(Nanos, Nanos); 5] = [(0, 100), (10, 50), (40, 60), (55, 100), (110, 120)];

    #[test]
    fn overlapping_kernels_get_lanes_of_their_own() {
        let mut lanes = FlatLanes::default();
        assert_eq!(SLICES.map(|(start, end)| lanes.place(Window::new(start, end))), [0, 1, 2, 1, 0]);
    }

    #[test]
    fn only_a_step_that_crosses_another_leaves_the_first_lane() {
        let mut lanes = NestedLanes::default();
        assert_eq!(SLICES.map(|(start, end)| lanes.place(Window::new(start, end))), [0, 0, 1, 0, 0]);
    }
}
