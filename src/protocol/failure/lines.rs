//! Cuts a log into lines with no escapes, colours or NULs.
//!
//! Every form is ASCII, so nothing is decoded: UTF-8, GBK and damaged text pass as they are, and
//! UTF-16 is readable once its NULs are gone.

use std::ops::Range;

use super::escapes::{Escape, Step};

/// A longer line is read in overlapping pieces of this size.
pub const MAX_LINE_BYTES: usize = 64 * 1024;
/// How much can be seen from the start of a message, wherever it lies in a long line.
pub const MAX_MESSAGE_BYTES: usize = 8 * 1024;
/// How much can be seen before it.
pub const MAX_LEAD_BYTES: usize = 256;

const ESC: u8 = 0x1b;

pub struct Line<'a> {
    pub text: &'a [u8],
    /// The part of `text` that belongs to no other piece.
    pub own: Range<usize>,
    pub end: End,
}

#[derive(Clone, Copy, PartialEq)]
pub enum End {
    /// A line feed, or a progress bar's carriage return.
    Break,
    /// A `\n` written as an escape, or a pause: the log's own line goes on.
    Soft,
    /// The line is too long, and another piece follows.
    Cut,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Colour {
    #[default]
    Outside,
    AfterEsc,
    Parameters,
}

#[derive(Default)]
pub struct Lines {
    text: Vec<u8>,
    own_start: usize,
    escape: Option<Escape>,
    colour: Colour,
}

impl Lines {
    pub fn feed(&mut self, mut bytes: &[u8], take: &mut impl FnMut(Line)) {
        while let Some((&first, rest)) = bytes.split_first() {
            if let Some(escape) = self.escape.take() {
                match escape.next(first) {
                    Step::Unfinished(escape) => self.escape = Some(escape),
                    Step::Decoded('\n' | '\r') => self.end(End::Soft, take),
                    Step::Decoded(c) => self.push(c.encode_utf8(&mut [0; 4]).as_bytes(), take),
                    Step::Rejected => {
                        self.push(b"\\", take);
                        continue;
                    }
                }
                bytes = rest;
                continue;
            }
            let Some(at) = memchr::memchr3(b'\n', b'\r', b'\\', bytes) else {
                return self.push(bytes, take);
            };
            self.push(&bytes[..at], take);
            match bytes[at] {
                b'\\' => self.escape = Some(Escape::Backslash),
                _ => self.end(End::Break, take),
            }
            bytes = &bytes[at + 1..];
        }
    }

    pub fn flush(&mut self, take: &mut impl FnMut(Line)) {
        self.end(End::Soft, take);
    }

    fn push(&mut self, mut bytes: &[u8], take: &mut impl FnMut(Line)) {
        while !bytes.is_empty() {
            let (part, rest) = bytes.split_at(bytes.len().min(MAX_LINE_BYTES - self.text.len()));
            if self.colour == Colour::Outside && memchr::memchr2(0, ESC, part).is_none() {
                self.text.extend_from_slice(part);
            } else {
                part.iter().for_each(|&byte| self.push_if_visible(byte));
            }
            if self.text.len() == MAX_LINE_BYTES {
                self.cut(take);
            }
            bytes = rest;
        }
    }

    fn push_if_visible(&mut self, byte: u8) {
        self.colour = match (self.colour, byte) {
            (colour, 0) => colour,
            (_, ESC) => Colour::AfterEsc,
            (Colour::AfterEsc, b'[') | (Colour::Parameters, b'0'..=b'?') => Colour::Parameters,
            (Colour::Parameters, b'@'..=b'~') => Colour::Outside,
            _ => {
                self.text.push(byte);
                Colour::Outside
            }
        };
    }

    fn cut(&mut self, take: &mut impl FnMut(Line)) {
        let own_end = MAX_LINE_BYTES - MAX_MESSAGE_BYTES;
        take(Line { text: &self.text, own: self.own_start..own_end, end: End::Cut });
        self.text.drain(..own_end - MAX_LEAD_BYTES);
        self.own_start = MAX_LEAD_BYTES;
    }

    fn end(&mut self, end: End, take: &mut impl FnMut(Line)) {
        take(Line { text: &self.text, own: self.own_start..self.text.len(), end });
        self.text.clear();
        self.own_start = 0;
        self.colour = Colour::Outside;
    }

    #[cfg(test)]
    pub fn buffer_bytes(&self) -> usize {
        self.text.capacity()
    }
}
