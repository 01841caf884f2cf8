//! A job as one line of text.

use crate::model::{Record, Span, attr, duration, millis, printable, size};

/// For example: `gradio transcribe  ok  1.23 s  queue 12.0 ms  gpu 61.2 ms (40 kernels)  trace 4bf9…`.
pub fn text(record: &Record) -> String {
    let Span { name, window, attributes, .. } = &record.span;
    let mut parts = vec![name.clone()];
    let outcome =
        attributes.text(attr::OUTCOME).unwrap_or(if record.span.failed { "error" } else { "unknown" });
    let status = attributes
        .number(attr::STATUS_CODE)
        .filter(|status| *status >= 300.0)
        .map(|status| status.to_string())
        .or(attributes.text(attr::RPC_STATUS_CODE).filter(|status| *status != "OK").map(str::to_owned));
    parts.push(match attributes.text(attr::ERROR_TYPE).or(status.as_deref()) {
        Some(detail) => format!("{outcome} ({detail})"),
        None => outcome.to_owned(),
    });
    parts.push(duration(millis(window.len() as f64)));
    parts.extend(attributes.number(attr::QUEUE_MS).map(|ms| format!("queue {}", duration(ms))));
    if let (Some(ms), Some(method)) =
        (attributes.number(attr::GPU_TIME_MS), attributes.text(attr::GPU_TIME_METHOD))
    {
        let how = match (method, attributes.number(attr::KERNEL_COUNT)) {
            ("kernels", Some(1.0)) => "1 kernel".to_owned(),
            ("kernels", Some(count)) => format!("{count} kernels"),
            ("events", _) => "at most, by events".to_owned(),
            (other, _) => other.replace('_', " "),
        };
        parts.push(format!("gpu {} ({how})", duration(ms)));
    }
    let bytes = |key| attributes.number(key).filter(|bytes| *bytes > 0.0).map(|bytes| size(bytes as u64));
    parts.extend(bytes(attr::MEMORY_PEAK_BYTES).map(|peak| format!("memory {peak}")));
    parts.extend(bytes(attr::MEMORY_RETAINED_BYTES).map(|kept| format!("kept {kept}")));
    let waited = attributes.wait_ms().unwrap_or(0.0);
    if let Some(blocker) = attributes.text(attr::BLOCKER_NAME).filter(|_| waited >= 1.0) {
        parts.push(format!("blocked {} (mostly by {blocker})", duration(waited)));
    }
    if let Some(pid) = attributes.number(attr::NEIGHBOUR_PID) {
        parts.push(format!(
            "time-sliced with {} (pid {pid})",
            attributes.text(attr::NEIGHBOUR_NAME).unwrap_or("a process")
        ));
    }
    parts.extend(attributes.text(attr::USER_ID).map(|user| format!("user {user}")));
    parts.extend(attributes.get(attr::INCOMPLETE).map(|_| "incomplete".to_owned()));
    parts.push(format!("trace {}", record.context.trace));
    printable(&parts.join("  "))
}

/// What no job was charged, if anything: nanoseconds of kernels, and joules.
pub fn background((nanos, joules): (f64, Option<f64>)) -> Option<String> {
    let kernels = (millis(nanos) >= 0.1).then(|| format!("{} of the app's kernels", duration(millis(nanos))));
    let parts: Vec<_> = kernels.into_iter().chain(joules.map(|joules| format!("{joules:.1} J"))).collect();
    (!parts.is_empty()).then(|| format!("background, charged to no job: {}", parts.join(", ")))
}
