//! The guard's decisions: who waits for GPU memory, who may start, and who gives way.
//!
//! It has no clock and no I/O. Each decision is made on a [`Scene`], which says how things stand.

mod admission;
mod forecast;
mod gaps;
mod scene;
#[cfg(test)]
mod tests;
mod waiting;

use self::admission::Admission;
pub use self::forecast::Forecasts;
use self::gaps::Gaps;
pub use self::scene::{Card, Decision, Question, Scene, Standing, total};
use self::waiting::Waiting;
pub use self::waiting::Want;
use crate::model::{AskerId, Nanos, SpanId};

pub struct Guard {
    timeout: Nanos,
    waiting: Waiting,
    admission: Admission,
    gaps: Gaps,
}

impl Guard {
    /// No allocation waits longer than `timeout`, and no job is held longer.
    pub fn new(timeout: Nanos) -> Self {
        Self { timeout, waiting: Waiting::default(), admission: Admission::default(), gaps: Gaps::default() }
    }

    /// The job is about to start.
    pub fn ready(&mut self, now: Nanos, question: Question, job: SpanId) {
        self.admission.add(now, question, job);
    }

    /// An allocation has failed, for the first time or again.
    pub fn short(&mut self, now: Nanos, question: Question, want: Want) {
        self.waiting.failed(now, question, want);
    }

    pub fn settled(&mut self, question: Question) {
        self.waiting.remove(|open| open == question);
        self.admission.remove(|open| open == question);
    }

    pub fn collected(&mut self, process: AskerId) {
        self.waiting.collected(process);
    }

    /// An allocation has failed with this much in gaps of PyTorch's pool.
    pub fn found_gaps(&mut self, bytes: u64) {
        self.gaps.seen(bytes);
    }

    pub fn asker_left(&mut self, asker: AskerId) {
        self.waiting.remove(|open| open.asker == asker);
        self.admission.remove(|open| open.asker == asker);
        self.waiting.collected(asker);
    }

    pub fn has_questions(&self) -> bool {
        !self.waiting.is_empty() || !self.admission.is_empty()
    }

    /// Whether there can be anything to decide.
    pub fn is_busy(&self) -> bool {
        self.has_questions() || self.admission.is_watching()
    }

    /// The jobs that the scene must have unless they have ended, beside those that run.
    pub fn starters(&self) -> impl Iterator<Item = SpanId> {
        self.admission.jobs()
    }

    /// There is one decision for each question that has no answer yet, and perhaps some chores.
    pub fn decide(&mut self, now: Nanos, scene: &Scene) -> Vec<Decision> {
        let mut decisions = self.waiting.decide(now, self.timeout, scene);
        let claims = self.waiting.claims(scene);
        decisions.extend(self.admission.decide(now, self.timeout, scene, claims, &mut self.gaps));
        decisions
    }
}
