//! Traces for a Rust service that launches kernels with cudarc: no sidecar and no CUPTI.
//!
//! [`GpuSpanLayer`] gives each request a span, and [`KernelTimer`] gives each launch a child of
//! the current span, timed with CUDA events. Both go through `tracing`, so the service needs a
//! `tracing-opentelemetry` layer in its subscriber. `examples/axum-cudarc` is a whole service.

mod account;
mod layer;
mod timer;

pub use layer::{GpuSpanLayer, GpuSpanService, TracedBody};
pub use timer::KernelTimer;
