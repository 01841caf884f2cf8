//! Adds up a request's launches, which finish at any time and on another thread.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::time::Duration;

use opentelemetry::Context;
use tracing::Span;
use tracing_opentelemetry::OpenTelemetrySpanExt;

/// Further launches are timed and counted, but get no span.
const MAX_LAUNCH_SPANS: u64 = 64;

/// The response and each unfinished launch hold it. The last to let go writes the totals,
/// and only then can the request's span close.
pub(super) struct Account {
    pub span: Span,
    launched: AtomicU64,
    timed: AtomicU64,
    nanos: AtomicU64,
}

/// Every span below the request's inherits this in its context. It is weak because the account
/// holds the span.
struct Handle(Weak<Account>);

impl Account {
    pub fn open(span: Span, caller: &Context) -> Arc<Self> {
        let account = Arc::new(Self { span, launched: 0.into(), timed: 0.into(), nanos: 0.into() });
        // This fails only where no OpenTelemetry layer records the span.
        let _ = account.span.set_parent(caller.with_value(Handle(Arc::downgrade(&account))));
        account
    }

    pub fn of(span: &Span) -> Option<Arc<Self>> {
        span.context().get::<Handle>()?.0.upgrade()
    }

    /// Returns whether the launch may have a span.
    pub fn count_launch(&self) -> bool {
        self.launched.fetch_add(1, Relaxed) < MAX_LAUNCH_SPANS
    }

    pub fn add(&self, elapsed: Duration) {
        self.timed.fetch_add(1, Relaxed);
        self.nanos.fetch_add(elapsed.as_nanos() as u64, Relaxed);
    }
}

pub(super) fn set_time(span: &Span, elapsed: Duration) {
    span.set_attribute("gpu.time_ms", elapsed.as_secs_f64() * 1000.0);
    span.set_attribute("gpu.time.method", "events");
}

impl Drop for Account {
    fn drop(&mut self) {
        let (launched, timed) = (*self.launched.get_mut(), *self.timed.get_mut());
        if timed > 0 {
            set_time(&self.span, Duration::from_nanos(*self.nanos.get_mut()));
            self.span.set_attribute("gpu.kernel.count", timed as i64);
        }
        if timed < launched {
            self.span.set_attribute("gpuspan.incomplete", true);
        }
    }
}
