//! Forwards one exchange, from the client's head to the app's last byte.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::{Arc, PoisonError};
use std::time::Instant;

use bytes::Bytes;
use http::request::Parts;
use http::{HeaderName, HeaderValue, Method, Request, Response, StatusCode, Version};
use http_body_util::{Either, Full};
use hyper::body::{Body, Incoming};
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;
use tokio_util::io::InspectReader;

use super::answers::{self, Answer, Form, WAITING, plain_text, trailers_only};
use super::body::{RequestBody, ResponseBody};
use super::headers;
use super::names::Lookup;
use super::state::Proxy;
use super::tls::Refusal;
use super::upstream::{Channel, Failure};
use super::watch::{Guard, Watch};
use crate::clock;
use crate::model::{End, Expect, Fact, GrpcStatus, MILLISECOND, Nanos, SpanId, TraceId, TraceParent};
use crate::protocol::exchange::Exchange;
use crate::protocol::gradio::route::Route;
use crate::protocol::request::{TRACEPARENT, TRACESTATE};
use crate::protocol::{grpc, request, trace_context};

const X_TRACE_ID: HeaderName = HeaderName::from_static("x-trace-id");
/// How often a busy WebSocket tells attribution that it has traffic.
const TRAFFIC_INTERVAL: Nanos = 250 * MILLISECOND;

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

/// This future is allocated and moved whole for each request, so what only some need of it is boxed.
pub async fn forward(client: Arc<Client>, request: Request<Incoming>) -> Result<Reply, Infallible> {
    let Client { proxy, peer, address, channel } = &*client;
    let (mut head, body) = request.into_parts();
    if let Some(answer) = own_answer(proxy, &head).await {
        return Ok(answer.map(Either::Right));
    }
    // Gradio asks itself this as soon as it listens, and gives up if another port of the app's answers.
    if head.uri.path().ends_with("/startup-events") {
        proxy.upstream.whereabouts.look_again().await;
    }
    let is_grpc = grpc::is_call(&head);
    if head.version == Version::HTTP_2 && !is_grpc {
        headers::translate_http2(&mut head);
    }
    let client_upgrade = head.extensions.remove::<OnUpgrade>();
    let (fresh_trace, span) = (TraceId(rand::random::<u128>().max(1)), SpanId(rand::random::<u64>().max(1)));
    let context = request::span_context(&head.headers, fresh_trace, span);
    let trace = context.trace;

    let (mut exchange, mut described) = Exchange::open(proxy.site.clone(), &head, *peer, context);
    exchange.listen_for_audio(&head.headers, &proxy.audio);
    described.user = proxy.users.read(&head.headers);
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
    let may_be_held = described.expect == Expect::Work && proxy.gate.is_in_use();
    let is_watched = proxy.bus.offer(Fact::Opened(Box::new(described)));
    let is_endless = is_socket
        || exchange.gradio().is_some_and(|matched| matches!(matched.route, Route::Idle | Route::McpStream));
    let lookup = exchange.gradio().and_then(|matched| Lookup::new(matched, &head.headers));
    let form = Form::of(&head, is_grpc, exchange.gradio().is_some());
    let timeout = grpc::timeout(&head.headers).filter(|_| is_grpc);
    let deadline = timeout.and_then(|timeout| Instant::now().checked_add(timeout));
    let guard = Guard {
        watch: Watch::new(is_watched.then_some(exchange), deadline, publisher(proxy.clone(), lookup)),
        _in_flight: (!is_endless).then(|| proxy.in_flight.token()),
    };

    if may_be_held && is_watched {
        Box::pin(proxy.gate.pass(span, body.size_hint().exact())).await;
    }
    if proxy.upstream.gets_own_host {
        headers::withhold_host(&mut head);
    }
    headers::prepare_request(&mut head, address, &proxy.upstream.whereabouts, is_grpc);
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
        Err(failure) => bad_gateway(&failure, &guard.watch, form),
    };
    let trace = HeaderValue::from_bytes(&trace.digits()).expect("hexadecimal is a valid header");
    reply.headers_mut().entry(X_TRACE_ID).or_insert(trace);
    Ok(reply)
}

/// For a request that is not the app's. It gets no span.
async fn own_answer(proxy: &Proxy, head: &Parts) -> Option<Answer> {
    if head.method == Method::CONNECT {
        let text = "gpuspan is a reverse proxy and opens no tunnels.\n";
        return Some(plain_text(StatusCode::METHOD_NOT_ALLOWED, text.into()));
    }
    if head.method == Method::HEAD && head.headers.contains_key(WAITING) {
        let is_there = Box::pin(proxy.upstream.is_listening()).await;
        return Some(plain_text(
            if is_there { StatusCode::OK } else { StatusCode::BAD_GATEWAY },
            Bytes::new(),
        ));
    }
    Some(proxy.side_door.as_ref()?(head)?.await)
}

/// Sends an exchange's facts to the bus. Its end may show that a Gradio app must be asked for names.
fn publisher(proxy: Arc<Proxy>, lookup: Option<Lookup>) -> impl Fn(Fact) + Send + Sync {
    move |fact| {
        proxy.names.consider(&fact, lookup.as_ref());
        proxy.bus.send(fact);
    }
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
                due = clock::now() + TRAFFIC_INTERVAL;
                watch.observe(|_, emit| emit(Fact::Traffic(id)));
            }
        })
    };
    // Peers often reset a WebSocket after its closing handshake, so an error here is no failure.
    let _ = tokio::io::copy_bidirectional(&mut watched(client), &mut watched(app)).await;
    guard.watch.end(End::Complete);
}

/// Logs the remedy for a TLS problem, once for each kind.
fn advise(proxy: &Proxy, refusal: &Refusal) {
    let mut advised = proxy.advised.lock().unwrap_or_else(PoisonError::into_inner);
    if !advised.contains(&refusal.remedy) {
        advised.push(refusal.remedy);
        tracing::warn!("no secure connection to {}: {refusal}", proxy.upstream.whereabouts.target().url());
    }
}

fn bad_gateway(failure: &Failure, watch: &Watch, form: Form) -> Reply {
    let answer = answers::bad_gateway(failure, form);
    watch.observe(|exchange, mut emit| exchange.response_head(answer.status(), answer.headers(), &mut emit));
    watch.end(if matches!(failure, Failure::Broken(_)) { End::Broken } else { End::Unreachable });
    answer.map(Either::Right)
}
