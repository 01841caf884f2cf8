//! TCP streams that let an early answer, such as a 413, get through while an upload goes on.

use std::io::{self, ErrorKind, IoSlice, Write};
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use socket2::{SockRef, TcpKeepalive};
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt, ReadBuf};
use tokio::net::{TcpListener, TcpStream};
use tokio_rustls::client::TlsStream;

const LINGER: Duration = Duration::from_secs(2);
const MAX_JOINED_BYTES: usize = 1024;

/// A client that drops off the network says nothing, and would hold a quiet stream for good.
/// Connections inherit this from their listener.
pub fn notice_vanished_clients(listener: &TcpListener) {
    let probes = TcpKeepalive::new().with_time(Duration::from_secs(60));
    let probes = probes.with_interval(Duration::from_secs(15)).with_retries(4);
    let _ = SockRef::from(listener).set_tcp_keepalive(&probes);
}

/// The errors that a wrapper overlooks.
trait Judge {
    fn read(read: io::Result<()>) -> io::Result<()> {
        read
    }

    fn written(written: io::Result<usize>, _: &[IoSlice<'_>]) -> io::Result<usize> {
        written
    }
}

/// `send` is a shorter way through the kernel than `writev`, by more than it takes to join a small message.
fn write(
    stream: Pin<&mut impl AsyncWrite>,
    cx: &mut Context<'_>,
    parts: &[IoSlice<'_>],
) -> Poll<io::Result<usize>> {
    if let [only] = parts {
        return stream.poll_write(cx, only);
    }
    if parts.iter().map(|part| part.len()).sum::<usize>() > MAX_JOINED_BYTES {
        return stream.poll_write_vectored(cx, parts);
    }
    let mut joined = [0; MAX_JOINED_BYTES];
    let length = Write::write_vectored(&mut joined.as_mut_slice(), parts)?;
    stream.poll_write(cx, &joined[..length])
}

macro_rules! stream_wrapper {
    ($wrapper:ty) => {
        impl AsyncRead for $wrapper {
            fn poll_read(
                self: Pin<&mut Self>,
                cx: &mut Context<'_>,
                buffer: &mut ReadBuf<'_>,
            ) -> Poll<io::Result<()>> {
                self.get_mut().stream().poll_read(cx, buffer).map(<Self as Judge>::read)
            }
        }

        impl AsyncWrite for $wrapper {
            fn poll_write(
                self: Pin<&mut Self>,
                cx: &mut Context<'_>,
                bytes: &[u8],
            ) -> Poll<io::Result<usize>> {
                self.poll_write_vectored(cx, &[IoSlice::new(bytes)])
            }

            fn poll_write_vectored(
                self: Pin<&mut Self>,
                cx: &mut Context<'_>,
                parts: &[IoSlice<'_>],
            ) -> Poll<io::Result<usize>> {
                let written = write(self.get_mut().stream(), cx, parts);
                written.map(|written| Self::written(written, parts))
            }

            fn is_write_vectored(&self) -> bool {
                true
            }

            fn poll_flush(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
                self.get_mut().stream().poll_flush(cx)
            }

            fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
                self.get_mut().stream().poll_shutdown(cx)
            }
        }
    };
}

/// To the client. Closing a socket with unread input resets it, which can destroy the answer
/// on its way; so when dropped, this one reads on for a moment (RFC 9112, section 9.6).
pub struct Lingering(Option<TcpStream>);

impl Lingering {
    pub fn new(stream: TcpStream) -> Self {
        let _ = stream.set_nodelay(true);
        Self(Some(stream))
    }

    fn stream(&mut self) -> Pin<&mut TcpStream> {
        Pin::new(self.0.as_mut().expect("taken only on drop"))
    }
}

impl Judge for Lingering {}

impl Drop for Lingering {
    fn drop(&mut self) {
        if let (Some(mut stream), Ok(runtime)) = (self.0.take(), tokio::runtime::Handle::try_current()) {
            runtime.spawn(async move {
                let _ = stream.shutdown().await;
                let _ =
                    tokio::time::timeout(LINGER, tokio::io::copy(&mut stream, &mut tokio::io::sink())).await;
            });
        }
    }
}

stream_wrapper!(Lingering);

/// To the app. If it answers and closes without reading the upload, writing fails before the
/// answer is read; so such writes are discarded, and reading decides how the exchange ended.
pub struct Forgiving(TcpStream);

impl Forgiving {
    pub fn new(stream: TcpStream) -> Self {
        let _ = stream.set_nodelay(true);
        Self(stream)
    }

    fn stream(&mut self) -> Pin<&mut TcpStream> {
        Pin::new(&mut self.0)
    }
}

impl Judge for Forgiving {
    fn written(written: io::Result<usize>, parts: &[IoSlice<'_>]) -> io::Result<usize> {
        written.or_else(|error| match error.kind() {
            ErrorKind::BrokenPipe | ErrorKind::ConnectionReset => {
                Ok(parts.iter().map(|part| part.len()).sum())
            }
            _ => Err(error),
        })
    }
}

stream_wrapper!(Forgiving);

/// To the app, over TLS. Many servers close without TLS's own goodbye, so HTTP's framing is left
/// to decide whether an answer is whole. It is boxed, or each plain connection would keep room for it.
pub struct Secured(pub Box<TlsStream<Forgiving>>);

impl Secured {
    fn stream(&mut self) -> Pin<&mut TlsStream<Forgiving>> {
        Pin::new(&mut *self.0)
    }
}

impl Judge for Secured {
    fn read(read: io::Result<()>) -> io::Result<()> {
        read.or_else(|error| if error.kind() == ErrorKind::UnexpectedEof { Ok(()) } else { Err(error) })
    }
}

stream_wrapper!(Secured);
