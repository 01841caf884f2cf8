//! Bytes in, events out. No clock and no I/O: time is an argument.

mod bounded;
mod excerpt;
pub mod exchange;
pub mod failure;
#[cfg(test)]
mod fuzz;
pub mod gradio;
pub mod grpc;
mod headers;
mod inference;
mod json;
pub mod kernel_name;
pub mod privacy;
pub mod request;
mod sse;
pub mod trace_context;
pub mod user;
