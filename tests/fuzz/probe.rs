//! Damaged messages from a probe's socket, through their decoder and on through attribution.

use std::collections::VecDeque;
use std::io::{self, BufReader, ErrorKind, Read};
use std::sync::LazyLock;

use proptest::bool::weighted;
use proptest::collection::vec;
use proptest::prelude::*;

use super::wire::{self, Message};
use super::{decode, listener};
use crate::fuzz::{Cuts, Target, however_split, replay, seeds};
use crate::model::{DeviceEvent, Event, Fact, GIB, MILLISECOND, ProbeEvent, Reading, SECOND, Setup};
use crate::protocol::privacy::Salt;

/// Messages as JSON, among the hook's own. Each comes 50 ms after the last, from 1 s on.
const SCRIPT: &str = include_str!("../fixtures/probe-messages.jsonl");

static AROUND: LazyLock<Vec<Fact>> = LazyLock::new(|| {
    let lines = replay::RARE_EVENTS.lines().skip(1);
    lines.map(|line| serde_json::from_str::<Event>(line).unwrap().fact).collect()
});

/// What happens around a probe's messages.
#[derive(Debug)]
struct Conditions {
    cuts: Cuts,
    /// Whether the device is read after each message. The pattern repeats.
    readings: Vec<bool>,
    disconnects: bool,
    guards: bool,
}

impl Conditions {
    fn any() -> impl Strategy<Value = Self> {
        (Cuts::any(), vec(weighted(1.0 / 3.0), 1..32), any::<bool>(), any::<bool>())
            .prop_map(|(cuts, readings, disconnects, guards)| Self { cuts, readings, disconnects, guards })
    }

    fn usual() -> Self {
        Self { cuts: Cuts(vec![7]), readings: vec![true, false, false], disconnects: true, guards: true }
    }
}

fn frames(script: &[u8]) -> Vec<u8> {
    let each = String::from_utf8_lossy(script)
        .lines()
        .map(|line| {
            let message = serde_json::from_str(line).unwrap_or_else(|_| Message::Hook(line.to_owned()));
            wire::frame(&message).unwrap()
        })
        .collect::<Vec<_>>();
    each.concat()
}

/// A socket that gives one chunk at a time. An empty one is a read that a signal interrupts.
struct Chunks<'a>(VecDeque<&'a [u8]>);

impl Read for Chunks<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let Some(mut chunk) = self.0.pop_front() else { return Ok(0) };
        let size = chunk.read(buffer)?;
        if !chunk.is_empty() {
            self.0.push_front(chunk);
        }
        if size == 0 { Err(ErrorKind::Interrupted.into()) } else { Ok(size) }
    }
}

/// The sidecar would hang up at the first bad frame, and the next connection would go on.
fn messages(chunks: Vec<&[u8]>) -> Vec<Result<Message, ErrorKind>> {
    let mut socket = BufReader::new(Chunks(chunks.into()));
    std::iter::from_fn(|| listener::next(&mut socket).map_err(|error| error.kind()).transpose()).collect()
}

