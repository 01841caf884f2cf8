//! Finds the `model` field of a multipart form (RFC 7578), which may come after a large file.

use memchr::memmem::{self, Finder};

use crate::model::{MAX_NAME_BYTES, clip};
use crate::protocol::bounded::keep;

/// RFC 2046 allows 70.
const MAX_BOUNDARY_BYTES: usize = 200;
/// Of each part: enough for a field's head and a model's name.
const MAX_PART_BYTES: usize = 512;
/// The input is searched this much at a time.
const STEP_BYTES: usize = 8 * 1024;

pub struct Form {
    delimiter: Finder<'static>,
    /// The last bytes, which may be the start of a delimiter.
    undecided: Vec<u8>,
    /// The start of the current part.
    part: Vec<u8>,
    pub model: Option<String>,
}

impl Form {
    pub fn new(content_type: &str) -> Option<Self> {
        let boundary = parameter(content_type, "boundary").filter(|text| text.len() <= MAX_BOUNDARY_BYTES)?;
        let delimiter = Finder::new(&format!("\r\n--{boundary}")).into_owned();
        // The first delimiter has no line before it.
        Some(Self { delimiter, undecided: b"\r\n".to_vec(), part: Vec::new(), model: None })
    }

    pub fn feed(&mut self, bytes: &[u8]) {
        let length = self.delimiter.needle().len();
        for step in bytes.chunks(STEP_BYTES) {
            if self.model.is_some() {
                return;
            }
            self.undecided.extend_from_slice(step);
            let mut start = 0;
            for at in self.delimiter.find_iter(&self.undecided) {
                keep(&mut self.part, &self.undecided[start..at], MAX_PART_BYTES);
                self.model = self.model.take().or_else(|| model_in(&self.part));
                self.part.clear();
                start = at + length;
            }
            let decided = self.undecided.len().saturating_sub(length - 1).max(start);
            keep(&mut self.part, &self.undecided[start..decided], MAX_PART_BYTES);
            self.undecided.drain(..decided);
        }
    }
}

fn model_in(part: &[u8]) -> Option<String> {
    let (head, value) = part.split_at(memmem::find(part, b"\r\n\r\n")?);
    let head = str::from_utf8(head).ok()?.to_ascii_lowercase();
    let disposition = head.lines().find(|line| line.starts_with("content-disposition:"))?;
    let is_model = parameter(disposition, "name") == Some("model") && !disposition.contains("filename");
    let model = String::from_utf8_lossy(value.trim_ascii());
    (is_model && !model.is_empty()).then(|| clip(&model, MAX_NAME_BYTES))
}

fn parameter<'a>(header: &'a str, name: &str) -> Option<&'a str> {
    let mut pairs = header.split(';').filter_map(|pair| pair.split_once('='));
    pairs
        .find(|(key, _)| key.trim().eq_ignore_ascii_case(name))
        .map(|(_, value)| value.trim().trim_matches('"'))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_large_file_passes_in_bounded_memory() {
        let mut form = Form::new("multipart/form-data; boundary=b").unwrap();
        form.feed(b"--b\r\nContent-Disposition: form-data; name=file\r\n\r\n");
        form.feed(&b"\r\n--".repeat(1_000_000));
        assert!(form.undecided.capacity() <= 4 * STEP_BYTES && form.part.len() == MAX_PART_BYTES);
        form.feed(b"\r\n--b\r\nContent-Disposition: form-data; name=model\r\n\r\ntiny\r\n--b--");
        assert_eq!(form.model.as_deref(), Some("tiny"));
    }
}
