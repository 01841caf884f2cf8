//! `show`: one job in full.

use std::fmt::Write as _;

use anyhow::Result;
use clap::Args;
use serde_json::Value;

use super::options::DataOptions;
use super::{history, print, print_json, table};
use crate::findings::is_sampled;
use crate::model::{StoredJob, StoredSpan, attr, duration, printable};

const SAMPLED: &str = "It was sampled: its kernels were counted, and their times and its blocking are forecasts. \
                       `gpuspan run --timing kernels` records them all.";

#[derive(Args)]
pub struct ShowOptions {
    /// From x-trace-id or `gpuspan requests`. Its first digits will do
    #[arg(value_name = "TRACE_ID")]
    trace: String,
    /// Print a JSON object in place of lines
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    data: DataOptions,
}

pub fn show(options: &ShowOptions) -> Result<u8> {
    let jobs = history::jobs_of_trace(&options.trace, &options.data)?;
    if !options.json {
        return print(&jobs.iter().map(describe).collect::<Vec<_>>().join("\n"));
    }
    if jobs.len() > 1 {
        tracing::info!("{} requests share this trace, and this is the latest", jobs.len());
    }
    let job = jobs.iter().find(|job| job.detail.attributes.contains_key(attr::JOB)).unwrap_or(&jobs[0]);
    print_json(&job.whole())
}

fn plain(value: &Value) -> String {
    printable(&value.as_str().map_or_else(|| value.to_string(), str::to_owned))
}

fn add_spans(spans: &[StoredSpan], depth: usize, rows: &mut Vec<[String; 3]>) {
    for span in spans.iter().filter(|span| !span.attributes.contains_key(attr::BUSY_MS)) {
        let count = span
            .attributes
            .get(attr::KERNEL_COUNT)
            .map_or(String::new(), |count| format!("  ({count} kernels)"));
        rows.push([
            duration(span.offset_ms),
            duration(span.duration_ms),
            format!("{}{}{count}", "  ".repeat(depth), span.name),
        ]);
        add_spans(&span.children, depth + 1, rows);
    }
}

fn describe(job: &StoredJob) -> String {
    let (when, outcome) =
        (history::local_time(job.start_unix_ns), job.text(attr::OUTCOME).unwrap_or("unknown"));
    let mut text = printable(&format!(
        "{}  {outcome}  {}  {when}  trace {}",
        job.name,
        duration(job.duration_ms),
        job.trace_id
    )) + "\n";
    text.extend(
        job.text(attr::INCIDENT_EXPLANATION).map(|explanation| format!("\n{}\n", printable(explanation))),
    );
    text.extend(is_sampled(job).then(|| format!("\n{SAMPLED}\n")));
    let mut spans = Vec::new();
    add_spans(&job.detail.children, 0, &mut spans);
    if !spans.is_empty() {
        let _ = write!(text, "\n{}", table::render([">AT", ">TOOK", "SPAN"], spans));
    }
    if !job.detail.links.is_empty() {
        let rows = job.detail.links.iter().map(|link| {
            let word = |key| link.attributes.get(key).map(plain).unwrap_or_default();
            [
                word(attr::LINK_KIND),
                link.waited_ms().map(duration).unwrap_or_default(),
                word(attr::LINK_NAME),
                link.trace_id.to_string(),
            ]
        });
        let _ = write!(text, "\n{}", table::render(["LINK", ">WAITED", "NAME", "TRACE"], rows));
    }
    let attributes = job.detail.attributes.iter().filter(|(key, _)| *key != attr::INCIDENT_EXPLANATION);
    let _ = write!(
        text,
        "\n{}",
        table::render(["ATTRIBUTE", "VALUE"], attributes.map(|(key, value)| [key.clone(), plain(value)]))
    );
    text
}
