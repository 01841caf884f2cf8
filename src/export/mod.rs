//! Where finished jobs and recorded events go.

pub mod line;
pub mod otlp;
pub mod recording;
pub mod spans;
mod transport;
