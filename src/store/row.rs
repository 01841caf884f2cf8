//! A job as it waits for the writer. It takes a third of the memory of its span, and is made while
//! that is still in the CPU's cache.

use compact_str::CompactString;

use super::keys::Short;
use crate::model::{
    Attributes, Detail, FinishedJob, KernelLog, Nanos, Period, Record, Span, SpanId, StoredLink, StoredSpan,
    TraceId, attr, millis,
};

/// The columns of `jobs` that `totals` sums.
pub const FIGURES: [&str; 8] =
    ["duration_ms", "queue_ms", "gpu_ms", "wait_ms", "wait_caused_ms", "energy_j", "cost", "rough_gpu_ms"];

pub struct JobRow {
    pub start_unix_ns: i64,
    pub trace: TraceId,
    pub span: SpanId,
    pub duration_ms: f64,
    /// The other [`FIGURES`].
    pub figures: [Option<f64>; FIGURES.len() - 1],
    pub peak_bytes: Option<f64>,
    pub has_failed: bool,
    pub outcome: Option<CompactString>,
    pub name: CompactString,
    pub user: Option<CompactString>,
    pub label: Option<CompactString>,
    pub lanes_json: String,
    pub span_json: String,
    pub kernels: Option<Box<KernelLog>>,
}

impl JobRow {
    pub fn new(FinishedJob { record, user, lanes, kernels }: FinishedJob) -> serde_json::Result<Self> {
        let span_json = json(&detail(&record), 256)?;
        let Record { context, span, unix_offset, .. } = record;
        let told = &span.attributes;
        let start = span.window.start.saturating_add_signed(unix_offset);
        Ok(Self {
            start_unix_ns: start.min(Period::ALL.until / 2) as i64,
            trace: context.trace,
            span: context.span,
            duration_ms: millis(span.window.len() as f64),
            figures: [
                told.number(attr::QUEUE_MS),
                told.number(attr::GPU_TIME_MS),
                told.wait_ms(),
                told.number(attr::WAIT_CAUSED_MS),
                told.number(attr::ENERGY_J),
                told.number(attr::COST),
                rough_gpu_ms(told),
            ],
            peak_bytes: told.number(attr::MEMORY_PEAK_BYTES),
            has_failed: span.failed,
            outcome: told.text(attr::OUTCOME).map(Into::into),
            label: told.text(attr::LABEL).map(Into::into),
            name: span.name.into(),
            user: user.map(Into::into),
            lanes_json: json(&lanes, 32)?,
            span_json,
            kernels: kernels.map(Box::new),
        })
    }

    pub fn kernel_count(&self) -> usize {
        self.kernels.as_ref().map_or(0, |log| log.runs.len())
    }
}

fn json(value: &impl serde::Serialize, usual_bytes: usize) -> serde_json::Result<String> {
    let mut text = Vec::with_capacity(usual_bytes);
    serde_json::to_writer(&mut text, value)?;
    String::from_utf8(text).map_err(serde::ser::Error::custom)
}

/// Its GPU time, if that is an estimate, a forecast or an upper bound.
fn rough_gpu_ms(attributes: &Attributes) -> Option<f64> {
    let is_rough = matches!(attributes.text(attr::GPU_TIME_METHOD), Some("estimate" | "events" | "sampled"));
    attributes.number(attr::GPU_TIME_MS).filter(|_| is_rough)
}

fn detail(record: &Record) -> Detail<Short<'_>> {
    fn offset_ms(at: Nanos, start: Nanos) -> f64 {
        millis(at.wrapping_sub(start) as i64 as f64)
    }
    fn children(span: &Span, start: Nanos) -> Vec<StoredSpan<Short<'_>>> {
        let each = span.children.iter().map(|child| StoredSpan {
            name: child.name.clone(),
            offset_ms: offset_ms(child.window.start, start),
            duration_ms: millis(child.window.len() as f64),
            attributes: Short(&child.attributes),
            children: children(child, start),
        });
        each.collect()
    }
    let (span, start) = (&record.span, record.span.window.start);
    let links = span.links.iter().map(|link| StoredLink {
        trace_id: link.trace,
        span_id: link.span,
        attributes: Short(&link.attributes),
    });
    let events = span.marks.iter().map(|mark| StoredSpan {
        name: mark.name.to_owned(),
        offset_ms: offset_ms(mark.at, start),
        duration_ms: 0.0,
        attributes: Short(&mark.attributes),
        children: Vec::new(),
    });
    Detail {
        span_id: record.context.span,
        attributes: Short(&span.attributes),
        children: children(span, start),
        links: links.collect(),
        events: events.collect(),
    }
}
