//! Sends records to an OTLP back end, if there is one, and counts what does not arrive.
//!
//! The caller's thread converts and encodes, while the record is in its cache, and so all that waits
//! is finished requests. Another thread sends them.

mod backlog;
mod encoder;
mod envelope;
mod link;
mod queue;
mod sender;
#[cfg(test)]
mod tests;

use std::sync::Arc;
use std::time::{Duration, Instant};

use opentelemetry_sdk::Resource;
use tokio::runtime::Handle;

use self::backlog::Backlog;
use self::encoder::Encoder;
use self::link::{Answer, Link};
use self::queue::Queue;
use self::sender::{Sender, Shared};
use super::spans::Sampler;
use super::transport::{self, Signal, Transport, variable};
pub use super::transport::{Error, has_endpoint};
use crate::model::Record;

const DEFAULT_BATCH_SPANS: u64 = 512;
const DEFAULT_DELAY_MS: u64 = 500;
/// How far a source that can wait gets ahead of the back end.
const LEAD_SPANS: u64 = 4096;
/// How often the default port is tried while nothing listens there.
const KNOCK_INTERVAL: Duration = Duration::from_millis(250);

pub struct Exporter {
    encoder: Encoder,
    link: Link,
}

impl Exporter {
    /// One batch with no spans, which tries the protocol, TLS and the headers.
    pub fn send_nothing(mut self) -> Result<(), String> {
        match self.link.send(self.encoder.export(Vec::new())?) {
            Answer::Taken { .. } => Ok(()),
            Answer::Later { reason, .. } | Answer::Never { reason } => Err(reason),
        }
    }
}

/// Must not be called from async code. gRPC runs on `runtime`.
pub fn connect(runtime: &Handle, resource: &Resource) -> Result<Transport<Exporter>, Error> {
    transport::configure(Signal::Traces, |channel, timeout| {
        let encoder = Encoder::new(&channel, resource)?;
        Ok(Exporter { encoder, link: Link::new(channel, timeout, runtime.clone()) })
    })
}

pub struct Otlp {
    shared: Arc<Shared>,
    sampler: Sampler,
    lead_spans: u64,
    endpoint: String,
    /// With no endpoint set: the port to try, until something answers there.
    awaited_port: Option<u16>,
    knocked_at: Option<Instant>,
    also_prints: bool,
}

impl Otlp {
    /// `None` if export is switched off.
    pub fn from_env(runtime: &Handle, resource: &Resource) -> Result<Option<Self>, Error> {
        let exporters = transport::exporters()?;
        if !exporters.otlp {
            return Ok(None);
        }

        let Transport { exporter, endpoint, default_port } = connect(runtime, resource)?;
        let number = |name| variable(name).and_then(|number| number.parse::<u64>().ok());
        let max_spans = number("OTEL_BSP_MAX_QUEUE_SIZE").unwrap_or(u64::MAX).max(1);
        let batch_spans = number("OTEL_BSP_MAX_EXPORT_BATCH_SIZE").unwrap_or(DEFAULT_BATCH_SPANS);
        let delay = Duration::from_millis(number("OTEL_BSP_SCHEDULE_DELAY").unwrap_or(DEFAULT_DELAY_MS));
        let backlog = Backlog::new(max_spans);
        let queue = Queue::new(exporter.encoder, batch_spans.clamp(1, max_spans) as usize, backlog);
        let shared = Arc::new(Shared::new(queue));
        let sender = Sender::new(shared.clone(), exporter.link, endpoint.clone(), delay);
        std::thread::Builder::new().name("export".into()).spawn(|| sender.run()).map_err(Error::Thread)?;

        let mut otlp = Self {
            shared,
            sampler: Sampler::from_env(),
            lead_spans: LEAD_SPANS.min(max_spans / 2),
            endpoint,
            awaited_port: default_port,
            knocked_at: None,
            also_prints: exporters.console,
        };
        if default_port.is_none() {
            tracing::info!("exporting traces to {}", otlp.endpoint);
        } else if !otlp.has_back_end() {
            tracing::info!(
                "nothing listens on {}, so jobs are printed here until something does",
                otlp.endpoint
            );
        }
        Ok(Some(otlp))
    }

    fn has_back_end(&mut self) -> bool {
        let Some(port) = self.awaited_port else { return true };
        if self.knocked_at.is_some_and(|at| at.elapsed() < KNOCK_INTERVAL) {
            return false;
        }
        self.knocked_at = Some(Instant::now());
        let found = transport::listens_locally(port);
        if found {
            self.awaited_port = None;
            tracing::info!("exporting traces to {}", self.endpoint);
        }
        found
    }

    /// Never waits for the back end. Returns whether the job should be printed too.
    pub fn send(&mut self, record: &Record) -> bool {
        if !self.has_back_end() {
            return true;
        }
        let is_kept = record.is_vital || self.sampler.keeps(&record.context);
        let mut state = self.shared.lock();
        let is_news = is_kept && state.queue.add(record);
        let is_failing = state.works == Some(false);
        drop(state);
        if is_news {
            self.shared.tell();
        }
        self.also_prints || is_failing
    }

    /// Whether the last batch arrived. `None` before the first.
    pub fn works(&self) -> Option<bool> {
        self.shared.lock().works
    }

    pub fn queued(&self) -> u64 {
        self.shared.lock().queue.waiting()
    }

    /// For a source that can wait, unlike live traffic.
    pub fn make_room(&self) {
        drop(self.shared.wait(Duration::MAX, |state| {
            let queue = &state.queue;
            queue.backlog.spans() + queue.under_way > self.lead_spans && state.works != Some(false)
        }));
    }

    /// Spans lost so far.
    pub fn lost(&self) -> u64 {
        self.shared.lock().queue.lost()
    }

    /// Flushes for at most `patience`, and returns how many spans were lost in all.
    pub fn shut_down(self, patience: Duration) -> u64 {
        self.shared.lock().deadline = Some(Instant::now() + patience);
        self.shared.tell();
        let state = self.shared.wait(patience, |state| !state.has_ended);
        state.queue.lost() + state.queue.waiting()
    }
}
