//! `run`, `proxy` and `exec`.

use std::ffi::OsString;
use std::io;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use anyhow::{Result, bail};
use signal_hook::consts::{SIGINT, SIGTERM};

use super::address;
use super::options::{DataOptions, ProbeOptions, SidecarOptions, SocketOptions};
use super::sidecar::{self, Sidecar, drain, in_data_dir};
use super::supervise::Supervisor;
use crate::instrument::environment::Instrumentation;
use crate::instrument::keeper::Keeper;
use crate::instrument::{assets, listener};
use crate::proxy::Target;

/// Where `exec` and `proxy` meet.
const SHARED_SOCKET: &str = "probe.sock";
/// For the app's last answers to reach their clients.
const LAST_WORDS: Duration = Duration::from_secs(1);

pub fn run(options: &SidecarOptions, probe: &ProbeOptions, restarts: bool, app: &[OsString]) -> Result<u8> {
    let mut supervisor = Supervisor::new()?;
    let runtime = sidecar::runtime()?;
    let (data_dir, assets) =
        in_data_dir(&options.data, |folder| Ok((folder.to_owned(), assets::unpack(folder)?)))?;

    let takes_apps_port = address::reaches(&options.upstream, options.listen);
    let reserved = takes_apps_port.then(sidecar::reserve_port).transpose()?;
    let target = match &reserved {
        Some((_, port)) => Target {
            hosts: vec!["127.0.0.1".to_owned(), "::1".to_owned()],
            port: *port,
            ..options.upstream.clone()
        },
        None => options.upstream.clone(),
    };
    let sidecar = Sidecar::start(runtime, options, Some(&data_dir), target)?;
    let move_port = reserved.as_ref().map(|(_, private)| (sidecar.address.port(), *private));
    if let Some((public, private)) = move_port {
        tracing::info!(
            "when the app, which must be Python, asks for port {public} it will get {private} on loopback"
        );
    }
    if !takes_apps_port && options.upstream.port == sidecar.address.port() {
        tracing::warn!(
            "the app must not bind {}, nor all addresses. With --listen 0.0.0.0:{} it is moved aside",
            sidecar.address,
            sidecar.address.port()
        );
    }
    // Process ids repeat across containers that share the folder.
    let socket = data_dir.join(format!("run-{:08x}.sock", rand::random::<u32>()));
    let socket = listener::listen(socket.clone(), sidecar.bus.clone(), sidecar.salt).map_err(|error| {
        anyhow::anyhow!("cannot create the socket {socket:?}: {error}. Choose a local --data-dir")
    })?;

    let mut keeper = Keeper::new(app, sidecar::raise_file_limit())?;
    Instrumentation {
        assets: &assets,
        socket: socket.path(),
        timing: probe.timing,
        stages: &probe.stages,
        move_port,
    }
    .apply(&mut keeper.command);
    let status = supervisor.run(&sidecar, &mut keeper, restarts);

    let _ = sidecar.runtime.block_on(async { tokio::time::timeout(LAST_WORDS, sidecar.proxy.drain()).await });
    sidecar.shut_down();
    supervisor.deliver_output();
    status.map_err(|error| {
        anyhow::anyhow!("cannot start the app: {error}. Check the limits on memory, processes and open files")
    })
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
    if address::reaches(&options.upstream, options.listen) {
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
    let sidecar =
        Sidecar::start(sidecar::runtime()?, options, data_dir.as_deref(), options.upstream.clone())?;
    let listen = |path: &Path| listener::listen(path.to_owned(), sidecar.bus.clone(), sidecar.salt);
    let socket = match chosen {
        Some(path) => {
            let shared = listen(&path).and_then(|socket| socket.admit_group().map(|()| socket));
            Some(shared.map_err(|error| unusable_socket(&path, &error))?)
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
    app: &[OsString],
) -> Result<u8> {
    let chosen = chosen_socket(socket)?;
    let (usual, assets) =
        in_data_dir(data, |folder| Ok((folder.join(SHARED_SOCKET), assets::unpack(folder)?)))?;
    let mut command = Command::new(&app[0]);
    Instrumentation {
        assets: &assets,
        socket: &chosen.unwrap_or(usual),
        timing: probe.timing,
        stages: &probe.stages,
        move_port: None,
    }
    .apply(&mut command);
    Ok(failed_start(app, &command.args(&app[1..]).exec()))
}

/// Says why, and returns the status that a shell would.
pub fn failed_start(app: &[OsString], error: &io::Error) -> u8 {
    tracing::error!("cannot run {:?}: {error}. Check the command after `--`, and the PATH", app[0]);
    if error.kind() == io::ErrorKind::NotFound { 127 } else { 126 }
}
