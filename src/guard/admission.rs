//! Holds a job back before it starts, if jobs could then all end up waiting for each other, or if it would
//! take the room that an earlier one waits for.

use std::collections::{BTreeMap, BTreeSet};

use super::gaps::Gaps;
use super::scene::{Decision, Question, Scene, total};
use crate::model::{Appetite, AskerId, Nanos, SpanId};

/// By then the jobs that used a process's older blocks have ended. Its newer ones are expandable.
const EMPTYINGS: u8 = 8;

/// The room that must be left for a job that waits or is held.
pub struct Claim {
    pub jobs: Vec<SpanId>,
    pub since: Nanos,
    pub need: u64,
}

/// A job that runs or has been let in.
struct Runner {
    job: SpanId,
    /// When it asked, or else began.
    since: Nanos,
    appetite: Appetite,
}

#[derive(Default)]
pub struct Admission {
    /// In the order that they asked.
    held: Vec<(Question, SpanId, Nanos)>,
    /// When each asked that has been let in.
    admitted: BTreeMap<SpanId, Nanos>,
    last_asked_at: Nanos,
    /// For each process that has been on a tight card, how many more times it is to empty its cache.
    emptyings: BTreeMap<AskerId, u8>,
}

impl Admission {
    pub fn add(&mut self, now: Nanos, question: Question, job: SpanId) {
        // No two have the same time, so that times tell who has passed whom.
        self.last_asked_at = now.max(self.last_asked_at.saturating_add(1));
        self.held.push((question, job, self.last_asked_at));
    }

    pub fn remove(&mut self, is_gone: impl Fn(Question) -> bool) {
        self.held.retain(|(question, ..)| !is_gone(*question));
    }

    pub fn is_empty(&self) -> bool {
        self.held.is_empty()
    }

    /// Whether the end of a job may call for a decision.
    pub fn is_watching(&self) -> bool {
        self.emptyings.values().any(|left| *left > 0) && !self.admitted.is_empty()
    }

    pub fn jobs(&self) -> impl Iterator<Item = SpanId> {
        self.held.iter().map(|(_, job, _)| *job).chain(self.admitted.keys().copied())
    }

    /// `claims` are those of the allocations that wait.
    pub fn decide(
        &mut self,
        now: Nanos,
        timeout: Nanos,
        scene: &Scene,
        mut claims: Vec<Claim>,
        gaps: &mut Gaps,
    ) -> Vec<Decision> {
        let has_any_left = self.admitted.extract_if(.., |job, _| !scene.jobs.contains_key(job)).count() > 0;
        let mut runners = self.runners(scene, &claims);
        let (mut decisions, running_before) = (Vec::new(), runners.len());
        self.held.retain(|&(question, job, since)| {
            let forecast = scene.jobs.get(&job).and_then(|job| job.forecast);
            let is_held = forecast.zip(scene.room()).is_some_and(|(forecast, room)| {
                // A job that is alone starts whatever its forecast, which may be wrong by half.
                !runners.is_empty()
                    && now.saturating_sub(since) < timeout
                    && (claims.iter().any(|claim| takes_from(claim, forecast, &runners, room))
                        || could_deadlock(forecast, &runners, gaps.leave(room)))
            });
            match forecast {
                Some(forecast) if is_held => {
                    claims.push(Claim { jobs: vec![job], since, need: forecast.peak });
                    let blockers = runners.iter().map(|runner| (runner.job, runner.appetite.peak));
                    decisions.push(Decision::Wait(question, blockers.collect()));
                }
                Some(appetite) => {
                    runners.push(Runner { job, since, appetite });
                    self.admitted.insert(job, since);
                    gaps.fade();
                    decisions.push(Decision::Start(question));
                }
                None => decisions.push(Decision::Start(question)),
            }
            is_held
        });
        self.note_tight_card(scene, &runners, &claims);
        let has_changed = has_any_left || runners.len() > running_before;
        self.empty_caches(has_changed).chain(decisions).collect()
    }

    fn note_tight_card(&mut self, scene: &Scene, runners: &[Runner], claims: &[Claim]) {
        let processes: BTreeSet<_> = scene.cards.values().flat_map(|card| card.cached.keys()).collect();
        self.emptyings.retain(|process, _| processes.contains(process));
        let wanted = total(runners.iter().map(|runner| runner.appetite.peak));
        if !claims.is_empty() || (runners.len() > 1 && scene.room().is_some_and(|room| wanted > room)) {
            processes.into_iter().for_each(|process| _ = self.emptyings.entry(*process).or_insert(EMPTYINGS));
        }
    }

    /// A job that takes a piece of a larger cached block pins all of it, and the room that was counted on is gone.
    /// So such blocks are given back as soon as the card is tight, and again as jobs start and end.
    fn empty_caches(&mut self, has_changed: bool) -> impl Iterator<Item = Decision> {
        self.emptyings.iter_mut().filter_map(move |(process, left)| {
            *left = left.checked_sub(1).filter(|_| has_changed || *left == EMPTYINGS)?;
            Some(Decision::EmptyCache(*process))
        })
    }

    /// Those that take memory. What a job is seen to hold overrules a smaller forecast.
    fn runners(&self, scene: &Scene, claims: &[Claim]) -> Vec<Runner> {
        let each = scene.jobs.iter().filter_map(|(&job, standing)| {
            let since = self.admitted.get(&job).copied().or(standing.began_at)?;
            let (forecast, held) = (standing.forecast.unwrap_or_default(), scene.held_by(job));
            let is_waiting = claims.iter().any(|claim| claim.jobs.contains(&job));
            let holds = forecast.holds.max(if is_waiting { held } else { 0 });
            let appetite = Appetite { peak: forecast.peak.max(held), holds };
            (appetite.peak > 0).then_some(Runner { job, since, appetite })
        });
        each.collect()
    }
}

/// Jobs may pass an earlier one as long as all that have passed it would fit beside it.
fn takes_from(claim: &Claim, newcomer: Appetite, runners: &[Runner], room: u64) -> bool {
    let own = runners.iter().filter(|runner| claim.jobs.contains(&runner.job));
    let need = total(own.map(|runner| runner.appetite.peak)).max(claim.need);
    let passers =
        runners.iter().filter(|runner| runner.since > claim.since && !claim.jobs.contains(&runner.job));
    total(passers.map(|runner| runner.appetite.peak).chain([need, newcomer.peak])) > room
}

/// The banker's test. If each job holds what it holds before it grows, one after another must be able to reach its
/// peak and leave. The newcomer does harm only if it is among those that are left, and adds to what they hold.
fn could_deadlock(newcomer: Appetite, runners: &[Runner], room: u64) -> bool {
    let all = runners.iter().map(|runner| (runner.appetite, false)).chain([(newcomer, true)]);
    let mut all: Vec<_> = all
        .map(|(Appetite { peak, holds }, is_new)| {
            (peak.min(room).saturating_sub(holds), holds.min(room), is_new)
        })
        .collect();
    all.sort_unstable();
    let mut held = total(all.iter().map(|(_, holds, _)| *holds));
    for (growth, holds, is_new) in all {
        if held.saturating_add(growth) > room {
            return newcomer.holds > 0;
        }
        if is_new {
            break;
        }
        held = held.saturating_sub(holds);
    }
    false
}
