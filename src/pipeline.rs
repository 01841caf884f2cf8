//! The one place that connects sources, attribution and export. It runs on a thread of its own.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use crate::attribution::Engine;
use crate::bus::{Bus, Inbox};
use crate::clock;
use crate::device::Demand;
use crate::export::metrics::{Health, Metrics};
use crate::export::otlp::Otlp;
use crate::export::{line, recording};
use crate::model::{Event, Fact, Live, Losses, Output, ProbeEvent, printable};
use crate::store;

const TICK: Duration = Duration::from_millis(50);
const LIVE_REFRESH: Duration = Duration::from_millis(250);
const HOUSEKEEPING: Duration = Duration::from_secs(1);
const LOSS_REPORTS: Duration = Duration::from_secs(30);
/// Under 5 s, and more than the three below together: it runs out only if the thread is stuck.
const EXIT_PATIENCE: Duration = Duration::from_millis(4750);
const SETTLE_PATIENCE: Duration = Duration::from_millis(1500);
const FLUSH_PATIENCE: Duration = Duration::from_secs(2);
const STORE_PATIENCE: Duration = Duration::from_secs(1);

pub struct Pipeline {
    pub hook_is_present: Arc<AtomicBool>,
    pub demand: Arc<Demand>,
    pub live: Arc<Mutex<Live>>,
    stop: Arc<AtomicBool>,
    bus: Bus,
    ended: Receiver<()>,
}

impl Pipeline {
    pub fn start(
        inbox: Inbox,
        outlets: Outlets,
        recorder: Option<recording::Writer>,
    ) -> std::io::Result<Self> {
        let [hook_is_present, stop]: [Arc<AtomicBool>; 2] = Default::default();
        let demand = Arc::<Demand>::default();
        let live = Arc::<Mutex<Live>>::default();
        let worker = Worker {
            engine: Engine::default(),
            outlets,
            recorder,
            hook_is_present: hook_is_present.clone(),
            demand: demand.clone(),
            losses: Losses::default(),
            live: live.clone(),
            shown_at: Instant::now(),
        };
        let (stopping, bus, (ends, ended)) = (stop.clone(), inbox.bus(), mpsc::channel());
        std::thread::Builder::new().name("pipeline".into()).spawn(move || {
            worker.run(&inbox, &stopping);
            drop(ends);
        })?;
        Ok(Self { hook_is_present, demand, live, stop, bus, ended })
    }

    /// Emits the jobs that are left and flushes.
    pub fn shut_down(self) {
        self.stop.store(true, Ordering::Relaxed);
        if self.ended.recv_timeout(EXIT_PATIENCE) == Err(RecvTimeoutError::Timeout) {
            let losses = self.live.lock().unwrap_or_else(PoisonError::into_inner).losses;
            tracing::warn!(
                "tracing has stalled, so the last jobs and the end of any recording are lost. Check the disk, and that a pipe given to --record is read"
            );
            report(Losses { events: losses.events + self.bus.unheard(), ..losses });
        }
    }
}

fn report(Losses { events, probe_records, spans, history }: Losses) {
    tracing::warn!(
        "lost so far: {spans} spans in export, {probe_records} records in the probe, {events} events in the sidecar, {history} rows of history"
    );
}

struct Worker {
    engine: Engine,
    outlets: Outlets,
    recorder: Option<recording::Writer>,
    hook_is_present: Arc<AtomicBool>,
    demand: Arc<Demand>,
    losses: Losses,
    live: Arc<Mutex<Live>>,
    shown_at: Instant,
}

impl Worker {
    fn run(mut self, inbox: &Inbox, stop: &AtomicBool) {
        self.handle(clock::anchor());
        let (mut tidied_at, mut reported) = (Instant::now(), (None::<Instant>, self.losses));
        while !stop.load(Ordering::Relaxed) {
            self.tick(inbox);
            if tidied_at.elapsed() < HOUSEKEEPING {
                continue;
            }
            tidied_at = Instant::now();
            self.handle(clock::anchor());
            self.record(recording::Writer::flush);
            self.losses.events += inbox.take_lost() + self.engine.take_lost();
            self.losses.spans = self.outlets.otlp.as_ref().map_or(0, Otlp::lost);
            self.losses.history = self.outlets.history.as_ref().map_or(0, store::Writer::lost);
            if self.losses != reported.1 && reported.0.is_none_or(|at| at.elapsed() > LOSS_REPORTS) {
                report(self.losses);
                reported = (Some(Instant::now()), self.losses);
            }
        }

        let stopped_at = Instant::now();
        self.tick(inbox);
        while self.engine.is_settling() && stopped_at.elapsed() < SETTLE_PATIENCE {
            self.tick(inbox);
        }
        self.engine.finish(&mut |output| self.outlets.deliver(output));
        self.show(inbox);
        let last_metrics = self.outlets.metrics.flush();
        line::background(self.engine.background()).inspect(|line| tracing::info!("{line}"));
        if let Some(Err(error)) = self.recorder.take().map(recording::Writer::finish) {
            tracing::warn!("the recording lacks its end: {error}");
        }
        self.losses.events += inbox.take_lost() + self.engine.take_lost();
        self.losses.history =
            self.outlets.history.take().map_or(0, |history| history.shut_down(STORE_PATIENCE));
        self.losses.spans = self.outlets.otlp.take().map_or(0, |otlp| otlp.shut_down(FLUSH_PATIENCE));
        last_metrics.wait();
        if self.losses != reported.1 {
            report(self.losses);
        }
    }

