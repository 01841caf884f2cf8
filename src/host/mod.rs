//! Evidence from around the app's process: what it prints, its logs, and the kernel's OOM killer.

pub mod log_file;
pub mod oom;
pub mod output;
mod scan;
