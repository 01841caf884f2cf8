//! `run`, `proxy` and `exec`.

use std::ffi::OsString;
use std::io;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;
use std::sync::mpsc::Receiver;
use std::time::Duration;

use anyhow::{Result, bail};
use signal_hook::consts::{SIGINT, SIGTERM};
use tokio::net::TcpSocket;

use super::folder::{self, in_data_dir};
use super::options::{DEFAULT_LISTEN, DataOptions, ProbeOptions, SidecarOptions, SocketOptions};
use super::sidecar::{self, App, Sidecar, drain};
use super::supervise::Supervisor;
use super::{address, ports};
use crate::export::webhook::AfterDeath;
use crate::finder::{self, FIRST_DEFAULT, Hints, Search};
use crate::instrument::command::AppCommand;
use crate::instrument::environment::{Instrumentation, Timing, outlast_scripts, withhold_secrets};
use crate::instrument::keeper::Keeper;
use crate::instrument::listener;
use crate::model::Setup;
use crate::proxy::{Asker, Target, Whereabouts};

/// Where `exec` and `proxy` meet.
const SHARED_SOCKET: &str = "probe.sock";
/// Nobody can listen there.
const NO_SOCKET: &str = "/dev/null";
/// Servers take their port from these.
const PORT_VARIABLES: [&str; 3] = ["GRADIO_SERVER_PORT", "UVICORN_PORT", "PORT"];
/// For the app's last answers to reach their clients.
const LAST_WORDS: Duration = Duration::from_secs(1);

pub fn run(options: &SidecarOptions, probe: &ProbeOptions, restarts: bool, app: &[OsString]) -> Result<u8> {
    check_guard(options.guard, probe)?;
    let mut supervisor = Supervisor::new()?;
    let runtime = sidecar::runtime()?;
    let (data_dir, assets) = folder::unpack_probe(&options.data)?;
    let command = AppCommand::new(app);

    let plan = Plan::new(options, assets.is_some())?;
    let after_death = if restarts { AfterDeath::Restart } else { AfterDeath::Exit };
    let setup = Setup { starts_app: true, restarts, guard_timeout: options.guard_timeout() };
    let described = App { whereabouts: plan.whereabouts.clone(), name: command.name(), after_death, setup };
    let sidecar = Sidecar::start(runtime, options, data_dir.as_deref(), described)?;
    let move_port = plan.private.map(|private| (sidecar.address.port(), private));
    match (&options.upstream, move_port) {
        (Some(_), Some((public, private))) => tracing::info!(
            "when the app, which must be Python, asks for port {public} it will get {private} on loopback"
        ),
        (Some(upstream), None) if upstream.port == sidecar.address.port() => tracing::warn!(
            "the app must not bind {}, nor all addresses. With --listen 0.0.0.0:{} it is moved aside",
            sidecar.address,
            sidecar.address.port()
        ),
        _ => {}
    }
    let socket = if assets.is_some() { own_socket(&sidecar, data_dir.as_deref())? } else { None };

    let mut keeper = Keeper::new(app, sidecar::raise_file_limit())?;
    withhold_secrets(&mut keeper.command);
    if let Some(assets) = &assets {
        // The hook moves the port even if it has nobody to report to.
        let socket = socket.as_ref().map_or(Path::new(NO_SOCKET), listener::Socket::path);
        Instrumentation {
            assets,
            socket,
            timing: probe.timing,
            overhead_percent: probe.overhead,
            stages: &probe.stages,
            move_port,
            guards: options.guard,
        }
        .apply(&mut keeper.command);
        outlast_scripts(&command, assets, &mut keeper.command);
    }
    let in_environment = |name| std::env::var(name).ok()?.parse().ok();
    let named = command.port().or_else(|| PORT_VARIABLES.into_iter().find_map(in_environment));
    finder::start(Search {
        whereabouts: plan.whereabouts,
        askers: plan.askers,
        hints: Hints { private: plan.private, named, is_python: command.ends_in_python() },
        listen: sidecar.address,
        invitation: sidecar.invitation.clone(),
        assets,
        keeper: keeper.line.clone(),
        interpreter: sidecar.interpreter.clone(),
    })?;
    let status = supervisor.run(&sidecar, &mut keeper, restarts);

    let _ = sidecar.runtime.block_on(async { tokio::time::timeout(LAST_WORDS, sidecar.proxy.drain()).await });
    sidecar.shut_down();
    supervisor.deliver_output();
    status.map_err(|error| {
        anyhow::anyhow!("cannot start the app: {error}. Check the limits on memory, processes and open files")
    })
}

