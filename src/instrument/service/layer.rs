//! A tower layer that gives each HTTP request a server span.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use http::{Extensions, HeaderMap, Request, Response};
use http_body::{Body, Frame, SizeHint};
use opentelemetry::propagation::{Extractor, TextMapPropagator};
use opentelemetry::trace::{Status, TraceContextExt};
use opentelemetry_sdk::propagation::TraceContextPropagator;
use tracing::Instrument;
use tracing_opentelemetry::OpenTelemetrySpanExt;

use super::account::Account;

type FindRoute = fn(&Extensions) -> Option<&str>;

/// Gives each request a span that continues the caller's `traceparent`, and that carries the sum
/// of the launches which a [`KernelTimer`](super::KernelTimer) timed beneath it.
#[derive(Clone, Debug)]
pub struct GpuSpanLayer {
    find_route: FindRoute,
}

impl GpuSpanLayer {
    /// `find_route` gives the route's template, which names the span. For axum, that is
    /// `|extensions| extensions.get::<MatchedPath>().map(MatchedPath::as_str)`.
    pub fn new(find_route: fn(&Extensions) -> Option<&str>) -> Self {
        Self { find_route }
    }
}

impl<S> tower_layer::Layer<S> for GpuSpanLayer {
    type Service = GpuSpanService<S>;

    fn layer(&self, inner: S) -> Self::Service {
        GpuSpanService { inner, find_route: self.find_route }
    }
}

/// A service inside a [`GpuSpanLayer`].
#[derive(Clone, Debug)]
pub struct GpuSpanService<S> {
    inner: S,
    find_route: FindRoute,
}

impl<S, In, Out> tower_service::Service<Request<In>> for GpuSpanService<S>
where
    S: tower_service::Service<Request<In>, Response = Response<Out>>,
    S::Future: Send + 'static,
    Out: Body,
{
    type Response = Response<TracedBody<Out>>;
    type Error = S::Error;
    type Future = Pin<Box<dyn Future<Output = Result<Self::Response, S::Error>> + Send>>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        self.inner.poll_ready(cx)
    }

    fn call(&mut self, request: Request<In>) -> Self::Future {
        let mut job = Job::open(&request, (self.find_route)(request.extensions()));
        let span = job.account.span.clone();
        let answer = span.in_scope(|| self.inner.call(request));
        let traced = async move {
            let mut response = answer.await.inspect_err(|_| job.fail("_OTHER".to_owned()))?;
            job.answer(&mut response);
            Ok(response.map(|body| TracedBody { body, job }))
        };
        Box::pin(traced.instrument(span))
    }
}

struct Headers<'a>(&'a HeaderMap);

impl Extractor for Headers<'_> {
    fn get(&self, key: &str) -> Option<&str> {
        self.0.get(key)?.to_str().ok()
    }

    fn keys(&self) -> Vec<&str> {
        self.0.keys().map(http::HeaderName::as_str).collect()
    }
}

/// Sets the outcome when it is dropped: with none yet, the client has left.
struct Job {
    account: Arc<Account>,
    outcome: Option<&'static str>,
}

impl Job {
    fn open<B>(request: &Request<B>, route: Option<&str>) -> Self {
        const METHODS: [&str; 9] =
            ["CONNECT", "DELETE", "GET", "HEAD", "OPTIONS", "PATCH", "POST", "PUT", "TRACE"];
        let method = METHODS.into_iter().find(|method| request.method() == *method);
        let name = [method.unwrap_or("HTTP"), route.unwrap_or_default()].join(" ");
        let span = tracing::info_span!(
            parent: None,
            "request",
            otel.name = name.trim_end(),
            otel.kind = "server",
            gpuspan.job = true,
            http.request.method = method.unwrap_or("_OTHER"),
            http.route = route,
            url.path = request.uri().path(),
            url.scheme = request.uri().scheme_str().unwrap_or("http"),
        );
        let root = opentelemetry::Context::new();
        let caller = TraceContextPropagator::new().extract_with_context(&root, &Headers(request.headers()));
        Self { account: Account::open(span, &caller), outcome: None }
    }

    fn answer<B: Body>(&mut self, response: &mut Response<B>) {
        let (span, status) = (&self.account.span, response.status());
        span.set_attribute("http.response.status_code", i64::from(status.as_u16()));
        let context = span.context().span().span_context().clone();
        if let Some(id) = context.is_valid().then(|| context.trace_id().to_string().parse().ok()).flatten() {
            response.headers_mut().entry("x-trace-id").or_insert(id);
        }
        if status.is_server_error() {
            self.fail(status.as_str().to_owned());
        } else if status.is_client_error() {
            self.outcome = Some("rejected");
        } else if response.body().size_hint().exact().is_some() {
            // It is computed already, and a server may drop it unread, as for HEAD.
            self.outcome = Some("ok");
        }
    }

    fn fail(&mut self, error_type: String) {
        if self.outcome.replace("error") != Some("error") {
            self.account.span.set_status(Status::error(error_type.clone()));
            self.account.span.set_attribute("error.type", error_type);
        }
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        self.account.span.set_attribute("gpuspan.outcome", self.outcome.unwrap_or("abandoned"));
    }
}

pin_project_lite::pin_project! {
    /// A response body that is produced within its request's span.
    pub struct TracedBody<B> {
        #[pin]
        body: B,
        job: Job,
    }
}

impl<B: Body> Body for TracedBody<B> {
    type Data = B::Data;
    type Error = B::Error;

    fn poll_frame(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<B::Data>, B::Error>>> {
        let mut this = self.project();
        let frame = ready!(this.job.account.span.in_scope(|| this.body.as_mut().poll_frame(cx)));
        match &frame {
            Some(Err(_)) => this.job.fail("_OTHER".to_owned()),
            Some(Ok(frame)) if frame.is_data() && !this.body.is_end_stream() => {}
            _ => this.job.outcome = this.job.outcome.or(Some("ok")),
        }
        Poll::Ready(frame)
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}
