//! Headers as text, of a request or of its answer.

use http::HeaderMap;
use http::header::{AsHeaderName, CONTENT_ENCODING};

pub fn header(headers: &HeaderMap, name: impl AsHeaderName) -> Option<&str> {
    headers.get(name)?.to_str().ok()
}

/// How the body is compressed, if it is.
pub fn encoding(headers: &HeaderMap) -> Option<&str> {
    header(headers, CONTENT_ENCODING).filter(|encoding| *encoding != "identity")
}
