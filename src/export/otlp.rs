//! Sends records to an OTLP back end, if there is one, and counts what does not arrive.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use opentelemetry_sdk::Resource;
use opentelemetry_sdk::error::OTelSdkResult;
use opentelemetry_sdk::trace::{
    BatchConfigBuilder, BatchSpanProcessor, SpanData, SpanExporter, SpanProcessor,
};

use super::spans::{Converter, Sampler};
use super::transport::{self, variable};
pub use super::transport::{Error, has_endpoint};
use crate::model::{Record, printable};

const DEFAULT_QUEUE_SPANS: u64 = 16_384;
/// Room in the queue that only incidents and their jobs may take.
const VITAL_RESERVE: u64 = 2048;
const DEFAULT_DELAY: Duration = Duration::from_millis(500);
/// How often the default port is tried while nothing listens there.
const KNOCK_INTERVAL: Duration = Duration::from_millis(250);

#[derive(Debug, Default)]
struct Health {
    submitted: AtomicU64,
    delivered: AtomicU64,
    failed: AtomicU64,
    is_failing: AtomicBool,
}

#[derive(Debug)]
struct Counting {
    inner: opentelemetry_otlp::SpanExporter,
    endpoint: String,
    health: Arc<Health>,
}

impl SpanExporter for Counting {
    async fn export(&self, batch: Vec<SpanData>) -> OTelSdkResult {
        let (count, endpoint) = (batch.len() as u64, &self.endpoint);
        let result = self.inner.export(batch).await;
        let was_failing = self.health.is_failing.swap(result.is_err(), Relaxed);
        match &result {
            Err(error) if !was_failing => tracing::warn!(
                "cannot export to {endpoint}: {}. Check the back end and OTEL_EXPORTER_OTLP_*; until then jobs are printed here",
                printable(&error.to_string())
            ),
            Ok(()) if was_failing => tracing::info!("exporting to {endpoint} works again"),
            _ => {}
        }
        (if result.is_ok() { &self.health.delivered } else { &self.health.failed }).fetch_add(count, Relaxed);
        result
    }

    fn set_resource(&mut self, resource: &Resource) {
        self.inner.set_resource(resource);
    }
}

pub struct Otlp {
    processor: BatchSpanProcessor,
    converter: Converter,
    sampler: Sampler,
    health: Arc<Health>,
    queue_limit: u64,
    dropped: u64,
    endpoint: String,
    /// With no endpoint set: the port to try, until something answers there.
    awaited_port: Option<u16>,
    knocked_at: Option<Instant>,
    also_prints: bool,
}

impl Otlp {
    /// `None` if export is switched off.
    pub fn from_env(runtime: &tokio::runtime::Handle, resource: &Resource) -> Result<Option<Self>, Error> {
        let exporters = transport::exporters()?;
        if !exporters.otlp {
            return Ok(None);
        }

        let transport::Transport { exporter, endpoint, default_port } = transport::build(runtime)?;
        let queue_limit = variable("OTEL_BSP_MAX_QUEUE_SIZE")
            .and_then(|size| size.parse().ok())
            .unwrap_or(DEFAULT_QUEUE_SPANS);
        let mut batching =
            BatchConfigBuilder::default().with_max_queue_size((queue_limit + VITAL_RESERVE) as usize);
        if variable("OTEL_BSP_SCHEDULE_DELAY").is_none() {
            batching = batching.with_scheduled_delay(DEFAULT_DELAY);
        }
        let health = Arc::<Health>::default();
        let counting = Counting { inner: exporter, endpoint: endpoint.clone(), health: health.clone() };
        let mut processor = BatchSpanProcessor::new(counting, batching.build());
        processor.set_resource(resource);
        let mut otlp = Self {
            processor,
            converter: Converter::from_env(),
            sampler: Sampler::from_env(),
            health,
            queue_limit,
            dropped: 0,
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

    /// Never waits. Returns whether the job should be printed too.
    pub fn send(&mut self, record: &Record) -> bool {
        if !self.has_back_end() {
            return true;
        }
        if record.is_vital || self.sampler.keeps(&record.context) {
            let spans = self.converter.convert(record);
            let count = spans.len() as u64;
            // The processor would drop spans too, but uncounted and from the middle of a trace.
            if self.queued() + count > self.queue_limit + if record.is_vital { VITAL_RESERVE } else { 0 } {
                self.dropped += count;
                return true;
            }
            self.health.submitted.fetch_add(count, Relaxed);
            spans.into_iter().for_each(|span| self.processor.on_end(span));
        }
        self.also_prints || self.health.is_failing.load(Relaxed)
    }

    /// Whether the last batch arrived. `None` before the first.
    pub fn works(&self) -> Option<bool> {
        let has_tried = self.health.delivered.load(Relaxed) + self.health.failed.load(Relaxed) > 0;
        has_tried.then(|| !self.health.is_failing.load(Relaxed))
    }

    pub fn queued(&self) -> u64 {
        let Health { submitted, delivered, failed, .. } = &*self.health;
        submitted.load(Relaxed).saturating_sub(delivered.load(Relaxed) + failed.load(Relaxed))
    }

    /// For a source that can wait, unlike live traffic.
    pub fn make_room(&self) {
        if self.queued() > self.queue_limit / 2 && !self.health.is_failing.load(Relaxed) {
            let _ = self.processor.force_flush();
        }
    }

    /// Spans lost so far.
    pub fn lost(&self) -> u64 {
        self.dropped + self.health.failed.load(Relaxed)
    }

    /// Flushes for at most `patience`, and returns how many spans were lost in all.
    pub fn shut_down(self, patience: Duration) -> u64 {
        let _ = self.processor.shutdown_with_timeout(patience);
        self.lost() + self.queued()
    }
}
