//! The admin port.

use std::convert::Infallible;

use bytes::Bytes;
use http::{Request, Response, StatusCode};
use http_body_util::Full;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::net::TcpListener;

pub async fn serve(listener: TcpListener) {
    loop {
        let (stream, _) = super::accept(&listener).await;
        let service =
            service_fn(
                |request: Request<_>| async move { Ok::<_, Infallible>(answer(request.uri().path())) },
            );
        tokio::spawn(
            http1::Builder::new().timer(TokioTimer::new()).serve_connection(TokioIo::new(stream), service),
        );
    }
}

fn answer(path: &str) -> Response<Full<Bytes>> {
    match path {
        "/healthz" => super::forward::plain_text(StatusCode::OK, "ok\n".into()),
        _ => {
            super::forward::plain_text(StatusCode::NOT_FOUND, "gpuspan's admin port serves /healthz\n".into())
        }
    }
}
