//! Puts the askers' questions to the guard, with how the jobs and the cards stand, and notes on each job what came
//! of them.

mod rooms;
mod standings;

use std::collections::BTreeMap;

use self::rooms::Rooms;
use super::jobs::Jobs;
use super::memory::Accounts;
use crate::guard::{Decision, Forecasts, Guard, Question, Scene, Want};
use crate::model::{
    Appetite, AskerId, Fact, GaveWay, GuardEvent, Lesson, Nanos, Output, ProbeEvent, Ruling, Short, SpanId,
    Window, function_name,
};

/// Further askers go on as without a guard.
const MAX_QUESTIONS: usize = 4096;

/// A question that is not settled.
struct Open {
    jobs: Vec<SpanId>,
    is_for_start: bool,
    /// Since when its waiting has not been noted, and for whom that is. `None` if it has not had to wait.
    waiting: Option<(Nanos, Vec<(SpanId, u64)>)>,
}

pub struct Guarding {
    guard: Guard,
    forecasts: Forecasts,
    rooms: Rooms,
    open: BTreeMap<Question, Open>,
}

/// The answer of a sidecar that has no guard.
pub fn unguarded(asker: AskerId, event: &GuardEvent) -> Option<Output> {
    let question = match event {
        GuardEvent::Ready { question, .. } => *question,
        GuardEvent::Room { short, .. } => short.as_ref()?.question,
        GuardEvent::Settled { .. }
        | GuardEvent::Blocked { .. }
        | GuardEvent::Collected
        | GuardEvent::Gaps { .. } => return None,
    };
    Some(Output::Ruling(asker, Ruling::GoOn(question)))
}

pub fn may_change_rulings(fact: &Fact) -> bool {
    match fact {
        Fact::Tick | Fact::Guard(_) => true,
        Fact::Probe { event, .. } => {
            matches!(**event, ProbeEvent::Guard(_) | ProbeEvent::Memory(_) | ProbeEvent::Ended { .. })
        }
        _ => false,
    }
}

impl Guarding {
    pub fn new(timeout: Nanos) -> Self {
        let (forecasts, rooms, open) = Default::default();
        Self { guard: Guard::new(timeout), forecasts, rooms, open }
    }

    pub fn learn(&mut self, lessons: impl IntoIterator<Item = Lesson>) {
        lessons.into_iter().for_each(|lesson| self.forecasts.learn(lesson));
    }

    pub fn knows_plain_requests(&self) -> bool {
        self.forecasts.functions().any(|name| function_name(name) == name)
    }

    /// Returns the answer, if there is no room for the question.
    pub fn hear(
        &mut self,
        now: Nanos,
        asker: AskerId,
        event: GuardEvent,
        jobs: &mut Jobs,
        accounts: &Accounts,
    ) -> Option<Output> {
        let refusal = unguarded(asker, &event).filter(|_| self.open.len() >= MAX_QUESTIONS);
        match event {
            _ if refusal.is_some() => {}
            GuardEvent::Ready { question, job, body_bytes } => {
                let (question, job) = (Question { asker, number: question }, jobs.gradio.job_of(job));
                jobs.guard_record(job).into_iter().for_each(|record| record.body_bytes = body_bytes);
                self.open.insert(question, Open { jobs: vec![job], is_for_start: true, waiting: None });
                self.guard.ready(now, question, job);
            }
            GuardEvent::Room { device, reach, limit, short } => {
                reach.inspect(|reach| self.rooms.measured(asker, &device, *reach, limit, accounts));
                short.inspect(|short| self.short(now, asker, device, *short, jobs));
            }
            GuardEvent::Settled { question, is_granted } => {
                self.settle(now, Question { asker, number: question }, is_granted, jobs)
            }
            GuardEvent::Blocked { tag, is_blocked } => {
                _ = jobs.works.entry(tag).and_modify(|work| work.is_blocked = is_blocked)
            }
            GuardEvent::Collected => self.guard.collected(asker),
            GuardEvent::Gaps { bytes } => self.guard.found_gaps(bytes),
        }
        refusal
    }

    fn short(&mut self, now: Nanos, asker: AskerId, card: String, short: Short, jobs: &mut Jobs) {
        let Short { question, tag, requested, hindrance, is_from_driver } = short;
        let (question, members) = (Question { asker, number: question }, jobs.members(tag));
        if let (&[only], Some(work)) = (&members[..], jobs.works.get(&tag)) {
            let held = work.memory.retained;
            let seen = Appetite { peak: work.memory.peak.max(held.saturating_add(requested)), holds: held };
            jobs.guard_record(only).into_iter().for_each(|record| record.wanted_more_than(held));
            if let Some(job) = jobs.open.get(&only).filter(|_| held > 0) {
                self.forecasts.suspect(jobs.view(job).reference().name, seen);
            }
        }
        let waiting = Some((now, Vec::new()));
        self.open.entry(question).or_insert(Open { jobs: members.clone(), is_for_start: false, waiting });
        self.guard.short(now, question, Want { jobs: members, card, requested, hindrance, is_from_driver });
    }

