//! The in-process side, as the sidecar handles it: unpacking the probe and the hook, starting
//! the app with them, and listening to them. Their own code is in `probe/` and `python/`.
//! `service/`, the layer for Rust services, is part of the library.

pub mod assets;
mod decode;
pub mod environment;
#[cfg(test)]
pub mod fuzz;
pub mod keeper;
pub mod listener;
pub mod wire;
