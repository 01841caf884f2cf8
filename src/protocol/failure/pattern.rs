//! Regular expressions over bytes, compiled on first use.

use std::sync::OnceLock;

use regex::bytes::{Captures, Regex};

/// In the source, a space stands for any run of blanks, and `<size>` captures a number with its unit.
pub struct Pattern {
    source: &'static str,
    compiled: OnceLock<Regex>,
}

impl Pattern {
    pub const fn new(source: &'static str) -> Self {
        Self { source, compiled: OnceLock::new() }
    }

    pub fn expanded(&self) -> String {
        let source = self.source.replace("<size>", r"(\d[\d.,]*(?: )?(?:bytes|[kKMGTPE]i?B|B))");
        // Text copied from a web page has no-break spaces.
        format!("(?-u){}", source.replace(' ', r"(?:\s|\xC2\xA0)+"))
    }

    pub fn regex(&self) -> &Regex {
        self.compiled.get_or_init(|| Regex::new(&self.expanded()).expect("the patterns are constants"))
    }

    pub fn is_in(&self, text: &[u8]) -> bool {
        self.regex().is_match(text)
    }

    /// What the first match captured, in whichever of its alternatives.
    pub fn capture<'a>(&self, text: &'a [u8]) -> Option<&'a [u8]> {
        let groups: Captures<'a> = self.regex().captures(text)?;
        groups.iter().skip(1).flatten().next().map(|group| group.as_bytes())
    }
}
