//! Forecasts of kernels' times, which users know as the `sampled` method. Where tracing costs more than its
//! budget, kernels are only counted, and their times are forecast from when they were traced.
//!
//! Counting starts by switching CUPTI's records off. Two further steps make it cheaper, each where it is
//! needed and safe. CUPTI slows every CUDA call until it is finalized, which is done while no job runs. And
//! `tap` replaces its callbacks. Tracing resumes at the first launch that has no trusted forecast.

mod audit;
pub mod calls;
mod cost;
mod forecaster;
mod gate;
mod graphs;
mod policy;
mod queues;
mod state;
mod table;
#[cfg(test)]
mod tests;
mod waits;

pub use self::forecaster::Forecaster;
pub use self::gate::{Gate, Visit};
pub use self::state::Forecasting;
