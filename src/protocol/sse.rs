//! Server-sent events, split as the bytes pass (WHATWG HTML, section 9.2.6).
//!
//! Data is handed on in pieces and never collected, so a line may be of any length.

use super::bounded::keep;

const MAX_WORD_BYTES: usize = 32;

#[derive(Debug, PartialEq)]
pub enum Piece<'a> {
    Data(&'a [u8]),
    /// The end of an event that had data, with its type (empty if it named none).
    End(&'a [u8]),
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
enum Field {
    /// Before the colon.
    #[default]
    Name,
    Data,
    Event,
    Ignored,
}

#[derive(Debug, Default)]
pub struct Splitter {
    field: Field,
    name: Vec<u8>,
    event: Vec<u8>,
    has_data: bool,
    after_colon: bool,
    after_carriage_return: bool,
}

impl Splitter {
    pub fn feed(&mut self, mut bytes: &[u8], mut emit: impl FnMut(Piece<'_>)) {
        while !bytes.is_empty() {
            if std::mem::take(&mut self.after_carriage_return) && bytes[0] == b'\n' {
                bytes = &bytes[1..];
                continue;
            }
            let Some(end) = memchr::memchr2(b'\n', b'\r', bytes) else {
                return self.part_of_line(bytes, &mut emit);
            };
            self.part_of_line(&bytes[..end], &mut emit);
            self.end_line(&mut emit);
            self.after_carriage_return = bytes[end] == b'\r';
            bytes = &bytes[end + 1..];
        }
    }

    fn part_of_line(&mut self, mut part: &[u8], emit: &mut impl FnMut(Piece<'_>)) {
        if self.field == Field::Name {
            let Some(colon) = memchr::memchr(b':', part) else {
                return keep(&mut self.name, part, MAX_WORD_BYTES);
            };
            keep(&mut self.name, &part[..colon], MAX_WORD_BYTES);
            self.begin_value(emit);
            part = &part[colon + 1..];
        }
        if !part.is_empty() && std::mem::take(&mut self.after_colon) {
            part = part.strip_prefix(b" ").unwrap_or(part);
        }
        match self.field {
            Field::Data => emit(Piece::Data(part)),
            Field::Event => keep(&mut self.event, part, MAX_WORD_BYTES),
            Field::Name | Field::Ignored => {}
        }
    }

    fn begin_value(&mut self, emit: &mut impl FnMut(Piece<'_>)) {
        self.after_colon = true;
        self.field = match self.name.as_slice() {
            b"data" => {
                if std::mem::replace(&mut self.has_data, true) {
                    emit(Piece::Data(b"\n"));
                }
                Field::Data
            }
            b"event" => {
                self.event.clear();
                Field::Event
            }
            _ => Field::Ignored,
        };
    }

    fn end_line(&mut self, emit: &mut impl FnMut(Piece<'_>)) {
        if self.field == Field::Name && self.name.is_empty() {
            if std::mem::take(&mut self.has_data) {
                emit(Piece::End(&self.event));
            }
            self.event.clear();
        } else if self.field == Field::Name {
            // With no colon, the value is empty.
            self.begin_value(emit);
        }
        self.name.clear();
        self.field = Field::Name;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_line_ending_at_every_chunk_size() {
        let stream = ": ping\n\nevent: a\ndata: 1\ndata:2\n\nid: 3\ndata:  x:y\n\ndata: cut";
        for ending in ["\n", "\r\n", "\r"] {
            let stream = stream.replace('\n', ending);
            for size in 1..=stream.len() {
                let (mut splitter, mut seen) = (Splitter::default(), Vec::new());
                for chunk in stream.as_bytes().chunks(size) {
                    splitter.feed(chunk, |piece| match piece {
                        Piece::Data(data) => seen.extend(data),
                        Piece::End(event) => seen.extend([b"<", event, b">"].concat()),
                    });
                }
                assert_eq!(String::from_utf8(seen).unwrap(), "1\n2<a> x:y<>cut", "{ending:?} by {size}");
            }
        }
    }
}
