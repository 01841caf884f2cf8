//! Joins each record of a kernel or copy to the launch that caused it.

use rustc_hash::FxHashMap;

use crate::buffers::Ran;
use crate::notes::{Launch, Note};
use crate::shapes::Shape;
use crate::wire::Operation;

/// Each generation holds this many launches at most: about 30 MiB.
const GENERATION_SIZE: usize = 400_000;
/// How far the watermark moves on before a generation is retired.
const GENERATION_NS: u64 = 2_000_000_000;
/// How long after its end a record still waits for its launch, which may be in another buffer.
const PATIENCE_NS: u64 = 100_000_000;
const MAX_ORPHANS: usize = 100_000;
const MAX_BINDS_PER_THREAD: usize = 65_536;

/// All kernels of a graph share one launch, so only a single kernel's is forgotten before its generation retires.
#[derive(Default)]
pub struct Launches {
    /// By correlation id.
    young: FxHashMap<u32, Launch>,
    old: FxHashMap<u32, Launch>,
    young_since: u64,
    /// Times and tags, by thread: API records name a thread, not a tag.
    binds: FxHashMap<u32, Vec<(u64, u64)>>,
    orphans: Vec<Ran>,
}

impl Launches {
    pub fn note(&mut self, note: Note) {
        match note {
            Note::Launched(launch) => {
                if self.young.len() == GENERATION_SIZE {
                    self.retire(launch.at);
                }
                self.young.insert(launch.correlation, launch);
            }
            Note::Bound { thread, tag, at } => {
                for id in thread {
                    let binds = self.binds.entry(id).or_default();
                    if binds.len() == MAX_BINDS_PER_THREAD {
                        binds.drain(..MAX_BINDS_PER_THREAD / 2);
                    }
                    binds.push((at, tag));
                }
            }
            Note::Ended { .. } | Note::Waited(_) | Note::Timed { .. } => {}
        }
    }

    /// The tag that a thread had at a time.
    pub fn tag_of(&self, thread: u32, at: u64) -> u64 {
        let binds = self.binds.get(&thread).map_or(&[][..], Vec::as_slice);
        binds[..binds.partition_point(|(since, _)| *since <= at)].last().map_or(0, |(_, tag)| *tag)
    }

    /// Emits the records that can be joined or have waited long enough, given that CUPTI has
    /// `delivered` all before that time. Returns the watermark, which the rest hold back.
    pub fn join(
        &mut self,
        records: Vec<Ran>,
        delivered: u64,
        mut emit: impl FnMut(&Ran, Option<Shape>, Operation),
    ) -> u64 {
        for ran in std::mem::take(&mut self.orphans).into_iter().chain(records) {
            let launch = self.launch_of(ran.correlation);
            if launch.is_none()
                && ran.end.saturating_add(PATIENCE_NS) > delivered
                && self.orphans.len() < MAX_ORPHANS
            {
                self.orphans.push(ran);
                continue;
            }
            let (tag, launched) = launch.map_or((0, ran.start), |launch| (launch.tag, launch.at));
            let shape = launch.and_then(|launch| launch.shape);
            emit(
                &ran,
                shape,
                Operation { tag, detail: ran.detail, launched, start: ran.start, end: ran.end },
            );
        }
        let watermark = self.orphans.iter().map(|ran| ran.start).fold(delivered, u64::min);
        if watermark > self.young_since.saturating_add(GENERATION_NS) {
            let before = self.young_since;
            self.binds.retain(|_, binds| {
                binds.drain(..binds.partition_point(|(since, _)| *since < before).saturating_sub(1));
                !matches!(binds[..], [(since, 0)] if since < before)
            });
            let newest = self.young.values().map(|launch| launch.at).max();
            self.retire(newest.map_or(watermark, |newest| newest.max(watermark)));
        }
        watermark
    }

    fn launch_of(&mut self, correlation: u32) -> Option<Launch> {
        [&mut self.young, &mut self.old].into_iter().find_map(|generation| {
            let launch = *generation.get(&correlation)?;
            if launch.is_single { generation.remove(&correlation) } else { Some(launch) }
        })
    }

    fn retire(&mut self, at: u64) {
        self.old = std::mem::take(&mut self.young);
        self.young_since = at;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ran(correlation: u32, start: u64) -> Ran {
        Ran { correlation, device: 0, is_copy: false, detail: 0, start, end: start + 10 }
    }

    fn join(launches: &mut Launches, records: Vec<Ran>, delivered: u64) -> (Vec<u64>, u64) {
        let mut tags = Vec::new();
        let watermark = launches.join(records, delivered, |_, _, operation| tags.push(operation.tag));
        (tags, watermark)
    }

    #[test]
    fn a_graph_launch_tags_all_its_kernels_and_is_forgotten_later() {
        let mut launches = Launches::default();
        launches.note(Note::traced(5, 7, 100));
        assert_eq!(join(&mut launches, vec![ran(5, 200)], 99).0, [7]);
        assert_eq!(join(&mut launches, vec![ran(5, 300), ran(5, 400)], 2 * GENERATION_NS).0, [7, 7]);
        join(&mut launches, Vec::new(), 4 * GENERATION_NS);
        assert!(launches.young.is_empty() && launches.old.is_empty());
    }

    #[test]
    fn a_single_kernels_launch_is_forgotten_at_once() {
        let mut launches = Launches::default();
        let launch = Launch {
            correlation: 5,
            tag: 7,
            at: 100,
            shape: None,
            forecast: None,
            is_traced: true,
            is_single: true,
        };
        launches.note(Note::Launched(launch));
        assert_eq!(join(&mut launches, vec![ran(5, 200)], 300).0, [7]);
        assert!(launches.young.is_empty());
    }

    #[test]
    fn a_record_waits_for_its_launch_and_holds_the_watermark() {
        let mut launches = Launches::default();
        assert_eq!(join(&mut launches, vec![ran(1, 200), ran(2, 300)], 1000), (vec![], 200));
        launches.note(Note::traced(1, 7, 100));
        assert_eq!(join(&mut launches, Vec::new(), 2000), (vec![7], 300));
        assert_eq!(join(&mut launches, Vec::new(), 2 * PATIENCE_NS), (vec![0], 2 * PATIENCE_NS));
    }

    #[test]
    fn a_threads_tag_is_the_one_it_had_then() {
        let mut launches = Launches::default();
        launches.note(Note::Bound { thread: [1, 2], tag: 7, at: 100 });
        launches.note(Note::Bound { thread: [1, 2], tag: 0, at: 200 });
        assert_eq!([99, 150, 200].map(|at| launches.tag_of(2, at)), [0, 7, 0]);
    }
}