/// The stream's events, beside proxied requests and a device that is being read.
fn hear(stream: &[u8], conditions: &Conditions) -> Vec<Event> {
    let from_probe = |at, event| Event { at, fact: Fact::Probe { probe: 1, event: Box::new(event) } };
    let from_device = |at, event| Event { at, fact: Fact::Device(Box::new(event)) };
    let reading = Reading { memory_used_bytes: Some(23 * GIB), power_mw: Some(1), ..Default::default() };
    let around = |is_wanted: fn(&Fact) -> bool| AROUND.iter().filter(move |fact| is_wanted(fact)).cloned();
    let before = around(|fact| match fact {
        Fact::Device(event) => matches!(**event, DeviceEvent::Found(_)),
        _ => matches!(fact, Fact::Opened(_) | Fact::Price(_) | Fact::Probe { .. }),
    });
    let mut events: Vec<_> = before.map(|fact| Event { at: 0, fact }).collect();
    let setup = Setup { guard_timeout: conditions.guards.then_some(SECOND), ..Setup::default() };
    events.push(Event { at: 0, fact: Fact::Setup(setup) });
    let mut now = SECOND;
    let heard = however_split(&conditions.cuts, |split| messages(split(stream)));
    for (message, is_device_read) in heard.into_iter().zip(conditions.readings.iter().cycle()) {
        let event = message.ok().and_then(|message| decode::event(message, now, &Salt([0; 16])));
        events.extend(event.map(|(at, event)| {
            assert!(at <= now);
            from_probe(at, event)
        }));
        if *is_device_read {
            events.push(from_device(now, DeviceEvent::Read { index: 0, reading: reading.clone() }));
            events.push(Event { at: now, fact: Fact::Tick });
        }
        now += 50 * MILLISECOND;
    }
    events.extend(around(|fact| matches!(fact, Fact::Closed(_))).map(|fact| Event { at: now, fact }));
    events.extend(conditions.disconnects.then(|| from_probe(now, ProbeEvent::Disconnected)));
    events.extend([1, 6, 70].map(|seconds| Event { at: now + seconds * SECOND, fact: Fact::Tick }));
    events
}

/// Whether the probe told of a job beside the proxied ones, which come out whatever it says.
fn adds_a_job(stream: &[u8], conditions: &Conditions) -> bool {
    replay::attribute(hear(stream, conditions)) > replay::attribute(hear(&[], conditions))
}

pub fn scripted_events() -> Vec<Event> {
    hear(&frames(SCRIPT.as_bytes()), &Conditions::usual())
}

#[test]
fn the_script_is_understood() {
    let mut stream = &frames(SCRIPT.as_bytes())[..];
    for line in SCRIPT.lines() {
        let event = decode::event(wire::read(&mut stream).unwrap(), SECOND, &Salt([0; 16]));
        assert!(event.is_some_and(|(_, event)| event != ProbeEvent::Lost { count: 1 }), "{line}");
    }
    let conditions = &Conditions::usual();
    assert_eq!(
        [SCRIPT, "noise"].map(|script| adds_a_job(&frames(script.as_bytes()), conditions)),
        [true, false]
    );
}

#[test]
fn fuzz_the_wires_bytes() {
    let seeds = vec![frames(SCRIPT.as_bytes())];
    Target { seeds, words: "\x01|\x06|\x09|\x0a|\x0c|\x7f|\0\0\x10\0", quick_rounds: 1000 }
        .run_with(Conditions::any(), adds_a_job);
}

#[test]
fn fuzz_the_probes_and_the_hooks_messages() {
    let words = "Activity|Sampled|On|Off|Paused|ok|error|cancelled|crashed|http|direct|queued|run|preprocess|card|null|256|512|257";
    Target { seeds: seeds([SCRIPT]), words, quick_rounds: 1000 }
        .run_with(Conditions::any(), |input, conditions| adds_a_job(&frames(input), conditions));
}

#[test]
fn a_released_probe_is_still_understood() {
    let fixtures: [(&[u8], &str); 4] = [
        (include_bytes!("../fixtures/probe-wire/v3.bin"), include_str!("../fixtures/probe-wire/v3.jsonl")),
        (include_bytes!("../fixtures/probe-wire/v4.bin"), include_str!("../fixtures/probe-wire/v4.jsonl")),
        (include_bytes!("../fixtures/probe-wire/v5.bin"), include_str!("../fixtures/probe-wire/v5.jsonl")),
        (include_bytes!("../fixtures/probe-wire/v6.bin"), include_str!("../fixtures/probe-wire/v6.jsonl")),
    ];
    for (mut stream, messages) in fixtures {
        for line in messages.lines() {
            assert_eq!(listener::next(&mut stream).unwrap(), Some(serde_json::from_str(line).unwrap()));
        }
        assert!(stream.is_empty());
    }
}
