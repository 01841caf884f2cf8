//! `replay`: a recording goes through the same attribution as a live run.

use std::collections::BTreeMap;
use std::io::{self, BufWriter, ErrorKind, Write};
use std::path::Path;
use std::time::Duration;

use anyhow::{Result, anyhow, bail};

use super::options::{DataOptions, ReplayOptions};
use super::sidecar;
use crate::attribution::Engine;
use crate::export::line;
use crate::export::otlp::Otlp;
use crate::export::recording::{ReadError, Reader};
use crate::model::{Incident, Nanos, Output, Row, SpanId, printable};
use crate::store;

const FLUSH_PATIENCE: Duration = Duration::from_secs(30);

pub fn replay(options: &ReplayOptions) -> Result<u8> {
    let cannot_read = |error: ReadError| anyhow!("cannot read {:?}: {error}", options.file);
    let mut reader = Reader::open(&options.file).map_err(cannot_read)?;
    let runtime = sidecar::runtime()?;
    let mut otlp = Otlp::from_env(runtime.handle())?;
    let mut printer =
        Printer { out: BufWriter::new(io::stdout().lock()), options, rows: 0, incidents: BTreeMap::new() };
    let history = options.data_dir.as_deref().map(start_history).transpose()?;
    let mut printed = Ok(());
    let mut emit = |output: Output| {
        let record = match &output {
            Output::Job(job) => Some(&job.record),
            Output::Incident(incident) => incident.is_due_for_export.then_some(&incident.record),
            Output::Device(_) | Output::Warning(_) => None,
        };
        if let Some((otlp, record)) = otlp.as_mut().zip(record) {
            otlp.make_room();
            otlp.send(record);
        }
        if printed.is_ok() {
            printed = printer.print(&output);
        }
        if let Some(history) = &history {
            history.make_room();
            history.send(output);
        }
    };

    let mut engine = Engine::default();
    let damage = loop {
        match reader.next_event() {
            Ok(Some(event)) => engine.handle(event, &mut emit),
            Ok(None) => break None,
            Err(error) => break Some(error),
        }
    };
    engine.finish(&mut emit);
    line::background(engine.background()).inspect(|line| tracing::info!("{line}"));
    let lost = otlp.map_or(0, |otlp| otlp.shut_down(FLUSH_PATIENCE));
    if history.is_some_and(|history| history.shut_down(FLUSH_PATIENCE) > 0) {
        bail!("not all of the recording was added to the history");
    }
    match printed.and_then(|()| printer.finish()) {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => bail!("cannot write the output: {error}"),
        _ => {}
    }
    match damage {
        Some(cut @ ReadError::CutShort(_)) => {
            tracing::warn!("{:?}: {cut}. All before that was replayed", options.file)
        }
        Some(error) => return Err(cannot_read(error)),
        None => {}
    }
    if lost > 0 {
        bail!("{lost} spans did not reach the back end. Check it and replay again");
    }
    Ok(0)
}

fn start_history(folder: &Path) -> Result<store::Writer> {
    let folder = sidecar::in_data_dir(&DataOptions { data_dir: Some(folder.to_owned()) }, |folder| {
        Ok(folder.to_owned())
    })?;
    Ok(store::Writer::start(store::path_in(&folder), None)?)
}

struct Printer<'a, W> {
    out: W,
    options: &'a ReplayOptions,
    rows: u64,
    /// The last word on each, by its start and id.
    incidents: BTreeMap<(Nanos, SpanId), Box<Incident>>,
}

impl<W: Write> Printer<'_, W> {
    fn print(&mut self, output: &Output) -> io::Result<()> {
        match output {
            Output::Job(_) if self.options.incidents => {}
            Output::Job(job) if self.options.json => self.row(&Row::of(&job.record))?,
            Output::Job(job) => writeln!(self.out, "{}", line::text(&job.record))?,
            Output::Incident(incident) if !self.options.json => {
                incident.news.iter().try_for_each(|line| writeln!(self.out, "{line}"))?
            }
            Output::Incident(incident) if self.options.incidents => {
                self.incidents.insert(
                    (incident.record.span.window.start, incident.record.context.span),
                    incident.clone(),
                );
            }
            Output::Incident(_) | Output::Device(_) => {}
            Output::Warning(text) => tracing::warn!("{}", printable(text)),
        }
        Ok(())
    }

    fn row(&mut self, row: &Row<'_>) -> io::Result<()> {
        self.rows += 1;
        self.out.write_all(if self.rows == 1 { b"[\n" } else { b",\n" })?;
        Ok(serde_json::to_writer(&mut self.out, row)?)
    }

    fn finish(mut self) -> io::Result<()> {
        for incident in std::mem::take(&mut self.incidents).into_values() {
            self.row(&Row::of_incident(&incident))?;
        }
        if self.options.json {
            self.out.write_all(if self.rows == 0 { b"[]\n" } else { b"\n]\n" })?;
        }
        self.out.flush()
    }
}
