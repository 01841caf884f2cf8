//! Events in, finished jobs out. No clock and no I/O, so a recording replays exactly.
//!
//! A job is emitted once: when it has ended and every live source has reported past its end,
//! or, marked incomplete, when a limit is reached.

mod charge;
mod devices;
mod job;
mod jobs;
mod lifecycle;
mod probes;
mod report;
mod routes;
mod share;
mod slots;
#[cfg(test)]
mod tests;
mod timeline;
mod uploads;
mod usage;

use std::collections::HashMap;

use self::devices::Devices;
use self::job::{JobRef, WorkEnd};
use self::jobs::Jobs;
use self::lifecycle::{Ending, View};
use self::probes::Probes;
use self::routes::Routes;
use self::slots::Slots;
use self::timeline::{Item, Kind, Timeline};
use crate::model::{
    Activity, Digest, Event, Expect, Fact, Function, MILLISECOND, Nanos, Outcome, ProbeEvent, Record, SECOND,
    SpanId, Window, work_of,
};

/// Beyond this many open jobs and exchanges, the oldest are emitted as they are.
const MAX_OPEN_JOBS: usize = 50_000;
const MAX_FUNCTION_NAMES: usize = 50_000;
/// Events from different threads are not quite in time order, and a launch begins a little
/// before its record takes a place in a buffer.
const REORDERING: Nanos = 100 * MILLISECOND;
/// How long a job waits for the app's config to name its function.
const NAME_DEADLINE: Nanos = 3 * SECOND;
/// How long a job waits for work that goes on after its client has had an answer.
const WORK_DEADLINE: Nanos = 3600 * SECOND;

#[derive(Default)]
pub struct Engine {
    jobs: Jobs,
    probes: Probes,
    timeline: Timeline,
    devices: Devices,
    routes: Routes,
    slots: Slots,
    price_per_hour: Option<f64>,
    functions: HashMap<(Digest, u32), Option<String>>,
    unix_offset: i64,
    app_exited_at: Option<Nanos>,
    /// Untagged GPU time while no job ran.
    background_ns: f64,
    now: Nanos,
}

impl Engine {
    pub fn handle(&mut self, Event { at, fact }: Event, emit: &mut impl FnMut(Record)) {
        self.now = self.now.max(at);
        match fact {
            Fact::Clock { unix_ns } => self.unix_offset = (unix_ns as i64).wrapping_sub(at as i64),
            Fact::Tick => self.tick(at, emit),
            Fact::Opened(request) => self.jobs.opened(at, request),
            Fact::Traffic(id) => drop(self.jobs.open.entry(id).and_modify(|job| job.saw_traffic(at))),
            Fact::Price(price) => self.price_per_hour = Some(price),
            Fact::Closed(response) => self.jobs.closed(at, response),
            Fact::Queue(event) => self.jobs.queue_event(at, event),
            Fact::Functions { app, names } => {
                if self.functions.len() + names.len() > MAX_FUNCTION_NAMES {
                    self.functions.clear();
                }
                self.functions.extend(names.into_iter().map(|(index, name)| ((app, index), name)));
            }
            Fact::Device(event) => self.devices.handle(at, *event, |pid| self.probes.is_ours(pid)),
            Fact::Probe { probe, event } => self.probe_event(at, probe, *event),
            Fact::AppExited | Fact::AppEnded(_) => self.app_exited_at = Some(at),
            Fact::Printed { .. } | Fact::OomKill { .. } => {}
        }
    }

    /// Whether anything is open that a device's figures could be charged to.
    pub fn has_jobs(&self) -> bool {
        self.jobs
            .open
            .values()
            .any(|job| job.request.as_ref().is_none_or(|request| request.expect != Expect::Plumbing))
    }

    /// What no job was charged: untagged kernel time in nanoseconds, and joules if there is a counter.
    pub fn background(&self) -> (f64, Option<f64>) {
        (self.background_ns, self.devices.background_joules())
    }

    /// Whether some job has ended and only waits for its figures.
    pub fn is_settling(&self) -> bool {
        self.jobs
            .open
            .values()
            .any(|job| self.jobs.view(job).ending().is_some_and(|end| end.final_at < self.now + 3 * SECOND))
    }

    /// Emits every job that is left, with what is known of it.
    pub fn finish(&mut self, emit: &mut impl FnMut(Record)) {
        self.charge_until(self.now);
        let ids: Vec<_> = self.jobs.open.keys().copied().collect();
        self.emit(ids, emit);
    }

    /// Starts afresh after a fault, keeping what is known of the devices and the probes.
    pub fn abandon_jobs(&mut self) {
        (self.jobs, self.timeline) = Default::default();
    }

    fn probe_event(&mut self, at: Nanos, probe: u32, event: ProbeEvent) {
        match event {
            ProbeEvent::Connected { pid } => self.probes.connect(probe, pid, at),
            ProbeEvent::Disconnected => {
                self.probes.disconnect(probe, at);
                self.jobs.probe_left(at, probe);
            }
            ProbeEvent::Tracing(tracing) => self.probes.set_tracing(probe, at, tracing),
            ProbeEvent::Watermark { until } => self.probes.set_watermark(probe, at, until),
            ProbeEvent::Lost { .. } => self.probes.lost_records(probe, at),
            ProbeEvent::KernelName { id, name } => self.probes.name_kernel(probe, id, name),
            ProbeEvent::Activity(activity) => self.add_activity(probe, &activity),
            ProbeEvent::Timed { tag, elapsed } => self.jobs.timed(tag, elapsed),
            ProbeEvent::Queued { member, name, ticket, refused } => {
                self.jobs.queued(at, member, name, ticket, refused)
            }
            ProbeEvent::Began { tag, name, kind, members } => {
                self.jobs.began(at, probe, tag, &name, kind, members)
            }
            ProbeEvent::Phase { tag, phase, window } => self.jobs.phase(tag, phase, window),
            ProbeEvent::Stage { tag, parent, name, window } => self.jobs.stage(tag, parent, name, window),
            ProbeEvent::Ended { tag, outcome, error_type, route, host } => {
                self.jobs.ended(tag, WorkEnd { at, outcome: Some(outcome), error_type, route, host });
            }
        }
    }