    fn settle(&mut self, now: Nanos, question: Question, is_granted: bool, jobs: &mut Jobs) {
        self.guard.settled(question);
        let Some(mut open) = self.open.remove(&question) else { return };
        open.note_waiting(now, jobs);
        for job in &open.jobs {
            let Some(record) = jobs.guard_record(*job) else { continue };
            // An allocation that was given up makes a last attempt, which may succeed.
            record.gave_way = record.gave_way.filter(|_| record.has_failed || !is_granted);
            match open.is_for_start {
                true => record.release(now),
                false if is_granted => record.has_recovered = true,
                false => record.has_failed = true,
            }
        }
    }

    pub fn asker_left(&mut self, now: Nanos, asker: AskerId, jobs: &mut Jobs) {
        let theirs: Vec<_> = self.open.keys().copied().filter(|question| question.asker == asker).collect();
        theirs.into_iter().for_each(|question| self.settle(now, question, false, jobs));
        self.guard.asker_left(asker);
        self.rooms.forget(asker);
    }

    /// Follows how the running jobs' memory grows.
    fn watch(jobs: &mut Jobs) {
        let running = jobs.works.values().filter(|work| !work.memory.is_reported && work.memory.peak > 0);
        let alone = running.filter(|work| work.members.len() == 1);
        let figures: Vec<_> = alone.map(|work| (work.members[0].job.span, work.memory)).collect();
        for (job, memory) in figures {
            jobs.guard_record(job).into_iter().for_each(|record| record.see(memory.retained, memory.peak));
        }
    }

    /// Those who go on waiting are told so at each tick, and the first time.
    pub fn decide(
        &mut self,
        now: Nanos,
        is_tick: bool,
        jobs: &mut Jobs,
        accounts: &Accounts,
        emit: &mut impl FnMut(Output),
    ) {
        if is_tick {
            Self::watch(jobs);
        }
        if !self.guard.has_questions() {
            // The last word of any that are left was lost.
            self.open.clear();
        }
        if !self.guard.is_busy() {
            return;
        }
        let standings = standings::of(jobs, self.guard.starters(), &self.forecasts);
        let scene = Scene { cards: self.rooms.cards(jobs, accounts, &standings), jobs: standings };
        self.open.values_mut().for_each(|open| open.note_waiting(now, jobs));
        for decision in self.guard.decide(now, &scene) {
            let ruling = match decision {
                Decision::Wait(question, blockers) => {
                    let is_news = self.keep_waiting(now, question, blockers, scene.room(), jobs);
                    (is_news || is_tick).then_some((question.asker, Ruling::Wait(question.number)))
                }
                Decision::Retry(question) => Some((question.asker, Ruling::Retry(question.number))),
                Decision::Start(question) => {
                    self.settle(now, question, true, jobs);
                    Some((question.asker, Ruling::GoOn(question.number)))
                }
                Decision::GiveWay(question, reason) => {
                    self.give_way(question, reason, jobs);
                    Some((question.asker, Ruling::GoOn(question.number)))
                }
                Decision::EmptyCache(process) => Some((process, Ruling::EmptyCache)),
                Decision::CollectGarbage(process) => Some((process, Ruling::CollectGarbage)),
            };
            ruling.into_iter().for_each(|(asker, ruling)| emit(Output::Ruling(asker, ruling)));
        }
    }

    /// Returns whether it had not been waiting.
    fn keep_waiting(
        &mut self,
        now: Nanos,
        question: Question,
        blockers: Vec<(SpanId, u64)>,
        room: Option<u64>,
        jobs: &mut Jobs,
    ) -> bool {
        let Some(open) = self.open.get_mut(&question) else { return false };
        for job in &open.jobs {
            let Some(record) = jobs.guard_record(*job) else { continue };
            record.room = room;
            if open.is_for_start {
                record.hold_from(now);
            }
        }
        open.waiting.replace((now, blockers)).is_none()
    }

    fn give_way(&self, question: Question, reason: GaveWay, jobs: &mut Jobs) {
        for job in self.open.get(&question).into_iter().flat_map(|open| &open.jobs) {
            jobs.guard_record(*job).into_iter().for_each(|record| record.gave_way = Some(reason));
        }
    }
}

impl Open {
    fn note_waiting(&mut self, now: Nanos, jobs: &mut Jobs) {
        let Some((since, blockers)) = &mut self.waiting else { return };
        let window = Window::new(std::mem::replace(since, now), now);
        let named = blockers
            .iter()
            .filter_map(|(job, weight)| Some((jobs.view(jobs.open.get(job)?).reference(), *weight)));
        let named: Vec<_> = named.collect();
        for job in &self.jobs {
            jobs.guard_record(*job).into_iter().for_each(|record| record.waited(window, &named));
        }
    }
}
