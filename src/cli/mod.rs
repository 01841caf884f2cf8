//! The command line.

mod address;
mod commands;
mod compare;
mod dashboard;
mod doctor;
mod explain;
mod export;
mod folder;
mod history;
mod incidents;
mod log;
mod options;
mod replay;
mod report;
mod requests;
mod run;
mod show;
mod sidecar;
mod supervise;
mod table;
mod top;
mod usage;

use std::io::{self, ErrorKind, Write};
use std::process::ExitCode;

use anyhow::{Result, bail};

use self::commands::Command;
use crate::instrument::keeper;

/// As clap has it.
const USAGE_STATUS: u8 = 2;

pub fn main() -> ExitCode {
    let status = dispatch();
    let _ = io::stdout().flush();
    // SAFETY: it has no preconditions. Unlike `exit`, it runs no finalizer of the driver's libraries,
    // which could wait for a thread that hangs in them.
    unsafe { libc::_exit(status.into()) }
}

fn dispatch() -> u8 {
    let command = match usage::parse() {
        Ok(cli) => cli.command,
        Err(error) => {
            let Some(line) = usage::one_line(&error) else { error.exit() };
            log::start(false);
            tracing::error!("{line}");
            return USAGE_STATUS;
        }
    };
    // `exec` and the keeper leave no thread to write a queued line.
    let _log = log::start(matches!(command, Command::Run { .. } | Command::Proxy { .. }));
    let status = match command {
        Command::Run { sidecar, probe, restart, app } => run::run(&sidecar, &probe, restart, &app.command),
        Command::Proxy { sidecar, socket } => run::proxy(&sidecar, &socket),
        Command::Exec { data, socket, probe, app } => run::exec(&data, &socket, &probe, &app.command),
        Command::Requests(options) => requests::requests(options),
        Command::Show(options) => show::show(&options),
        Command::Incidents(options) => incidents::incidents(&options),
        Command::Report(options) => report::report(&options),
        Command::Compare(options) => compare::compare(&options),
        Command::Export(command) => export::export(command),
        Command::Explain(options) => explain::explain(&options),
        Command::Replay(options) => replay::replay(&options),
        Command::Top(options) => top::top(&options),
        Command::Doctor(options) => doctor::doctor(&options),
        Command::Completions { shell } => usage::completions(shell),
        Command::Keep { sidecar, report, app } => Ok(keeper::keep(sidecar, report, &app.command)
            .unwrap_or_else(|error| run::failed_start(&app.command, &error))),
    };
    status.unwrap_or_else(|error| {
        tracing::error!("{error}");
        1
    })
}

fn print(text: &str) -> Result<u8> {
    output_status(io::stdout().write_all(text.as_bytes()))
}

fn print_json(value: &impl serde::Serialize) -> Result<u8> {
    print(&(serde_json::to_string_pretty(value)? + "\n"))
}

/// A reader that has seen enough, as `head` has, is no error.
fn output_status(written: io::Result<()>) -> Result<u8> {
    match written {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => bail!("cannot write the output: {error}"),
        _ => Ok(0),
    }
}
