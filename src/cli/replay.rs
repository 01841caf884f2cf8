//! `replay`: a recording goes through the same attribution as a live run.

use std::io::{self, BufWriter, ErrorKind, Write};
use std::time::Duration;

use anyhow::{Result, anyhow, bail};

use super::options::ReplayOptions;
use super::sidecar;
use crate::attribution::Engine;
use crate::export::line;
use crate::export::otlp::Otlp;
use crate::export::recording::{ReadError, Reader};
use crate::model::Record;

const FLUSH_PATIENCE: Duration = Duration::from_secs(30);

pub fn replay(options: &ReplayOptions) -> Result<u8> {
    let cannot_read = |error: ReadError| anyhow!("cannot read {:?}: {error}", options.file);
    let mut reader = Reader::open(&options.file).map_err(cannot_read)?;
    let runtime = sidecar::runtime()?;
    let mut otlp = Otlp::from_env(runtime.handle())?;
    let mut printer = Printer { out: BufWriter::new(io::stdout().lock()), as_json: options.json, rows: 0 };
    let mut printed = Ok(());
    let mut emit = |record: Record| {
        if let Some(otlp) = &mut otlp {
            otlp.make_room();
            otlp.send(&record);
        }
        if printed.is_ok() {
            printed = printer.print(&record);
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

struct Printer<W> {
    out: W,
    as_json: bool,
    rows: u64,
}

impl<W: Write> Printer<W> {
    fn print(&mut self, record: &Record) -> io::Result<()> {
        self.rows += 1;
        if !self.as_json {
            return writeln!(self.out, "{}", line::text(record));
        }
        self.out.write_all(if self.rows == 1 { b"[\n" } else { b",\n" })?;
        Ok(serde_json::to_writer(&mut self.out, &line::row(record))?)
    }

    fn finish(mut self) -> io::Result<()> {
        if self.as_json {
            self.out.write_all(if self.rows == 0 { b"[]\n" } else { b"\n]\n" })?;
        }
        self.out.flush()
    }
}
