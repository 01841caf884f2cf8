//! The `traceparent` header (W3C Trace Context, section 3.2).

use crate::model::{SpanId, TraceId, TraceParent};

/// `None` for a malformed value, which the standard says starts a new trace.
pub fn parse(value: &str) -> Option<TraceParent> {
    let mut fields = value.trim().split('-');
    let mut hex = |digits: usize| {
        let field = fields.next().filter(|field| field.len() == digits)?;
        let lowercase = field.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'));
        u128::from_str_radix(field, 16).ok().filter(|_| lowercase)
    };
    let (version, trace, span, flags) = (hex(2)?, hex(32)?, hex(16)?, hex(2)?);
    // Only later versions may have more fields.
    let valid = version != 0xff && (version != 0 || fields.next().is_none()) && trace != 0 && span != 0;
    valid.then_some(TraceParent { trace: TraceId(trace), span: SpanId(span as u64), sampled: flags & 1 == 1 })
}

pub fn format(parent: TraceParent) -> String {
    let flags = if parent.sampled { b"-01" } else { b"-00" };
    let parts = [b"00-".as_slice(), &parent.trace.digits(), b"-", &parent.span.digits(), flags];
    String::from_utf8(parts.concat()).expect("hexadecimal is text")
}

#[cfg(test)]
mod tests {
    use super::*;

    const VALID: &str = "00-0af7651916cd43dd8448eb211c80319c-00ad6b7169203331-01";

    #[test]
    fn a_valid_header_round_trips() {
        assert_eq!(format(parse(VALID).unwrap()), VALID);
        assert_eq!(parse(&format!("01{}-more", &VALID[2..])), parse(VALID));
    }

    #[test]
    fn malformed_headers_are_refused() {
        for value in [
            String::new(),
            VALID.to_uppercase(),
            format!("{VALID}-more"),
            VALID.replacen("00", "ff", 1),
            VALID.replace("-0af", "-+af"),
            VALID.replace("00ad6b7169203331", "0000000000000000"),
        ] {
            assert_eq!(parse(&value), None, "{value}");
        }
    }
}
