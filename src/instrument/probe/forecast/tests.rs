//! The forecaster in virtual time.

use std::io::Read;

use super::{Forecaster, Forecasting};
use crate::notes::{Launch, Note, What};
use crate::shapes::Shape;
use crate::wire::Operation;

const KERNEL: What = What { device: 0, name: Some(0) };
const BUDGET: Option<f64> = Some(0.02);
/// From one launch to the next, in an app that is bound by them.
const FAST: u64 = 20_000;
/// The kernels of a graph.
const NODES: u64 = 100;

/// Shape, count and length.
type Work = [(Shape, u64, u64)];

struct App<'a> {
    forecasting: &'a Forecasting,
    forecaster: Forecaster<'a>,
    now: u64,
    finalizations: u32,
}

impl<'a> App<'a> {
    fn new(forecasting: &'a Forecasting) -> Self {
        Self { forecasting, forecaster: Forecaster::new(forecasting), now: 1, finalizations: 0 }
    }

    /// Returns the time that was traced.
    fn launch(&mut self, tag: u64, shape: Shape, nanos: u64, pace: u64) -> u64 {
        let forecast = self.forecasting.forecast(shape).filter(|_| self.forecasting.is_counting());
        if forecast.is_none() {
            self.forecasting.end_counting(|| ());
        }
        let (at, kernels, is_traced) = (self.now, if shape.is_graph { NODES } else { 1 }, forecast.is_none());
        let launch =
            Launch { correlation: 0, tag, at, shape: Some(shape), forecast, is_traced, is_single: true };
        self.forecaster.note(Note::Launched(launch));
        for start in (0..kernels).map(|node| at + node * nanos).filter(|_| is_traced) {
            let operation = Operation { tag, detail: 0, launched: at, start, end: start + nanos };
            self.forecaster.ran(Some(shape), KERNEL, operation);
        }
        self.now += pace.max(kernels * nanos);
        if is_traced { kernels * nanos } else { 0 }
    }

    /// Runs a work as the probe would follow it. If any of it is forecast, returns its figure's error.
    fn run(&mut self, work: &Work, pace: u64) -> Option<f64> {
        let (tag, mut traced, mut truth) = (self.now << 8, 0, 0);
        self.forecaster.note(Note::Bound { thread: [0, 0], tag, at: self.now });
        for &(shape, count, nanos) in work {
            traced += (0..count).map(|_| self.launch(tag, shape, nanos, pace)).sum::<u64>();
            truth += count * nanos * if shape.is_graph { NODES } else { 1 };
        }
        self.forecaster.note(Note::Ended { owner: tag, at: self.now });
        self.now += 1_000_000_000;
        let found = self.forecaster.advance(self.now, self.now);
        assert_eq!((found.lost, found.watermark), (0, self.now));
        if !self.forecaster.wants_counting(self.now) {
            self.forecasting.end_counting(|| ());
        } else {
            if self.forecasting.is_tracing() {
                self.forecasting.begin_counting(|| ());
                self.forecaster.began_counting(self.now);
            }
            if self.forecaster.wants_finalizing() {
                self.forecaster.finalized();
                self.finalizations += 1;
            }
        }
        let forecast: u64 = found.operations.iter().map(|(_, it)| it.end - it.start).sum();
        (forecast > 0).then(|| (traced + forecast) as f64 / truth as f64 - 1.0)
    }

    fn count_forecast(&mut self, works: usize, work: &Work, pace: u64) -> usize {
        (0..works).filter_map(|_| self.run(work, pace)).count()
    }
}

fn site(site: u64) -> Shape {
    Shape { site, place: site, function: site, size: 1000, is_graph: false }
}

/// The requests of a real card's record. Its columns are the request, some of a shape's keys, and its size,
/// count and length.
fn requests_in(packed: &[u8]) -> Vec<Vec<(Shape, u64, u64)>> {
    let mut text = String::new();
    flate2::read::GzDecoder::new(packed).read_to_string(&mut text).unwrap();
    let number = |field: &str| field.parse().unwrap();
    let rows: Vec<Vec<u64>> =
        text.lines().skip(1).map(|line| line.split(',').map(number).collect()).collect();
    let launches = |row: &Vec<u64>| match row[1..] {
        [key, size, count, nanos] => (Shape { size, ..site(key) }, count, nanos),
        [site, place, function, size, count, nanos] => {
            (Shape { site, place, function, size, is_graph: false }, count, nanos)
        }
        _ => panic!("{row:?}"),
    };
    rows.chunk_by(|a, b| a[0] == b[0]).map(|request| request.iter().map(launches).collect()).collect()
}

