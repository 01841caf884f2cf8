//! The admin port: `/healthz`, `/metrics`, the dashboard's page, and the `/api/` routes that only it and `top` call.

mod api;
mod assets;
mod guard;
mod query;
mod reply;
mod timeline;

use std::convert::Infallible;
use std::path::PathBuf;
use std::sync::{Arc, LazyLock, Mutex, PoisonError};
use std::time::Duration;

use http::{Method, Request, StatusCode};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::net::TcpListener;
use tokio::sync::Semaphore;

pub use self::guard::Guard;
use self::query::Query;
use self::reply::{Failure, Reply};
use crate::export::metrics::Page;
use crate::model::Live;
use crate::proxy;

/// Four logins that share Whisper on a real GPU, from `tests/record_demo.py`.
pub const DEMO: &[u8] = include_bytes!("demo.jsonl.gz");

/// However many pages are open, the history takes no more cores than this from the app.
const MAX_QUERIES: usize = 2;
/// How long a query waits for its turn.
const TURN_PATIENCE: Duration = Duration::from_secs(10);
const MAX_BUFFER_BYTES: usize = 64 * 1024;

/// Apart from the queries' turns, so that a busy dashboard leaves no gap in the metrics.
static SCRAPE_TURN: LazyLock<Arc<Semaphore>> = LazyLock::new(|| Arc::new(Semaphore::new(1)));

pub enum Source {
    Live(Arc<Mutex<Live>>, Page),
    /// By its name.
    Recording(String),
}

pub struct Dashboard {
    pub guard: Guard,
    pub source: Source,
    /// `None` if none is kept.
    pub history: Option<PathBuf>,
    /// With `{trace_id}` in it.
    pub trace_url: String,
}

impl Dashboard {
    pub async fn serve(self, listener: TcpListener) {
        let (dashboard, turns) = (Arc::new(self), Arc::new(Semaphore::new(MAX_QUERIES)));
        loop {
            let (stream, _) = proxy::accept(&listener).await;
            let (dashboard, turns) = (dashboard.clone(), turns.clone());
            let service = service_fn(move |request: Request<_>| {
                let answer = dashboard.clone().answer(request.map(drop), turns.clone());
                async { Ok::<_, Infallible>(answer.await.unwrap_or_else(Reply::from)) }
            });
            let mut builder = http1::Builder::new();
            builder.timer(TokioTimer::new()).max_buf_size(MAX_BUFFER_BYTES);
            tokio::spawn(builder.serve_connection(TokioIo::new(stream), service));
        }
    }

    async fn answer(self: Arc<Self>, request: Request<()>, turns: Arc<Semaphore>) -> Result<Reply, Failure> {
        let path = request.uri().path();
        if path == "/healthz" {
            return Ok(reply::text("ok\n"));
        }
        if ![Method::GET, Method::HEAD].contains(request.method()) {
            return Err(Failure::new(StatusCode::METHOD_NOT_ALLOWED, "The dashboard only reads. Use GET."));
        }
        // They hold no data, and a browser asks for them without the page's token.
        if let Some(asset) = path.strip_prefix("/assets/").and_then(assets::find) {
            return Ok(asset);
        }
        let query = Query::parse(request.uri().query().unwrap_or_default());
        self.guard.check(request.headers(), &query)?;

        // Every route from here on is guarded.
        match path {
            "/" => Ok(assets::page()),
            "/metrics" => in_turn(SCRAPE_TURN.clone(), move || self.metrics()).await,
            "/api/live" => reply::json(&self.live()),
            _ => match path.strip_prefix("/api/").and_then(api::route) {
                Some(route) => in_turn(turns, move || route(&self, &query)).await,
                None => Err(Failure::new(StatusCode::NOT_FOUND, "No such page. The dashboard is at /.")),
            },
        }
    }

    fn metrics(&self) -> Result<Reply, Failure> {
        let Source::Live(_, page) = &self.source else {
            return Err(Failure::new(
                StatusCode::NOT_FOUND,
                "A recording has no metrics. Use `run` or `proxy`.",
            ));
        };
        Ok(reply::of_type(Page::CONTENT_TYPE, page.render().map_err(Failure::bug)?))
    }

    fn live(&self) -> Option<Live> {
        match &self.source {
            Source::Live(live, _) => Some(live.lock().unwrap_or_else(PoisonError::into_inner).clone()),
            Source::Recording(_) => None,
        }
    }
}

/// Off the proxy's threads. The turn lasts until the work ends, even if its client has left.
async fn in_turn(
    turns: Arc<Semaphore>,
    work: impl FnOnce() -> Result<Reply, Failure> + Send + 'static,
) -> Result<Reply, Failure> {
    let Ok(Ok(turn)) = tokio::time::timeout(TURN_PATIENCE, turns.acquire_owned()).await else {
        let remedy = "The dashboard is busy. Close some of its tabs, or choose a shorter period.";
        return Err(Failure::new(StatusCode::SERVICE_UNAVAILABLE, remedy));
    };
    let done = tokio::task::spawn_blocking(move || {
        let _turn = turn;
        work()
    });
    done.await.unwrap_or_else(|error| Err(Failure::bug(error)))
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use super::*;

    #[tokio::test]
    async fn a_query_leaves_the_runtime_free_and_keeps_its_turn_when_its_client_leaves() {
        let turns = Arc::new(Semaphore::new(1));
        let (started, has_started) = tokio::sync::oneshot::channel();
        let (finish, may_finish) = mpsc::channel();
        let client = tokio::spawn(in_turn(turns.clone(), move || {
            started.send(()).unwrap();
            may_finish.recv().unwrap();
            Ok(reply::text("late"))
        }));
        has_started.await.unwrap();
        client.abort();
        assert!(client.await.is_err());
        assert_eq!(turns.available_permits(), 0);
        finish.send(()).unwrap();
        assert!(in_turn(turns, || Ok(reply::text("next"))).await.is_ok());
    }
}