fn check_guard(guards: bool, probe: &ProbeOptions) -> Result<()> {
    if guards && probe.timing == Timing::Off {
        bail!("--guard must see the app's GPU memory, which --timing off leaves alone. Use --timing events");
    }
    Ok(())
}

/// How the proxy is to reach the app.
struct Plan {
    whereabouts: Arc<Whereabouts>,
    askers: Option<Receiver<Asker>>,
    /// What the app gets if it asks for the port of `--listen`.
    private: Option<u16>,
    _reservation: Option<TcpSocket>,
}

impl Plan {
    fn new(options: &SidecarOptions, has_hook: bool) -> Result<Self> {
        let Some(upstream) = &options.upstream else {
            // Nothing else can listen on the reserved port, so requests go there until the app is found.
            let (reservation, port) = ports::reserve()?;
            let (whereabouts, askers) = Whereabouts::sought(address::on_loopback(port));
            // The app will also call itself at the address that it asked for.
            let can_move = address::reaches(&address::on_loopback(options.listen.port()), options.listen);
            // Whatever comes upon the default port, as TensorBoard does when 6006 is taken, is not thereby the app.
            let private = (can_move && options.listen != DEFAULT_LISTEN).then_some(port);
            return Ok(Self { whereabouts, askers: Some(askers), private, _reservation: Some(reservation) });
        };
        let takes_apps_port = address::reaches(upstream, options.listen);
        if takes_apps_port && !has_hook {
            bail!(
                "only the probe can move the app off the port of --listen. Make room on the disk, or change --listen"
            );
        }
        let (_reservation, private) = takes_apps_port.then(ports::reserve).transpose()?.unzip();
        let moved =
            private.map(|port| Target { tls_name: upstream.tls_name.clone(), ..address::on_loopback(port) });
        let whereabouts = Whereabouts::fixed(moved.unwrap_or_else(|| upstream.clone()));
        Ok(Self { whereabouts, askers: None, private, _reservation })
    }
}

/// `None` if no disk has room for one.
fn own_socket(sidecar: &Sidecar, data_dir: Option<&Path>) -> Result<Option<listener::Socket>> {
    // Process ids repeat across containers that share the folder.
    let name = format!("run-{:08x}.sock", rand::random::<u32>());
    let listen = |folder: &Path| listener::listen(folder.join(&name), sidecar.bus.clone(), sidecar.salt);
    if let Some(folder) = data_dir {
        match listen(folder) {
            Ok(socket) => return Ok(Some(socket)),
            Err(error) if folder::is_full(&error) || error.kind() == io::ErrorKind::ReadOnlyFilesystem => {}
            Err(error) => {
                bail!("cannot create the socket {:?}: {error}. Choose a local --data-dir", folder.join(&name))
            }
        }
    }
    let warn = |error: &io::Error| {
        tracing::warn!(
            "cannot create a socket for the probe: {error}. Going on without its figures; make room and start again"
        )
    };
    Ok(folder::in_temporary(listen).inspect_err(warn).ok())
}

fn chosen_socket(options: &SocketOptions) -> Result<Option<PathBuf>> {
    let checked = |path| listener::shared_path(path).map_err(|error| unusable_socket(path, &error));
    options.socket.as_deref().map(checked).transpose()
}

fn unusable_socket(path: &Path, error: &io::Error) -> anyhow::Error {
    anyhow::anyhow!(
        "cannot use the socket {path:?}: {error}. Give --socket a name of its own in a folder made with \
         `install -d -m 2750 -o PROXY_USER -g APP_GROUP FOLDER`"
    )
}