/// Each request's error, if it is forecast.
fn replay(packed: &[u8]) -> Vec<Option<f64>> {
    let forecasting = Forecasting::new(BUDGET);
    let mut app = App::new(&forecasting);
    requests_in(packed).iter().map(|request| app.run(request, FAST)).collect()
}

/// The errors of those that are forecast.
fn errors_in(packed: &[u8]) -> Vec<f64> {
    replay(packed).into_iter().flatten().collect()
}

fn are_19_of_20_within_5_percent(errors: &[f64]) -> bool {
    20 * errors.iter().filter(|error| error.abs() > 0.05).count() <= errors.len()
}

fn are_within_5_percent(errors: &[f64]) -> bool {
    errors.iter().all(|error| error.abs() < 0.05)
}

#[test]
fn gpt2s_requests_of_all_lengths_are_forecast_within_5_percent() {
    let errors = errors_in(include_bytes!("../../../../tests/fixtures/h200/gpt2-shapes.csv.gz"));
    assert!(errors.len() >= 100 && are_within_5_percent(&errors));
}

#[test]
fn after_25_chats_most_new_lengths_have_a_forecast_within_5_percent() {
    // With this budget, all are traced and learnt from.
    let forecasting = Forecasting::new(Some(1.0));
    let (mut app, mut errors) = (App::new(&forecasting), Vec::new());
    let requests = requests_in(include_bytes!("../../../../tests/fixtures/h200/qwen2-shapes.csv.gz"));
    for (number, request) in requests.iter().enumerate() {
        let each =
            request.iter().map(|(shape, count, _)| Some(forecasting.forecast(*shape)?.nanos * *count as f64));
        let truth: u64 = request.iter().map(|(_, count, nanos)| count * nanos).sum();
        errors.extend(each.sum::<Option<f64>>().filter(|_| number >= 25).map(|it| it / truth as f64 - 1.0));
        app.run(request, FAST);
    }
    assert!(requests.len() == 35 && errors.len() >= 8 && are_within_5_percent(&errors));
}

#[test]
fn of_an_engines_steps_95_percent_are_forecast_within_5_percent() {
    let errors = errors_in(include_bytes!("../../../../tests/fixtures/h200/batching-shapes.csv.gz"));
    assert!(errors.len() >= 20 && are_19_of_20_within_5_percent(&errors));
}

#[test]
fn a_language_models_head_does_not_lengthen_the_forecasts_of_new_products() {
    let errors = errors_in(include_bytes!("../../../../tests/fixtures/h100/qwen2-shapes.csv.gz"));
    assert!(errors.len() >= 40 && are_within_5_percent(&errors));
}

#[test]
fn an_engine_that_has_run_for_long_has_most_steps_forecast() {
    let errors = errors_in(include_bytes!("../../../../tests/fixtures/h100/batching-shapes.csv.gz"));
    assert!(errors.len() >= 400 && are_19_of_20_within_5_percent(&errors));
}

#[test]
fn the_16_steps_of_an_answer_are_forecast_within_2_percent() {
    let packed = include_bytes!("../../../../tests/fixtures/h100/batching-shapes.csv.gz");
    let truths = requests_in(packed).into_iter().map(|step| step.iter().map(|(_, n, nanos)| n * nanos).sum());
    let steps: Vec<(u64, _)> = truths.zip(replay(packed)).collect();
    let error_of = |steps: &[(u64, Option<f64>)]| {
        let missed: f64 = steps.iter().map(|(truth, error)| *truth as f64 * error.unwrap_or(0.0)).sum();
        missed.abs() / steps.iter().map(|(truth, _)| *truth as f64).sum::<f64>()
    };
    assert!(error_of(&steps) < 0.003 && steps.windows(16).all(|answer| error_of(answer) < 0.02));
}

#[test]
fn a_u_net_is_forecast_once_it_has_met_its_25_sizes() {
    let errors = replay(include_bytes!("../../../../tests/fixtures/h100/unet-shapes.csv.gz"));
    let late: Vec<_> = errors[56..].iter().flatten().copied().collect();
    assert!(late.len() == 36 && are_within_5_percent(&late));
}

/// Another busy process makes kernels take twice as long.
#[test]
fn a_u_net_that_warmed_up_on_a_shared_card_is_traced_until_it_has_unlearnt_that() {
    let requests = requests_in(include_bytes!("../../../../tests/fixtures/h100/unet-shapes.csv.gz"));
    let (warm_up, later) = requests.split_at(4);
    let slowed: Vec<_> = warm_up.iter().flatten().map(|&(shape, n, nanos)| (shape, n, 2 * nanos)).collect();
    let forecasting = Forecasting::new(BUDGET);
    let mut app = App::new(&forecasting);
    app.run(&slowed, FAST);
    let errors: Vec<_> = later.iter().cycle().take(264).map(|request| app.run(request, FAST)).collect();
    let missed = errors.iter().flatten().filter(|error| error.abs() > 0.05).count();
    assert_eq!((errors.iter().position(Option::is_some), missed), (Some(129), 8));
}

