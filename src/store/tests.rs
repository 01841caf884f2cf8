//! The quick queries against plain sums.

use std::collections::BTreeMap;
use std::time::{Duration, Instant, SystemTime};

use rand::prelude::*;

use super::*;
use crate::model::{
    Attributes, DeviceNews, FinishedJob, GAUGES_STEP, Gauges, KernelLog, KernelRun, Lanes, Link, Mark,
    Output, Period, Record, SECOND, Span, SpanContext, SpanId, TraceId, Window, attr,
};

const EPOCH: u64 = 1_700_000_000 * SECOND;

fn job(number: u64, start: u64, seconds: u64, gpu_ms: Option<f64>) -> FinishedJob {
    let mut span = Span::new(format!("f{}", number % 3), Window::new(start, start + seconds * SECOND))
        .with(attr::JOB, true);
    span.attributes.set_known(attr::GPU_TIME_MS, gpu_ms);
    let context = SpanContext {
        trace: TraceId(u128::MAX / 1009 * u128::from(number % 1009)),
        span: SpanId(number),
        parent: None,
        tracestate: None,
    };
    let record = Record { context, span, unix_offset: 0, is_vital: false };
    FinishedJob { record, user: Some(format!("u{}", number % 7)), lanes: Lanes::default(), kernels: None }
}

fn stored(outputs: impl IntoIterator<Item = Output>) -> (tempfile::TempDir, Store) {
    let folder = tempfile::tempdir().unwrap();
    let writer = Writer::start(path_in(folder.path()), None).unwrap();
    outputs.into_iter().for_each(|output| writer.send(output));
    assert_eq!(writer.shut_down(Duration::from_secs(60)), 0);
    let store = Store::open(&path_in(folder.path())).unwrap().unwrap();
    (folder, store)
}

#[test]
fn totals_and_bars_agree_with_a_plain_count_in_any_period() {
    let mut rng = StdRng::seed_from_u64(5);
    let any_time =
        |rng: &mut StdRng| EPOCH + rng.random_range(0..20_000) * SECOND + 1000 * rng.random_range(0..1000);
    let jobs: Vec<_> = (0..1000)
        .map(|number| {
            job(number, any_time(&mut rng), number % 500, (number % 3 > 0).then_some(number as f64))
        })
        .collect();
    let (_folder, store) = stored(jobs.iter().cloned().map(Box::new).map(Output::Job));
    for _ in 0..100 {
        let (a, b) = (any_time(&mut rng), any_time(&mut rng));
        let period = Period { since: a.min(b), until: a.max(b) };
        let mut plain = BTreeMap::<String, (u64, Option<f64>)>::new();
        for span in jobs
            .iter()
            .map(|job| &job.record.span)
            .filter(|span| (period.since..period.until).contains(&span.window.start))
        {
            let (count, gpu_ms) = plain.entry(span.name.clone()).or_default();
            *count += 1;
            *gpu_ms = span.attributes.number(attr::GPU_TIME_MS).map(|ms| ms + gpu_ms.unwrap_or(0.0));
        }
        let totals = store.totals(period, By::Function, 10).unwrap();
        assert_eq!(
            totals
                .into_iter()
                .map(|total| (total.key, (total.requests, total.gpu_ms)))
                .collect::<BTreeMap<_, _>>(),
            plain
        );
        let by_user: u64 =
            store.totals(period, By::User, 10).unwrap().iter().map(|total| total.requests).sum();
        assert_eq!(by_user, plain.values().map(|(count, _)| count).sum::<u64>());
        let overlapping = jobs.iter().filter(|job| {
            job.record.span.window.start < period.until && job.record.span.window.end >= period.since
        });
        assert_eq!(store.bars(period, 5000).unwrap().len(), overlapping.count());
    }
    for job in jobs.iter().step_by(97) {
        let trace = job.record.context.trace;
        for digits in [6, 16, 17, 32] {
            let found = store.jobs_of_trace(&trace.to_string()[..digits]).unwrap();
            assert_eq!(found.iter().map(|job| job.trace_id).collect::<Vec<_>>(), [trace]);
        }
    }
}

#[test]
fn jobs_that_start_in_the_same_nanosecond_are_all_kept() {
    let (_folder, store) = stored((0..5).map(|number| Output::Job(Box::new(job(number, EPOCH, 1, None)))));
    assert_eq!(store.jobs(&Filter::default(), Page::latest(10)).unwrap().len(), 5);
}

#[test]
fn kernel_detail_stays_for_recent_slow_and_failed_jobs() {
    let run = KernelRun { name: 0, device: 0, offset: 1, duration: 2, delay: 3 };
    let log = KernelLog { names: vec!["k".into()], devices: vec!["GPU".into()], runs: vec![run], omitted: 0 };
    let (_folder, store) = stored((0..400).map(|number| {
        let mut job = job(number, EPOCH + number * SECOND, if number < 50 { 99 } else { 1 }, None);
        job.record.span.failed = number == 70;
        Output::Job(Box::new(FinishedJob { kernels: Some(log.clone()), ..job }))
    }));
    let kept: Vec<_> = (0..400)
        .filter(|number| store.kernels(EPOCH + number * SECOND).unwrap() == Some(log.clone()))
        .collect();
    assert_eq!(kept, (0..50).chain([70]).chain(300..400).collect::<Vec<_>>());
}

