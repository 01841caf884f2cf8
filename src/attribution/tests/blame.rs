//! Who is named, when reports come late or jobs come and go around a failure.

use super::Harness;
use crate::model::{
    DeviceEvent, DeviceInfo, EARLIER, Exit, Fact, Failure, FailureKind, Figures, GIB, Holding, MILLISECOND,
    Member, Memory, Nanos, Outcome, Pool, ProbeEvent, Room, Share, Shortage, Source, Span, Tag, WorkKind,
    attr,
};

const CARD: u64 = 24 * GIB;
const A: Tag = 1 << 8;
const B: Tag = 2 << 8;
const C: Tag = 3 << 8;

/// One process with a probe, whose model takes 2 GiB.
#[derive(Default)]
struct App {
    harness: Harness,
    now: Nanos,
    /// Tag, GiB held, and GiB of that in weights.
    held: Vec<(Tag, u64, u64)>,
    cached: u64,
}

impl App {
    fn start() -> Self {
        let mut app = Self::default();
        app.connect();
        app
    }

    fn connect(&mut self) {
        self.say(ProbeEvent::Connected { pid: 7 });
        self.hold(&[]);
        self.wait(1000);
    }

    fn give(&mut self, fact: Fact) {
        self.harness.handle(self.now, fact);
    }

    fn say(&mut self, event: ProbeEvent) {
        self.give(Fact::Probe { probe: 1, event: Box::new(event) });
    }

    fn wait(&mut self, ms: u64) {
        for _ in 0..ms / 50 {
            self.now += 50 * MILLISECOND;
            self.say(ProbeEvent::Watermark { until: self.now });
        }
    }

    fn begin_batch(&mut self, tag: Tag, name: &str, size: usize) {
        let members = vec![Member::default(); size];
        self.say(ProbeEvent::Began { tag, name: name.into(), kind: WorkKind::Queued, members });
    }

    fn begin(&mut self, tag: Tag, name: &str) {
        self.begin_batch(tag, name, 1);
    }

    fn end(&mut self, tag: Tag, error_type: Option<&str>) {
        let outcome = if error_type.is_some() { Outcome::Error } else { Outcome::Ok };
        let error_type = error_type.map(str::to_owned);
        self.say(ProbeEvent::Ended { tag, outcome, error_type, route: None, host: None });
    }

    fn memory(&self) -> Memory {
        let allocated = (2 + self.held.iter().map(|(_, held, _)| held).sum::<u64>()) * GIB;
        let reserved = allocated + self.cached * GIB;
        let share = |&(tag, held, weights): &(Tag, u64, u64)| Share {
            tag,
            held: held * GIB,
            weights: weights * GIB,
            peak: held * GIB,
        };
        Memory {
            device: "card".into(),
            capacity: Some(CARD),
            pool: Some(Pool { allocated, reserved, most_allocated: allocated, most_reserved: reserved }),
            driver_bytes: Some(0),
            shares: self.held.iter().map(share).collect(),
        }
    }

    fn hold(&mut self, more: &[(Tag, u64, u64)]) {
        self.held.extend(more);
        self.say(ProbeEvent::Memory(self.memory()));
    }

    /// The job begins and fails at once.
    fn run_out(&mut self, tag: Tag, requested: u64, free: u64) {
        self.begin(tag, "victim");
        let room = Some(Room { allowed: CARD, free: free * GIB });
        self.say(ProbeEvent::Shortage(Shortage {
            tag,
            requested: requested * GIB,
            room,
            memory: self.memory(),
        }));
        self.end(tag, Some("OutOfMemoryError"));
    }

    fn print_oom(&mut self) {
        let figures = Figures { requested_bytes: Some(GIB), ..Figures::default() };
        let failure = Box::new(Failure { figures, ..Failure::of(FailureKind::DeviceOom) });
        self.give(Fact::Printed { source: Source::Output, failure });
    }

    fn restart(&mut self) {
        self.say(ProbeEvent::Disconnected);
        self.give(Fact::AppEnded(Exit { status: 143, was_asked: false }));
        self.wait(2000);
        self.held.clear();
        self.connect();
    }

    fn job(&mut self, name: &str) -> &Span {
        self.wait(15_000);
        let mut spans = self.harness.records.iter().map(|record| &record.span);
        spans.find(|span| span.name == format!("gradio {name}")).unwrap()
    }

    /// Each incident's victims, and its cause and culprit if it has them.
    fn incidents(&mut self) -> Vec<String> {
        self.wait(15_000);
        let each = self.harness.incidents.iter().map(|incident| {
            let victims: Vec<_> = incident.details.victims.iter().map(|party| party.function()).collect();
            let told = [attr::OOM_CAUSE, attr::OOM_CULPRIT_NAME]
                .map(|key| incident.record.span.attributes.text(key));
            told.into_iter()
                .flatten()
                .fold(format!("[{}]", victims.join(" ")), |text, word| text + " " + word)
        });
        each.collect()
    }
}

