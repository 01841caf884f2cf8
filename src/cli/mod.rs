//! The command line.

mod address;
mod explain;
mod history;
mod incidents;
mod log;
mod options;
mod replay;
mod run;
mod sidecar;
mod supervise;

use std::process::ExitCode;

use clap::Parser;

use self::options::{Cli, Command};
use crate::instrument::keeper;

pub fn main() -> ExitCode {
    let command = Cli::parse().command;
    // `exec` and the keeper leave no thread to write a queued line.
    let _log = log::start(matches!(command, Command::Run { .. } | Command::Proxy(_)));
    let status = match command {
        Command::Run { sidecar, probe, restart, app } => run::run(&sidecar, &probe, restart, &app.command),
        Command::Proxy(options) => run::proxy(&options),
        Command::Exec { data, probe, app } => run::exec(&data, &probe, &app.command),
        Command::Incidents(options) => incidents::incidents(&options),
        Command::Explain(options) => explain::explain(&options),
        Command::Replay(options) => replay::replay(&options),
        Command::Keep { sidecar, report, app } => Ok(keeper::keep(sidecar, report, &app.command)
            .unwrap_or_else(|error| run::failed_start(&app.command, &error))),
    };
    ExitCode::from(status.unwrap_or_else(|error| {
        tracing::error!("{error}");
        1
    }))
}
