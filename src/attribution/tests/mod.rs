//! The engine as a whole, in virtual time.

mod blame;
mod captures;
mod incidents;
mod limits;
mod soak;
mod sweep;

use super::Engine;
use crate::model::{Event, Fact, Incident, MILLISECOND, Nanos, Output, Record};

/// Feeds an engine, with ticks as the pipeline gives them.
#[derive(Default)]
struct Harness {
    engine: Engine,
    ticked_at: Nanos,
    records: Vec<Record>,
    /// As exported.
    incidents: Vec<Incident>,
}

impl Harness {
    fn handle(&mut self, at: Nanos, fact: Fact) {
        self.run_until(at);
        self.give(Event { at, fact });
    }

    fn give(&mut self, event: Event) {
        self.engine.handle(event, &mut |output| match output {
            Output::Job(job) => self.records.push(job.record),
            Output::Incident(incident) => {
                self.incidents.extend(incident.is_due_for_export.then_some(*incident))
            }
            Output::Device(_) | Output::Warning(_) => {}
        });
    }

    fn run_until(&mut self, at: Nanos) {
        while self.ticked_at + 50 * MILLISECOND <= at {
            self.ticked_at += 50 * MILLISECOND;
            self.give(Event { at: self.ticked_at, fact: Fact::Tick });
        }
    }
}