#[test]
fn a_message_is_not_pinned_on_the_job_that_outlasted_the_others() {
    // The job that printed it ends after, or just before, the message is read.
    for (before, after) in [(0, 50), (400, 0)] {
        let mut app = App::start();
        app.begin(A, "bystander");
        app.begin(B, "catcher");
        app.wait(1000);
        if before > 0 {
            app.end(B, None);
        }
        app.wait(before);
        app.print_oom();
        app.wait(after);
        app.end(B, None);
        app.wait(3000);
        app.end(A, None);
        assert_eq!(app.incidents(), ["[] unknown"]);
    }
}

#[test]
fn a_message_goes_to_the_only_job_that_ran() {
    let mut app = App::start();
    app.begin(A, "catcher");
    app.print_oom();
    app.wait(3000);
    app.end(A, None);
    assert_eq!(app.incidents(), ["[catcher] unknown"]);
}

#[test]
fn the_exception_of_a_job_from_before_the_proxy_is_no_other_jobs() {
    for error_type in [None, Some("ValueError")] {
        let mut app = App::start();
        app.begin(A, "bystander");
        app.wait(2000);
        app.say(ProbeEvent::Raised { tag: B, failure: Failure::of(FailureKind::DeviceOom) });
        app.wait(if error_type.is_some() { 100 } else { 3000 });
        app.end(A, error_type);
        assert_eq!(app.incidents(), ["[] unknown"]);
    }
}

#[test]
fn a_refusal_that_is_retried_does_not_explain_an_ordinary_exception() {
    let mut app = App::start();
    app.begin(A, "careless");
    app.say(ProbeEvent::Shortage(Shortage { tag: 0, requested: GIB, room: None, memory: app.memory() }));
    app.end(A, Some("ValueError"));
    app.wait(600);
    app.say(ProbeEvent::Recovered { tag: 0 });
    assert_eq!(app.incidents(), [""; 0]);
    assert_eq!(app.job("careless").attributes.text(attr::ERROR_TYPE), Some("ValueError"));
}

#[test]
fn a_failure_after_a_restart_is_another_incident() {
    let mut app = App::start();
    for (tag, name) in [(A, "first"), (B, "second")] {
        app.begin(tag, name);
        app.say(ProbeEvent::Raised { tag, failure: Failure::of(FailureKind::DeviceFault) });
        app.end(tag, Some("RuntimeError"));
        app.wait(15_000);
        app.restart();
    }
    assert_eq!(app.incidents(), ["[first]", "[second]"]);
}

#[test]
fn a_report_that_comes_late_still_counts_for_its_job() {
    let mut app = App::start();
    app.begin(A, "keep");
    app.end(A, None);
    app.now += 300 * MILLISECOND;
    app.hold(&[(A, 18, 0)]);
    app.wait(2000);
    app.run_out(B, 6, 3);
    assert_eq!(app.incidents(), ["[victim] retained_memory gradio keep"]);
}

#[test]
fn a_second_copy_of_the_model_is_retained_from_the_instant_that_its_job_ends() {
    let mut app = App::start();
    for (tag, pause) in [(A, 2000), (B, 0)] {
        app.begin(tag, "load");
        app.hold(&[(tag, 9, 9)]);
        app.end(tag, None);
        app.wait(pause);
    }
    app.run_out(C, 9, 3);
    assert_eq!(app.incidents(), ["[victim] retained_memory gradio load"]);
}

#[test]
fn a_leak_so_long_that_the_probe_merged_its_requests_is_still_retained_memory() {
    let mut app = App::start();
    app.begin(A, "keep");
    app.hold(&[(A, 3, 0), (EARLIER, 18, 0)]);
    app.end(A, None);
    app.wait(2000);
    app.run_out(B, 1, 0);
    assert_eq!(app.incidents(), ["[victim] retained_memory thousands of earlier requests"]);
}

#[test]
fn a_pool_that_has_just_emptied_its_cache_is_not_taken_for_its_neighbour() {
    let mut app = App::start();
    let info =
        DeviceInfo { uuid: Some("card".into()), memory_total_bytes: Some(CARD), ..DeviceInfo::default() };
    app.give(Fact::Device(Box::new(DeviceEvent::Found(info))));
    app.cached = 11;
    app.hold(&[]);
    let listed = [(900, 14), (901, 8)].map(|(pid, gib)| Holding { pid, name: None, bytes: Some(gib * GIB) });
    app.give(Fact::Device(Box::new(DeviceEvent::Holders { index: 0, processes: listed.into() })));
    app.cached = 0;
    app.run_out(A, 15, 13);
    assert_eq!(app.incidents(), ["[victim] other_process a process (pid 901)"]);
}

#[test]
fn a_leak_is_warned_of_in_batches_too_and_again_after_a_restart() {
    for size in [1, 3] {
        let mut app = App::start();
        for life in 1..=2 {
            for call in 1..=4 {
                let tag = (life * 10 + call) << 8;
                app.begin_batch(tag, "keep", size);
                app.hold(&[(tag, 4, 0)]);
                app.end(tag, None);
                app.wait(1000);
            }
            let warned = app.harness.records.iter().filter(|record| !record.span.marks.is_empty());
            assert_eq!(warned.count() as u64, life, "batches of {size}");
            app.restart();
        }
    }
}
