//! Seeded, so a failure repeats. `TEST_FUZZ_ROUNDS` makes a run longer.

use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};

use super::{Case, MAX_LINE_BYTES, ORDINARY, cases, read, scan};

const SPLINTERS: [&[u8]; 16] = [
    b"\n",
    b"\r",
    b"\0",
    b"\\",
    b"\\n",
    b"\\u00",
    b"\\ud83d",
    b"\x1b",
    b"\x1b[1;3",
    b"\xff\xfe",
    b"99999999999999999999",
    b".",
    b",",
    b" EiB",
    b"gpuspan: ",
    b"Skipping tactic ",
];

fn rounds() -> impl Iterator<Item = (u64, StdRng)> {
    let count = std::env::var("TEST_FUZZ_ROUNDS").map_or(2000, |count| count.parse().unwrap());
    (0..count).map(|seed| (seed, StdRng::seed_from_u64(seed)))
}

fn damaged_log(cases: &[Case], random: &mut StdRng) -> Vec<u8> {
    let mut log = Vec::new();
    for _ in 0..random.random_range(1..5) {
        log.extend(cases.choose(random).unwrap().text.bytes());
        log.push(b'\n');
        log.extend(ORDINARY.repeat(random.random_range(0..3) * 10).bytes());
    }
    for _ in 0..random.random_range(0..12) {
        let at = random.random_range(0..=log.len());
        let end = log.len().min(at + random.random_range(0..40));
        let (replaced, with) = match random.random_range(0..200) {
            0 => (at..at, b"7 ".repeat(random.random_range(MAX_LINE_BYTES / 3..MAX_LINE_BYTES))),
            1..40 => (at..end, Vec::new()),
            40..80 => (at..end, (at..end).map(|_| random.random()).collect()),
            80..100 => (at..at, log[at..end].repeat(random.random_range(1..30))),
            _ => (at..at, SPLINTERS.choose(random).unwrap().to_vec()),
        };
        log.splice(replaced, with);
    }
    log
}

/// `scan` also checks the buffers' limits.
#[test]
fn damaged_logs_read_the_same_however_they_are_split() {
    let cases = cases();
    let mut failures = 0;
    for (seed, mut random) in rounds() {
        let log = damaged_log(&cases, &mut random);
        let whole = scan([&log[..]]);
        let size = *[1, 2, 3, 7, 61, 4096].choose(&mut random).unwrap();
        let (head, tail) = log.split_at(random.random_range(0..=log.len()));
        assert_eq!(scan(head.chunks(size).chain(tail.chunks(size))), whole, "seed {seed}");
        failures += whole.len();
    }
    assert!(failures > rounds().size_hint().0, "the damage should leave most messages readable");
}

#[test]
fn colours_and_nuls_change_nothing_wherever_they_fall() {
    let cases: Vec<_> = cases().into_iter().filter(|case| !case.text.contains('\\')).collect();
    for (seed, mut random) in rounds() {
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
