//! The `gpuspan` command.
//!
//! Imports point one way: `model`, then the pure `protocol`, `attribution` and `findings`, then
//! the modules that do I/O, then `pipeline`, then `cli`. `tests/test_layers.py` checks it.

#[cfg(feature = "jemalloc")]
mod allocator;
mod attribution;
mod bus;
mod cli;
mod clock;
mod dashboard;
mod device;
mod doctor;
mod export;
mod finder;
mod findings;
#[cfg(test)]
#[path = "../tests/fuzz/mod.rs"]
mod fuzz;
mod guard;
mod host;
mod import;
mod instrument;
mod model;
mod offline;
mod pipeline;
mod presence;
mod protocol;
mod proxy;
mod repeats;
mod store;
mod timed;
mod top;

fn main() -> std::process::ExitCode {
    cli::main()
}
