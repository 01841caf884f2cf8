//! GPU timing for Rust services. The sidecar itself is the `gpuspan` command.

pub mod gpu_events;
#[path = "instrument/service/mod.rs"]
pub mod service;
