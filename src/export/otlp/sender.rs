//! The thread that takes batches to the back end, again and again if need be.

use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use super::backlog::Parcel;
use super::link::{Answer, Link};
use super::queue::Queue;
use crate::model::{MAX_TEXT_BYTES, clip, printable};

const FIRST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(5);
/// A back end that asks for more is asked again after this long.
const LONGEST_HINT: Duration = Duration::from_secs(300);
/// One quick failure that may be tried again as quickly is not worth a warning: a connection that
/// was idle has often just been closed.
const QUICK: Duration = Duration::from_secs(1);
/// At the exit, a back end that gives no hint gets this many tries in a row.
const LAST_TRIES: u32 = 4;

pub struct State {
    pub queue: Queue,
    /// Whether the last batch arrived. `None` before the first.
    pub works: Option<bool>,
    /// Set at the exit: when the sender has to be done.
    pub deadline: Option<Instant>,
    pub has_ended: bool,
}

pub struct Shared {
    state: Mutex<State>,
    changed: Condvar,
}

impl Shared {
    pub fn new(queue: Queue) -> Self {
        let state = State { queue, works: None, deadline: None, has_ended: false };
        Self { state: Mutex::new(state), changed: Condvar::new() }
    }

    pub fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn tell(&self) {
        self.changed.notify_all();
    }

    /// Waits for at most `patience`, while `holds`.
    pub fn wait(&self, patience: Duration, holds: impl FnMut(&mut State) -> bool) -> MutexGuard<'_, State> {
        self.changed
            .wait_timeout_while(self.lock(), patience, holds)
            .unwrap_or_else(PoisonError::into_inner)
            .0
    }
}

pub struct Sender {
    shared: Arc<Shared>,
    link: Link,
    endpoint: String,
    /// How long a batch that is not full waits for more.
    delay: Duration,
    /// In a row.
    failures: u32,
    is_closing: bool,
    has_told_of_rejection: bool,
}

impl Sender {
    pub fn new(shared: Arc<Shared>, link: Link, endpoint: String, delay: Duration) -> Self {
        Self { shared, link, endpoint, delay, failures: 0, is_closing: false, has_told_of_rejection: false }
    }

    pub fn run(mut self) {
        while let Some(parcel) = self.next() {
            if let Err(hint) = self.deliver(parcel)
                && !self.pause(hint)
            {
                break;
            }
        }
        self.shared.lock().has_ended = true;
        self.shared.tell();
    }

    /// Sleeps until there is something to send. `None` if there never will be.
    fn next(&self) -> Option<Parcel> {
        loop {
            let mut state = self.shared.lock();
            let begun_at = state.queue.begun_at();
            let left = begun_at.map_or(Duration::MAX, |at| self.delay.saturating_sub(at.elapsed()));
            if state.deadline.is_some() || left.is_zero() {
                state.queue.seal_all();
            }
            if let Some(parcel) = state.queue.backlog.take() {
                state.queue.under_way = parcel.spans();
                return Some(parcel);
            }
            if state.deadline.is_some() {
                return None;
            }
            drop(state);
            drop(self.shared.wait(left, |state| {
                state.deadline.is_none()
                    && state.queue.backlog.spans() == 0
                    && state.queue.begun_at() == begun_at
            }));
        }
    }

    /// Sends the parcel's first batch, and puts the rest back. Fails, with any hint, if it is to be sent again.
    fn deliver(&mut self, mut parcel: Parcel) -> Result<(), Option<Duration>> {
        let (spans, sent_at) = (parcel.batches[0].spans, Instant::now());
        let answer = match parcel.batches[0].request() {
            Ok(request) => self.link.send(request),
            Err(error) => Answer::Never { reason: error.to_string() },
        };
        let (refused, trouble, result) = match &answer {
            Answer::Taken { rejected, .. } => (spans.min(*rejected), None, Ok(())),
            Answer::Later { reason, hint } => (0, Some((reason, "spans wait")), Err(*hint)),
            Answer::Never { reason } => (spans, Some((reason, "spans are lost")), Ok(())),
        };
        let is_brief = |hint: Option<Duration>| sent_at.elapsed().max(hint.unwrap_or_default()) < QUICK;
        let is_slip = self.failures == 0 && result.is_err_and(is_brief);
        self.failures = if result.is_ok() { 0 } else { self.failures.saturating_add(1) };
        if result.is_ok() {
            parcel.batches.pop_front();
        }

        let mut state = self.shared.lock();
        state.queue.under_way = 0;
        state.queue.refused += refused;
        state.queue.backlog.put_back(parcel);
        let was_failing = state.works == Some(false);
        if !is_slip {
            state.works = Some(trouble.is_none());
        }
        drop(state);
        self.shared.tell();

        let (endpoint, shown) = (&self.endpoint, |text| printable(&clip(text, MAX_TEXT_BYTES)));
        match trouble {
            Some((reason, fate)) if !was_failing && !is_slip => tracing::warn!(
                "cannot export to {endpoint}: {}. Check the back end and OTEL_EXPORTER_OTLP_*; until then {fate}, and jobs are printed here",
                shown(reason)
            ),
            None if was_failing => tracing::info!("exporting to {endpoint} works again"),
            _ => {}
        }
        if let Answer::Taken { rejected: 1.., reason } = &answer
            && !std::mem::replace(&mut self.has_told_of_rejection, true)
        {
            let reason = if reason.is_empty() { "it gives no reason".to_owned() } else { shown(reason) };
            tracing::warn!("{endpoint} rejects some spans: {reason}. Check the back end's limits");
        }
        result
    }

    /// Backs off after a failure. Returns whether to go on.
    fn pause(&mut self, hint: Option<Duration>) -> bool {
        let backoff = FIRST_PAUSE.saturating_mul(2u32.saturating_pow(self.failures - 1)).min(LONGEST_PAUSE);
        // Sidecars that share a collector should not all come back at once.
        let backoff = backoff.mul_f64(rand::random_range(0.75..=1.0));
        let now = Instant::now();
        let mut resume_at = now + hint.unwrap_or_default().min(LONGEST_HINT);
        if self.is_closing {
            if hint.is_none() && self.failures >= LAST_TRIES {
                return false;
            }
            resume_at = resume_at.max(now + backoff);
        }
        // The exit cuts a backoff short, since the back end may be there again. A hint is still obeyed.
        let waited = self.shared.wait((now + backoff).max(resume_at) - now, |state| state.deadline.is_none());
        let Some(deadline) = waited.deadline else { return true };
        drop(waited);
        if !std::mem::replace(&mut self.is_closing, true) {
            self.failures = 1;
        }
        if resume_at >= deadline {
            return false;
        }
        std::thread::sleep(resume_at.saturating_duration_since(Instant::now()));
        true
    }
}
