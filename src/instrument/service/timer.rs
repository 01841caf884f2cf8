//! Reports each launch's device time as a span.

use std::io;
use std::sync::{Arc, Weak};
use std::thread::{self, Thread};
use std::time::Duration;

use cudarc::driver::{CudaContext, CudaStream};
use tracing::Span;
use tracing_opentelemetry::OpenTelemetrySpanExt;

use super::account::{Account, set_time};
use crate::gpu_events::EventTimer;

const HARVEST_INTERVAL: Duration = Duration::from_millis(2);

struct Launch {
    span: Span,
    account: Option<Arc<Account>>,
}

/// Times launches on the streams of one context. Events are pooled, and a thread of the timer's
/// own collects them, so a request never waits for one. Clones share that thread.
#[derive(Clone)]
pub struct KernelTimer {
    events: Arc<EventTimer<Launch>>,
    harvester: Arc<Harvester>,
}

/// Wakes the thread when the last timer goes, so that it can finish and end.
struct Harvester(Thread);

impl Drop for Harvester {
    fn drop(&mut self) {
        self.0.unpark();
    }
}

impl KernelTimer {
    /// Fails if the driver does not know the context, or no thread can be started.
    pub fn new(context: &Arc<CudaContext>) -> io::Result<Self> {
        let events = Arc::new(EventTimer::new(context).map_err(io::Error::other)?);
        let mut started = Ok(());
        let harvester = Arc::new_cyclic(|in_use: &Weak<Harvester>| {
            let (events, in_use) = (events.clone(), in_use.clone());
            // It first waits to be woken, by a launch or by the last drop.
            let spawned =
                thread::Builder::new().name("gpuspan-events".into()).spawn(move || harvest(&events, &in_use));
            Harvester(spawned.map(|handle| handle.thread().clone()).unwrap_or_else(|error| {
                started = Err(error);
                thread::current()
            }))
        });
        started.map(|()| Self { events, harvester })
    }

    /// Calls `launch`, and reports what it put on `stream` as a child of the current span. The
    /// child lasts until the kernel has finished, and has its device time as `gpu.time_ms`.
    ///
    /// While `stream` is being captured into a graph, `launch` is called and nothing is timed.
    /// Time the graph's replay instead.
    pub fn time<R>(&self, stream: &CudaStream, name: &str, launch: impl FnOnce() -> R) -> R {
        let label = || {
            let account = Account::of(&Span::current());
            let span = match account.as_ref().is_none_or(|account| account.count_launch()) {
                true => tracing::info_span!(
                    "kernel",
                    otel.name = format!("kernel {name}"),
                    gpu.kernel.name = name
                ),
                false => Span::none(),
            };
            Launch { span, account }
        };
        let launched = self.events.time_with(stream, label, launch);
        self.harvester.0.unpark();
        launched
    }
}

fn harvest(events: &EventTimer<Launch>, in_use: &Weak<Harvester>) {
    thread::park();
    loop {
        let is_last_round = in_use.strong_count() == 0;
        for (Launch { span, account }, elapsed) in events.harvest() {
            match elapsed {
                Some(elapsed) => {
                    set_time(&span, elapsed);
                    account.inspect(|account| account.add(elapsed));
                }
                None => span.set_attribute("gpuspan.incomplete", true),
            }
        }
        match (events.least_pending(|_| 0), is_last_round) {
            (Some(_), _) => thread::sleep(HARVEST_INTERVAL),
            (None, false) => thread::park(),
            (None, true) => return,
        }
    }
}
