//! Starts and stops the parts that `run` and `proxy` share.

use std::io::{self, ErrorKind};
use std::net::{Ipv4Addr, SocketAddr};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, anyhow, bail};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::net::{TcpListener, TcpSocket};
use tokio::runtime::Runtime;
use tokio_util::sync::DropGuard;

use super::options::SidecarOptions;
use super::{dashboard, folder};
use crate::bus::{self, Bus};
use crate::dashboard::Source;
use crate::device;
use crate::export::metrics::Metrics;
use crate::export::otlp::Otlp;
use crate::export::spans::Sampler;
use crate::export::{recording, resource};
use crate::host::log_file::LogFiles;
use crate::host::oom::OomKills;
use crate::model::{Fact, MAX_NAME_BYTES, clip};
use crate::pipeline::{Outlets, Pipeline};
use crate::protocol::privacy::Salt;
use crate::proxy::{Proxy, Target, Upstream};
use crate::store;

const BACKLOG: u32 = 4096;
/// Under Kubernetes' 30 s, with time left to flush.
const DRAIN_PATIENCE: Duration = Duration::from_secs(25);

/// For the admin port and for export. The proxy has threads of its own.
pub fn runtime() -> io::Result<Runtime> {
    tokio::runtime::Builder::new_multi_thread().worker_threads(1).thread_name("admin").enable_all().build()
}

pub struct Sidecar {
    pub runtime: Runtime,
    pub proxy: Arc<Proxy>,
    pub bus: Bus,
    pub salt: Salt,
    pub address: SocketAddr,
    pub log_files: LogFiles,
    pub oom_kills: Arc<OomKills>,
    pipeline: Pipeline,
    serving: DropGuard,
}

impl Sidecar {
    pub fn start(
        runtime: Runtime,
        options: &SidecarOptions,
        data_dir: Option<&Path>,
        target: Target,
    ) -> Result<Self> {
        let upstream = Upstream::new(target, options.upstream_ca.as_deref())?;
        let listener = bind(&runtime, options.listen, "--listen")?;
        let admin = options.admin.unwrap_or(dashboard::DEFAULT_ADDRESS);
        let admin_listener = match bind(&runtime, admin, "--admin") {
            // A second sidecar on the machine should not fail over a port that nobody asked for.
            Err(error) if options.admin.is_none() => {
                tracing::warn!("{error}. Going on without the dashboard and /healthz");
                None
            }
            bound => Some(bound?),
        };
        let resource = resource::instance();
        let otlp = Otlp::from_env(runtime.handle(), &resource)?;
        let recorder = options.record.as_deref().map(start_recording).transpose()?.flatten();
        let (bus, inbox) = bus::channel();
        let limits = store::Limits { days: options.history_days, bytes: options.history_size };
        let history_path = data_dir.filter(|_| limits.bytes > 0).map(store::path_in);
        let history =
            history_path.clone().map(|path| store::Writer::start(path, Some(limits))).transpose()?;
        let metrics = Metrics::start(runtime.handle(), &resource)?;
        let page = metrics.page();
        let pipeline = Pipeline::start(inbox, Outlets { otlp, history, metrics }, recorder)?;
        let log_files = LogFiles::follow(&options.log_files, &bus)?;
        let oom_kills = OomKills::watch(bus.clone())?;

        let address = listener.local_addr()?;
        tracing::info!("listening on http://{address}, in front of {}", upstream.target.url());
        if let Some(listener) = admin_listener {
            tracing::info!("health check on http://{}/healthz", listener.local_addr()?);
            let source = Source::Live(pipeline.live.clone(), page);
            dashboard::start(&runtime, listener, &options.dashboard, source, history_path)?;
        }
        options.price_per_hour.inspect(|price| bus.send(Fact::Price(*price)));
        if let Some(label) = options.label.as_deref().filter(|label| !label.is_empty()) {
            bus.send(Fact::Label(clip(label, MAX_NAME_BYTES)));
        }
        device::spawn(bus.clone(), pipeline.demand.clone())?;
        if options.canary {
            device::canary::spawn(bus.clone(), pipeline.demand.clone())?;
        }
        let (salt, sampler) = (Salt(rand::random()), Sampler::from_env());
        let keeps = Box::new(move |context: &_| sampler.keeps(context));
        let proxy = Proxy::new(
            upstream,
            options.user_header.clone(),
            salt,
            bus.clone(),
            keeps,
            pipeline.hook_is_present.clone(),
        );
        let serving = proxy.clone().start(listener.into_std()?)?;
        Ok(Self { runtime, proxy, bus, salt, address, log_files, oom_kills, pipeline, serving })
    }

    pub fn shut_down(self) {
        self.pipeline.shut_down();
        drop(self.serving);
        self.runtime.shutdown_timeout(Duration::from_millis(100));
    }
}

fn start_recording(path: &Path) -> Result<Option<recording::Writer>> {
    match recording::Writer::create(path) {
        Ok(writer) => Ok(Some(writer)),
        Err(error) if folder::is_full(&error) => {
            tracing::warn!("cannot record to {path:?}: {error}. Going on with no recording");
            Ok(None)
        }
        Err(error) => bail!("cannot record to {path:?}: {error}. Give --record a new file"),
    }
}

pub async fn drain(proxy: &Proxy) {
    if tokio::time::timeout(DRAIN_PATIENCE, proxy.drain()).await.is_err() {
        tracing::warn!("requests are still open after 25 s, and are cut off");
    }
}

fn socket_for(address: SocketAddr) -> io::Result<TcpSocket> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    socket.set_reuseaddr(true)?;
    socket.bind(address)?;
    Ok(socket)
}

pub fn bind(runtime: &Runtime, address: SocketAddr, option: &str) -> Result<TcpListener> {
    let _within = runtime.enter();
    socket_for(address).and_then(|socket| socket.listen(BACKLOG)).map_err(|error| match error.kind() {
        ErrorKind::AddrInUse => {
            anyhow!("{address} is in use. Stop what listens there, or choose another port with {option}")
        }
        _ => anyhow!("cannot listen on {address}: {error}. Choose another address with {option}"),
    })
}

/// A free loopback port. While the socket lives the kernel gives the port to nobody else, but
/// the app can still bind it, because this socket never listens.
pub fn reserve_port() -> io::Result<(TcpSocket, u16)> {
    let socket = socket_for((Ipv4Addr::LOCALHOST, 0).into())?;
    let port = socket.local_addr()?.port();
    Ok((socket, port))
}

/// Each open stream takes two descriptors. Returns the limit as it was.
pub fn raise_file_limit() -> Rlimit {
    let original = getrlimit(Resource::Nofile);
    let _ = setrlimit(Resource::Nofile, Rlimit { current: original.maximum, ..original });
    original
}
