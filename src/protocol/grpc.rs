//! gRPC over HTTP/2. Its messages are not read: only the call's status is.

use std::time::Duration;

use http::request::Parts;
use http::{HeaderMap, Version};
use percent_encoding::percent_decode;

use super::excerpt::Excerpt;
use super::headers::header;
use crate::model::{Failure, GrpcStatus};

/// A stream that load balancers keep open while nothing is being worked on.
pub const HEALTH_WATCH: &str = "/grpc.health.v1.Health/Watch";

/// gRPC-Web is not: it is ordinary HTTP, with its status in the body.
pub fn is_call(head: &Parts) -> bool {
    let rest = || header(&head.headers, "content-type")?.strip_prefix("application/grpc");
    head.version == Version::HTTP_2
        && rest().is_some_and(|rest| rest.is_empty() || rest.starts_with(['+', ';']))
}

/// How long the client will wait.
pub fn timeout(headers: &HeaderMap) -> Option<Duration> {
    let text = header(headers, "grpc-timeout")?;
    let (count, unit) = text.split_at_checked(text.len().checked_sub(1)?)?;
    let unit = match unit {
        "H" => Duration::from_secs(3600),
        "M" => Duration::from_secs(60),
        "S" => Duration::from_secs(1),
        "m" => Duration::from_millis(1),
        "u" => Duration::from_micros(1),
        "n" => Duration::from_nanos(1),
        _ => return None,
    };
    unit.checked_mul(count.parse().ok()?)
}

/// From the trailers, or from the head of an answer that has nothing else.
pub fn status(fields: &HeaderMap) -> Option<(GrpcStatus, Option<Failure>)> {
    let status = header(fields, "grpc-status")?.parse().map_or(GrpcStatus::UNKNOWN, GrpcStatus);
    // A refusal is not read: it may quote the request.
    let may_tell = status.is_server_error() || status == GrpcStatus::RESOURCE_EXHAUSTED;
    let failure = fields.get("grpc-message").filter(|_| may_tell).and_then(|message| {
        let mut excerpt = Excerpt::default();
        excerpt.feed(&percent_decode(message.as_bytes()).collect::<Vec<_>>());
        excerpt.failure()
    });
    Some((status, failure))
}
