//! The probe thread's side of sampling. It has no clock and makes no call to CUPTI.

use std::sync::Mutex;

use super::Sampling;
use super::audit::Audit;
use super::forecasts::{Forecasts, What};
use super::policy::Policy;
use super::queues::Queues;
use super::shapes::Shape;
use crate::launches::{Launch, Note};
use crate::os;
use crate::session::owner_of;
use crate::wire::Operation;

pub struct Sampler<'a> {
    forecasts: &'a Mutex<Forecasts>,
    audit: Audit,
    policy: Policy,
    queues: Queues,
    /// Launches that were counted, and the waits between them.
    counted: Vec<Note>,
    traced: Vec<(Option<Shape>, What, Operation)>,
    is_counting: bool,
    must_trace: bool,
}

/// What became of the counted launches.
#[derive(Debug, Default, PartialEq)]
pub struct Forecasted {
    pub operations: Vec<(What, Operation)>,
    /// Stretches in which the device was busier than was forecast.
    pub wrong: Vec<(u64, u64)>,
    /// Launches with neither a record nor a forecast.
    pub lost: u64,
    pub watermark: u64,
}

impl<'a> Sampler<'a> {
    pub fn new(sampling: &'a Sampling) -> Self {
        let (audit, policy, queues, counted, traced) = Default::default();
        let forecasts = &sampling.forecasts;
        Self { forecasts, audit, policy, queues, counted, traced, is_counting: false, must_trace: false }
    }

    pub fn note(&mut self, note: Note) {
        match note {
            Note::Bound { tag: 0, .. } => {}
            Note::Bound { tag, at, .. } => self.audit.began(owner_of(tag), at),
            Note::Ended { owner, at } => self.audit.ended(owner, at),
            Note::Waited { .. } => self.counted.push(note),
            Note::Launched(launch) => {
                // The gate holds only tagged threads, so what others launch at a restart would be missed.
                if !self.audit.launched(owner_of(launch.tag)) {
                    self.policy.start_over();
                    self.must_trace = true;
                }
                self.counted.extend((!launch.is_traced).then_some(note));
            }
        }
    }

    /// Takes back the launches that CUPTI recorded after all, as it does while tracing resumes.
    pub fn take_recorded(&mut self, has_record: impl Fn(u32) -> bool) -> impl Iterator<Item = Note> {
        self.counted
            .extract_if(.., move |note| matches!(note, Note::Launched(it) if has_record(it.correlation)))
    }

    pub fn has_counted(&self) -> bool {
        !self.counted.is_empty()
    }

    pub fn ran(&mut self, shape: Option<Shape>, what: What, operation: Operation) {
        self.traced.push((shape, what, operation));
    }

    /// CUPTI has delivered all that was launched before `delivered`.
    pub fn advance(&mut self, delivered: u64, now: u64) -> Forecasted {
        self.traced.sort_by_key(|(_, _, operation)| operation.start);
        for (shape, what, Operation { tag, start, end, .. }) in self.traced.drain(..) {
            self.audit.ran(owner_of(tag), shape, what, start, end);
        }

        let (mut found, mut forecasts) = (Forecasted::default(), os::lock(self.forecasts));
        let due = self.counted.iter().take_while(|note| note.at() < delivered).count();
        for note in self.counted.drain(..due) {
            match note {
                Note::Waited { since, at, nanos } if !self.queues.explains(since, nanos) => {
                    found.wrong.push((since, at))
                }
                Note::Launched(Launch { tag, at, shape, .. }) => {
                    let Some((shape, it)) = shape.and_then(|shape| Some((shape, forecasts.get(shape)?)))
                    else {
                        found.lost += 1;
                        continue;
                    };
                    let detail = it.what.name.map_or(shape.size, u64::from);
                    let nanos = it.nanos.round() as u64;
                    self.audit.was_forecast(owner_of(tag), nanos);
                    self.queues.push(it.what, tag, detail, at, nanos);
                }
                _ => {}
            }
        }
        let held = self.counted.iter().map(Note::at).fold(delivered, u64::min);
        self.audit.settle(held, &mut forecasts).into_iter().for_each(|finding| self.policy.hear(finding));
        drop(forecasts);

        self.must_trace |= !found.wrong.is_empty();
        let unfinished = self.queues.take_finished(now, |what, it| found.operations.push((what, it)));
        Forecasted { watermark: unfinished.map_or(held, |launched| launched.min(held)), ..found }
    }

    /// Whether launches should be counted from now on, given whether they are.
    pub fn wants_counting(&mut self, is_counting: bool, now: u64) -> bool {
        if std::mem::replace(&mut self.is_counting, is_counting) && !is_counting {
            self.policy.spell_ended();
        }
        match is_counting {
            true => !(self.must_trace || self.queues.is_backed_up(now) || self.policy.wants_tracing()),
            false => self.policy.wants_counting(),
        }
    }

    pub fn began_counting(&mut self) {
        (self.is_counting, self.must_trace) = (true, false);
        self.policy.start_over();
    }
}
