//! How much of the room lies in gaps of PyTorch's pool, where no large tensor fits.

/// One part in so many of the gaps that were seen is forgotten with each job. A gap that lasts is soon seen again.
const FADING: u64 = 48;

#[derive(Default)]
pub struct Gaps(u64);

impl Gaps {
    pub fn seen(&mut self, bytes: u64) {
        self.0 = self.0.max(bytes);
    }

    pub fn fade(&mut self) {
        self.0 -= self.0.div_ceil(FADING);
    }

    /// The part of the room that several jobs can count on together. The gaps may yet grow by half.
    pub fn leave(&self, room: u64) -> u64 {
        room.saturating_sub(self.0.saturating_add(self.0 / 2))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_gap_that_is_not_seen_again_is_forgotten() {
        let mut gaps = Gaps::default();
        gaps.seen(600_000);
        gaps.seen(1000);
        assert_eq!(gaps.leave(1_200_000), 300_000);
        (0..300).for_each(|_| gaps.fade());
        assert!(gaps.leave(1_200_000) > 1_190_000);
    }
}
