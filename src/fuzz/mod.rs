//! Runs the tests that have `fuzz` in their names: real inputs, damaged and cut into chunks.
//!
//! By default each takes a few seeded rounds, which repeat exactly. `scripts/fuzz` sets
//! `TEST_FUZZ_SECONDS` and builds with coverage counters; inputs that reach new code are then
//! damaged further. A failure names a file, and `TEST_FUZZ_INPUT=FILE` tries that alone.

mod coverage;
mod damage;
pub mod replay;

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::fmt::Debug;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::{Path, PathBuf};
use std::time::Duration;

use rand::prelude::*;
use rustix::time::{ClockId, clock_gettime};

use self::coverage::Coverage;

const MAX_CORPUS: usize = 20_000;
const SLOW: Duration = Duration::from_secs(1);

pub struct Target<'a> {
    pub seeds: Vec<Vec<u8>>,
    /// What the parser looks for, separated by `|`.
    pub words: &'a str,
    pub quick_rounds: usize,
}

thread_local! {
    static LAST_PANIC: RefCell<(String, String)> = RefCell::default();
}

fn cpu_time() -> Duration {
    clock_gettime(ClockId::ThreadCPUTime).try_into().unwrap()
}

fn hash(input: &[u8]) -> u64 {
    BuildHasherDefault::<DefaultHasher>::default().hash_one(input)
}

fn save(input: &[u8]) -> PathBuf {
    let path = std::env::temp_dir().join(format!("gpuspan-fuzz-{:016x}", hash(input)));
    std::fs::write(&path, input).unwrap();
    path
}

impl Target<'_> {
    /// `check` panics if a property does not hold, and says whether the parser understood the
    /// input. Its random numbers depend on the input alone.
    pub fn run(self, check: impl Fn(&[u8], &mut StdRng) -> bool) {
        let check = |input: &[u8]| check(input, &mut StdRng::seed_from_u64(hash(input)));
        if let Some(path) = std::env::var_os("TEST_FUZZ_INPUT") {
            check(&std::fs::read(path).unwrap());
            return;
        }
        let attempt = |input: &[u8]| catch_unwind(AssertUnwindSafe(|| check(input))).ok();
        match std::env::var("TEST_FUZZ_SECONDS") {
            Ok(seconds) => self.explore(Duration::from_secs(seconds.parse().unwrap()), attempt),
            Err(_) => self.sample(attempt),
        }
    }

    fn sample(self, attempt: impl Fn(&[u8]) -> Option<bool>) {
        let mut random = StdRng::seed_from_u64(0);
        let damaged = (0..self.quick_rounds).map(|_| damage::one_of(&self.seeds, self.words, &mut random));
        let understood = (self.seeds.iter().cloned().chain(damaged))
            .filter(|input| attempt(input).unwrap_or_else(|| panic!("the input is in {:?}", save(input))))
            .count();
        assert!(understood > self.quick_rounds / 20, "only {understood} inputs got far into the parser");
    }

    /// Goes on after a failure, to report one for each place that fails.
    fn explore(self, time: Duration, attempt: impl Fn(&[u8]) -> Option<bool>) {
        let usual_hook = std::panic::take_hook();
        std::panic::set_hook(Box::new(|panic| {
            LAST_PANIC.set((format!("{:?}", panic.location()), format!("{panic}")));
        }));
        let (mut random, mut coverage) = (StdRng::from_os_rng(), Coverage::default());
        let (mut corpus, mut failures) = (self.seeds.clone(), BTreeMap::new());
        let (mut rounds, mut slowest, deadline) = (0, Duration::ZERO, cpu_time() + time);
        let longest = self.seeds.iter().map(Vec::len).max().unwrap_or(0) * 3 / 2 + 1500;
        while let Some(started) = Some(cpu_time()).filter(|now| *now < deadline) {
            let seed = self.seeds.get(rounds).cloned();
            let input = seed.unwrap_or_else(|| damage::one_of(&corpus, self.words, &mut random));
            coverage.restart();
            let has_passed = attempt(&input).is_some();
            let mut took = cpu_time() - started;
            // A virtual machine's own pauses are charged to whatever ran.
            if took > SLOW {
                let again = cpu_time();
                attempt(&input);
                took = cpu_time() - again;
            }
            if took > SLOW {
                failures.insert("slow".into(), format!("it takes {took:.1?} to read {:?}\n", save(&input)));
            }
            slowest = slowest.max(took);
            // Long inputs are tried, but would slow every round if they were built on.
            let is_new = input.len() <= longest && coverage.has_grown();
            if !has_passed {
                let (place, message) = LAST_PANIC.take();
                failures.entry(place).or_insert_with(|| format!("{message:.600}\nin {:?}\n", save(&input)));
            } else if is_new && rounds >= self.seeds.len() && corpus.len() < MAX_CORPUS {
                corpus.push(input);
            }
            rounds += 1;
        }
        std::panic::set_hook(usual_hook);
        let (edges, kept) = (coverage.edges(), corpus.len());
        println!("{rounds} rounds, {edges} edges, {kept} inputs kept, the slowest took {slowest:.0?}");
        assert!(failures.is_empty(), "\n{}", failures.into_values().collect::<String>());
    }
}

/// Chunks of random lengths, of which some are empty.
pub fn split<'a>(mut bytes: &'a [u8], random: &mut StdRng) -> Vec<&'a [u8]> {
    let most = [1, 2, 3, 7, 61, 4096].choose(random).map_or(1, |most| (bytes.len() / 2048).max(*most));
    let mut chunks = Vec::new();
    while !bytes.is_empty() {
        chunks.extend(bytes.split_off(..random.random_range(0..=most).min(bytes.len())));
    }
    chunks
}

pub type Splitter<'a> = &'a mut dyn FnMut(&[u8]) -> Vec<&[u8]>;

/// What `read` finds, which must be the same whether its splitter leaves bytes whole or not.
#[track_caller]
pub fn however_split<T: Debug + PartialEq>(random: &mut StdRng, read: impl Fn(Splitter<'_>) -> T) -> T {
    let whole = read(&mut |bytes| vec![bytes]);
    assert_eq!(read(&mut |bytes| split(bytes, random)), whole, "the left was read in chunks");
    whole
}

pub fn seeds<T: AsRef<[u8]>>(each: impl IntoIterator<Item = T>) -> Vec<Vec<u8>> {
    each.into_iter().map(|seed| seed.as_ref().to_vec()).collect()
}

/// The files of a folder in `tests/fixtures`, in the order of their names.
pub fn fixtures(folder: &str) -> Vec<Vec<u8>> {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures").join(folder);
    let mut paths: Vec<_> = folder.read_dir().unwrap().map(|entry| entry.unwrap().path()).collect();
    paths.sort();
    paths.iter().map(|path| std::fs::read(path).unwrap()).collect()
}