#[test]
fn coarse_readings_keep_the_mean_the_peak_and_what_is_unknown() {
    let (_folder, store) = stored((0..3000).map(|step| {
        Output::Device(DeviceNews::Gauges(Gauges {
            unix_ns: EPOCH + step * GAUGES_STEP,
            utilization: Some((step % 2) as f64),
            memory_used_bytes: Some(if step == 1234 { 9 } else { 1 }),
            throttle: Some(1 << (step % 3)),
            ..Gauges::default()
        }))
    }));
    assert_eq!(store.extent().unwrap(), Some(Period { since: EPOCH, until: EPOCH + 600 * SECOND }));
    assert_eq!(store.gauges(Period::ALL, 5000).unwrap().len(), 3000);
    let coarse = store.gauges(Period::ALL, 10).unwrap();
    assert!((10..=11).contains(&coarse.len()));
    assert!(
        coarse
            .iter()
            .all(|step| (step.utilization, step.power_w, step.throttle) == (Some(0.5), None, Some(7)))
    );
    assert_eq!(coarse.iter().filter(|step| step.memory_used_bytes == Some(9)).count(), 1);
}

#[test]
fn totals_go_on_after_a_clock_that_was_ahead_is_set_right() {
    const DAY: u64 = 86_400 * SECOND;
    let (folder, store) = stored([Output::Job(Box::new(job(1, EPOCH, 1, None)))]);
    Limits { days: 30.0, bytes: u64::MAX }.enforce_age(&store.0, (EPOCH + 365 * DAY) as i64).unwrap();
    let writer = Writer::start(path_in(folder.path()), None).unwrap();
    writer.send(Output::Job(Box::new(job(2, EPOCH + SECOND, 1, None))));
    assert_eq!(writer.shut_down(Duration::from_secs(60)), 0);
    let totals = store.totals(Period::ALL, By::User, 10).unwrap();
    assert_eq!(totals.iter().map(|total| (&*total.key, total.requests)).collect::<Vec<_>>(), [("u2", 1)]);
}

#[test]
fn the_sums_of_many_users_do_not_crowd_out_the_latest_jobs() {
    let (_folder, store) = stored((0..4000).map(|number| {
        let user = Some(format!("{number:0100}"));
        Output::Job(Box::new(FinishedJob { user, ..job(number, EPOCH + number * SECOND / 2, 1, None) }))
    }));
    let limits = Limits { days: 30.0, bytes: 400_000 };
    (0..100).for_each(|_| limits.enforce_size(&store.0, (EPOCH + 2000 * SECOND) as i64).unwrap());
    let kept = store.jobs(&Filter::default(), Page::latest(5000)).unwrap().len();
    assert!((100..4000).contains(&kept), "{kept}");
    let totals = store.totals(Period::ALL, By::Function, 10).unwrap();
    assert_eq!(totals.iter().map(|total| total.requests).sum::<u64>(), kept as u64);
}

#[test]
fn a_total_says_how_much_of_it_is_rough() {
    let (_folder, store) = stored((0..).zip(["kernels", "estimate", "events"]).map(|(number, method)| {
        let mut job = job(3 * number, EPOCH + number * 3600 * SECOND, 1, Some(10.0));
        job.record.span.attributes.set(attr::GPU_TIME_METHOD, method);
        Output::Job(Box::new(job))
    }));
    let figures = |until| {
        let total = store.totals(Period { since: 0, until }, By::Function, 1).unwrap().remove(0);
        (total.gpu_ms, total.rough_gpu_ms)
    };
    assert_eq!(figures(EPOCH + 1), (Some(10.0), None));
    assert_eq!(figures(EPOCH + 7200 * SECOND + 1), (Some(30.0), Some(20.0)));
}

#[test]
fn a_clock_that_jumps_ahead_ages_nothing() {
    let (start, year) =
        (SystemTime::UNIX_EPOCH + Duration::from_nanos(EPOCH), Duration::from_secs(365 * 86_400));
    let after =
        |wall| (writer::cautious_now((Instant::now(), start), wall) - EPOCH as i64) / SECOND as i64 / 86_400;
    assert_eq!((after(start + year), after(start - year)), (0, -365));
}

#[test]
fn every_attribute_comes_back_under_its_own_name() {
    let source = include_str!("../model/attr.rs");
    let mut attributes = Attributes::default();
    source.split('"').skip(1).step_by(2).enumerate().for_each(|(place, name)| attributes.set(name, place));
    let mut job = job(1, EPOCH, 1, None);
    let leaf = Span { attributes: attributes.clone(), ..job.record.span.clone() };
    let child = Span { children: vec![leaf.clone()], ..leaf.clone() };
    job.record.span = Span {
        links: vec![Link { trace: TraceId(1), span: SpanId(1), attributes: attributes.clone() }],
        marks: vec![Mark { name: "mark", at: EPOCH, attributes: attributes.clone() }],
        children: vec![child],
        ..leaf
    };
    let (_folder, store) = stored([Output::Job(Box::new(job))]);
    let found = store.jobs(&Filter::default(), Page::latest(1)).unwrap().remove(0).whole();
    for place in ["", "/children/0", "/children/0/children/0", "/links/0", "/events/0"] {
        assert_eq!(found.pointer(place).unwrap()["attributes"], serde_json::json!(attributes), "{place}");
    }
}
