//! Instruments that record for Prometheus and for OTLP at once.
//!
//! Each of the two has a provider of its own. Within one provider, the SDK gives what one reader's
//! collection observed to the other reader too, which would show it after it has gone stale.

use std::sync::{Arc, Mutex, PoisonError};

use opentelemetry::KeyValue;
use opentelemetry::metrics::{self, AsyncInstrument, Meter, MeterProvider};
use opentelemetry_sdk::metrics::SdkMeterProvider;

use crate::clock;
use crate::export::resource;
use crate::model::{Nanos, SECOND};

/// A figure that has not been confirmed for this long has no series.
pub const STALE: Nanos = 5 * SECOND;

/// Its name, its unit and its help.
#[derive(Clone, Copy)]
pub struct Metric(pub &'static str, pub &'static str, pub &'static str);

#[derive(Clone, Copy)]
pub enum Kind {
    Gauge,
    UpDown,
    Counter,
}

pub type Observer<'a> = &'a dyn AsyncInstrument<f64>;

pub struct Meters(Vec<Meter>);

impl Meters {
    pub fn new<'a>(providers: impl Iterator<Item = &'a SdkMeterProvider>) -> Self {
        Self(providers.map(|provider| provider.meter_with_scope(resource::scope())).collect())
    }

    pub fn counter(&self, Metric(name, unit, help): Metric) -> Counter {
        let build = |meter: &Meter| meter.f64_counter(name).with_unit(unit).with_description(help).build();
        Counter(self.0.iter().map(build).collect())
    }

    pub fn histogram(&self, Metric(name, unit, help): Metric, bounds: &[f64]) -> Histogram {
        let build = |meter: &Meter| {
            let builder = meter.f64_histogram(name).with_unit(unit).with_description(help);
            builder.with_boundaries(bounds.to_vec()).build()
        };
        Histogram(self.0.iter().map(build).collect())
    }

    /// Each collection calls `read` with what is on the board, unless that is stale.
    pub fn observe<T: Send + Sync + 'static>(
        &self,
        kind: Kind,
        Metric(name, unit, help): Metric,
        board: &Board<T>,
        read: impl Fn(&T, Observer<'_>) + Copy + Send + Sync + 'static,
    ) {
        for meter in &self.0 {
            let board = Board(board.0.clone());
            let callback = move |observer: Observer<'_>| {
                if let Some(posted) = board.fresh() {
                    read(&posted, observer);
                }
            };
            macro_rules! build {
                ($builder:expr) => {{
                    $builder.with_unit(unit).with_description(help).with_callback(callback).build();
                }};
            }
            match kind {
                Kind::Gauge => build!(meter.f64_observable_gauge(name)),
                Kind::UpDown => build!(meter.f64_observable_up_down_counter(name)),
                Kind::Counter => build!(meter.f64_observable_counter(name)),
            }
        }
    }
}

pub struct Counter(Vec<metrics::Counter<f64>>);

impl Counter {
    /// An unknown amount makes no series.
    pub fn add(&self, amount: impl Into<Option<f64>>, labels: &[KeyValue]) {
        if let Some(amount) = amount.into().filter(is_amount) {
            self.0.iter().for_each(|counter| counter.add(amount, labels));
        }
    }
}

pub struct Histogram(Vec<metrics::Histogram<f64>>);

impl Histogram {
    /// An unknown amount makes no series.
    pub fn record(&self, amount: impl Into<Option<f64>>, labels: &[KeyValue]) {
        if let Some(amount) = amount.into().filter(is_amount) {
            self.0.iter().for_each(|histogram| histogram.record(amount, labels));
        }
    }
}

/// One bad figure would spoil a sum for the rest of the run.
fn is_amount(amount: &f64) -> bool {
    amount.is_finite() && *amount >= 0.0
}

type Posting<T> = (Nanos, Arc<T>);

/// Where the pipeline leaves its latest figures. The lock is held only to copy a pointer.
pub struct Board<T>(Arc<Mutex<Option<Posting<T>>>>);

impl<T> Board<T> {
    pub fn empty() -> Self {
        Self(Arc::default())
    }

    pub fn post(&self, figures: T) {
        let posting = Some((clock::now(), Arc::new(figures)));
        *self.0.lock().unwrap_or_else(PoisonError::into_inner) = posting;
    }

    fn fresh(&self) -> Option<Arc<T>> {
        let (at, figures) = self.0.lock().unwrap_or_else(PoisonError::into_inner).clone()?;
        is_fresh(at).then_some(figures)
    }
}

pub fn is_fresh(at: Nanos) -> bool {
    clock::now().saturating_sub(at) < STALE
}
