//! Sends one request, by HTTP or gRPC, and reads the answer as the OTLP specification says.

use std::error::Error;
use std::io::{self, Read};
use std::sync::mpsc;
use std::time::{Duration, SystemTime};

use bytes::Bytes;
use flate2::read::GzDecoder;
use http::header::{CONTENT_ENCODING, CONTENT_TYPE, RETRY_AFTER, TE};
use http::{HeaderMap, HeaderValue, StatusCode};
use http_body_util::{BodyExt, Full, Limited};
use opentelemetry_proto::tonic::collector::trace::v1::ExportTraceServiceResponse;
use prost::Message;
use tokio::runtime::Handle;
use tokio_rustls::rustls;
use tonic::{Code, Status};
use tonic_types::StatusExt;
use tower_service::Service;

use super::encoder::Request;
use crate::export::transport::{Channel, root_cause};

const MAX_ANSWER_BYTES: usize = 64 << 10;
/// A flag for compression, and the length.
const GRPC_PREFIX_BYTES: usize = 5;

#[derive(Debug, PartialEq)]
pub enum Answer {
    /// But for `rejected` spans, which must not be sent again.
    Taken {
        rejected: u64,
        reason: String,
    },
    /// Worth another try, though not before `hint`.
    Later {
        reason: String,
        hint: Option<Duration>,
    },
    Never {
        reason: String,
    },
}

pub struct Link {
    channel: Channel,
    timeout: Duration,
    runtime: Handle,
    connection: Option<tonic::transport::Channel>,
}

impl Link {
    pub fn new(channel: Channel, timeout: Duration, runtime: Handle) -> Self {
        Self { channel, timeout, runtime, connection: None }
    }

    /// Blocks, for at most the timeout.
    pub fn send(&mut self, request: Request) -> Answer {
        let endpoint = match &self.channel {
            Channel::Http { client, is_json } => {
                return post(client, request, *is_json).unwrap_or_else(|error| unanswered(&error));
            }
            Channel::Grpc(endpoint) => endpoint,
        };
        let connection = self.connection.take().unwrap_or_else(|| {
            let _within = self.runtime.enter();
            endpoint.connect_lazy()
        });
        let (tell, told) = mpsc::channel();
        let call = call(connection.clone(), request);
        // Not `block_on`, whose timers panic if the runtime ends first, as it does after a stalled flush.
        let task = self.runtime.spawn(async move { tell.send(call.await).is_ok() });
        let result = told.recv_timeout(self.timeout).unwrap_or_else(|_| Err("operation timed out".into()));
        task.abort();
        // A connection that gave no answer may be dead without knowing it.
        self.connection = result.is_ok().then_some(connection);
        result.unwrap_or_else(|error| unanswered(&*error))
    }
}

