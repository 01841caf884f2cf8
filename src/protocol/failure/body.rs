//! The text of one message, joined from its lines without the prefix that a logger gave each.

use super::lines::{MAX_LEAD_BYTES, MAX_MESSAGE_BYTES};

/// What is left of a JSON record after its line's `\n`, as in Docker's log files.
const RECORD_TAIL: &[u8] = b"\",";

#[derive(Default)]
pub struct Body {
    /// What stood before the message in its first line.
    lead: Vec<u8>,
    text: Vec<u8>,
    is_full: bool,
}

impl Body {
    pub fn restart(&mut self, lead: &[u8]) {
        self.lead.clear();
        self.lead.extend_from_slice(&lead[..lead.len().min(MAX_LEAD_BYTES)]);
        self.text.clear();
        self.is_full = false;
    }

    pub fn add(&mut self, mut text: &[u8]) {
        if self.is_full || text.starts_with(RECORD_TAIL) {
            return;
        }
        if !self.text.is_empty() {
            text = &text[self.prefix_length(text)..];
        }
        let room = MAX_MESSAGE_BYTES - self.text.len();
        if text.len() + 1 >= room {
            // Half a number would be a wrong figure.
            text = &text[..memchr::memrchr(b' ', &text[..room - 1]).unwrap_or(0)];
            self.is_full = true;
        }
        self.text.extend_from_slice(text);
        self.text.push(b' ');
    }

    pub fn text(&self) -> &[u8] {
        &self.text
    }

    /// The whole words that `line` shares with the first line. Digits may differ, as a time's do.
    fn prefix_length(&self, line: &[u8]) -> usize {
        let alike = |&(a, b): &(&u8, &u8)| a == b || a.is_ascii_digit() && b.is_ascii_digit();
        let shared = line.iter().zip(&self.lead).take_while(alike).count();
        memchr::memrchr2(b' ', b'"', &line[..shared]).map_or(0, |at| at + 1)
    }
}