    fn tick(&mut self, inbox: &Inbox) {
        let due = Instant::now() + TICK;
        while let Some(left) = due.checked_duration_since(Instant::now()) {
            inbox.receive(left, |event| self.handle(event));
        }
        self.handle(Event { at: clock::now(), fact: Fact::Tick });
        self.demand.set(self.engine.has_jobs());
        if self.shown_at.elapsed() >= LIVE_REFRESH {
            self.show(inbox);
        }
    }

    fn show(&mut self, inbox: &Inbox) {
        self.shown_at = Instant::now();
        let live = Live {
            has_hook: self.hook_is_present.load(Ordering::Relaxed),
            losses: self.losses,
            ..self.engine.live()
        };
        let Outlets { otlp, history, metrics } = &mut self.outlets;
        let (events, probe_events) = inbox.queued();
        let queues = [
            ("events", Some(events)),
            ("probe_events", Some(probe_events)),
            ("spans", otlp.as_ref().map(Otlp::queued)),
            ("history", history.as_ref().map(store::Writer::queued)),
        ];
        metrics.publish(Health::new(&live, &queues, otlp.as_ref().and_then(Otlp::works)));
        *self.live.lock().unwrap_or_else(PoisonError::into_inner) = live;
    }

    fn handle(&mut self, event: Event) {
        self.record(|recorder| recorder.write(&event));
        if let Fact::Device(told) = &event.fact {
            self.outlets.metrics.device_event(event.at, told);
        }
        if let Fact::Probe { event, .. } = &event.fact {
            match **event {
                ProbeEvent::Queued { .. } | ProbeEvent::Began { .. } => {
                    self.hook_is_present.store(true, Ordering::Relaxed)
                }
                ProbeEvent::Disconnected => self.hook_is_present.store(false, Ordering::Relaxed),
                ProbeEvent::Lost { count } => {
                    self.losses.probe_records = self.losses.probe_records.saturating_add(count)
                }
                _ => {}
            }
        }
        let Self { engine, outlets, .. } = self;
        if catch_unwind(AssertUnwindSafe(|| engine.handle(event, &mut |output| outlets.deliver(output))))
            .is_err()
        {
            tracing::error!(
                "attribution failed, and the jobs in flight are lost. Please report this with a --record file"
            );
            engine.abandon_jobs();
        }
    }

    fn record(&mut self, write: impl FnOnce(&mut recording::Writer) -> std::io::Result<()>) {
        if let Some(Err(error)) = self.recorder.as_mut().map(write) {
            tracing::warn!("recording has stopped: {error}. What it holds so far can be replayed");
            self.recorder = None;
        }
    }
}

/// Where what attribution gives out goes.
pub struct Outlets {
    pub otlp: Option<Otlp>,
    pub history: Option<store::Writer>,
    pub metrics: Metrics,
}

impl Outlets {
    fn deliver(&mut self, output: Output) {
        self.metrics.count(&output);
        match &output {
            Output::Job(job) => {
                if self.otlp.as_mut().is_none_or(|otlp| otlp.send(&job.record)) {
                    tracing::info!("{}", line::text(&job.record));
                }
            }
            Output::Device(_) => {}
            Output::Incident(incident) => {
                incident.news.iter().for_each(|line| tracing::info!("{line}"));
                if let Some(otlp) = self.otlp.as_mut().filter(|_| incident.is_due_for_export) {
                    otlp.send(&incident.record);
                }
            }
            Output::Warning(text) => tracing::warn!("{}", printable(text)),
        }
        self.history.as_ref().inspect(|history| history.send(output));
    }
}
