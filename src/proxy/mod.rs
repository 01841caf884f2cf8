//! The reverse proxy. It forwards first and watches second, and never waits for telemetry.
//!
//! This file accepts and serves connections, and `forward` handles each request on them.

mod answers;
mod audio;
mod body;
mod descriptors;
mod forward;
mod gate;
mod headers;
pub mod knock;
mod limits;
mod names;
mod pool;
mod sockets;
mod state;
mod threads;
mod tls;
mod upstream;
mod watch;
mod whereabouts;

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use hyper_util::server::conn::auto;
use tokio::net::{TcpListener, TcpStream};
use tokio_util::sync::DropGuard;

use self::forward::Client;
use self::limits::{
    CONNECTION_WINDOW_BYTES, HEADER_TIMEOUT, MAX_BUFFER_BYTES, MAX_HEADERS, MAX_STREAMS, STREAM_WINDOW_BYTES,
};
use self::sockets::Lingering;
pub use self::state::{Proxy, SideDoor, Signs};
use self::threads::Threads;
pub use self::upstream::{Failure, Upstream};
pub use self::whereabouts::{Asker, Target, Whereabouts};

impl Proxy {
    /// Accepts connections until [`Self::drain`] is called, and serves them until the guard is dropped.
    pub fn start(self: Arc<Self>, listener: std::net::TcpListener) -> io::Result<DropGuard> {
        let (threads, guard) = Threads::start()?;
        let _within = threads.first().enter();
        tokio::spawn(self.serve(TcpListener::from_std(listener)?, threads.clone()));
        Ok(guard)
    }

    async fn serve(self: Arc<Self>, listener: TcpListener, threads: Threads) {
        sockets::notice_vanished_clients(&listener);
        while let Some((stream, peer)) = self.draining.run_until_cancelled(accept(&listener)).await {
            if let Some(stream) = descriptors::admit_client(stream) {
                threads.assign(stream, |stream| self.clone().serve_connection(stream, peer));
            }
        }
    }

    /// Stops accepting, and returns when no request is left but those that need never end.
    pub async fn drain(&self) {
        self.draining.cancel();
        self.in_flight.close();
        self.in_flight.wait().await;
    }

    async fn serve_connection(self: Arc<Self>, stream: TcpStream, peer: SocketAddr) {
        let client = Arc::new(Client::new(self.clone(), peer));
        let has_asked = AtomicBool::new(false);
        let service = service_fn(|request| {
            has_asked.store(true, Ordering::Relaxed);
            // Unboxed, the connection would keep its room for as long as an answer streams.
            Box::pin(forward::forward(client.clone(), request))
        });
        let mut builder = auto::Builder::new(TokioExecutor::new());
        builder
            .http1()
            .timer(TokioTimer::new())
            .header_read_timeout(HEADER_TIMEOUT)
            .max_buf_size(MAX_BUFFER_BYTES)
            .max_headers(MAX_HEADERS)
            .auto_date_header(false)
            .preserve_header_case(true);
        builder
            .http2()
            .timer(TokioTimer::new())
            .keep_alive_interval(HEADER_TIMEOUT)
            .initial_stream_window_size(STREAM_WINDOW_BYTES)
            .initial_connection_window_size(CONNECTION_WINDOW_BYTES)
            .max_concurrent_streams(MAX_STREAMS)
            .max_header_list_size(MAX_BUFFER_BYTES as u32)
            .auto_date_header(false);
        let connection =
            builder.serve_connection_with_upgrades(TokioIo::new(Lingering::new(stream)), service);
        let mut connection = std::pin::pin!(connection);
        // Errors are the client's or have been reported by the exchange's own watch.
        let serving = async {
            // hyper's own timer starts only once the client has shown which HTTP it speaks.
            let is_open = tokio::time::timeout(HEADER_TIMEOUT, connection.as_mut()).await.is_err();
            if is_open && has_asked.load(Ordering::Relaxed) {
                let _ = connection.as_mut().await;
            }
        };
        if self.draining.run_until_cancelled(serving).await.is_none() {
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