/// cuDNN runs one convolution on several streams. Their overlap made equal clips differ by 8% on the H200's
/// host, and by 2% on the H100's.
#[test]
fn wav2vec2_is_forecast_only_where_it_is_steady_enough() {
    assert!(errors_in(include_bytes!("../../../../tests/fixtures/h200/wav2vec2-shapes.csv.gz")).is_empty());
    let errors = errors_in(include_bytes!("../../../../tests/fixtures/h100/wav2vec2-shapes.csv.gz"));
    assert!(errors.len() >= 50 && are_19_of_20_within_5_percent(&errors));
}

#[test]
fn counting_needs_a_streak_and_stops_when_tracing_is_cheap() {
    let (forecasting, work) = (Forecasting::new(BUDGET), [(site(1), 4000, 2000)]);
    let mut app = App::new(&forecasting);
    // One to learn, one to bear it out, and a streak of three.
    assert_eq!(app.count_forecast(5, &work, FAST), 0);
    assert_eq!(app.count_forecast(5, &work, FAST), 5);
    assert!(app.count_forecast(10, &work, 100 * FAST) < 4);
    assert_eq!(app.count_forecast(50, &work, 30 * FAST), 0);
}

#[test]
fn the_budget_decides_and_the_estimate_follows() {
    let outcome = |budget| {
        let forecasting = Forecasting::new(budget);
        let mut app = App::new(&forecasting);
        let forecast = app.count_forecast(10, &[(site(1), 4000, 2000)], FAST);
        app.forecaster.is_tapped = true;
        (forecast, (app.forecaster.overhead().unwrap() * 1000.0).floor())
    };
    assert_eq!(
        [None, Some(0.5), Some(0.2), BUDGET].map(outcome),
        [(0, 191.0), (0, 191.0), (5, 92.0), (5, 28.0)]
    );
}

#[test]
fn the_estimate_follows_how_long_launches_take_and_not_those_that_waited() {
    let per_mille = |timings: [u64; 2]| {
        let forecasting = Forecasting::new(Some(1.0));
        let mut app = App::new(&forecasting);
        for nanos in timings.repeat(20) {
            app.forecaster.note(Note::Timed { at: 1, nanos });
        }
        app.run(&[(site(1), 4000, 2000)], FAST);
        (app.forecaster.overhead().unwrap() * 1000.0).floor()
    };
    // A launch of 3.4 µs is one of 2 µs with 1.4 µs of tracing.
    assert_eq!([[3400; 2], [6800; 2], [3400, 900_000]].map(per_mille), [74.0, 141.0, 74.0]);
}

#[test]
fn warming_up_does_not_raise_the_estimate() {
    let overhead = |warm_up_launches| {
        let forecasting = Forecasting::new(BUDGET);
        let mut app = App::new(&forecasting);
        (0..warm_up_launches).for_each(|_| _ = app.launch(0, site(1), 2000, FAST));
        app.run(&[(site(1), 1000, 2000)], FAST);
        app.forecaster.overhead().unwrap()
    };
    assert_eq!(overhead(40_000), overhead(0));
}

#[test]
fn an_app_that_is_bound_by_the_device_is_counted_without_finalizing() {
    let forecasting = Forecasting::new(BUDGET);
    let mut app = App::new(&forecasting);
    assert_eq!(app.count_forecast(10, &[(site(1), 4000, 100_000)], FAST), 5);
    assert_eq!((app.finalizations, app.forecaster.wants_tap()), (0, false));
}

#[test]
fn a_graph_is_given_the_kernels_that_it_had() {
    let (forecasting, graph) = (Forecasting::new(BUDGET), Shape { is_graph: true, ..site(1) });
    let mut app = App::new(&forecasting);
    assert_eq!(app.count_forecast(5, &[(graph, 40, 1000)], FAST), 0);
    assert_eq!(app.run(&[(graph, 7, 1000)], FAST), Some(0.0));
    app.launch(256, graph, 1000, FAST);
    assert_eq!(app.forecaster.advance(app.now, 2 * app.now).operations.len() as u64, NODES);
}

#[test]
fn the_bound_covers_the_errors_and_noisier_work_is_traced() {
    let outcome = |percent: u64| {
        let forecasting = Forecasting::new(BUDGET);
        let mut app = App::new(&forecasting);
        let work = |round: u64| [(site(1), 4000, 2000 + 20 * percent * (round % 3))];
        let errors: Vec<_> = (0..60).filter_map(|round| app.run(&work(round), FAST)).collect();
        let bound = app.forecaster.error_bound().unwrap();
        assert!(errors.iter().all(|error| error.abs() <= bound), "{errors:?} {bound}");
        errors.len()
    };
    assert!(outcome(1) > 40);
    assert_eq!(outcome(4), 0);
}

