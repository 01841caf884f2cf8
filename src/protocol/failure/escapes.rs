//! Undoes the backslash escapes of JSON and of Python's `repr`, in text that may be neither.

/// An escape that has begun.
#[derive(Clone, Copy)]
pub enum Escape {
    Backslash,
    Hex { value: u32, missing_digits: u8 },
}

pub enum Step {
    Unfinished(Escape),
    Decoded(char),
    /// The byte is no part of an escape, as in a Windows path.
    Rejected,
}

impl Escape {
    pub fn next(self, byte: u8) -> Step {
        match (self, byte) {
            // A run of backslashes counts as one, which reads JSON inside JSON. NULs are UTF-16's.
            (_, 0) | (Self::Backslash, b'\\') => Step::Unfinished(self),
            (Self::Backslash, b'n' | b'r') => Step::Decoded('\n'),
            (Self::Backslash, b't') => Step::Decoded('\t'),
            (Self::Backslash, b'"' | b'\'' | b'/') => Step::Decoded(byte.into()),
            (Self::Backslash, b'x') => Step::Unfinished(Self::Hex { value: 0, missing_digits: 2 }),
            (Self::Backslash, b'u') => Step::Unfinished(Self::Hex { value: 0, missing_digits: 4 }),
            (Self::Backslash, _) => Step::Rejected,
            (Self::Hex { value, missing_digits }, _) => {
                let Some(digit) = char::from(byte).to_digit(16) else { return Step::Rejected };
                let value = value * 16 + digit;
                match missing_digits {
                    1 => Step::Decoded(char::from_u32(value).unwrap_or(char::REPLACEMENT_CHARACTER)),
                    _ => Step::Unfinished(Self::Hex { value, missing_digits: missing_digits - 1 }),
                }
            }
        }
    }
}
