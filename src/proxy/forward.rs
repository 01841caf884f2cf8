//! One exchange, from the client's head to the app's last byte.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::{Arc, PoisonError};
use std::time::Instant;

use bytes::Bytes;
use http::header::{CACHE_CONTROL, CONNECTION, CONTENT_TYPE, RETRY_AFTER};
use http::{HeaderName, HeaderValue, Method, Request, Response, StatusCode, Version};
use http_body_util::{Either, Full};
use hyper::body::Incoming;
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;
use tokio_util::io::InspectReader;

use super::body::{RequestBody, ResponseBody};
use super::names::Lookup;
use super::tls::Refusal;
use super::upstream::{Channel, Failure};
use super::watch::{Guard, Watch};
use super::{Proxy, RETRY_AFTER_SECONDS, descriptors, headers};
use crate::clock;
use crate::model::{End, Expect, Fact, GrpcStatus, MILLISECOND, Nanos, SpanId, TraceId, TraceParent};
use crate::protocol::exchange::Exchange;
use crate::protocol::gradio::route::Route;
use crate::protocol::request::{TRACEPARENT, TRACESTATE};
use crate::protocol::{grpc, request, trace_context};

const X_TRACE_ID: HeaderName = HeaderName::from_static("x-trace-id");
/// A busy WebSocket says so this often.
const TRAFFIC_REPORTS: Nanos = 250 * MILLISECOND;

type Reply = Response<Either<ResponseBody, Full<Bytes>>>;

/// What the exchanges on one connection share.
pub struct Client {
    proxy: Arc<Proxy>,
    peer: SocketAddr,
    /// The peer, as `X-Forwarded-For` has it.
    address: HeaderValue,
    channel: Channel,
}

impl Client {
    pub fn new(proxy: Arc<Proxy>, peer: SocketAddr) -> Self {
        let address = peer.ip().to_canonical().to_string();
        let address = HeaderValue::try_from(address).expect("an address is a valid header");
        Self { proxy, peer, address, channel: Channel::default() }
    }
}

/// hyper moves this future whole for each request, so what only some need of it is boxed.
pub async fn forward(client: Arc<Client>, request: Request<Incoming>) -> Result<Reply, Infallible> {
    let Client { proxy, peer, address, channel } = &*client;
    if request.method() == Method::CONNECT {
        let text = "gpuspan is a reverse proxy and opens no tunnels.\n";
        return Ok(plain_text(StatusCode::METHOD_NOT_ALLOWED, text.into()).map(Either::Right));
    }
    let (mut head, body) = request.into_parts();
    let is_grpc = grpc::is_call(&head);
    if head.version == Version::HTTP_2 && !is_grpc {
        headers::translate_http2(&mut head);
    }
    let client_upgrade = head.extensions.remove::<OnUpgrade>();
    let (fresh_trace, span) = (TraceId(rand::random::<u128>().max(1)), SpanId(rand::random::<u64>().max(1)));
    let context = request::span_context(&head.headers, fresh_trace, span);
    let trace = context.trace;

    let (exchange, mut described) = Exchange::open(proxy.site.clone(), &head, *peer, context);
    described.user = proxy.user_header.as_ref().and_then(|name| name.read(&head.headers, &proxy.site.salt));
    // Plumbing has no span that the app's own could nest under.
    if described.expect != Expect::Plumbing {
        let ours =
            trace_context::format(TraceParent { trace, span, sampled: (proxy.sampler)(&described.context) });
        head.headers.insert(TRACEPARENT, HeaderValue::try_from(ours).expect("hexadecimal is a valid header"));
        if described.context.parent.is_none() {
            head.headers.remove(TRACESTATE);
        }
    }
    let is_socket = described.expect == Expect::Socket;
    let is_watched = proxy.bus.offer(Fact::Opened(Box::new(described)));
    let is_endless = is_socket
        || exchange.gradio().is_some_and(|matched| matches!(matched.route, Route::Idle | Route::McpStream));
    let lookup = exchange.gradio().and_then(|matched| Lookup::new(matched, &head.headers));
    let timeout = grpc::timeout(&head.headers).filter(|_| is_grpc);
    let deadline = timeout.and_then(|timeout| Instant::now().checked_add(timeout));
    let guard = Guard {
        watch: Watch::new(proxy.clone(), is_watched.then_some(exchange), lookup, deadline),
        _in_flight: (!is_endless).then(|| proxy.in_flight.token()),
    };

    headers::prepare_request(&mut head, address, &proxy.upstream.target, is_grpc);
    let request = Request::from_parts(head, RequestBody::new(body, guard.watch.clone()));
    let answer = if is_grpc {
        Box::pin(proxy.upstream.call(channel, request)).await
    } else {
        proxy.upstream.send(request).await
    };
    if let Err(Failure::Insecure(refusal)) = &answer {
        advise(proxy, refusal);
    }
    let mut reply = match answer {
        Ok(response) => relay(response, span, guard, client_upgrade),
        Err(Failure::Broken(_)) if guard.watch.is_overdue() => {
            trailers_only(GrpcStatus::DEADLINE_EXCEEDED, "Deadline exceeded").map(Either::Right)
        }
        Err(failure) => bad_gateway(&failure, &guard.watch, is_grpc),
    };
    let trace = HeaderValue::from_bytes(&trace.digits()).expect("hexadecimal is a valid header");
    reply.headers_mut().entry(X_TRACE_ID).or_insert(trace);
    Ok(reply)
}