    fn add_activity(&mut self, probe: u32, activity: &Activity) {
        let device = self.probes.device_id(&activity.device);
        let kernels =
            activity.kernels.iter().map(|op| (op, Kind::Kernel(self.probes.name_id(probe, op.detail))));
        let copies = activity.copies.iter().map(|op| (op, Kind::Copy { bytes: op.detail }));
        for (op, kind) in kernels.chain(copies) {
            if !self.timeline.add(Item { tag: op.tag, device, kind, launched: op.launched, ran: op.ran }) {
                for member in self.jobs.works.get(&work_of(op.tag)).into_iter().flat_map(|work| &work.members)
                {
                    self.jobs.open.entry(member.span).and_modify(|job| job.gpu.coverage.lossy = true);
                }
            }
        }
    }

    fn tick(&mut self, now: Nanos, emit: &mut impl FnMut(Record)) {
        let reported = if self.timeline.is_full() { now } else { self.probes.watermark(now) };
        self.charge_until(reported.saturating_sub(REORDERING));
        let settled = self.timeline.swept_until().min(self.devices.settled_until(now));
        let open = || self.jobs.open.iter();
        let mut due: Vec<_> = open()
            .filter(|(_, job)| self.is_ready(&self.jobs.view(job), settled, now))
            .map(|(id, _)| *id)
            .collect();
        if self.jobs.open.len() - due.len() > MAX_OPEN_JOBS {
            let mut by_age: Vec<_> = open().map(|(id, job)| (job.opened_at, *id)).collect();
            by_age.sort_unstable();
            due.extend(by_age.iter().take(by_age.len() - MAX_OPEN_JOBS).map(|(_, id)| id));
        }
        self.emit(due, emit);
    }

    fn is_ready(&self, view: &View<'_>, settled: Nanos, now: Nanos) -> bool {
        let Some(ending) = view.ending().filter(|ending| ending.final_at <= now) else { return false };
        if now > ending.at + WORK_DEADLINE {
            return true;
        }
        let lacks_name = view.job.hook.name.is_none()
            && view.job.call().is_some_and(|call| match call.function {
                Function::Indexed { app, index } => !self.functions.contains_key(&(app, index)),
                _ => false,
            });
        let work_ends = view.all.iter().filter_map(|work| work.ended.as_ref()).map(|end| end.at);
        let kernel_ends =
            view.all.iter().filter_map(|work| self.timeline.usage(work.tag)).map(|usage| usage.last_end);
        !view.is_working()
            && settled >= work_ends.chain(kernel_ends).fold(ending.at, Nanos::max)
            && !view.job.works.iter().any(|tag| self.timeline.is_in_flight(*tag))
            && (!lacks_name || now > ending.at + NAME_DEADLINE)
    }

    fn emit(&mut self, mut ids: Vec<SpanId>, emit: &mut impl FnMut(Record)) {
        ids.sort_by_key(|id| self.jobs.open.get(id).map(|job| job.opened_at));
        for id in ids {
            let Some(job) = self.jobs.open.get(&id) else { continue };
            let view = self.jobs.view(job);
            let ending = self.last_word(&view);
            let sources = report::Sources {
                jobs: &self.jobs,
                slots: &self.slots,
                timeline: &self.timeline,
                probes: &self.probes,
                devices: &self.devices,
                functions: &self.functions,
                price_per_hour: self.price_per_hour,
            };
            // Every open stream breaks when the app exits, and that is no news.
            let is_news = self.app_exited_at.is_none() || view.is_job();
            if let Some(span) =
                is_news.then(|| report::span(&view, &ending, &sources, &mut self.routes)).flatten()
            {
                if let (Some(slot), Some(running)) = (job.slot(), view.running()) {
                    let holder = JobRef { trace: job.context.trace, span: id, name: span.name.clone() };
                    self.slots.remember(
                        slot,
                        holder,
                        Window::new(running.start, running.end.min(span.window.end)),
                    );
                }
                emit(Record { context: job.context.clone(), span, unix_offset: self.unix_offset });
            }
            self.jobs.remove(id).into_iter().for_each(|tag| self.timeline.forget(tag));
        }
    }

    /// The ending of a job that is emitted now, ready or not.
    fn last_word(&self, view: &View<'_>) -> Ending {
        let Some(exited_at) = self.app_exited_at else {
            return view.ending().unwrap_or(Ending::unknown(self.now));
        };
        match view.ending() {
            Some(ending)
                if ending.error_type.as_deref() == Some("upstream_reset")
                    && ending.at + SECOND > exited_at =>
            {
                Ending { outcome: Some(Outcome::Crashed), error_type: None, ..ending }
            }
            Some(ending) if ending.outcome.is_some() && ending.final_at <= exited_at + 3 * SECOND => ending,
            // The app took with it the jobs that were still waiting for it.
            _ => Ending::crash(exited_at),
        }
    }
}
