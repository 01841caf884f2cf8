//! gpuspan's own messages, on stderr.

use std::fmt;

use tracing::{Event, Level, Subscriber};
use tracing_appender::non_blocking::{NonBlockingBuilder, WorkerGuard};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::fmt::format::Writer;
use tracing_subscriber::fmt::writer::BoxMakeWriter;
use tracing_subscriber::fmt::{FmtContext, FormatEvent, FormatFields};
use tracing_subscriber::prelude::*;
use tracing_subscriber::registry::LookupSpan;

const MAX_QUEUED_LINES: usize = 8192;

/// With `in_background`, a stalled terminal or pipe loses lines instead of stalling requests.
pub fn start(in_background: bool) -> Option<WorkerGuard> {
    let (writer, guard) = if in_background {
        let (writer, guard) =
            NonBlockingBuilder::default().buffered_lines_limit(MAX_QUEUED_LINES).finish(std::io::stderr());
        (BoxMakeWriter::new(writer), Some(guard))
    } else {
        (BoxMakeWriter::new(std::io::stderr), None)
    };
    let lines = tracing_subscriber::fmt::layer().event_format(Prefixed).with_writer(writer);
    tracing_subscriber::registry()
        .with(lines)
        .with(Targets::new().with_target("gpuspan", Level::INFO))
        .init();
    guard
}

/// The prefix tells our lines from the app's.
struct Prefixed;

impl<S, N> FormatEvent<S, N> for Prefixed
where
    S: Subscriber + for<'a> LookupSpan<'a>,
    N: for<'a> FormatFields<'a> + 'static,
{
    fn format_event(
        &self,
        context: &FmtContext<'_, S, N>,
        mut writer: Writer<'_>,
        event: &Event<'_>,
    ) -> fmt::Result {
        writer.write_str(match *event.metadata().level() {
            Level::ERROR => "gpuspan: error: ",
            Level::WARN => "gpuspan: warning: ",
            _ => "gpuspan: ",
        })?;
        context.format_fields(writer.by_ref(), event)?;
        writeln!(writer)
    }
}
