//! The one mutator. It knows numbers, words and lines, so that much of what it makes still parses.

use std::ops::Range;

use rand::prelude::*;

/// Above the longest line that any parser keeps.
const MAX_INPUT_BYTES: usize = 200_000;
const SPLINTERS: &str = "\n|\r|\r\n|\n\n|\0|\\|\"|,|:|{|}|[|]| |.|-|/|%|null|true|语|\\u00|\\ud83d";
const NUMBERS: &str = "0|1|255|256|65536|4294967295|4294967296|4611686018427387904|9223372036854775807|\
    9223372036854775808|18446744073709551360|18446744073709551615|99999999999999999999|-1|0.5|1e308|-1e308";

type Edit = (Range<usize>, Vec<u8>);

pub fn one_of(corpus: &[Vec<u8>], words: &str, random: &mut StdRng) -> Vec<u8> {
    let mut input = corpus.choose(random).unwrap().clone();
    for _ in 0..1 << random.random_range(0..4) {
        let other = corpus.choose(random).unwrap();
        let (range, with) = edit(&input, other, words, random);
        input = [&input[..range.start], &with, &input[range.end..]].concat();
        input.truncate(MAX_INPUT_BYTES);
    }
    input
}

fn edit(input: &[u8], other: &[u8], words: &str, random: &mut StdRng) -> Edit {
    let is_word = |byte: u8| byte.is_ascii_alphanumeric() || byte == b'_';
    let is_digit = |byte: u8| byte.is_ascii_digit();
    let span = stretch(input, random);
    let place = span.start..span.start;
    match random.random_range(0..100) {
        0..8 => (span, Vec::new()),
        8..14 => {
            let length = span.len().min(4);
            (span.start..span.start + length, (0..length.max(1)).map(|_| random.random()).collect())
        }
        14..18 => (place, input[span].repeat(random.random_range(1..30))),
        18 => {
            // Long enough to pass a limit, and only seldom the largest.
            let most = if random.random_ratio(1, 8) { MAX_INPUT_BYTES } else { 2048 };
            (place, input[span.clone()].repeat(random.random_range(0..most) / span.len().max(1)))
        }
        19 => (span.start..input.len(), Vec::new()),
        20..28 => (place, pick(SPLINTERS, random)),
        28..36 => (place, pick(words, random)),
        36..44 => (run(input, random, is_word), pick(words, random)),
        44..50 => (run(input, random, is_word), other[run(other, random, is_word)].to_vec()),
        50..54 => (span, other[stretch(other, random)].to_vec()),
        54..72 => (run(input, random, is_digit), pick(NUMBERS, random)),
        72..76 => (run(input, random, is_digit), input[run(input, random, is_digit)].to_vec()),
        76..82 => everywhere(input, random),
        82..88 => (line(input, random), Vec::new()),
        kind => {
            let (at, source) = (line(input, random).start, if kind < 94 { input } else { other });
            (at..at, source[line(source, random)].to_vec())
        }
    }
}

fn pick(list: &str, random: &mut StdRng) -> Vec<u8> {
    list.split('|').choose(random).unwrap().into()
}

fn stretch(input: &[u8], random: &mut StdRng) -> Range<usize> {
    let start = random.random_range(0..=input.len());
    start..input.len().min(start + random.random_range(0..40))
}

/// The first run of such bytes at or after a random place.
fn run(input: &[u8], random: &mut StdRng, belongs: impl Fn(u8) -> bool) -> Range<usize> {
    let from = random.random_range(0..=input.len());
    let within = from + input[from..].iter().take_while(|byte| !belongs(**byte)).count();
    let before = input[..within].iter().rev().take_while(|byte| belongs(**byte)).count();
    within - before..within + input[within..].iter().take_while(|byte| belongs(**byte)).count()
}

fn line(input: &[u8], random: &mut StdRng) -> Range<usize> {
    let Range { start, end } = run(input, random, |byte| byte != b'\n');
    start..input.len().min(end + 1)
}

/// Changes one number and its like: those with the same value, or those after the same name.
/// Figures must often agree to be used, and it takes two large ones to overflow a sum.
fn everywhere(input: &[u8], random: &mut StdRng) -> Edit {
    let (one, new) = (run(input, random, |byte| byte.is_ascii_digit()), pick(NUMBERS, random));
    let name = &input[one.start.saturating_sub(6)..one.start];
    let (wanted, kept) = if one.len() > 2 && random.random() { (&input[one], 0) } else { (name, name.len()) };
    let (mut edited, mut copied) = (Vec::new(), 0);
    for start in memchr::memmem::find_iter(input, wanted).map(|at| at + kept) {
        let digits = input[start..].iter().take_while(|byte| byte.is_ascii_digit()).count();
        if start >= copied && digits > 0 {
            edited.extend([&input[copied..start], &new].concat());
            copied = start + digits;
        }
    }
    (0..copied, edited)
}
