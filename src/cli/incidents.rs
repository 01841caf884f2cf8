//! `incidents`: the failures in the history.

use std::fmt::Write as _;

use anyhow::Result;
use clap::Args;
use serde_json::Value;

use super::history::{self, PeriodOptions};
use super::options::DataOptions;
use super::{print, print_json};
use crate::model::{attr, printable, size};

const HOLDERS_SHOWN: usize = 6;

#[derive(Args)]
pub struct IncidentsOptions {
    /// Print a JSON array in place of lines
    #[arg(long)]
    json: bool,
    /// How many of the latest to list
    #[arg(long, value_name = "N", default_value_t = 100)]
    limit: u32,
    #[command(flatten)]
    period: PeriodOptions,
    #[command(flatten)]
    data: DataOptions,
}

pub fn incidents(options: &IncidentsOptions) -> Result<u8> {
    let rows = history::read(&options.data, |store| store.incidents(options.period.period(), options.limit))?
        .unwrap_or_default();
    if options.json {
        return print_json(&rows);
    }
    if rows.is_empty() {
        return print("No incidents.\n");
    }
    print(&rows.iter().map(describe).collect::<Vec<_>>().join("\n"))
}

fn describe(row: &Value) -> String {
    let text = |value: &Value| printable(value.as_str().unwrap_or_default());
    let attributes = &row["attributes"];
    let handled = (attributes[attr::INCIDENT_HANDLED] == true).then_some("handled by the app");
    let notes =
        [attributes[attr::OOM_CAUSE].as_str(), attributes[attr::INCIDENT_CONFIDENCE].as_str(), handled];
    let notes = printable(&notes.into_iter().flatten().collect::<Vec<_>>().join(", "));
    let when = history::local_time(row["start_unix_ns"].as_u64().unwrap_or(0));
    let mut lines = format!("{when}  {} ({notes})  incident {}\n", text(&row["name"]), text(&row["span_id"]));
    let _ = writeln!(lines, "  {}", text(&attributes[attr::INCIDENT_EXPLANATION]));
    let list = |key: &str| row[key].as_array().into_iter().flatten();
    for holder in list("holders").take(HOLDERS_SHOWN) {
        let _ = writeln!(
            lines,
            "  {:>9}  {}",
            size(holder["bytes"].as_u64().unwrap_or(0)),
            text(&holder["label"])
        );
    }
    let culprits = list("culprits")
        .filter(|culprit| culprit["trace_id"].is_string())
        .map(|culprit| ("culprit", culprit));
    for (role, party) in list("victims").map(|victim| ("victim", victim)).chain(culprits) {
        let _ = writeln!(lines, "  {role:>9}  {}  trace {}", text(&party["name"]), text(&party["trace_id"]));
    }
    lines
}
