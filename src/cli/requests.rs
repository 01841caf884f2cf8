//! `requests`: the jobs in the history.

use anyhow::Result;
use clap::Args;

use super::history::{self, PeriodOptions};
use super::options::DataOptions;
use super::{print, table};
use crate::model::{StoredJob, attr, duration, size};
use crate::store::{Filter, Page, Sort};

const OUTCOMES: [&str; 6] = ["ok", "error", "cancelled", "abandoned", "rejected", "crashed"];

#[derive(Args)]
pub struct RequestsOptions {
    /// Only those whose name contains this
    #[arg(long, value_name = "TEXT")]
    name: Option<String>,
    /// Only those whose login, session or address contains this
    #[arg(long, value_name = "TEXT")]
    user: Option<String>,
    /// Only those that ended this way
    #[arg(long, value_parser = OUTCOMES)]
    outcome: Option<String>,
    /// Only those of the runs with this label
    #[arg(long, value_name = "NAME")]
    label: Option<String>,
    /// Only those that took at least this long, as in 500ms or 2s
    #[arg(long, value_name = "TIME", value_parser = history::length)]
    slower_than: Option<u64>,
    #[command(flatten)]
    period: PeriodOptions,
    /// What to order them by, the largest or the newest first
    #[arg(long, value_name = "FIGURE", default_value = "start")]
    sort: Sort,
    /// The smallest or the oldest first
    #[arg(long)]
    reverse: bool,
    /// How many to list
    #[arg(long, value_name = "N", default_value_t = 100)]
    limit: u32,
    /// Print a JSON array in place of a table
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    data: DataOptions,
}

pub fn requests(options: RequestsOptions) -> Result<u8> {
    let RequestsOptions { name, user, outcome, label, slower_than, period, sort, reverse, limit, json, data } =
        options;
    let filter = Filter {
        period: period.period(),
        name,
        user,
        outcome,
        label,
        min_duration_ms: slower_than.map(|nanos| nanos as f64 / 1e6),
    };
    let jobs = history::read(&data, |store| {
        store.jobs(&filter, Page { sort, ascending: reverse, limit, offset: 0 })
    })?
    .unwrap_or_default();
    if json {
        let rows: Vec<_> = jobs.iter().map(|job| job.row().to_string()).collect();
        return print(&if rows.is_empty() {
            "[]\n".to_owned()
        } else {
            format!("[\n{}\n]\n", rows.join(",\n"))
        });
    }
    if jobs.is_empty() {
        return print("No requests.\n");
    }
    let head =
        ["START", "NAME", "USER", "OUTCOME", ">TOOK", ">QUEUE", ">GPU", ">BLOCKED", ">MEMORY", "TRACE"];
    print(&table::render(head, jobs.iter().map(cells)))
}

fn cells(job: &StoredJob) -> [String; 10] {
    let time = |key| job.number(key).map(duration).unwrap_or_default();
    let is_exact = matches!(job.text(attr::GPU_TIME_METHOD), None | Some("kernels"));
    [
        history::local_time(job.start_unix_ns),
        job.name.clone(),
        job.user.clone().unwrap_or_default(),
        job.text(attr::ERROR_TYPE).or(job.text(attr::OUTCOME)).unwrap_or_default().to_owned(),
        duration(job.duration_ms),
        time(attr::QUEUE_MS),
        format!("{}{}", if is_exact { "" } else { "~" }, time(attr::GPU_TIME_MS)),
        job.wait_ms().map(duration).unwrap_or_default(),
        job.number(attr::MEMORY_PEAK_BYTES).map(|bytes| size(bytes as u64)).unwrap_or_default(),
        job.trace_id.to_string(),
    ]
}
