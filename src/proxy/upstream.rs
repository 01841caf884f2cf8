//! Connections to the app.

use std::io;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use http::{Request, Response};
use http_body::Body as _;
use hyper::body::Incoming;
use hyper::client::conn::{http1, http2};
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::net::TcpStream;
use tokio_rustls::rustls::pki_types::ServerName;
use tokio_util::either::Either;

use super::body::RequestBody;
use super::descriptors;
use super::pool::{Link, Pool};
use super::sockets::{Forgiving, Secured};
use super::tls::{Refusal, SetupError, Tls};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

/// Where the app listens.
#[derive(Clone, Debug, PartialEq)]
pub struct Target {
    /// Tried in turn; an error is the first one's.
    pub hosts: Vec<String>,
    pub port: u16,
    /// With https: whose certificate it must show.
    pub tls_name: Option<ServerName<'static>>,
}

impl Target {
    pub fn scheme(&self) -> &'static str {
        if self.tls_name.is_some() { "https" } else { "http" }
    }

    pub fn url(&self) -> String {
        format!("{}://{}", self.scheme(), self.authority())
    }

    pub fn authority(&self) -> String {
        match self.hosts.first().map_or("", String::as_str) {
            host if host.contains(':') => format!("[{host}]:{}", self.port),
            host => format!("{host}:{}", self.port),
        }
    }
}

#[derive(Debug, thiserror::Error)]
pub enum Failure {
    #[error("{0}")]
    Unreachable(io::Error),
    #[error("{0}")]
    Insecure(Refusal),
    #[error("{0}")]
    Broken(hyper::Error),
}

/// The HTTP/2 connection that carries one client connection's gRPC calls. With one for each, a
/// slow client cannot use up the streams or the window of another.
#[derive(Default)]
pub struct Channel(tokio::sync::Mutex<Option<http2::SendRequest<RequestBody>>>);

pub struct Upstream {
    pub target: Target,
    tls: Option<Tls>,
    idle: Arc<Pool>,
}

impl Upstream {
    pub fn new(target: Target, ca_file: Option<&Path>) -> Result<Self, SetupError> {
        if ca_file.is_some() && target.tls_name.is_none() {
            return Err(SetupError::NotHttps);
        }
        let tls = target.tls_name.clone().map(|name| Tls::new(name, ca_file)).transpose()?;
        Ok(Self { target, tls, idle: Arc::default() })
    }

    /// Over HTTP/2. A call is tried again only if it never left.
    pub async fn call(
        &self,
        channel: &Channel,
        request: Request<RequestBody>,
    ) -> Result<Response<Incoming>, Failure> {
        match self.sender_of(channel).await?.try_send_request(request).await {
            Ok(response) => Ok(response),
            Err(mut failed) => {
                let request = failed.take_message().ok_or_else(|| Failure::Broken(failed.into_error()))?;
                self.sender_of(channel).await?.send_request(request).await.map_err(Failure::Broken)
            }
        }
    }

    /// The wait behind another call's attempt to connect counts toward the time limit.
    async fn sender_of(&self, channel: &Channel) -> Result<http2::SendRequest<RequestBody>, Failure> {
        in_time(self.sender_in_turn(channel)).await
    }

    async fn sender_in_turn(&self, channel: &Channel) -> Result<http2::SendRequest<RequestBody>, Failure> {
        let mut slot = channel.0.lock().await;
        if let Some(sender) = slot.as_ref().filter(|sender| !sender.is_closed()) {
            return Ok(sender.clone());
        }
        let (sender, connection) = http2::Builder::new(TokioExecutor::new())
            .initial_stream_window_size(super::STREAM_WINDOW_BYTES)
            .initial_connection_window_size(super::CONNECTION_WINDOW_BYTES)
            .max_header_list_size(super::MAX_BUFFER_BYTES as u32)
            .handshake(self.open(true).await?)
            .await
            .map_err(Failure::Broken)?;
        tokio::spawn(connection);
        Ok(slot.insert(sender).clone())
    }

    /// A request is sent twice only if that is harmless: it never left, or it is safe, has no
    /// body, and met a reused connection.
    pub async fn send(&self, mut request: Request<RequestBody>) -> Result<Response<Incoming>, Failure> {
        let mut cut_off = None;
        if let Some(mut link) = self.idle.take() {
            let repeatable = request.method().is_safe() && request.body().is_end_stream();
            let copy = repeatable.then(|| without_body(&request));
            match link.sender.try_send_request(request).await {
                Ok(response) => {
                    self.idle.keep(link);
                    return Ok(response);
                }
                Err(mut failed) => match (failed.take_message(), copy) {
                    (Some(unsent), _) => request = unsent,
                    (None, Some(copy)) => (request, cut_off) = (copy, Some(failed.into_error())),
                    (None, None) => return Err(Failure::Broken(failed.into_error())),
                },
            }
        }
        // Boxed, since a TLS handshake would make the future of every request kilobytes long.
        Box::pin(self.send_anew(request)).await.map_err(|failure| match (failure, cut_off) {
            // The app was there a moment ago, and may have died of this very request.
            (Failure::Unreachable(error), Some(cut_off)) if !descriptors::have_run_out(&error) => {
                Failure::Broken(cut_off)
            }
            (failure, _) => failure,
        })
    }

    async fn send_anew(&self, request: Request<RequestBody>) -> Result<Response<Incoming>, Failure> {
        let mut link = self.connect().await?;
        let response = link.sender.send_request(request).await.map_err(Failure::Broken)?;
        self.idle.keep(link);
        Ok(response)
    }

    async fn connect(&self) -> Result<Link, Failure> {
        let (sender, connection) = http1::Builder::new()
            .max_buf_size(super::MAX_BUFFER_BYTES)
            .max_headers(super::MAX_HEADERS)
            .preserve_header_case(true)
            .handshake(self.open(false).await?)
            .await
            .map_err(Failure::Broken)?;
        tokio::spawn(connection.with_upgrades());
        Ok(Link::new(sender))
    }

    async fn open(&self, is_http2: bool) -> Result<TokioIo<Either<Forgiving, Secured>>, Failure> {
        let opening = async {
            let stream = Forgiving::new(self.dial().await.map_err(Failure::Unreachable)?);
            Ok(TokioIo::new(match &self.tls {
                Some(tls) => Either::Right(tls.secure(stream, is_http2).await.map_err(Failure::Insecure)?),
                None => Either::Left(stream),
            }))
        };
        in_time(opening).await
    }

    async fn dial(&self) -> io::Result<TcpStream> {
        let mut first_error = None;
        for host in &self.target.hosts {
            match TcpStream::connect((host.as_str(), self.target.port)).await {
                Ok(stream) => return descriptors::admit_upstream(stream),
                Err(error) => first_error = first_error.or(Some(error)),
            }
        }
        Err(first_error.unwrap_or_else(|| io::ErrorKind::NotFound.into()))
    }
}

async fn in_time<T>(connecting: impl Future<Output = Result<T, Failure>>) -> Result<T, Failure> {
    let connected = tokio::time::timeout(CONNECT_TIMEOUT, connecting).await;
    connected.unwrap_or_else(|_| Err(Failure::Unreachable(io::ErrorKind::TimedOut.into())))
}

fn without_body(request: &Request<RequestBody>) -> Request<RequestBody> {
    let mut copy = Request::new(RequestBody::empty());
    *copy.method_mut() = request.method().clone();
    *copy.uri_mut() = request.uri().clone();
    *copy.headers_mut() = request.headers().clone();
    copy
}
