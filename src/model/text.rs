//! Limits on text that comes from users.

/// Longest name: a function, a user, an exception type.
pub const MAX_NAME_BYTES: usize = 128;
/// Longest other text. Tempo cuts attributes at 2,048 bytes.
pub const MAX_TEXT_BYTES: usize = 1024;

/// At most `limit` bytes of `text`, ending in an ellipsis if it was cut.
pub fn clip(text: &str, limit: usize) -> String {
    if text.len() <= limit {
        return text.to_owned();
    }
    let room = limit.saturating_sub('…'.len_utf8());
    let end = (0..=room).rev().find(|&at| text.is_char_boundary(at));
    format!("{}…", &text[..end.unwrap_or(0)])
}

/// `text` with whatever could steer a terminal written as an escape.
pub fn printable(text: &str) -> String {
    let mut shown = String::with_capacity(text.len());
    for c in text.chars() {
        let reorders = matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
        if c.is_control() || reorders {
            shown.extend(c.escape_default());
        } else {
            shown.push(c);
        }
    }
    shown
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn clipping_keeps_characters_whole() {
        assert_eq!(clip("语音识别", 12), "语音识别");
        assert_eq!(clip("语音识别", 11), "语音…");
    }

    #[test]
    fn terminal_controls_are_escaped() {
        assert_eq!(printable("a\x1b[2J\n语\u{202e}"), r"a\u{1b}[2J\n语\u{202e}");
    }
}
