//! Idle connections to the app.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::{self, ThreadId};
use std::time::{Duration, Instant};

use hyper::client::conn::http1::SendRequest;

use super::body::RequestBody;

/// Servers close idle connections (gunicorn after 2 s, uvicorn after 5), and a POST that meets
/// that close cannot be sent again.
const MAX_IDLE: Duration = Duration::from_millis(1500);
const MAX_IDLE_CONNECTIONS: usize = 256;

/// A connection over HTTP/1.
pub struct Link {
    pub sender: SendRequest<RequestBody>,
    /// The one that opened it, and so reads and writes it.
    thread: ThreadId,
}

impl Link {
    pub fn new(sender: SendRequest<RequestBody>) -> Self {
        Self { sender, thread: thread::current().id() }
    }
}

/// Oldest first.
#[derive(Default)]
pub struct Pool(Mutex<VecDeque<(Instant, Link)>>);

impl Pool {
    /// The newest of this thread's, which wakes no other. Or else any, so that the app has no more
    /// connections than requests.
    pub fn take(&self) -> Option<Link> {
        let (now, here) = (Instant::now(), thread::current().id());
        let mut idle = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        while idle.pop_front_if(|(since, _)| now - *since > MAX_IDLE).is_some() {}
        let next = || match idle.iter().rposition(|(_, link)| link.thread == here) {
            Some(place) => idle.remove(place),
            None => idle.pop_back(),
        };
        std::iter::from_fn(next).map(|(_, link)| link).find(|link| link.sender.is_ready())
    }

    /// Takes it in once its exchange is over.
    pub fn keep(self: &Arc<Self>, mut link: Link) {
        // A short answer has been read whole by now.
        if link.sender.is_ready() {
            return self.put(link);
        }
        let pool = self.clone();
        tokio::spawn(async move { link.sender.ready().await.map(|()| pool.put(link)) });
    }

    fn put(&self, link: Link) {
        let mut idle = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        if idle.len() == MAX_IDLE_CONNECTIONS {
            idle.pop_front();
        }
        idle.push_back((Instant::now(), link));
    }
}
