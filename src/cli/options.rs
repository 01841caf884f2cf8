//! The options of the sidecar and the probe, and the data folder's, which several commands share.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::path::PathBuf;

use clap::Args;

use super::address;
use super::dashboard::DashboardOptions;
use super::webhook::WebhookOptions;
use crate::instrument::environment::{DEFAULT_OVERHEAD_PERCENT, Stage, Timing};
use crate::model::{GIB, MIB, Nanos, SECOND};
use crate::protocol::user::UserHeader;
use crate::proxy::Target;

pub const DEFAULT_LISTEN: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::LOCALHOST), 6007);

#[derive(Args)]
pub struct SidecarOptions {
    /// Where clients connect
    #[arg(long, env = "GPUSPAN_LISTEN", value_name = "ADDRESS", default_value_t = DEFAULT_LISTEN, value_parser = address::listen)]
    pub listen: SocketAddr,
    /// Where the app listens [default: `run` finds it; `proxy` takes 127.0.0.1:6006]
    #[arg(long, env = "GPUSPAN_UPSTREAM", value_name = "URL", value_parser = address::upstream)]
    pub upstream: Option<Target>,
    /// For an https upstream: the PEM certificates to trust, in place of the system's
    #[arg(long, env = "GPUSPAN_UPSTREAM_CA", value_name = "FILE")]
    pub upstream_ca: Option<PathBuf>,
    /// Send the app its own address as Host, for a server such as Ollama that refuses a public name
    #[arg(long, env = "GPUSPAN_REWRITE_HOST", value_parser = clap::builder::BoolishValueParser::new())]
    pub rewrite_host: bool,
    /// The request header that names the user. One that carries a secret is hashed [default: a hash of the API key]
    #[arg(long, env = "GPUSPAN_USER_HEADER", value_name = "NAME")]
    pub user_header: Option<UserHeader>,
    /// Where the dashboard, /metrics and /healthz are served. With the address of --listen, they are under /_gpuspan/ [default: 127.0.0.1:6008]
    #[arg(long, env = "GPUSPAN_ADMIN", value_name = "ADDRESS", value_parser = address::listen)]
    pub admin: Option<SocketAddr>,
    #[command(flatten)]
    pub dashboard: DashboardOptions,
    #[command(flatten)]
    pub webhook: WebhookOptions,
    /// Make a request wait for GPU memory that other requests hold, where it would fail
    #[arg(long, env = "GPUSPAN_GUARD", value_parser = clap::builder::BoolishValueParser::new())]
    pub guard: bool,
    /// The longest that the guard holds a request back, or makes one allocation wait
    #[arg(long, env = "GPUSPAN_GUARD_TIMEOUT", value_name = "SECONDS", default_value = "120", value_parser = guard_timeout)]
    guard_timeout: Nanos,
    /// Write every event to this new file, for `replay`. It holds no payloads
    #[arg(long, env = "GPUSPAN_RECORD", value_name = "FILE")]
    pub record: Option<PathBuf>,
    /// Watch this log of the app's for failures. Repeat it for several
    #[arg(long = "log-file", env = "GPUSPAN_LOG_FILE", value_name = "FILE")]
    pub log_files: Vec<PathBuf>,
    /// What an hour of one GPU costs, in any currency, for gpu.cost
    #[arg(long, env = "GPUSPAN_PRICE_PER_HOUR", value_name = "PRICE", value_parser = price)]
    pub price_per_hour: Option<f64>,
    /// A name for this run, for `compare`
    #[arg(long, env = "GPUSPAN_LABEL", value_name = "NAME")]
    pub label: Option<String>,
    /// How long the history keeps requests and readings
    #[arg(long, env = "GPUSPAN_HISTORY_DAYS", value_name = "DAYS", default_value = "30", value_parser = days)]
    pub history_days: f64,
    /// How large the history may grow, as in 500M or 2G; 0 keeps none
    #[arg(long, env = "GPUSPAN_HISTORY_SIZE", value_name = "SIZE", default_value = "2G", value_parser = history_size)]
    pub history_size: u64,
    /// Time a tiny kernel to show contention with no probe. Its context takes about 500 MiB
    #[arg(long, env = "GPUSPAN_CANARY", value_parser = clap::builder::BoolishValueParser::new())]
    pub canary: bool,
    /// Export traces of gpuspan's own work too, as the service gpuspan-self
    #[arg(long, env = "GPUSPAN_TRACE_SELF", value_parser = clap::builder::BoolishValueParser::new())]
    pub trace_self: bool,
    #[command(flatten)]
    pub data: DataOptions,
}

