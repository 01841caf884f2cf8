//! What a request in protobuf has around its spans.
//!
//! With it each span is encoded as it comes, while it is in the CPU's cache. The exporter would take
//! a whole batch apart at once, and measure each attribute six times.

use bytes::Bytes;
use http::header::CONTENT_ENCODING;
use opentelemetry_proto::tonic::collector::trace::v1::ExportTraceServiceRequest;
use opentelemetry_proto::tonic::trace::v1::{ScopeSpans, Span};
use opentelemetry_sdk::trace::SpanData;
use prost::Message;

use crate::export::resource;

/// What begins each of these fields: its number in OTLP, and that a length follows.
const RESOURCE_SPANS: u8 = 1 << 3 | 2;
const SCOPE_SPANS: u8 = 2 << 3 | 2;
const SPANS: u8 = 2 << 3 | 2;

pub struct Envelope {
    head: http::request::Parts,
    /// Each of these messages without its list.
    resource_spans: Vec<u8>,
    scope_spans: Vec<u8>,
}

impl Envelope {
    /// From the exporter's request for no spans. `None` unless that is uncompressed protobuf.
    pub fn of(empty: http::Request<Bytes>) -> Option<Self> {
        let (head, body) = empty.into_parts();
        let resource_spans = ExportTraceServiceRequest::decode(body).ok()?.resource_spans.pop()?;
        let scope = Some((&resource::scope(), None).into());
        (!head.headers.contains_key(CONTENT_ENCODING)).then(|| Self {
            head,
            resource_spans: resource_spans.encode_to_vec(),
            scope_spans: ScopeSpans { scope, ..ScopeSpans::default() }.encode_to_vec(),
        })
    }

    /// `spans` are as [`append`] wrote them.
    pub fn wrap(&self, spans: &[u8]) -> http::Request<Bytes> {
        let inner = opening(SCOPE_SPANS, self.scope_spans.len() + spans.len());
        let parts = [&self.resource_spans, &inner, &self.scope_spans, spans];
        let outer = opening(RESOURCE_SPANS, parts.iter().map(|part| part.len()).sum());
        let body = [[&outer[..]].as_slice(), &parts].concat().concat();
        http::Request::from_parts(self.head.clone(), body.into())
    }
}

/// Returns how many bytes it took.
pub fn append(span: SpanData, spans: &mut Vec<u8>) -> usize {
    let before = spans.len();
    spans.push(SPANS);
    Span::from(span).encode_length_delimited(spans).expect("a vector grows");
    spans.len() - before
}

/// What precedes a message of this length in this field.
fn opening(field: u8, length: usize) -> Vec<u8> {
    let mut bytes = vec![field];
    prost::encode_length_delimiter(length, &mut bytes).expect("a vector grows");
    bytes
}
