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
#[cfg(test)]
mod tests;
mod timeline;
mod uploads;
mod usage;
mod utilization;

use std::collections::HashMap;

use self::devices::Devices;
use self::jobs::Jobs;
use self::lifecycle::{Ending, View};
use self::probes::Probes;
use self::routes::Routes;
use self::timeline::{Item, Kind, Timeline};
use crate::model::{
    Activity, Digest, Event, Fact, Function, MILLISECOND, Nanos, Outcome, ProbeEvent, Record, SECOND, SpanId,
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
            Fact::Closed(response) => self.jobs.closed(at, response),
            Fact::Queue(event) => self.jobs.queue_event(at, event),
            Fact::Functions { app, names } => {
                if self.functions.len() + names.len() > MAX_FUNCTION_NAMES {
                    self.functions.clear();
                }
                self.functions.extend(names.into_iter().map(|(index, name)| ((app, index), name)));
            }
            Fact::Device(event) => self.devices.handle(at, *event),
            Fact::Probe { probe, event } => self.probe_event(at, probe, *event),
            Fact::AppExited => self.app_exited_at = Some(at),
        }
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
            ProbeEvent::Connected { .. } => self.probes.connect(probe, at),
            ProbeEvent::Disconnected => {
                self.probes.disconnect(probe, at);
                self.jobs.probe_left(at, probe);
            }
            ProbeEvent::Tracing(tracing) => self.probes.set_tracing(probe, at, tracing),
            ProbeEvent::Watermark { until } => self.probes.set_watermark(probe, at, until),
            ProbeEvent::Lost { .. } => self.probes.lost_records(probe, at),
            ProbeEvent::KernelName { id, name } => self.probes.name_kernel(probe, id, name),
            ProbeEvent::Activity(activity) => self.add_activity(probe, &activity),
            ProbeEvent::Timed { tag, elapsed } => {
                if let Some(work) = self.jobs.works.get_mut(&tag) {
                    work.events_ns = Some(work.events_ns.unwrap_or(0).saturating_add(elapsed));
                }
            }
            ProbeEvent::Queued { member, name, ticket, refused } => {
                self.jobs.queued(at, member, name, ticket, refused)
            }
            ProbeEvent::Began { tag, name, kind, members } => {
                self.jobs.began(at, probe, tag, &name, kind, members)
            }
            ProbeEvent::Phase { tag, phase, window } => self.jobs.phase(tag, phase, window),
            ProbeEvent::Ended { tag, outcome, error_type } => self.jobs.ended(at, tag, outcome, error_type),
        }
    }

    fn add_activity(&mut self, probe: u32, activity: &Activity) {
        let device = self.probes.device_id(&activity.device);
        let kernels =
            activity.kernels.iter().map(|op| (op, Kind::Kernel(self.probes.name_id(probe, op.detail))));
        let copies = activity.copies.iter().map(|op| (op, Kind::Copy { bytes: op.detail }));
        for (op, kind) in kernels.chain(copies) {
            if !self.timeline.add(Item { tag: op.tag, device, kind, launched: op.launched, ran: op.ran }) {
                for member in self.jobs.works.get(&op.tag).into_iter().flat_map(|work| &work.members) {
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
        !view.is_working()
            && settled >= work_ends.fold(ending.at, Nanos::max)
            && !view.job.works.iter().any(|tag| self.timeline.is_in_flight(*tag))
            && (!lacks_name || now > ending.at + NAME_DEADLINE)
    }

    fn emit(&mut self, mut ids: Vec<SpanId>, emit: &mut impl FnMut(Record)) {
        ids.sort_by_key(|id| self.jobs.open.get(id).map(|job| job.opened_at));
        for id in ids {
            let Some(job) = self.jobs.open.get(&id) else { continue };
            let view = self.jobs.view(job);
            let ending = match (view.ending(), self.app_exited_at) {
                // The app took with it the jobs that were still waiting for it.
                (None, Some(at)) => Ending::crash(at),
                (Some(ending), Some(at)) if ending.outcome.is_none() || ending.final_at > at + 3 * SECOND => {
                    Ending::crash(at)
                }
                (Some(ending), Some(at))
                    if ending.error_type.as_deref() == Some("upstream_reset") && ending.at + SECOND > at =>
                {
                    Ending { outcome: Some(Outcome::Crashed), error_type: None, ..ending }
                }
                (Some(ending), _) => ending,
                (None, None) => Ending::unknown(self.now),
            };
            let sources = report::Sources {
                timeline: &self.timeline,
                probes: &self.probes,
                devices: &self.devices,
                functions: &self.functions,
            };
            if let Some(span) = report::span(&view, &ending, &sources, &mut self.routes) {
                emit(Record { context: job.context.clone(), span, unix_offset: self.unix_offset });
            }
            self.jobs.remove(id).into_iter().for_each(|tag| self.timeline.forget(tag));
        }
    }
}
