//! GPU timing for Rust services. The sidecar itself is the `gpuspan` command.

pub mod gpu_events;
