//! The worker's side of forecasting: it learns from traced launches, gives times to counted ones, and
//! says which of the two is wanted. It has no clock and makes no call to CUPTI.

use super::audit::Audit;
use super::cost::Way;
use super::graphs::{Graphs, Node};
use super::policy::Policy;
use super::queues::Queues;
use super::state::Forecasting;
use crate::notes::{Forecast, Launch, Note, Wait, What};
use crate::os;
use crate::shapes::Shape;
use crate::tags::owner_of;
use crate::wire::Operation;

pub struct Forecaster<'a> {
    forecasting: &'a Forecasting,
    audit: Audit,
    graphs: Graphs,
    policy: Policy,
    queues: Queues,
    /// Launches that were counted, and the waits between them.
    counted: Vec<Note>,
    traced: Vec<(Option<Shape>, What, Operation)>,
    check: Check,
    /// Whether CUPTI has recorded since it was last finalized.
    lingers: bool,
    /// Whether the wrappers see the launches alone.
    pub is_tapped: bool,
    /// Kernels that were traced before this may still have been running.
    counting_since: u64,
    must_trace: bool,
    has_served: bool,
}

/// How the last counted launches are to be borne out.
#[derive(Clone, Copy, Default, PartialEq)]
enum Check {
    #[default]
    Done,
    Due,
    /// Tracing resumed before the app waited, so the start of what it launched then has to tell.
    ByLaunchAt(u64),
}

/// What became of the counted launches.
#[derive(Debug, Default, PartialEq)]
pub struct Forecasted {
    pub operations: Vec<(What, Operation)>,
    /// Waits that the forecasts do not explain.
    pub wrong: Vec<(u64, u64)>,
    /// Launches with neither a record nor a forecast.
    pub lost: u64,
    pub watermark: u64,
}

impl<'a> Forecaster<'a> {
    pub fn new(forecasting: &'a Forecasting) -> Self {
        let (audit, graphs, queues, counted, traced, check) = Default::default();
        Self {
            forecasting,
            audit,
            graphs,
            policy: Policy::new(forecasting.budget),
            queues,
            counted,
            traced,
            check,
            lingers: true,
            is_tapped: false,
            counting_since: 0,
            must_trace: false,
            has_served: false,
        }
    }

