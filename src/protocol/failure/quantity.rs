//! Printed sizes as bytes, in exact decimal arithmetic.

/// Reads `1.5 GiB`, `412.5MB` or `1,843,200`, rounded half up. Every unit is binary, since the libraries
/// that print `MB` divide by 1024. A malformed number, or one beyond `u64`, is unknown.
pub fn bytes(text: &[u8]) -> Option<u64> {
    let length = text.iter().take_while(|byte| matches!(byte, b'0'..=b'9' | b'.' | b',')).count();
    let (number, unit) = text.split_at(length);
    scaled(number, unit_bytes(unit))
}

pub fn scaled(number: &[u8], unit: u64) -> Option<u64> {
    let number = str::from_utf8(number).ok()?;
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    if whole.split(',').skip(1).any(|thousands| thousands.len() != 3) {
        return None;
    }
    let whole: u64 = whole.replace(',', "").parse().ok()?;
    // Long multiplication from the last digit, in half bytes: exact for a fraction of any length.
    let halves = fraction.chars().rev().try_fold(0, |carry: u128, digit| {
        Some((u128::from(digit.to_digit(10)?) * 2 * u128::from(unit) + carry) / 10)
    })?;
    (u128::from(whole) * u128::from(unit) + halves.div_ceil(2)).try_into().ok()
}

fn unit_bytes(unit: &[u8]) -> u64 {
    let letter = unit.iter().find(|byte| byte.is_ascii_alphabetic()).map(u8::to_ascii_uppercase);
    let power = b"KMGTPE".iter().position(|&prefix| Some(prefix) == letter);
    power.map_or(1, |power| 1024 << (10 * power))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_are_exact_and_round_half_up() {
        for (text, expected) in [
            ("0 bytes", 0),
            ("1,843,200,000 bytes", 1_843_200_000),
            ("745. GiB", 745 << 30),
            ("412.500244MB", 432_537_856),
            ("2.5kB", 2560),
            ("0.00048828125 KiB", 1),
            ("0.00048828124999999999999999999999999999999999999 KiB", 0),
            ("15.99 EiB", 18_435_214_858_663_483_146),
            ("18446744073709551615", u64::MAX),
        ] {
            assert_eq!(bytes(text.as_bytes()), Some(expected), "{text}");
        }
    }

    #[test]
    fn what_does_not_fit_or_parse_is_unknown() {
        for text in ["17179869184.00 GiB", "18446744073709551616", "16 EiB", "1,50 GiB", "1.2.3 MiB", "MiB"] {
            assert_eq!(bytes(text.as_bytes()), None, "{text}");
        }
    }
}
