//! `doctor`: checks the set-up.

use std::ffi::OsString;
use std::fmt::Write as _;
use std::path::PathBuf;

use anyhow::{Result, bail};
use clap::Args;

use super::options::DataOptions;
use super::{address, folder, print, print_json};
use crate::doctor::{self, Check, Setup, Status};
use crate::model::printable;
use crate::proxy::Target;

#[derive(Args)]
pub struct DoctorOptions {
    /// Where the app listens [default: http://127.0.0.1:6006]
    #[arg(long, env = "GPUSPAN_UPSTREAM", value_name = "URL", value_parser = address::upstream)]
    upstream: Option<Target>,
    /// For an https upstream: the PEM certificates to trust, in place of the system's
    #[arg(long, env = "GPUSPAN_UPSTREAM_CA", value_name = "FILE")]
    upstream_ca: Option<PathBuf>,
    #[command(flatten)]
    data: DataOptions,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    /// The app's interpreter, without its script [default: python3]
    #[arg(value_name = "PYTHON", last = true)]
    python: Vec<OsString>,
}

pub fn doctor(options: &DoctorOptions) -> Result<u8> {
    if options.python.iter().any(|word| word == "-m" || word.as_encoded_bytes().ends_with(b".py")) {
        bail!(
            "that would start the app. Give only its interpreter, as in `gpuspan doctor -- .venv/bin/python`"
        );
    }
    let checks = doctor::examine(Setup {
        upstream: options.upstream.clone(),
        upstream_ca: options.upstream_ca.clone(),
        data_dirs: folder::data_dirs(&options.data),
        python: options.python.clone(),
    })?;
    let is_sound = checks.iter().all(|check| check.verdict.status != Status::Fault);
    if options.json {
        print_json(&serde_json::json!({"ok": is_sound, "checks": checks}))?;
    } else {
        print(&checks.iter().map(line).collect::<String>())?;
    }
    Ok(u8::from(!is_sound))
}

fn line(Check { name, verdict }: &Check) -> String {
    let status = match verdict.status {
        Status::Ok => "ok",
        Status::Warning => "warning",
        Status::Fault => "fault",
    };
    let mut line = format!("{status:7}  {name:9}  {}", verdict.detail);
    if let Some(remedy) = &verdict.remedy {
        let _ = write!(line, ". {remedy}");
    }
    printable(&line) + "\n"
}