    pub fn note(&mut self, note: Note) {
        match note {
            Note::Bound { tag: 0, .. } => {}
            Note::Bound { tag, at, .. } => self.audit.began(owner_of(tag), at),
            Note::Ended { owner, at } => self.audit.ended(owner, at),
            Note::Timed { nanos, .. } => self.policy.costs.timed(self.way(), nanos),
            Note::Waited(wait) => {
                if wait.is_for_all {
                    self.check = Check::Done;
                }
                self.counted.push(note);
            }
            Note::Launched(launch) => {
                // The gate holds only the threads of jobs, so CUPTI could be finalized under this one.
                // Before the first job, it is the app that loads its model.
                if !self.audit.launched(owner_of(launch.tag)) && self.has_served {
                    self.forecasting.forbid_finalizing();
                }
                if !launch.is_traced {
                    self.check = Check::Due;
                    self.counted.push(note);
                } else if self.check == Check::Due {
                    self.check = Check::ByLaunchAt(launch.at);
                }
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
        let Operation { launched: since, start: at, .. } = operation;
        if self.check == Check::ByLaunchAt(since) && at > since {
            self.check = Check::Done;
            let owner = owner_of(operation.tag);
            self.counted.push(Note::Waited(Wait { owner, since, at, nanos: at - since, is_for_all: false }));
        }
        self.traced.push((shape, what, operation));
    }

    /// CUPTI has delivered all that was launched before `delivered`.
    pub fn advance(&mut self, delivered: u64, now: u64) -> Forecasted {
        self.traced.sort_by_key(|(_, _, operation)| operation.start);
        for (shape, what, operation) in self.traced.drain(..) {
            if operation.launched < self.counting_since {
                self.queues.start_after(what.device, operation.end);
            }
            let shape = shape.filter(|shape| !shape.is_graph || self.graphs.has_room(shape.site));
            let nanos = self.audit.ran(owner_of(operation.tag), shape, what, operation);
            if let Some(graph) = shape.filter(|shape| shape.is_graph) {
                self.graphs.ran(
                    graph.site,
                    operation.launched,
                    Node { what, detail: operation.detail, nanos },
                );
            }
        }

        let mut found = Forecasted::default();
        let due = self.counted.iter().take_while(|note| note.at() < delivered).count();
        for note in self.counted.drain(..due) {
            match note {
                Note::Waited(wait) if !self.queues.explains(wait) => found.wrong.push((wait.since, wait.at)),
                Note::Waited(wait) if wait.is_for_all => self.queues.catch_up(wait),
                Note::Launched(Launch { tag, at, shape: Some(shape), forecast: Some(forecast), .. }) => {
                    let mut push = |Node { what, detail, nanos }| {
                        self.audit.was_forecast(owner_of(tag), nanos);
                        self.queues.push(what, tag, detail, at, nanos);
                    };
                    let Forecast { what, nanos, .. } = forecast;
                    if shape.is_graph {
                        found.lost += u64::from(self.graphs.nodes(shape.site, nanos).map(push).count() == 0);
                    } else {
                        let detail = what.name.map_or(shape.size, u64::from);
                        push(Node { what, detail, nanos: nanos.round() as u64 });
                    }
                }
                Note::Launched(_) => found.lost += 1,
                _ => {}
            }
        }
        let held = self.counted.iter().map(Note::at).fold(delivered, u64::min);
        let findings = self.audit.settle(held, self.has_served, &mut os::lock(&self.forecasting.forecasts));
        self.follow_mode();
        for finding in findings {
            self.has_served |= finding.launches > 0;
            self.policy.hear(finding);
        }

        self.must_trace |= !found.wrong.is_empty() || found.lost > 0;
        let unfinished = self.queues.take_finished(now, |what, it| found.operations.push((what, it)));
        Forecasted { watermark: unfinished.map_or(held, |launched| launched.min(held)), ..found }
    }

    /// The app's threads may resume tracing at any time.
    fn follow_mode(&mut self) {
        let is_counting = !self.forecasting.is_tracing();
        self.lingers |= !is_counting;
        self.policy.set_counting(is_counting);
    }

    /// Whether launches should be counted from now on.
    pub fn wants_counting(&mut self, now: u64) -> bool {
        self.follow_mode();
        let is_wanted = match self.forecasting.is_tracing() {
            true => self.policy.wants_counting(),
            false => !(self.must_trace || self.queues.is_backed_up(now) || self.policy.wants_tracing()),
        };
        is_wanted && self.forecasting.is_allowed()
    }

    pub fn began_counting(&mut self, at: u64) {
        (self.counting_since, self.must_trace) = (at, false);
        self.follow_mode();
    }

    pub fn has_ever_counted(&self) -> bool {
        self.counting_since > 0
    }

    pub fn wants_finalizing(&self) -> bool {
        self.lingers && self.forecasting.may_finalize() && self.policy.wants_finalizing()
    }

    pub fn finalized(&mut self) {
        self.lingers = false;
        self.policy.finalized();
    }

    pub fn wants_tap(&self) -> bool {
        self.forecasting.is_allowed() && self.policy.is_too_dear(Way::Called)
    }

    fn way(&self) -> Way {
        match (self.forecasting.is_tracing(), self.lingers, self.is_tapped) {
            (true, _, _) => Way::Tracing,
            (false, true, _) => Way::Lingering,
            (false, false, false) => Way::Called,
            (false, false, true) => Way::Tapped,
        }
    }

    /// The share of their time by which works are slowed now, as an estimate.
    pub fn overhead(&self) -> Option<f64> {
        self.policy.costs.in_all(self.way())
    }

    pub fn error_bound(&self) -> Option<f64> {
        self.policy.error_bound()
    }
}