fn unanswered(error: &(dyn Error + 'static)) -> Answer {
    let reason = root_cause(error);
    if is_distrust(error) { Answer::Never { reason } } else { Answer::Later { reason, hint: None } }
}

/// No amount of waiting makes a certificate good.
fn is_distrust(error: &(dyn Error + 'static)) -> bool {
    // The source of an `io::Error` is not the error that it wraps, but the one after.
    let wrapped = error.downcast_ref::<io::Error>().and_then(io::Error::get_ref);
    matches!(error.downcast_ref(), Some(rustls::Error::InvalidCertificate(_)))
        || wrapped.map(|inner| inner as &dyn Error).or(error.source()).is_some_and(is_distrust)
}

fn post(client: &reqwest::blocking::Client, request: Request, is_json: bool) -> reqwest::Result<Answer> {
    let mut response = client.execute(request.try_into()?)?;
    let body = read_answer(&mut response);
    Ok(match response.status() {
        status if !status.is_success() => http_refusal(status, response.headers()),
        _ if is_json => taken_in_json(&body),
        _ => taken(&body),
    })
}

/// The status has said what became of the spans, even if the rest does not come.
fn read_answer(source: impl Read) -> Vec<u8> {
    let mut answer = Vec::new();
    let _ = source.take(MAX_ANSWER_BYTES as u64).read_to_end(&mut answer);
    answer
}

/// It leaves out the body, which may repeat a key that was sent.
fn http_refusal(status: StatusCode, headers: &HeaderMap) -> Answer {
    let reason = format!("it answers {status}");
    if !matches!(status.as_u16(), 429 | 502..=504) {
        return Answer::Never { reason };
    }
    let hint = headers.get(RETRY_AFTER).and_then(|value| value.to_str().ok()).and_then(|value| {
        let until_date = || httpdate::parse_http_date(value).ok()?.duration_since(SystemTime::now()).ok();
        value.parse().ok().map(Duration::from_secs).or_else(until_date)
    });
    Answer::Later { reason, hint }
}

fn taken(body: &[u8]) -> Answer {
    let told =
        ExportTraceServiceResponse::decode(body).unwrap_or_default().partial_success.unwrap_or_default();
    Answer::Taken { rejected: told.rejected_spans.try_into().unwrap_or(0), reason: told.error_message }
}

fn taken_in_json(body: &[u8]) -> Answer {
    let answer = serde_json::from_slice::<serde_json::Value>(body).unwrap_or_default();
    let told = &answer["partialSuccess"];
    // Protobuf's JSON has a 64-bit number as text, or as a number.
    let count = &told["rejectedSpans"];
    Answer::Taken {
        rejected: count.as_u64().or_else(|| count.as_str()?.parse().ok()).unwrap_or(0),
        reason: told["errorMessage"].as_str().unwrap_or_default().to_owned(),
    }
}

async fn call(
    mut connection: tonic::transport::Channel,
    request: Request,
) -> Result<Answer, Box<dyn Error + Send + Sync>> {
    let (mut head, message) = request.into_parts();
    let encoding = head.headers.remove(CONTENT_ENCODING);
    let frame = [&[encoding.is_some().into()], &(message.len() as u32).to_be_bytes()[..], &message].concat();
    head.headers.extend(encoding.map(|encoding| (http::HeaderName::from_static("grpc-encoding"), encoding)));
    head.headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/grpc"));
    head.headers.insert(TE, HeaderValue::from_static("trailers"));
    head.version = http::Version::HTTP_2;
    let request = http::Request::from_parts(head, tonic::body::Body::new(Full::new(Bytes::from(frame))));

    std::future::poll_fn(|context| connection.poll_ready(context)).await?;
    let (head, body) = connection.call(request).await?.into_parts();
    let body = Limited::new(body, MAX_ANSWER_BYTES).collect().await;
    let trailers = body.as_ref().ok().and_then(|body| body.trailers());
    Ok(match Status::from_header_map(trailers.unwrap_or(&head.headers)) {
        Some(status) if status.code() != Code::Ok => grpc_refusal(&status),
        // A proxy on the way has answered.
        None if !head.status.is_success() => http_refusal(head.status, &head.headers),
        None => body.map(|_| Answer::Never { reason: "its answer is not gRPC".to_owned() })?,
        Some(_) => taken(&grpc_message(&body?.to_bytes())),
    })
}

/// A server may answer in the encoding of the request, as Go's do, and that is only ever gzip.
fn grpc_message(frame: &[u8]) -> Vec<u8> {
    match frame.split_at_checked(GRPC_PREFIX_BYTES) {
        Some(([1, ..], zipped)) => read_answer(GzDecoder::new(zipped)),
        Some((_, message)) => message.to_vec(),
        None => Vec::new(),
    }
}

fn grpc_refusal(status: &Status) -> Answer {
    use Code::*;
    let reason = format!("it answers with the gRPC code {:?}", status.code());
    let retry = status.get_details_retry_info();
    match status.code() {
        // Without a hint this may mean that the request is too large, which would never change.
        ResourceExhausted if retry.is_none() => Answer::Never { reason },
        Cancelled | DeadlineExceeded | ResourceExhausted | Aborted | OutOfRange | Unavailable | DataLoss => {
            Answer::Later { reason, hint: retry.and_then(|retry| retry.retry_delay) }
        }
        _ => Answer::Never { reason },
    }
}

#[cfg(test)]
mod tests {
    use opentelemetry_proto::tonic::collector::trace::v1::ExportTracePartialSuccess;

    use super::*;

    fn zipped_frame(message: &[u8]) -> Vec<u8> {
        let mut zipped = Vec::new();
        flate2::read::GzEncoder::new(message, flate2::Compression::fast()).read_to_end(&mut zipped).unwrap();
        [&[1], &(zipped.len() as u32).to_be_bytes()[..], &zipped].concat()
    }

    #[test]
    fn a_compressed_grpc_answer_is_read_up_to_the_limit() {
        let told = ExportTracePartialSuccess { rejected_spans: 2, error_message: "too old".into() };
        let answer = ExportTraceServiceResponse { partial_success: Some(told) }.encode_to_vec();
        assert_eq!(
            taken(&grpc_message(&zipped_frame(&answer))),
            Answer::Taken { rejected: 2, reason: "too old".into() }
        );
        assert_eq!(grpc_message(&zipped_frame(&vec![0; 10 * MAX_ANSWER_BYTES])).len(), MAX_ANSWER_BYTES);
    }
}
