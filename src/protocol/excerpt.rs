//! The start of a body, kept only until it is known whether it tells of a failure.

use super::bounded::keep;
use super::failure;
use crate::model::Failure;

const MAX_BYTES: usize = 16 * 1024;

#[derive(Debug, Default)]
pub struct Excerpt(Vec<u8>);

impl Excerpt {
    pub fn feed(&mut self, bytes: &[u8]) {
        keep(&mut self.0, bytes, MAX_BYTES);
    }

    /// Gives its memory back too, since thousands of streams may be open.
    pub fn clear(&mut self) {
        self.0 = Vec::new();
    }

    /// Whether it is `text`, white space aside.
    pub fn is(&self, text: &[u8]) -> bool {
        self.0.trim_ascii() == text
    }

    pub fn failure(&self) -> Option<Failure> {
        failure::read(&self.0)
    }
}
