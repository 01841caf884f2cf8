//! Scenes that stand still, each with one right decision.

use crate::guard::{Card, Decision, Guard, Question, Scene, Standing, Want};
use crate::model::{Appetite, AskerId, GaveWay, Hindrance, MILLISECOND, Nanos, SECOND, SpanId};

const TIMEOUT: Nanos = 10 * SECOND;
const ASKED: Question = Question { asker: 1, number: 1 };

/// Each job is its process and what it holds. They are numbered from 1.
fn scene(free: u64, jobs: &[(AskerId, u64)]) -> Scene {
    let (mut scene, mut card) = (Scene::default(), Card { size: 100, free, ..Card::default() });
    for (job, &(process, held)) in (1..).map(SpanId).zip(jobs) {
        scene
            .jobs
            .insert(job, Standing { began_at: Some(0), processes: [process].into(), ..Standing::default() });
        card.held.insert(job, held);
        card.cached.insert(process, 0);
    }
    scene.cards.insert("card".into(), card);
    scene
}

fn want(requested: u64, hindrance: Option<Hindrance>) -> Want {
    Want { jobs: vec![SpanId(1)], card: "card".into(), requested, hindrance, is_from_driver: false }
}

/// When and why the first job gives way, if every retry fails.
fn fate(scene: &Scene, want: Want) -> (Nanos, GaveWay) {
    let mut guard = Guard::new(TIMEOUT);
    guard.short(0, ASKED, want.clone());
    for now in (0..).map(|tick| tick * 50 * MILLISECOND) {
        for decision in guard.decide(now, scene) {
            match decision {
                Decision::GiveWay(_, reason) => return (now / MILLISECOND, reason),
                Decision::Retry(_) => guard.short(now, ASKED, want.clone()),
                Decision::CollectGarbage(process) => guard.collected(process),
                _ => {}
            }
        }
    }
    unreachable!()
}

#[test]
fn a_wait_that_may_help_lasts_until_the_timeout_or_until_its_client_leaves() {
    let mut crowded = scene(10, &[(1, 0), (1, 80)]);
    assert_eq!(fate(&crowded, want(50, None)), (10_000, GaveWay::Timeout));
    crowded.jobs.get_mut(&SpanId(1)).unwrap().has_client_left = true;
    assert_eq!(fate(&crowded, want(50, None)), (0, GaveWay::ClientLeft));
}

#[test]
fn nobody_waits_for_jobs_that_hold_too_little_or_for_pieces_that_nobody_will_join() {
    assert_eq!(fate(&scene(10, &[(1, 0), (1, 5)]), want(50, None)), (200, GaveWay::NoRoom));
    assert_eq!(fate(&scene(60, &[(1, 10), (1, 0)]), want(50, None)), (200, GaveWay::NoRoom));
}

#[test]
fn a_thread_that_stops_its_process_waits_only_for_other_processes() {
    for (hindrance, reason) in [(Hindrance::Gil, GaveWay::Gil), (Hindrance::EventLoop, GaveWay::EventLoop)] {
        assert_eq!(fate(&scene(10, &[(1, 0), (1, 80)]), want(50, Some(hindrance))), (200, reason));
        assert_eq!(fate(&scene(10, &[(1, 0), (2, 80)]), want(50, Some(hindrance))).1, GaveWay::Timeout);
    }
    let capturing = want(50, Some(Hindrance::GraphCapture));
    assert_eq!(fate(&scene(10, &[(1, 0), (2, 80)]), capturing), (0, GaveWay::GraphCapture));
}

#[test]
fn a_thread_with_no_tag_waits_while_two_jobs_run() {
    let untagged = Want { jobs: Vec::new(), ..want(50, None) };
    assert_eq!(fate(&scene(10, &[(1, 0)]), untagged.clone()).1, GaveWay::NoRoom);
    assert_eq!(fate(&scene(10, &[(1, 0), (1, 0)]), untagged).1, GaveWay::Timeout);
}

#[test]
fn the_drivers_callers_wait_for_any_job_unless_they_exceed_the_card() {
    let by_driver = |requested| Want { is_from_driver: true, ..want(requested, None) };
    let fates = [50, 101].map(|requested| fate(&scene(10, &[(1, 0), (1, 0)]), by_driver(requested)).1);
    assert_eq!(fates, [GaveWay::Timeout, GaveWay::NoRoom]);
}

