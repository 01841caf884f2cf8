use rand::prelude::*;

use super::{ORDINARY, cases, read, scan};
use crate::fuzz::{Target, however_split, seeds};

/// `scan` also checks the buffers' limits.
#[test]
fn fuzz_logs_of_failures() {
    let (cases, mut random) = (cases(), StdRng::seed_from_u64(0));
    let mut logs = seeds(cases.iter().map(|case| &case.text));
    logs.extend((0..cases.len()).map(|_| {
        let between = format!("\n{}", ORDINARY.repeat(random.random_range(0..3) * 10));
        let texts: Vec<_> = cases.choose_multiple(&mut random, 3).map(|case| case.text.as_str()).collect();
        texts.join(&between).into_bytes()
    }));
    let words = "\\n|\x1b|\x1b[1;3|\\x1b| EiB|KiB|bytes|gpuspan: |Skipping tactic |out of memory|Killed";
    Target { seeds: logs, words, quick_rounds: 2000 }
        .run(|log, random| !however_split(random, |split| scan(split(log))).is_empty());
}

#[test]
fn colours_and_nuls_change_nothing_wherever_they_fall() {
    let cases: Vec<_> = cases().into_iter().filter(|case| !case.text.contains('\\')).collect();
    for seed in 0..2000 {
        let mut random = StdRng::seed_from_u64(seed);
        let text = cases.choose(&mut random).unwrap().text.as_bytes();
        let mut places: Vec<_> = (0..8).map(|_| random.random_range(0..=text.len())).collect();
        places.sort_unstable();
        let mut log = text.to_vec();
        for at in places.into_iter().rev() {
            let noise = ["\0", "\x1b[0m", "\x1b[38;5;196m", "\\u001b[2K"].choose(&mut random).unwrap();
            log.splice(at..at, noise.bytes());
        }
        assert_eq!(read(&log), read(text), "seed {seed}");
    }
}
