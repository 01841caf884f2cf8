//! The dashboard's options and start, which `run`, `proxy` and `replay` share.

use std::io;
use std::net::{Ipv4Addr, SocketAddr, SocketAddrV4};
use std::path::PathBuf;

use clap::Args;
use tokio::net::TcpListener;
use tokio::runtime::Runtime;

use crate::dashboard::{Dashboard, Guard, Source};
use crate::instrument::environment::TOKEN_VARIABLE;

pub const DEFAULT_ADDRESS: SocketAddr = SocketAddr::V4(SocketAddrV4::new(Ipv4Addr::LOCALHOST, 6008));
const JAEGER: &str = "http://localhost:16686/trace/{trace_id}";

#[derive(Args)]
pub struct DashboardOptions {
    /// What the dashboard asks for. Off loopback, one is made up and printed if none is given
    #[arg(long, env = TOKEN_VARIABLE, value_name = "TOKEN", hide_env_values = true)]
    admin_token: Option<String>,
    /// Where the dashboard links each request to, in Jaeger or Grafana
    #[arg(long, env = "GPUSPAN_TRACE_URL", value_name = "TEMPLATE", default_value = JAEGER, value_parser = trace_url)]
    trace_url: String,
}

/// Serves on the runtime, and says where.
pub fn start(
    runtime: &Runtime,
    listener: TcpListener,
    options: &DashboardOptions,
    source: Source,
    history: Option<PathBuf>,
) -> io::Result<()> {
    let address = listener.local_addr()?;
    let (guard, made_up) = Guard::new(address.ip(), options.admin_token.as_deref());
    match (&guard, made_up) {
        (_, Some(token)) => tracing::info!("dashboard on http://{address}/?token={token}"),
        (Guard::Token(_), _) => tracing::info!("dashboard on http://{address}/ (add ?token= and your token)"),
        (Guard::LocalHost, _) => tracing::info!("dashboard on http://{address}/"),
    }
    runtime.spawn(Dashboard { guard, source, history, trace_url: options.trace_url.clone() }.serve(listener));
    Ok(())
}

fn trace_url(text: &str) -> Result<String, String> {
    let text = text.trim();
    let is_web = text.starts_with("http://") || text.starts_with("https://");
    match is_web && text.contains("{trace_id}") {
        true => Ok(text.to_owned()),
        false => Err(format!("give an http or https URL with {{trace_id}} in it, as in {JAEGER}")),
    }
}