#[test]
fn a_kernel_whose_length_depends_on_its_data_is_always_traced() {
    let (forecasting, usual) = (Forecasting::new(BUDGET), [(site(1), 4000, 2000)]);
    let mut app = App::new(&forecasting);
    for round in 1..=20 {
        let erratic = [(site(2), 1, 1_000_000 * (1 + round % 3))];
        assert_eq!(app.run(&erratic, FAST), None);
        assert!(app.count_forecast(12, &usual, FAST) > 0);
    }
}

#[test]
fn a_function_that_is_8_percent_off_at_times_ends_up_traced_and_the_rest_is_not() {
    let (forecasting, usual) = (Forecasting::new(BUDGET), [(site(1), 4000, 2000)]);
    let mut app = App::new(&forecasting);
    let erratic =
        |round| [(site(2), 1, if round % 3 == 2 { 630_000 } else { 500_000 }), (site(3), 1, 1_000_000)];
    (0..12).for_each(|round| _ = app.run(&erratic(round), FAST));
    assert!(app.count_forecast(100, &usual, FAST) > 0);
    assert_eq!(app.run(&erratic(12), FAST), None);
    assert!(app.count_forecast(10, &usual, FAST) > 0);
}

#[test]
fn a_tiny_work_that_varies_does_not_keep_the_rest_traced() {
    let forecasting = Forecasting::new(BUDGET);
    let mut app = App::new(&forecasting);
    let round = |round: u64| {
        app.run(&[(site(2), 1, 2000 + 600 * (round % 3))], FAST);
        app.count_forecast(1, &[(site(1), 4000, 2000)], FAST)
    };
    assert_eq!((0..20).map(round).sum::<usize>(), 15);
}

#[test]
fn records_stay_on_under_a_launch_that_is_being_traced() {
    let forecasting = Forecasting::new(BUDGET);
    assert!(forecasting.begin_call());
    assert!(!forecasting.begin_counting(|| panic!()) && forecasting.is_tracing());
    forecasting.end_call();
    assert!(forecasting.begin_counting(|| ()) && !forecasting.begin_call());
}

#[test]
fn cupti_is_finalized_ever_more_rarely() {
    let (forecasting, work) = (Forecasting::new(BUDGET), [(site(1), 400, 2000)]);
    let mut app = App::new(&forecasting);
    for round in 0..100 {
        app.run(&[(site(2 + round), 1, 2000)], FAST);
        assert!(app.count_forecast(50, &work, FAST) >= 20);
    }
    // An eleventh would wait for 56 works, and a round has 40 that are counted.
    assert_eq!(app.finalizations, 10);
}

#[test]
fn forecasts_are_checked_again_after_a_hundred_streaks() {
    let forecasting = Forecasting::new(BUDGET);
    let mut app = App::new(&forecasting);
    assert_eq!(app.count_forecast(320, &[(site(1), 4000, 2000)], FAST), 320 - 5 - 3);
}

#[test]
fn an_untagged_launch_after_the_first_job_forbids_finalizing() {
    let finalizations = |strays: [bool; 2]| {
        let forecasting = Forecasting::new(BUDGET);
        let mut app = App::new(&forecasting);
        for is_stray in strays {
            is_stray.then(|| app.launch(0, site(2), 1000, FAST));
            app.count_forecast(1, &[(site(1), 4000, 2000)], FAST);
        }
        assert!(app.count_forecast(10, &[(site(1), 4000, 2000)], FAST) > 0);
        app.finalizations
    };
    assert_eq!([[true, false], [false, true]].map(finalizations), [1, 0]);
}

#[test]
fn kernels_that_overlap_on_two_devices_both_count_in_full() {
    let forecasting = Forecasting::new(BUDGET);
    let mut forecaster = Forecaster::new(&forecasting);
    forecaster.note(Note::Bound { thread: [0, 0], tag: 256, at: 1 });
    for device in 0..2 {
        let operation = Operation { tag: 256, detail: 0, launched: 1, start: 10, end: 1010 };
        forecaster.ran(Some(site(device.into())), What { device, ..KERNEL }, operation);
    }
    forecaster.note(Note::Ended { owner: 256, at: 2000 });
    forecaster.advance(3000, 3000);
    let forecasts = forecasting.forecasts.lock().unwrap();
    assert_eq!([0, 1].map(|place| forecasts.get(site(place)).unwrap().nanos), [1000.0; 2]);
}
