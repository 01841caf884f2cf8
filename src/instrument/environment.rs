//! The variables that put the probe and the hook into an app. Those that start with an
//! underscore are private to gpuspan.

use std::ffi::OsString;
use std::path::Path;
use std::process::Command;

use super::assets::Assets;
use super::command::AppCommand;
use super::profiles;
use super::wire::SOCKET_VARIABLE;

pub const TOKEN_VARIABLE: &str = "GPUSPAN_ADMIN_TOKEN";
pub const WEBHOOK_VARIABLE: &str = "GPUSPAN_WEBHOOK";
pub const WEBHOOK_SECRET_VARIABLE: &str = "GPUSPAN_WEBHOOK_SECRET";
pub const DEFAULT_OVERHEAD_PERCENT: f64 = 2.0;
pub const INJECTION: &str = "CUDA_INJECTION64_PATH";

/// The app inherits neither the dashboard's secret nor the webhook's, with or without a probe.
pub fn withhold_secrets(command: &mut Command) {
    command.env_remove(TOKEN_VARIABLE).env_remove(WEBHOOK_VARIABLE).env_remove(WEBHOOK_SECRET_VARIABLE);
}

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub enum Timing {
    /// Record every kernel while that fits --overhead, and else only count those of known length
    Auto,
    /// Record every kernel with CUPTI, whatever that costs
    Kernels,
    /// Put a pair of CUDA events around each call: cheaper, and an upper bound
    Events,
    /// Leave CUDA alone, and estimate from the device's utilization
    Off,
}

/// `NAME=module:Qual.name`.
#[derive(Clone, Debug, PartialEq)]
pub struct Stage {
    name: String,
    module: String,
    attribute: String,
}

impl std::str::FromStr for Stage {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let is_word =
            |word: &str| !word.is_empty() && word.chars().all(|c| c.is_alphanumeric() || "_-".contains(c));
        let parts = text.trim().split_once('=').and_then(|(name, rest)| Some((name, rest.split_once(':')?)));
        match parts {
            Some((name, (module, attribute)))
                if [name, module, attribute].iter().all(|part| part.split('.').all(is_word)) =>
            {
                Ok(Self { name: name.to_owned(), module: module.to_owned(), attribute: attribute.to_owned() })
            }
            _ => Err(
                "write it as NAME=module:Qual.name, with no spaces, as in asr=my.models:Paraformer.inference",
            ),
        }
    }
}

pub struct Instrumentation<'a> {
    pub assets: &'a Assets,
    pub socket: &'a Path,
    pub timing: Timing,
    pub overhead_percent: f64,
    pub stages: &'a [Stage],
    /// When the app binds the first port, it gets the second one, on loopback.
    pub move_port: Option<(u16, u16)>,
    pub guards: bool,
}

/// Has Python find the hook although the app's command replaces `PYTHONPATH`, as start scripts often do.
pub fn outlast_scripts(app: &AppCommand, assets: &Assets, command: &mut Command) {
    let may_replace =
        app.has_shell() || app.mentions("PYTHONPATH=") || app.mentions("opentelemetry-instrument");
    // AUTOMATIC1111's script, for one, loads its own allocator only if the variable is empty.
    let may_look = app.mentions("LD_PRELOAD") || app.runs_further_script();
    let would_notice = may_look && !app.mentions("PYTHONPATH=");
    // The loader splits the variable at spaces.
    if !may_replace || would_notice || assets.preload.as_os_str().as_encoded_bytes().contains(&b' ') {
        return;
    }
    // Ours comes last, since allocators and sanitizers must come first.
    let theirs = std::env::var_os("LD_PRELOAD").filter(|list| !list.is_empty());
    let libraries: Vec<_> = theirs.into_iter().chain([assets.preload.clone().into()]).collect();
    command.env("LD_PRELOAD", libraries.join(":".as_ref())).env("_GPUSPAN_HOOK", &assets.python);
}

impl Instrumentation<'_> {
    pub fn apply(&self, command: &mut Command) {
        let mut python_path = OsString::from(&self.assets.python);
        if let Some(theirs) = std::env::var_os("PYTHONPATH").filter(|path| !path.is_empty()) {
            python_path.push(":");
            python_path.push(theirs);
        }
        command.env("PYTHONPATH", python_path);
        command.env(SOCKET_VARIABLE, self.socket);
        command.env("_GPUSPAN_LIBRARY", &self.assets.probe);
        command.env("_GPUSPAN_CUDA", if self.timing == Timing::Off { "" } else { "1" });
        command.env(
            "_GPUSPAN_MOVE_PORT",
            self.move_port.map_or(String::new(), |(from, to)| format!("{from}:{to}")),
        );
        let stages = self
            .stages
            .iter()
            .map(|Stage { name, module, attribute }| format!("{name} {module} {attribute}\n"));
        command.env("_GPUSPAN_STAGES", stages.collect::<String>());
        let budget = (self.timing == Timing::Auto).then(|| (self.overhead_percent / 100.0).to_string());
        command.env("_GPUSPAN_BUDGET", budget.unwrap_or_default());
        command.env("_GPUSPAN_PROFILES", profiles::folder_in(&self.assets.data_dir));
        command.env("_GPUSPAN_GUARD", if self.guards { "1" } else { "" });
        if matches!(self.timing, Timing::Events | Timing::Off) {
            return;
        }
        match std::env::var_os(INJECTION).filter(|theirs| !theirs.is_empty() && *theirs != *self.assets.probe)
        {
            Some(_) => tracing::warn!(
                "{INJECTION} is taken by another tool, so GPU time comes from CUDA events. Unset it to list kernels"
            ),
            None => drop(command.env(INJECTION, &self.assets.probe)),
        }
    }
}
