//! What a proxy must change in a message, and no more (RFC 9110, section 7.6).

use std::net::IpAddr;

use http::header::{CONNECTION, CONTENT_LENGTH, HOST, TE, TRANSFER_ENCODING, UPGRADE};
use http::{HeaderMap, HeaderName, HeaderValue, StatusCode, Uri, Version, request, response};

use super::Target;

fn tokens(headers: &HeaderMap, name: HeaderName) -> impl Iterator<Item = &str> {
    let values = headers.get_all(name).into_iter().filter_map(|value| value.to_str().ok());
    values.flat_map(|value| value.split(',')).map(str::trim)
}

/// `Transfer-Encoding` stays, because hyper frames the body again according to it.
fn strip_hop_by_hop(headers: &mut HeaderMap, keep_upgrade: bool) {
    let upgrade = headers.get(UPGRADE).filter(|_| keep_upgrade).cloned();
    let named: Vec<HeaderName> = tokens(headers, CONNECTION).filter_map(|name| name.parse().ok()).collect();
    for name in named.iter().filter(|name| ![HOST, CONTENT_LENGTH, TRANSFER_ENCODING].contains(name)) {
        headers.remove(name);
    }
    for name in ["connection", "keep-alive", "proxy-connection", "te", "upgrade"] {
        headers.remove(name);
    }
    if headers.contains_key(TRANSFER_ENCODING) {
        headers.remove(CONTENT_LENGTH);
    }
    if let Some(protocol) = upgrade {
        headers.insert(CONNECTION, HeaderValue::from_static("upgrade"));
        headers.insert(UPGRADE, protocol);
    }
}

/// `Host` is kept and `X-Forwarded-Host` is not invented: Gradio builds its links from them.
pub fn prepare_request(head: &mut request::Parts, peer: IpAddr, target: &Target) {
    let headers = &mut head.headers;
    let has = |name, wanted: &str| tokens(headers, name).any(|token| token.eq_ignore_ascii_case(wanted));
    // After an upgrade to h2c, later requests would pass unseen.
    let upgrades = has(CONNECTION, "upgrade") && !has(UPGRADE, "h2c") && head.version == Version::HTTP_11;
    let takes_trailers = has(TE, "trailers");
    strip_hop_by_hop(headers, upgrades);
    if takes_trailers {
        headers.insert(TE, HeaderValue::from_static("trailers"));
    }

    let absolute = head.uri.authority().and_then(|authority| HeaderValue::from_str(authority.as_str()).ok());
    if let Some(host) = absolute {
        headers.insert(HOST, host);
        head.uri = head.uri.path_and_query().cloned().map_or_else(Uri::default, Uri::from);
    } else if !headers.contains_key(HOST)
        && let Ok(host) = HeaderValue::try_from(target.authority())
    {
        headers.insert(HOST, host);
    }
    head.version = Version::HTTP_11;

    let mut chain = Vec::new();
    for earlier in headers.get_all("x-forwarded-for") {
        chain.extend_from_slice(earlier.as_bytes());
        chain.extend_from_slice(b", ");
    }
    chain.extend_from_slice(peer.to_canonical().to_string().as_bytes());
    if let Ok(chain) = HeaderValue::from_bytes(&chain) {
        headers.insert("x-forwarded-for", chain);
    }
    headers.entry("x-forwarded-proto").or_insert(HeaderValue::from_static("http"));
}

pub fn prepare_response(head: &mut response::Parts) {
    strip_hop_by_hop(&mut head.headers, head.status == StatusCode::SWITCHING_PROTOCOLS);
    head.version = Version::HTTP_11;
}
