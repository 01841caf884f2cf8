//! Tells a failure from a line that only holds its words: source code, advice, a warning.

use std::ops::Range;

use super::forms::{Form, Meaning};
use super::lines::MAX_LEAD_BYTES;
use super::pattern::Pattern;

const MAX_TRAIL_BYTES: usize = 160;

/// What stands before the words in a line that a traceback quotes.
static CODE: Pattern = Pattern::new(concat!(
    r"\braise [\w.]*$|\bexcept\*? [\w.,(\s]*$|\b(?:raise [\w.]+|print|isinstance|raises)\([^)]*$",
    // An indented call, assignment or condition, and a string on a line of its own.
    r"|\s{4}(?:[a-z_][\w.]*(?:\(| = )|(?:if|elif|assert|return) )[^)]*$",
    r#"|\s{8}[frb]?["'][^"']*$"#,
    // A function's string argument. An exception's `repr` has a capital.
    r#"|[\s.][a-z_]+\(f?["'][^"']*$"#,
    // The margins of Rich and IPython.
    r"|\xE2\x94\x82 (?:\xE2\x9D\xB1 )?\d+\s|--> \d+\s",
));

static ADVICE_BEFORE: Pattern = Pattern::new(concat!(
    r"(?i:\b(?:if|when|should) you\b)(?:[^.]|\.\S){0,80}$",
    r"|(?i:\b(?:if|avoids?|avoiding|prevents?|preventing|may|might|can|in case of|risk of|to fix|search for",
    r"|no|without)\s)[^.:;,!|\]]{0,60}$",
    r"|(?i:\b(?:hint|tips?|note)):[^.]*$|\wWarning:\s",
));

static ADVICE_AFTER: Pattern = Pattern::new(concat!(
    r#"^["'`]? (?:errors|issues|problems|(?:error )?(?:can|may|might|means|usually|occurs|happens))\b"#,
    r#"|^["'] in |^\?"#,
    r"|(?i:\b(?:retrying|will retry|trying again|fall(?:ing|s)? back|recovered|not a failure)\b)",
));

pub fn is_only_mention(form: &Form, line: &[u8], words: &Range<usize>) -> bool {
    if !matches!(form.meaning, Meaning::Failure(_)) {
        return false;
    }
    let before = &line[words.start.saturating_sub(MAX_LEAD_BYTES)..words.start];
    let after = &line[words.end..line.len().min(words.end + MAX_TRAIL_BYTES)];
    CODE.is_in(before) || form.is_quotable && (ADVICE_BEFORE.is_in(before) || ADVICE_AFTER.is_in(after))
}
