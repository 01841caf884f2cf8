//! The engine as a whole, in virtual time.

mod captures;
mod sweep;

use super::Engine;
use crate::model::{Event, Fact, MILLISECOND, Nanos, Record};

/// Feeds an engine, with ticks as the pipeline gives them.
#[derive(Default)]
struct Harness {
    engine: Engine,
    ticked_at: Nanos,
    records: Vec<Record>,
}

impl Harness {
    fn handle(&mut self, at: Nanos, fact: Fact) {
        self.run_until(at);
        self.engine.handle(Event { at, fact }, &mut |record| self.records.push(record));
    }

    fn run_until(&mut self, at: Nanos) {
        while self.ticked_at + 50 * MILLISECOND <= at {
            self.ticked_at += 50 * MILLISECOND;
            self.engine.handle(Event { at: self.ticked_at, fact: Fact::Tick }, &mut |record| {
                self.records.push(record)
            });
        }
    }
}
