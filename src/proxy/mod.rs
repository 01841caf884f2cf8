//! The reverse proxy. It forwards first and watches second, and never waits for telemetry.

mod body;
mod forward;
mod headers;
mod names;
mod sockets;
mod upstream;
mod watch;

use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::net::{TcpListener, TcpStream};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use self::names::Names;
use self::sockets::Lingering;
pub use self::upstream::Target;
use self::upstream::Upstream;
use crate::bus::Bus;
use crate::model::SpanContext;
use crate::protocol::gradio::Site;
use crate::protocol::privacy::Salt;

/// Also how long an idle connection is kept: longer than an ingress keeps its own, which is
/// commonly 60 to 90 s, so that it never reuses one that we are closing.
const HEADER_TIMEOUT: Duration = Duration::from_secs(120);
/// The limit on a head, and so on what one connection buffers.
const MAX_BUFFER_BYTES: usize = 256 * 1024;
const MAX_HEADERS: usize = 256;

/// Decides whether a trace will be kept, which the app is told in `traceparent`.
pub type Sampler = Box<dyn Fn(&SpanContext) -> bool + Send + Sync>;

pub struct Proxy {
    upstream: Upstream,
    site: Arc<Site>,
    names: Names,
    bus: Bus,
    sampler: Sampler,
    /// Exchanges that a shutdown waits for.
    in_flight: TaskTracker,
    draining: CancellationToken,
}

impl Proxy {
    /// While `hook_is_present`, the app is not asked for its functions' names.
    pub fn new(
        target: Target,
        salt: Salt,
        bus: Bus,
        sampler: Sampler,
        hook_is_present: Arc<AtomicBool>,
    ) -> Arc<Self> {
        Arc::new(Self {
            upstream: Upstream::new(target),
            site: Arc::new(Site::new(salt)),
            names: Names::new(hook_is_present),
            bus,
            sampler,
            in_flight: TaskTracker::new(),
            draining: CancellationToken::new(),
        })
    }

    /// Accepts connections until [`Self::drain`] is called.
    pub async fn serve(self: Arc<Self>, listener: TcpListener) {
        while let Some((stream, peer)) = self.draining.run_until_cancelled(accept(&listener)).await {
            tokio::spawn(self.clone().serve_connection(stream, peer));
        }
    }

    /// Stops accepting, and returns when no request is left but those that need never end.
    pub async fn drain(&self) {
        self.draining.cancel();
        self.in_flight.close();
        self.in_flight.wait().await;
    }

    async fn serve_connection(self: Arc<Self>, stream: TcpStream, peer: SocketAddr) {
        let proxy = self.clone();
        let service = service_fn(move |request| {
            let proxy = proxy.clone();
            async move { Ok::<_, Infallible>(forward::forward(proxy, request, peer).await) }
        });
        let connection = http1::Builder::new()
            .timer(TokioTimer::new())
            .header_read_timeout(HEADER_TIMEOUT)
            .max_buf_size(MAX_BUFFER_BYTES)
            .max_headers(MAX_HEADERS)
            .auto_date_header(false)
            .preserve_header_case(true)
            .serve_connection(TokioIo::new(Lingering::new(stream)), service)
            .with_upgrades();
        let mut connection = std::pin::pin!(connection);
        // Errors are the client's or have been reported by the exchange's own watch.
        if self.draining.run_until_cancelled(connection.as_mut()).await.is_none() {
            connection.as_mut().graceful_shutdown();
            let _ = connection.await;
        }
    }
}

/// Outlasts errors such as running out of descriptors.
pub async fn accept(listener: &TcpListener) -> (TcpStream, SocketAddr) {
    let mut warned = false;
    loop {
        match listener.accept().await {
            Ok(accepted) => return accepted,
            Err(error) if !std::mem::replace(&mut warned, true) => {
                tracing::warn!(
                    "cannot accept a connection: {error}. If files have run out, raise `ulimit -Hn`"
                );
            }
            Err(_) => tokio::time::sleep(Duration::from_millis(100)).await,
        }
    }
}
