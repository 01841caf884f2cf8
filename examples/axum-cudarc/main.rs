//! An axum service whose kernels show in its traces.
//!
//!     cargo run --release --example axum-cudarc -- 6006
//!     curl 'http://127.0.0.1:6006/spin?count=3&ms=20'
//!
//! It exports to `localhost:4318`, or where the `OTEL_*` variables say.

use std::sync::Arc;

use axum::Router;
use axum::extract::{MatchedPath, Query, State};
use axum::http::StatusCode;
use axum::routing::get;
use cudarc::driver::sys::{CUgraphInstantiate_flags, CUstreamCaptureMode};
use cudarc::driver::{CudaContext, CudaFunction, CudaStream, DriverError, LaunchConfig, PushKernelArg};
use cudarc::nvrtc::Ptx;
use gpuspan::service::{GpuSpanLayer, KernelTimer};
use opentelemetry::trace::TracerProvider;
use opentelemetry_sdk::trace::SdkTracerProvider;
use tracing_subscriber::filter::LevelFilter;
use tracing_subscriber::prelude::*;

const ONE_THREAD: LaunchConfig =
    LaunchConfig { grid_dim: (1, 1, 1), block_dim: (1, 1, 1), shared_mem_bytes: 0 };

#[derive(Clone)]
struct Gpu {
    context: Arc<CudaContext>,
    spin: CudaFunction,
    timer: KernelTimer,
}

#[derive(Clone, Copy, serde::Deserialize)]
struct Order {
    count: u8,
    ms: u8,
    #[serde(default)]
    graph: bool,
}

impl Gpu {
    fn serve(&self, order: Order) -> Result<(), DriverError> {
        let _inference = tracing::info_span!("inference").entered();
        // With a stream for each request, its events enclose no other request's kernels.
        let stream = self.context.new_stream()?;
        if order.graph {
            stream.begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)?;
            self.launch(&stream, order)?;
            let flags = CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH;
            if let Some(graph) = stream.end_capture(flags)? {
                self.timer.time(&stream, "graph", || graph.launch())?;
            }
        } else {
            self.launch(&stream, order)?;
        }
        stream.synchronize()
    }

    fn launch(&self, stream: &CudaStream, order: Order) -> Result<(), DriverError> {
        let nanos = u64::from(order.ms) * 1_000_000;
        for _ in 0..order.count {
            // SAFETY: the kernel takes one 64-bit number and touches no memory.
            let launch = || unsafe { stream.launch_builder(&self.spin).arg(&nanos).launch(ONE_THREAD) };
            self.timer.time(stream, "spin", launch)?;
        }
        Ok(())
    }
}

async fn spin(State(gpu): State<Gpu>, Query(order): Query<Order>) -> (StatusCode, String) {
    let span = tracing::Span::current();
    match tokio::task::spawn_blocking(move || span.in_scope(|| gpu.serve(order))).await {
        Ok(Ok(())) => (StatusCode::OK, "done\n".to_owned()),
        failure => (StatusCode::INTERNAL_SERVER_ERROR, format!("{failure:?}\n")),
    }
}

fn main() -> anyhow::Result<()> {
    let exporter = opentelemetry_otlp::SpanExporter::builder().with_http().build()?;
    let provider = SdkTracerProvider::builder().with_batch_exporter(exporter).build();
    let traces = tracing_opentelemetry::layer().with_tracer(provider.tracer("axum-cudarc"));
    tracing_subscriber::registry().with(traces).with(LevelFilter::INFO).init();

    let context = CudaContext::new(0)?;
    let module = context.load_module(Ptx::from_src(include_str!("spin.ptx")))?;
    let gpu = Gpu {
        spin: module.load_function("_ZN5tests4spinILi1EEEvm")?,
        timer: KernelTimer::new(&context)?,
        context,
    };
    let layer = GpuSpanLayer::new(|extensions| extensions.get::<MatchedPath>().map(MatchedPath::as_str));
    let app = Router::new().route("/spin", get(spin)).layer(layer).with_state(gpu);

    let port: u16 = std::env::args().nth(1).map_or(Ok(6006), |port| port.parse())?;
    tokio::runtime::Runtime::new()?.block_on(async {
        let listener = tokio::net::TcpListener::bind(("127.0.0.1", port)).await?;
        axum::serve(listener, app).await
    })?;
    Ok(provider.shutdown()?)
}