impl SidecarOptions {
    /// `None` without the guard.
    pub fn guard_timeout(&self) -> Option<Nanos> {
        self.guard.then_some(self.guard_timeout)
    }
}

#[derive(Args)]
pub struct DataOptions {
    /// For the history, the probe and its socket [default: $XDG_STATE_HOME/gpuspan]
    #[arg(long, env = "GPUSPAN_DATA_DIR", value_name = "FOLDER")]
    pub data_dir: Option<PathBuf>,
}

#[derive(Args)]
pub struct SocketOptions {
    /// Where `exec` and `proxy` meet. The owner and the group of its folder may connect [default: in --data-dir]
    #[arg(long, env = "GPUSPAN_SOCKET", value_name = "PATH")]
    pub socket: Option<PathBuf>,
}

#[derive(Args)]
pub struct ProbeOptions {
    /// How GPU time is measured
    #[arg(long, env = "GPUSPAN_TIMING", value_name = "METHOD", default_value = "auto")]
    pub timing: Timing,
    /// The slowdown that `--timing auto` aims to stay within. A higher one keeps more times exact
    #[arg(
        long,
        env = "GPUSPAN_OVERHEAD",
        value_name = "PERCENT",
        default_value_t = DEFAULT_OVERHEAD_PERCENT,
        value_parser = percent,
        allow_negative_numbers = true
    )]
    pub overhead: f64,
    /// Give a Python function its own span. Repeat it, or separate several with commas
    #[arg(
        long = "stage",
        env = "GPUSPAN_STAGE",
        value_name = "NAME=module:Qual.name",
        value_delimiter = ','
    )]
    pub stages: Vec<Stage>,
}

fn price(text: &str) -> Result<f64, &'static str> {
    let price = text.trim().parse().ok().filter(|price: &f64| price.is_finite() && *price >= 0.0);
    price.ok_or("give a plain number with a decimal point and no currency, as in 2.49")
}

fn percent(text: &str) -> Result<f64, &'static str> {
    let percent = text.trim().trim_end_matches('%').trim_end().parse().ok();
    percent.filter(|percent| (0.0..=100.0).contains(percent)).ok_or(
        "give a percentage from 0 to 100, as in 2 or 0.5. To record every kernel, use --timing kernels",
    )
}

fn guard_timeout(text: &str) -> Result<Nanos, &'static str> {
    let seconds =
        text.trim().trim_end_matches('s').parse().ok().filter(|seconds| (0.1..=86_400.0).contains(seconds));
    seconds
        .map(|seconds: f64| (seconds * SECOND as f64) as Nanos)
        .ok_or("give seconds from 0.1 to 86400, as in 120")
}

fn days(text: &str) -> Result<f64, &'static str> {
    let days = text.trim().parse().ok().filter(|days: &f64| *days > 0.0);
    days.ok_or("give a number above 0, as in 30 or 0.5. To keep no history, use --history-size 0")
}

fn history_size(text: &str) -> Result<u64, &'static str> {
    let text = text.trim().to_ascii_uppercase();
    let text = text.trim_end_matches('B').trim_end_matches('I');
    let in_unit = |(unit, bytes): (char, u64)| {
        Some(text.strip_suffix(unit)?.trim().parse::<f64>().ok()? * bytes as f64)
    };
    let bytes = [('M', MIB), ('G', GIB)].into_iter().find_map(in_unit).filter(|bytes| *bytes >= MIB as f64);
    bytes
        .map(|bytes| bytes as u64)
        .or((text == "0").then_some(0))
        .ok_or("give 0, or at least 1M, as in 500M or 2G")
}
