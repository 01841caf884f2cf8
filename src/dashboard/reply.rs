//! Responses, each with the headers that confine the page.

use std::fmt::Display;

use bytes::Bytes;
use http::header::{self, HeaderValue};
use http::{Response, StatusCode};
use http_body_util::Full;
use serde::Serialize;

use crate::store;

/// Trusted Types make any assignment of markup fail, in the browsers that have them.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; \
    connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; \
    require-trusted-types-for 'script'";
pub const TEXT: &str = "text/plain; charset=utf-8";

pub type Reply = Response<Full<Bytes>>;

pub fn of_type(content_type: &'static str, body: impl Into<Bytes>) -> Reply {
    let mut reply = Response::new(Full::new(body.into()));
    let headers = [
        (header::CONTENT_TYPE, content_type),
        (header::CACHE_CONTROL, "no-store"),
        (header::CONTENT_SECURITY_POLICY, POLICY),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        // The page's address may hold the token.
        (header::REFERRER_POLICY, "no-referrer"),
    ];
    reply.headers_mut().extend(headers.map(|(name, value)| (name, HeaderValue::from_static(value))));
    reply
}

pub fn text(body: impl Into<Bytes>) -> Reply {
    of_type(TEXT, body)
}

pub fn json(value: &impl Serialize) -> Result<Reply, Failure> {
    Ok(of_type("application/json", serde_json::to_vec(value).map_err(Failure::bug)?))
}

/// Its message is for the user, and names the remedy.
#[derive(Debug)]
pub struct Failure {
    pub status: StatusCode,
    pub message: String,
}

impl Failure {
    pub fn new(status: StatusCode, message: impl Into<String>) -> Self {
        Self { status, message: message.into() }
    }

    pub fn bug(error: impl Display) -> Self {
        Self::new(
            StatusCode::INTERNAL_SERVER_ERROR,
            format!("The query failed: {error}. Please report this."),
        )
    }
}

impl From<store::Error> for Failure {
    fn from(error: store::Error) -> Self {
        Self::new(StatusCode::INTERNAL_SERVER_ERROR, format!("The history cannot be read: {error}."))
    }
}

impl From<Failure> for Reply {
    fn from(Failure { status, message }: Failure) -> Self {
        let mut reply = text(message + "\n");
        *reply.status_mut() = status;
        let required = match status {
            StatusCode::UNAUTHORIZED => Some((header::WWW_AUTHENTICATE, "Bearer")),
            StatusCode::METHOD_NOT_ALLOWED => Some((header::ALLOW, "GET, HEAD")),
            _ => None,
        };
        reply.headers_mut().extend(required.map(|(name, value)| (name, HeaderValue::from_static(value))));
        reply
    }
}
