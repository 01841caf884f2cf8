//! Has the OTLP exporter make each request, and takes it before it is sent.
//!
//! Left to send it, the exporter gives up after a few tries and tells neither why, nor how long the
//! back end asked it to wait, nor how many spans were rejected. A finished request is also the
//! smallest form in which spans can wait. OTLP has the same message in HTTP and in gRPC.

use std::pin::pin;
use std::sync::{Arc, Mutex, PoisonError};
use std::task::{Context, Poll, Waker};

use bytes::Bytes;
use opentelemetry_http::{HttpClient, HttpError};
use opentelemetry_otlp::{ExporterBuildError, Protocol, WithExportConfig, WithHttpConfig};
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::trace::{SpanData, SpanExporter};

use super::envelope::{self, Envelope};
use crate::export::spans::{Sizes, Spans};
use crate::export::transport::Channel;

/// gRPC servers take 4 MiB, by default.
pub const MAX_REQUEST_BYTES: usize = (4 << 20) - 1024;
const GRPC_METHOD: &str = "/opentelemetry.proto.collector.trace.v1.TraceService/Export";

pub type Request = http::Request<Bytes>;

#[derive(Debug, Default)]
struct Tray(Mutex<Option<Request>>);

#[async_trait::async_trait]
impl HttpClient for Tray {
    async fn send_bytes(&self, request: Request) -> Result<http::Response<Bytes>, HttpError> {
        *self.0.lock().unwrap_or_else(PoisonError::into_inner) = Some(request);
        Ok(http::Response::default())
    }
}

/// Spans that are in no request yet: encoded if there is an envelope, and else whole.
#[derive(Default)]
pub struct Pending {
    whole: Vec<SpanData>,
    encoded: Vec<u8>,
    /// The most bytes that each takes.
    sizes: Vec<usize>,
    bytes: usize,
}

impl Pending {
    pub fn sizes(&self) -> &[usize] {
        &self.sizes
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }
}

pub struct Encoder {
    exporter: opentelemetry_otlp::SpanExporter,
    tray: Arc<Tray>,
    pub(super) envelope: Option<Envelope>,
    pub sizes: Sizes,
}

impl Encoder {
    pub fn new(channel: &Channel, resource: &Resource) -> Result<Self, ExporterBuildError> {
        let tray = Arc::<Tray>::default();
        let builder = opentelemetry_otlp::SpanExporter::builder()
            .with_http()
            .with_shared_http_client(tray.clone())
            .with_max_request_body_size(MAX_REQUEST_BYTES);
        let (builder, sizes) = match channel {
            Channel::Grpc(_) => {
                (builder.with_protocol(Protocol::HttpBinary).with_endpoint(GRPC_METHOD), Sizes::PROTOBUF)
            }
            Channel::Http { is_json: false, .. } => {
                (builder.with_protocol(Protocol::HttpBinary), Sizes::PROTOBUF)
            }
            Channel::Http { is_json: true, .. } => (builder.with_protocol(Protocol::HttpJson), Sizes::JSON),
        };
        let mut exporter = builder.build()?;
        exporter.set_resource(resource);
        let mut encoder = Self { exporter, tray, envelope: None, sizes };
        encoder.envelope = encoder.export(Vec::new()).ok().and_then(Envelope::of);
        Ok(encoder)
    }

    pub fn add(&self, spans: Spans, pending: &mut Pending) {
        for (span, mut size) in spans {
            match self.envelope {
                Some(_) => size = envelope::append(span, &mut pending.encoded),
                None => pending.whole.push(span),
            }
            pending.sizes.push(size);
            pending.bytes += size;
        }
    }

    /// Takes the first `count` spans.
    pub fn request(&self, pending: &mut Pending, count: usize) -> Result<Request, String> {
        let bytes: usize = pending.sizes.drain(..count).sum();
        pending.bytes -= bytes;
        let Some(envelope) = &self.envelope else {
            return self.export(pending.whole.drain(..count).collect());
        };
        let request = envelope.wrap(pending.encoded.drain(..bytes).as_slice());
        let fits = request.body().len() <= MAX_REQUEST_BYTES;
        fits.then_some(request).ok_or_else(|| "the request is too large".to_owned())
    }

    pub fn export(&self, spans: Vec<SpanData>) -> Result<Request, String> {
        // The tray answers at once, so one poll does it all.
        let polled = pin!(self.exporter.export(spans)).poll(&mut Context::from_waker(Waker::noop()));
        if let Poll::Ready(Err(error)) = polled {
            return Err(error.to_string());
        }
        let request = self.tray.0.lock().unwrap_or_else(PoisonError::into_inner).take();
        request.ok_or_else(|| "the exporter made no request".to_owned())
    }
}