pub fn proxy(options: &SidecarOptions, socket: &SocketOptions) -> Result<u8> {
    let usual = || Target { hosts: vec!["127.0.0.1".to_owned()], port: FIRST_DEFAULT, tls_name: None };
    let upstream = options.upstream.clone().unwrap_or_else(usual);
    if address::reaches(&upstream, options.listen) {
        bail!(
            "--listen and --upstream are the same port. Change one, or use `gpuspan run`, which can move the app"
        );
    }
    let mut signals = signal_hook::iterator::Signals::new([SIGINT, SIGTERM])?;
    sidecar::raise_file_limit();
    let chosen = chosen_socket(socket)?;
    let lacking = if chosen.is_some() { "no history" } else { "no history, and no socket for `exec`" };
    let data_dir = in_data_dir(&options.data, |folder| Ok(folder.to_owned()))
        .inspect_err(|error| tracing::warn!("{error}. Going on with {lacking}"))
        .ok();
    if options.guard {
        tracing::info!("the guard needs the app's memory figures: start the app with `gpuspan exec --guard`");
    }
    let setup = Setup { guard_timeout: options.guard_timeout(), ..Setup::default() };
    let app = App {
        whereabouts: Whereabouts::fixed(upstream),
        name: None,
        after_death: AfterDeath::Unknown,
        setup,
    };
    let sidecar = Sidecar::start(sidecar::runtime()?, options, data_dir.as_deref(), app)?;
    let listen = |path: &Path| listener::listen(path.to_owned(), sidecar.bus.clone(), sidecar.salt);
    let socket = match chosen {
        Some(path) => {
            let shared = listen(&path).and_then(|socket| socket.admit_group().map(|()| socket));
            match shared {
                Err(error) if folder::is_full(&error) => {
                    tracing::warn!("cannot listen on {path:?}: {error}. Going on, but an app under `exec` cannot report here");
                    None
                }
                shared => Some(shared.map_err(|error| unusable_socket(&path, &error))?),
            }
        }
        None => data_dir.map(|folder| folder.join(SHARED_SOCKET)).and_then(|path| {
            let warn = |error: &io::Error| {
                tracing::warn!(
                    "cannot listen on {path:?}: {error}. Each `proxy` needs its own --data-dir. Going on, but an app under `exec` cannot report here"
                )
            };
            listen(&path).inspect_err(warn).ok()
        }),
    };

    signals.forever().next();
    let (insist, insisted) = tokio::sync::oneshot::channel();
    std::thread::Builder::new()
        .name("signals".into())
        .spawn(move || insist.send(signals.forever().next()))?;
    sidecar.runtime.block_on(async {
        tokio::select! {
            () = drain(&sidecar.proxy) => {}
            _ = insisted => {}
        }
    });
    sidecar.shut_down();
    drop(socket);
    Ok(0)
}

/// Returns only if the app cannot be started.
pub fn exec(
    data: &DataOptions,
    socket: &SocketOptions,
    probe: &ProbeOptions,
    guards: bool,
    app: &[OsString],
) -> Result<u8> {
    check_guard(guards, probe)?;
    let chosen = chosen_socket(socket)?;
    let (data_dir, assets) = folder::unpack_probe(data)?;
    let socket = chosen.or(data_dir.map(|folder| folder.join(SHARED_SOCKET)));
    let mut command = Command::new(&app[0]);
    withhold_secrets(&mut command);
    if let Some(assets) = &assets {
        let socket = socket.as_deref().unwrap_or(Path::new(NO_SOCKET));
        Instrumentation {
            assets,
            socket,
            timing: probe.timing,
            overhead_percent: probe.overhead,
            stages: &probe.stages,
            move_port: None,
            guards,
        }
        .apply(&mut command);
        outlast_scripts(&AppCommand::new(app), assets, &mut command);
    }
    Ok(failed_start(app, &command.args(&app[1..]).exec()))
}

/// Says why, and returns the status that a shell would.
pub fn failed_start(app: &[OsString], error: &io::Error) -> u8 {
    tracing::error!("cannot run {:?}: {error}. Check the command after `--`, and the PATH", app[0]);
    if error.kind() == io::ErrorKind::NotFound { 127 } else { 126 }
}