fn relay(response: Response<Incoming>, id: SpanId, guard: Guard, client_upgrade: Option<OnUpgrade>) -> Reply {
    let (mut head, body) = response.into_parts();
    guard.watch.observe(|exchange, mut emit| exchange.response_head(head.status, &head.headers, &mut emit));
    headers::prepare_response(&mut head);
    match (client_upgrade, head.extensions.remove::<OnUpgrade>()) {
        (Some(client), Some(app)) if head.status == StatusCode::SWITCHING_PROTOCOLS => {
            tokio::spawn(tunnel(client, app, id, guard));
            Response::from_parts(head, Either::Right(Full::default()))
        }
        _ => Response::from_parts(head, Either::Left(ResponseBody::new(body, guard))),
    }
}

async fn tunnel(client: OnUpgrade, app: OnUpgrade, id: SpanId, guard: Guard) {
    let Ok((client, app)) = tokio::try_join!(client, app) else { return };
    let watched = |side| {
        let (watch, mut due) = (guard.watch.clone(), 0);
        InspectReader::new(TokioIo::new(side), move |bytes: &[u8]| {
            if !bytes.is_empty() && clock::now() >= due {
                due = clock::now() + TRAFFIC_REPORTS;
                watch.observe(|_, emit| emit(Fact::Traffic(id)));
            }
        })
    };
    // Peers often reset a WebSocket after its closing handshake, so an error here is no failure.
    let _ = tokio::io::copy_bidirectional(&mut watched(client), &mut watched(app)).await;
    guard.watch.end(End::Complete);
}

/// Once for each kind of problem.
fn advise(proxy: &Proxy, refusal: &Refusal) {
    let mut advised = proxy.advised.lock().unwrap_or_else(PoisonError::into_inner);
    if !advised.contains(&refusal.remedy) {
        advised.push(refusal.remedy);
        tracing::warn!("no secure connection to {}: {refusal}", proxy.upstream.target.url());
    }
}

/// Clients may be strangers, so the app's address and the system's error are not shown.
fn bad_gateway(failure: &Failure, watch: &Watch, is_grpc: bool) -> Reply {
    let is_full = matches!(failure, Failure::Unreachable(error) if descriptors::have_run_out(error));
    let (end, text) = match failure {
        _ if is_full => (End::Unreachable, descriptors::REFUSAL),
        Failure::Unreachable(_) => (
            End::Unreachable,
            "The app behind gpuspan is not listening. It may still be loading its model: try again in a moment.\n",
        ),
        Failure::Insecure(_) => (
            End::Unreachable,
            "gpuspan has no secure connection to the app behind it. gpuspan's log says why.\n",
        ),
        Failure::Broken(_) => (
            End::Broken,
            "The app behind gpuspan closed the connection without a valid answer. Its log may say why.\n",
        ),
    };
    let mut reply = if is_grpc {
        trailers_only(GrpcStatus::UNAVAILABLE, text)
    } else if is_full {
        let mut reply = plain_text(StatusCode::SERVICE_UNAVAILABLE, text.into());
        reply.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
        reply
    } else {
        plain_text(StatusCode::BAD_GATEWAY, text.into())
    };
    if matches!(failure, Failure::Unreachable(_)) && !is_grpc {
        reply.headers_mut().insert(RETRY_AFTER, HeaderValue::from(RETRY_AFTER_SECONDS));
    }
    watch.observe(|exchange, mut emit| exchange.response_head(reply.status(), reply.headers(), &mut emit));
    watch.end(end);
    reply.map(Either::Right)
}

/// A gRPC answer whose head is also its trailers.
fn trailers_only(status: GrpcStatus, text: &'static str) -> Response<Full<Bytes>> {
    let mut response = Response::new(Full::default());
    let headers = response.headers_mut();
    headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/grpc"));
    headers.insert("grpc-status", u16::from(status.0).into());
    headers.insert("grpc-message", HeaderValue::from_static(text.trim_end()));
    response
}

pub fn plain_text(status: StatusCode, text: Bytes) -> Response<Full<Bytes>> {
    let mut response = Response::new(Full::new(text));
    *response.status_mut() = status;
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("text/plain; charset=utf-8"));
    response.headers_mut().insert(CACHE_CONTROL, HeaderValue::from_static("no-store"));
    response
}
