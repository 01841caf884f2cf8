//! Finds the messages among the lines, and gathers each one's text.

use memchr::memmem;

use super::body::Body;
use super::forms::{self, Family, Form, KEYWORDS, Meaning};
use super::lines::{End, Line};
use super::sequence::{NEAR_LINES, Sequence, Sighting};
use super::{context, figures};
use crate::model::{Failure, FailureKind};

/// What follows this in a line is gpuspan's own account of a failure.
const OWN_PREFIX: &[u8] = b"gpuspan: ";
/// From a traceback's last source line to its exception.
const FRAME_LINES: u64 = 2;

#[derive(Default)]
pub struct Messages {
    /// Counts the lines that are not empty, so that CRLF is one.
    line: u64,
    line_has_text: bool,
    in_own_line: bool,
    pinned_at: Option<u64>,
    /// The message whose figures may still follow, and its text so far.
    open: Option<Sighting>,
    body: Body,
    sequence: Sequence,
}

impl Messages {
    pub fn read(&mut self, line: Line, emit: &mut impl FnMut(Failure)) {
        self.line_has_text |= !line.text.is_empty();
        if !line.text.is_empty() && !self.in_own_line {
            if KEYWORDS.is_in(line.text) {
                self.search(&line, emit);
            } else {
                self.gather(&line.text[line.own.start..]);
            }
        }
        if line.end == End::Break {
            self.in_own_line = false;
        }
        if line.end != End::Soft && std::mem::take(&mut self.line_has_text) {
            self.line += 1;
            if self.open.as_ref().is_some_and(|open| self.line - open.line > NEAR_LINES) {
                self.close(emit);
            }
            self.sequence.advance(self.line, self.open.is_some(), emit);
        }
    }

    pub fn flush(&mut self, emit: &mut impl FnMut(Failure)) {
        self.close(emit);
        self.sequence.flush(emit);
    }

    fn search(&mut self, line: &Line, emit: &mut impl FnMut(Failure)) {
        let own_at = memmem::find(line.text, OWN_PREFIX);
        self.in_own_line = own_at.is_some_and(|at| at < line.own.end);
        let text = &line.text[..own_at.unwrap_or(line.text.len())];
        let mut gathered_to = line.own.start.min(text.len());
        for (form, words) in forms::find(text) {
            if !line.own.contains(&words.start) {
                continue;
            }
            self.gather(&text[gathered_to..words.start]);
            gathered_to = words.start;
            self.close(emit);
            if !context::is_only_mention(form, text, &words) {
                self.start(form);
                self.body.restart(&text[..words.start]);
            }
        }
        self.gather(&text[gathered_to..]);
    }

    fn start(&mut self, form: &Form) {
        match form.meaning {
            Meaning::Failure(kind) => {
                let mut failure = Failure { is_doubtful: form.is_doubtful, ..Failure::of(kind) };
                let was_pinning = self.pinned_at.take().is_some_and(|at| self.line - at <= FRAME_LINES);
                if was_pinning && form.family == Family::Runtime {
                    // Pinning may also be the call that first makes a context on a full device.
                    failure = Failure { is_doubtful: true, ..Failure::of(FailureKind::HostOom) };
                }
                self.open = Some(Sighting { failure, family: form.family, line: self.line });
            }
            Meaning::Harmless => {}
            Meaning::Retraction => self.sequence.retract(form.family, self.line),
            Meaning::Continuation => self.sequence.prolong(form.family, self.line),
            Meaning::Pinning => self.pinned_at = Some(self.line),
        }
    }

    fn gather(&mut self, text: &[u8]) {
        if self.open.is_some() {
            self.body.add(text);
        }
    }

    fn close(&mut self, emit: &mut impl FnMut(Failure)) {
        let Some(mut sighting) = self.open.take() else { return };
        let has_figures = match sighting.failure.kind {
            FailureKind::DeviceOom => true,
            FailureKind::HostOom => matches!(sighting.family, Family::HostAllocator | Family::Xla),
            FailureKind::DeviceFault | FailureKind::Crash => false,
        };
        if has_figures {
            sighting.failure.figures = figures::read(sighting.family, self.body.text());
        }
        self.sequence.add(sighting, emit);
    }

    #[cfg(test)]
    pub fn buffer_bytes(&self) -> usize {
        self.body.text().len()
    }
}
