//! One reading, as plain text or JSON.

use ratatui::text::Span;
use serde_json::{Value, json};

use super::figures::{self, known, percent, text};
use super::grid::Column::{Figure, Word};
use super::{Admin, grid, lists};
use crate::device::survey::{self, Card, Survey};
use crate::model::{Live, printable, size};
use crate::timed::Timed;

pub struct Snapshot {
    survey: Result<Survey, String>,
    live: Result<Live, String>,
}

impl Snapshot {
    pub fn take(admin: Admin) -> std::io::Result<Self> {
        let survey = Timed::start(survey::PATIENCE, survey::once)?;
        let live = admin.live();
        let hung = || Err(format!("the driver did not answer in {} s", survey::PATIENCE.as_secs()));
        Ok(Self { survey: survey.wait().unwrap_or_else(hung), live })
    }

    pub fn text(&self) -> String {
        let mut lines = Vec::new();
        match &self.survey {
            Ok(survey) => {
                let columns = [Word, Word, Figure, Figure, Figure, Figure, Word];
                let rows = grid::align(columns, survey.devices.iter().map(row).collect(), usize::MAX);
                lines.extend(rows.iter().map(ToString::to_string));
            }
            Err(reason) => lines.push(format!("No GPU readings: {}", printable(reason))),
        }
        match &self.live {
            Ok(live) => {
                lines.push(format!("Requests: {}", lists::tally(live)));
                if !live.jobs.is_empty() {
                    lines.extend(lists::requests(live, usize::MAX).iter().map(ToString::to_string));
                }
            }
            Err(reason) => lines.push(format!("Requests are unknown: {reason}")),
        }
        lines.iter().map(|line| format!("{}\n", line.trim_end())).collect()
    }

    pub fn json(&self) -> Value {
        let mut object = match &self.survey {
            Ok(survey) => json!(survey),
            Err(reason) => json!({"devices_error": reason}),
        };
        match &self.live {
            Ok(live) => {
                let requests = live.jobs.iter().map(|job| {
                    json!({
                        "trace_id": job.trace_id,
                        "name": job.name,
                        "user": job.user,
                        "state": job.state,
                        "start_unix_ns": job.start_unix_ns,
                        "duration_ms": job.duration_ms,
                        "gpu_ms": job.gpu_ms,
                        "memory_bytes": job.memory_bytes,
                    })
                });
                object["requests"] = requests.collect();
                object["requests_not_listed"] = lists::unlisted(live).into();
            }
            Err(reason) => object["requests_error"] = reason.as_str().into(),
        }
        drop_unknown(&mut object);
        object
    }
}

fn row(card: &Card) -> [Span<'static>; 7] {
    let processes = card.processes.iter().flatten().map(|process| {
        let (user, command) = (text(&process.user), text(&process.command));
        format!("{user}:{command}/{}({})", process.pid, known(process.memory_bytes, size))
    });
    let error = card.error.as_ref().map(|reason| format!("cannot be read: {}", printable(reason)));
    let throttled = figures::is_throttled(card).then(|| format!("throttled: {}", figures::throttling(card)));
    let notes: Vec<_> = error.into_iter().chain(throttled).chain(processes).collect();
    let cells = [
        format!("[{}]", card.index),
        text(&card.name),
        figures::temperature(card),
        percent(card.utilization_percent),
        figures::power(card),
        figures::memory(card),
        notes.join("  "),
    ];
    cells.map(Span::raw)
}

fn drop_unknown(value: &mut Value) {
    match value {
        Value::Object(fields) => {
            fields.retain(|_, field| !field.is_null());
            fields.values_mut().for_each(drop_unknown);
        }
        Value::Array(items) => items.iter_mut().for_each(drop_unknown),
        _ => {}
    }
}