#[test]
fn a_holder_that_waits_at_a_lock_is_no_hope_unless_a_third_job_runs() {
    for (jobs, reason) in
        [(&[(1, 0), (1, 80)][..], GaveWay::AllWaiting), (&[(1, 0), (1, 80), (1, 0)], GaveWay::Timeout)]
    {
        let mut scene = scene(10, jobs);
        scene.jobs.get_mut(&SpanId(2)).unwrap().is_blocked = true;
        assert_eq!(fate(&scene, want(50, None)).1, reason);
    }
}

#[test]
fn another_process_empties_its_cache_and_only_then_is_there_a_retry() {
    let (mut guard, mut scene) = (Guard::new(TIMEOUT), scene(90, &[(1, 0), (2, 1)]));
    guard.short(0, ASKED, want(50, None));
    scene.cards.get_mut("card").unwrap().cached.insert(2, 80);
    // What follows these is for the card's becoming tight.
    assert_eq!(
        guard.decide(0, &scene)[..2],
        [Decision::EmptyCache(2), Decision::Wait(ASKED, vec![(SpanId(2), 1)])]
    );
    scene.cards.get_mut("card").unwrap().cached.insert(2, 0);
    assert_eq!(guard.decide(1, &scene), [Decision::Retry(ASKED)]);
}

#[test]
fn a_forecast_holds_a_job_only_beside_others_and_only_until_the_timeout() {
    let greedy = || Some(Appetite { peak: 500, holds: 400 });
    for (running, starts_at) in [(&[][..], SECOND), (&[(1, 60)], SECOND + TIMEOUT)] {
        let (mut guard, mut scene) = (Guard::new(TIMEOUT), scene(40, running));
        scene.jobs.values_mut().for_each(|job| job.forecast = greedy());
        scene.jobs.insert(SpanId(9), Standing { forecast: greedy(), ..Standing::default() });
        guard.ready(SECOND, ASKED, SpanId(9));
        let mut times = (1..).map(|seconds| seconds * SECOND);
        assert_eq!(
            times.find(|now| guard.decide(*now, &scene).contains(&Decision::Start(ASKED))),
            Some(starts_at)
        );
    }
}

#[test]
fn the_cache_is_emptied_only_on_a_tight_card_and_only_a_few_times() {
    for (peak, chores) in [(40, [0; 3]), (55, [1, 0, 7])] {
        let (mut guard, mut scene) = (Guard::new(TIMEOUT), scene(90, &[(1, 10)]));
        let forecast = Some(Appetite { peak, holds: 10 });
        scene.jobs.values_mut().for_each(|job| job.forecast = forecast);
        let mut emptyings = |job: u64, is_new: bool| {
            scene.jobs.retain(|id, _| id.0 == 1);
            scene.jobs.insert(SpanId(job), Standing { forecast, ..Standing::default() });
            is_new.then(|| guard.ready(job, ASKED, SpanId(job)));
            guard.decide(job, &scene).iter().filter(|each| **each == Decision::EmptyCache(1)).count()
        };
        let (at_start, meanwhile) = (emptyings(2, true), emptyings(2, false));
        assert_eq!([at_start, meanwhile, (3..30).map(|job| emptyings(job, true)).sum()], chores);
    }
}

#[test]
fn a_job_is_held_if_it_would_fit_only_in_a_pool_with_no_gaps() {
    for (peak, gaps, is_held) in [(64, 0, false), (64, 10, true), (52, 10, false)] {
        let (mut guard, mut scene) = (Guard::new(TIMEOUT), scene(100, &[(1, 0)]));
        guard.found_gaps(gaps);
        scene.jobs.insert(SpanId(9), Standing::default());
        scene.jobs.values_mut().for_each(|job| job.forecast = Some(Appetite { peak, holds: peak / 2 }));
        guard.ready(0, ASKED, SpanId(9));
        assert_eq!(!guard.decide(1, &scene).contains(&Decision::Start(ASKED)), is_held);
    }
}
