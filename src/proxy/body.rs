//! Bodies that show each frame to the watch as they pass it on. Nothing is held back.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use http_body::{Body, Frame, SizeHint};
use hyper::body::Incoming;

use super::watch::{Guard, Watch};
use crate::clock;
use crate::model::End;

type Polled = Poll<Option<Result<Frame<Bytes>, hyper::Error>>>;

/// It is boxed, since hyper keeps room for 32 requests with each connection to the app.
pub struct RequestBody(Option<Box<(Incoming, Watch)>>);

impl RequestBody {
    pub fn new(body: Incoming, watch: Watch) -> Self {
        if body.is_end_stream() {
            watch.observe(|exchange, _| exchange.request_end(clock::now()));
            return Self::empty();
        }
        Self(Some(Box::new((body, watch))))
    }

    pub fn empty() -> Self {
        Self(None)
    }
}

impl Body for RequestBody {
    type Data = Bytes;
    type Error = hyper::Error;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Polled {
        let Some((body, watch)) = self.0.as_deref_mut() else { return Poll::Ready(None) };
        let frame = ready!(Pin::new(&mut *body).poll_frame(cx));
        match &frame {
            Some(Err(_)) => watch.end(End::ClientLeft),
            _ => watch.observe(|exchange, _| {
                if let Some(data) = frame.iter().flatten().find_map(Frame::data_ref) {
                    exchange.request_data(data);
                }
                // With a known length, hyper does not poll past the last byte.
                if frame.is_none() || body.is_end_stream() || body.size_hint().exact() == Some(0) {
                    exchange.request_end(clock::now());
                }
            }),
        }
        Poll::Ready(frame)
    }

    fn is_end_stream(&self) -> bool {
        self.0.as_deref().is_none_or(|(body, _)| body.is_end_stream())
    }

    fn size_hint(&self) -> SizeHint {
        self.0.as_deref().map_or(SizeHint::with_exact(0), |(body, _)| body.size_hint())
    }
}

pub struct ResponseBody {
    body: Incoming,
    guard: Guard,
}

impl ResponseBody {
    pub fn new(body: Incoming, guard: Guard) -> Self {
        if body.is_end_stream() {
            guard.watch.end(End::Complete);
        }
        Self { body, guard }
    }
}

impl Body for ResponseBody {
    type Data = Bytes;
    type Error = hyper::Error;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Polled {
        let frame = ready!(Pin::new(&mut self.body).poll_frame(cx));
        let watch = &self.guard.watch;
        if let Some(data) = frame.iter().flatten().find_map(Frame::data_ref) {
            watch.observe(|exchange, mut emit| exchange.response_data(data, clock::now(), &mut emit));
        }
        if let Some(trailers) = frame.iter().flatten().find_map(Frame::trailers_ref) {
            watch.observe(|exchange, _| exchange.response_trailers(trailers));
        }
        match &frame {
            // The error goes on to hyper, so the client sees a cut response and not a whole one.
            Some(Err(_)) => watch.end(End::Broken),
            Some(Ok(frame)) if frame.is_data() && !self.body.is_end_stream() => {}
            _ => watch.end(End::Complete),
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
