//! How the sidecar itself fares.

use opentelemetry::KeyValue;

use super::instruments::{Board, Kind, Meters, Metric, Observer};
use crate::model::{Live, Losses, Tracing};

type Named = (&'static str, Option<u64>);

pub struct Health {
    active_jobs: u64,
    queues: Vec<Named>,
    losses: Losses,
    probes: [Named; 3],
    overhead: Option<f64>,
    has_hook: bool,
    has_readings: bool,
    traces_arrive: Option<bool>,
    pub(super) metrics_arrive: Option<bool>,
}

impl Health {
    /// A queue that is not in use has no length.
    pub fn new(live: &Live, queues: &[Named], traces_arrive: Option<bool>) -> Self {
        let probes = |state| Some(live.probes.iter().filter(|probe| probe.tracing == state).count() as u64);
        Self {
            active_jobs: live.active_jobs,
            queues: queues.to_vec(),
            losses: live.losses,
            probes: [("on", Tracing::On), ("off", Tracing::Off), ("paused", Tracing::Paused)]
                .map(|(name, state)| (name, probes(state))),
            overhead: live.overhead(),
            has_hook: live.has_hook,
            has_readings: live.has_readings,
            traces_arrive,
            metrics_arrive: None,
        }
    }
}

fn each(observer: Observer<'_>, key: &'static str, figures: &[Named]) {
    for (name, figure) in figures {
        figure.inspect(|figure| observer.observe(*figure as f64, &[KeyValue::new(key, *name)]));
    }
}

pub fn observe(meters: &Meters) -> Board<Health> {
    let board = Board::<Health>::empty();
    let active = Metric("http.server.active_requests", "{request}", "Jobs that are queued or running");
    meters.observe(Kind::UpDown, active, &board, |health, observer| {
        observer.observe(health.active_jobs as f64, &[]);
    });
    let queued = Metric("gpuspan.queue.size", "{item}", "What waits in gpuspan's own queues");
    meters.observe(Kind::UpDown, queued, &board, |health, observer| {
        each(observer, "gpuspan.kind", &health.queues);
    });
    let lost = Metric("gpuspan.losses", "{item}", "What gpuspan dropped or could not deliver");
    meters.observe(Kind::Counter, lost, &board, |health, observer| {
        let Losses { events, probe_records, spans, history, webhook } = health.losses;
        let all = [
            ("events", events),
            ("probe_records", probe_records),
            ("spans", spans),
            ("history", history),
            ("webhook", webhook),
        ];
        each(observer, "gpuspan.kind", &all.map(|(name, count)| (name, Some(count))));
    });
    let probes =
        Metric("gpuspan.probes", "{process}", "Connected processes, by whether kernels are recorded");
    meters.observe(Kind::UpDown, probes, &board, |health, observer| {
        each(observer, "gpuspan.state", &health.probes);
    });
    let overhead = Metric("gpuspan.probe.overhead", "1", "An estimate of how much watching slows the jobs");
    meters.observe(Kind::Gauge, overhead, &board, |health, observer| {
        health.overhead.inspect(|share| observer.observe(*share, &[]));
    });
    let works = Metric("gpuspan.working", "{part}", "1 if this part of gpuspan works, or else 0");
    meters.observe(Kind::Gauge, works, &board, |health, observer| {
        let parts = [
            ("hook", Some(health.has_hook)),
            ("readings", Some(health.has_readings)),
            ("trace_export", health.traces_arrive),
            ("metric_export", health.metrics_arrive),
        ];
        each(observer, "gpuspan.part", &parts.map(|(name, works)| (name, works.map(u64::from))));
    });
    board
}
