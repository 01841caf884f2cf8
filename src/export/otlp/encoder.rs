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

use crate::export::spans::Sizes;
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

pub struct Encoder {
    exporter: opentelemetry_otlp::SpanExporter,
    tray: Arc<Tray>,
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
        Ok(Self { exporter, tray, sizes })
    }

    pub fn encode(&mut self, spans: Vec<SpanData>) -> Result<Request, String> {
        // The tray answers at once, so one poll does it all.
        let polled = pin!(self.exporter.export(spans)).poll(&mut Context::from_waker(Waker::noop()));
        if let Poll::Ready(Err(error)) = polled {
            return Err(error.to_string());
        }
        let request = self.tray.0.lock().unwrap_or_else(PoisonError::into_inner).take();
        request.ok_or_else(|| "the exporter made no request".to_owned())
    }
}
