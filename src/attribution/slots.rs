//! Which emitted jobs held a slot of Gradio's queue, for those that waited behind them.

use std::collections::VecDeque;

use super::job::JobRef;
use crate::model::{Digest, Window};

const MAX_REMEMBERED: usize = 4096;

#[derive(Default)]
pub struct Slots(VecDeque<(Digest, JobRef, Window)>);

impl Slots {
    pub fn remember(&mut self, slot: Digest, holder: JobRef, held: Window) {
        self.0.truncate(MAX_REMEMBERED - 1);
        self.0.push_front((slot, holder, held));
    }

    pub fn holders(&self, slot: Digest, during: Window) -> impl Iterator<Item = (JobRef, Window)> {
        let matching =
            self.0.iter().filter(move |(theirs, _, held)| *theirs == slot && held.overlap(during).is_some());
        matching.map(|(_, holder, held)| (holder.clone(), *held))
    }
}
