//! Gives the pure scanner its clock, and sends what it finds.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::{Duration, Instant};

use crate::bus::Bus;
use crate::model::{Fact, Failure, Source};
use crate::protocol::failure::Scanner;

/// After this much silence, no more of a message is coming.
const QUIET: Duration = Duration::from_millis(100);
/// With nothing to flush, there is no hurry.
const REST: Duration = Duration::from_secs(2);
/// Bytes may then take up to [`QUIET`] to come, so a report is at most half a second late.
const LONGEST_HOLD: Duration = Duration::from_millis(400);

/// One stream of text.
pub struct Scan {
    scanner: Scanner,
    source: Source,
    bus: Bus,
    /// Since the last flush: when the latest bytes came, and when the first line was whole.
    fed_at: Option<Instant>,
    line_at: Option<Instant>,
}

impl Scan {
    pub fn new(source: Source, bus: Bus) -> Self {
        Self { scanner: Scanner::default(), source, bus, fed_at: None, line_at: None }
    }

    pub fn feed(&mut self, mut bytes: &[u8]) {
        let last_line_end = memchr::memrchr(b'\n', bytes).map(|at| at + 1);
        if self.line_at.is_some_and(|at| at.elapsed() >= LONGEST_HOLD) {
            // Between lines if possible, so that no message is read by halves.
            let lines;
            (lines, bytes) = bytes.split_at(last_line_end.unwrap_or(0));
            self.scan(|scanner, mut emit| scanner.feed(lines, &mut emit));
            self.flush();
        } else if last_line_end.is_some() {
            self.line_at.get_or_insert_with(Instant::now);
        }
        if !bytes.is_empty() {
            self.scan(|scanner, mut emit| scanner.feed(bytes, &mut emit));
            self.fed_at = Some(Instant::now());
        }
    }

    /// Flushes if the stream has gone quiet. Returns how soon to call again.
    pub fn tick(&mut self) -> Duration {
        let Some(fed_at) = self.fed_at else { return REST };
        QUIET.checked_sub(fed_at.elapsed()).unwrap_or_else(|| {
            self.flush();
            QUIET
        })
    }

    pub fn flush(&mut self) {
        (self.fed_at, self.line_at) = (None, None);
        self.scan(|scanner, mut emit| scanner.flush(&mut emit));
    }

    /// What follows is another text, perhaps in another encoding.
    pub fn start_over(&mut self) {
        self.flush();
        self.scanner = Scanner::default();
    }

    /// A panic would end the thread that carries the app's output, and with it the app.
    fn scan(&mut self, step: impl FnOnce(&mut Scanner, &mut dyn FnMut(Failure))) {
        let Self { scanner, source, bus, .. } = self;
        let mut emit = |failure| bus.send(Fact::Printed { source: *source, failure: Box::new(failure) });
        if catch_unwind(AssertUnwindSafe(|| step(scanner, &mut emit))).is_err() {
            *scanner = Scanner::default();
        }
    }
}
