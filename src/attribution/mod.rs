//! Events in, finished jobs and incidents out. No clock and no I/O, so a recording replays exactly.
//!
//! A job is emitted once: when it has ended and every live source has reported past its end,
//! or, marked incomplete, when a limit is reached.

mod charge;
mod devices;
mod evidence;
mod incidents;
mod job;
mod jobs;
mod lifecycle;
mod logbook;
mod memory;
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

use self::devices::Devices;
use self::evidence::OpenJobs;
pub use self::incidents::explain_message;
use self::incidents::{Incidents, NEARBY};
use self::job::{Job, JobRef, WorkEnd};
use self::jobs::Jobs;
use self::lifecycle::{Ending, View};
use self::logbook::Logbook;
use self::memory::Accounts;
use self::probes::Probes;
use self::report::FunctionNames;
use self::routes::Routes;
use self::slots::Slots;
use self::timeline::{Item, Kind, Timeline};
use crate::model::{
    Activity, DeviceEvent, End, Event, Expect, Fact, FailureKind, FinishedJob, Function, Live, MILLISECOND,
    Nanos, Output, ProbeEvent, Record, SECOND, Source, SpanId, Window, attr, work_of,
};

/// Beyond this many open jobs and exchanges, the oldest are emitted as they are.
const MAX_OPEN_JOBS: usize = 50_000;
const MAX_LIVE_JOBS: usize = 256;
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
    functions: FunctionNames,
    unix_offset: i64,
    accounts: Accounts,
    logbook: Logbook,
    label: Option<String>,
    incidents: Incidents,
    /// Whether the app has answered since it last started.
    has_served: bool,
    /// Untagged GPU time while no job ran.
    background_ns: f64,
    now: Nanos,
}

impl Engine {
    pub fn handle(&mut self, Event { at, fact }: Event, emit: &mut impl FnMut(Output)) {
        self.now = self.now.max(at);
        match fact {
            Fact::Clock { unix_ns } => self.unix_offset = (unix_ns as i64).wrapping_sub(at as i64),
            Fact::Tick => self.tick(at, emit),
            Fact::Opened(request) => self.jobs.opened(at, request),
            Fact::Traffic(id) => drop(self.jobs.open.entry(id).and_modify(|job| job.saw_traffic(at))),
            Fact::Price(price) => self.price_per_hour = Some(price),
            Fact::Label(label) => self.label = Some(label),
            Fact::Closed(response) => {
                self.has_served |= response.end != End::Unreachable;
                self.jobs.closed(at, response);
            }
            Fact::Queue(event) => self.jobs.queue_event(at, event),
            Fact::Functions { app, names } => {
                if self.functions.len() + names.len() > MAX_FUNCTION_NAMES {
                    self.functions.clear();
                }
                self.functions.extend(names.into_iter().map(|(index, name)| ((app, index), name)));
            }
            Fact::Device(event) => {
                self.accounts.device_event(at, &event);
                let is_app = |index, pid| {
                    self.probes.is_ours(pid).then_some(true).or(self.accounts.is_app(index, pid))
                };
                let news = self.logbook.note(at.saturating_add_signed(self.unix_offset), &event, is_app);
                news.into_iter().for_each(|news| emit(Output::Device(news)));
                if let DeviceEvent::Xid { code, .. } = *event {
                    self.xid(at, code);
                }
                self.devices.handle(at, *event, |pid| self.probes.is_ours(pid));
            }
            Fact::Probe { probe, event } => self.probe_event(at, probe, *event),
            Fact::AppExited => self.app_ended(at, None),
            Fact::AppEnded(exit) => self.app_ended(at, Some(exit)),
            Fact::Printed { source, failure } => self.hear_of(at, source, *failure, None),
            Fact::OomKill { in_cgroup } => self.incidents.oom_kill(at, in_cgroup),
        }
    }

    /// Whether anything is open that a device's figures could be charged to.
    pub fn has_jobs(&self) -> bool {
        self.jobs.open.values().any(|job| match job.request.as_ref().map(|request| request.expect) {
            Some(Expect::Plumbing) => false,
            // A tab that is left open keeps its WebSocket for days.
            Some(Expect::Socket) => job.closed.is_some() || self.now < job.traffic.end,
            _ => true,
        })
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
    pub fn finish(&mut self, emit: &mut impl FnMut(Output)) {
        self.charge_until(self.now);
        self.review_jobs(self.now, true);
        let ids: Vec<_> = self.jobs.open.keys().copied().collect();
        self.emit(ids, emit);
        self.incidents.take_news(self.now, true, self.unix_offset, |incident| {
            emit(Output::Incident(Box::new(incident)))
        });
    }

    /// Evidence of failures that there was no room for.
    pub fn take_lost(&mut self) -> u64 {
        std::mem::take(&mut self.incidents.lost)
    }

    /// Starts afresh after a fault, keeping what is known of the devices and the probes.
    pub fn abandon_jobs(&mut self) {
        (self.jobs, self.timeline, self.incidents) = Default::default();
    }

    /// All but the losses and whether there is a hook.
    pub fn live(&self) -> Live {
        let mut views: Vec<_> =
            self.jobs.open.values().map(|job| self.jobs.view(job)).filter(View::is_job).collect();
        views.sort_by_cached_key(|view| view.job.place());
        let sources = self.sources();
        let shown = views
            .iter()
            .take(MAX_LIVE_JOBS)
            .map(|view| report::lanes::live(view, self.now, self.unix_offset, &sources));
        Live {
            now_unix_ns: self.now.saturating_add_signed(self.unix_offset),
            jobs: shown.collect(),
            open_jobs: views.len() as u64,
            active_jobs: views.iter().filter(|view| view.ended_at(self.now).is_none()).count() as u64,
            probes: self.probes.live(),
            has_readings: self.devices.has_readings(self.now),
            ..Live::default()
        }
    }

    fn sources(&self) -> report::Sources<'_> {
        report::Sources {
            jobs: &self.jobs,
            slots: &self.slots,
            timeline: &self.timeline,
            probes: &self.probes,
            devices: &self.devices,
            functions: &self.functions,
            price_per_hour: self.price_per_hour,
        }
    }

    fn probe_event(&mut self, at: Nanos, probe: u32, event: ProbeEvent) {
        match event {
            ProbeEvent::Connected { pid } => self.probes.connect(probe, pid, at),
            ProbeEvent::Disconnected => {
                self.probes.disconnect(probe, at);
                self.jobs.probe_left(at, probe);
                self.accounts.probe_left(at, probe);
            }
            ProbeEvent::Tracing(tracing) => self.probes.set_tracing(probe, at, tracing),
            ProbeEvent::Watermark { until } => {
                self.probes.set_watermark(probe, at, until);
                Accounts::round_ended(probe, &mut self.jobs.works);
            }
            ProbeEvent::Lost { .. } => self.probes.lost_records(probe, at),
            ProbeEvent::KernelName { id, name } => self.probes.name_kernel(probe, id, name),
            ProbeEvent::Activity(activity) => self.add_activity(probe, &activity),
            ProbeEvent::Timed { tag, elapsed } => self.jobs.timed(tag, elapsed),
            ProbeEvent::Queued { member, name, ticket, refused } => {
                self.jobs.queued(at, member, name, ticket, refused)
            }
            ProbeEvent::Began { tag, name, kind, members } => {
                self.jobs.began(at, probe, tag, &name, kind, members);
                self.jobs.works.entry(tag).and_modify(|work| self.accounts.began(work));
            }
            ProbeEvent::Input { tag, size } => self.jobs.input(tag, size),
            ProbeEvent::Memory(memory) => {
                self.accounts.report(at, probe, self.probes.pid(probe), &memory, &mut self.jobs.works)
            }
            ProbeEvent::Shortage(shortage) => self.shortage(at, probe, &shortage),
            ProbeEvent::Recovered { tag } => self.recovered(tag),
            ProbeEvent::Raised { tag, failure } => {
                if failure.kind == FailureKind::DeviceFault {
                    self.probes.set_faulted(probe, at);
                }
                self.hear_of(at, Source::Exception, failure, Some(tag));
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
            let (launched, is_sampled) = (op.launched, activity.is_sampled);
            if !self.timeline.add(Item { tag: op.tag, device, kind, launched, ran: op.ran, is_sampled }) {
                for member in self.jobs.works.get(&work_of(op.tag)).into_iter().flat_map(|work| &work.members)
                {
                    self.jobs.open.entry(member.span).and_modify(|job| job.gpu.coverage.lossy = true);
                }
            }
        }
    }

    fn tick(&mut self, now: Nanos, emit: &mut impl FnMut(Output)) {
        let reported = if self.timeline.is_full() { now } else { self.probes.watermark(now) };
        self.charge_until(reported.saturating_sub(REORDERING));
        let settled = self.timeline.swept_until().min(self.devices.settled_until(now));
        let ended = self.review_jobs(now, false).into_iter();
        // Most have ended too lately to be worth a closer look.
        let ripe = ended.filter(|(_, at)| *at <= settled || now > at + WORK_DEADLINE).map(|(id, _)| id);
        let mut due: Vec<_> =
            ripe.filter(|id| self.is_ready(&self.jobs.view(&self.jobs.open[id]), settled, now)).collect();
        if self.jobs.open.len() - due.len() > MAX_OPEN_JOBS {
            // Joins that nobody listens for go before a long job that still runs.
            let rank = |job: &Job| (self.jobs.view(job).ending().is_none(), job.place());
            let mut by_age: Vec<_> = self.jobs.open.values().map(|job| rank(job)).collect();
            by_age.sort_unstable();
            due.extend(by_age.iter().take(by_age.len() - MAX_OPEN_JOBS).map(|(_, (_, id))| id));
        }
        self.emit(due, emit);
        self.incidents
            .take_news(now, false, self.unix_offset, |incident| emit(Output::Incident(Box::new(incident))));
    }

    /// Lets the incidents learn from the jobs that have failed. Returns all that have ended, and when.
    fn review_jobs(&mut self, now: Nanos, is_last: bool) -> Vec<(SpanId, Nanos)> {
        let (mut ended, mut failed) = (Vec::new(), Vec::new());
        for (id, job) in &self.jobs.open {
            let view = self.jobs.view(job);
            let Some(ending) = view.ending() else { continue };
            ended.push((*id, ending.at));
            failed.extend(view.has_failed_in_app(&ending).then_some((*id, ending)));
        }
        failed.sort_by_key(|(id, _)| *id);
        failed.iter().for_each(|(id, ending)| self.examine_failure(*id, ending));
        self.incidents.advance(now, is_last, &OpenJobs { jobs: &self.jobs, functions: &self.functions });
        for (id, ending) in failed {
            if (is_last || ending.at + NEARBY <= now) && !self.incidents.is_pending(id) {
                self.suspect_full_card(id, &ending);
            }
        }
        ended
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
        // The app's output may yet say why it failed.
        let awaits_reason = view.has_failed_in_app(&ending) && now < ending.at + NEARBY;
        !view.is_working()
            && !awaits_reason
            && !self.incidents.is_pending(view.job.context.span)
            && settled >= work_ends.chain(kernel_ends).fold(ending.at, Nanos::max)
            && !view.job.works.iter().any(|tag| self.timeline.is_in_flight(*tag))
            && (!lacks_name || now > ending.at + NAME_DEADLINE)
    }

    fn emit(&mut self, mut ids: Vec<SpanId>, emit: &mut impl FnMut(Output)) {
        ids.sort_by_cached_key(|id| self.jobs.open.get(id).map(|job| job.place()));
        let mut routes = std::mem::take(&mut self.routes);
        for id in ids {
            if let Some((mut finished, ending)) = self.describe(id, &mut routes) {
                self.remember(&mut finished.record, &ending, emit);
                emit(Output::Job(finished));
            }
            self.jobs.remove(id).into_iter().for_each(|tag| self.timeline.forget(tag));
        }
        self.routes = routes;
    }

    /// `None` for an exchange that gets no span.
    fn describe(&self, id: SpanId, routes: &mut Routes) -> Option<(Box<FinishedJob>, Ending)> {
        let job = self.jobs.open.get(&id)?;
        let (view, sources) = (self.jobs.view(job), self.sources());
        // Every open stream breaks when the app exits, and that is no news.
        if job.app_exited_at.is_some() && !view.is_job() {
            return None;
        }
        let ending = view.ending().unwrap_or(Ending::unknown(self.now));
        let mut span = report::span(&view, &ending, &sources, routes)?;
        span.attributes.set_known(attr::LABEL, self.label.as_deref());
        let finished = FinishedJob {
            user: report::lanes::user(job),
            lanes: report::lanes::lanes(&view, span.window, &sources),
            kernels: report::lanes::kernel_log(job, span.window.start, &sources),
            record: Record {
                context: job.context.clone(),
                span,
                unix_offset: self.incidents.unix_offset_for(id).unwrap_or(self.unix_offset),
                is_vital: self.incidents.blames(id),
            },
        };
        Some((Box::new(finished), ending))
    }

    /// Keeps what later jobs and incidents need to know of one that is leaving, and adds to its
    /// span what those say of it.
    fn remember(&mut self, record: &mut Record, ending: &Ending, emit: &mut impl FnMut(Output)) {
        let Record { context, span, is_vital, .. } = record;
        let view = self.jobs.view(&self.jobs.open[&context.span]);
        self.incidents.job_ran(view.running(), ending.at);
        if let (Some(slot), Some(running)) = (view.job.slot(), view.running()) {
            let holder = JobRef { trace: context.trace, span: context.span, name: span.name.clone() };
            self.slots.remember(slot, holder, Window::new(running.start, running.end.min(span.window.end)));
        }
        if !self.incidents.involves(context.span)
            && view.all.iter().all(|work| work.memory.is_pooled.is_none())
        {
            return;
        }
        let status = OpenJobs { jobs: &self.jobs, functions: &self.functions }.status_of(&view, Some(ending));
        if let Some(involvement) = self.incidents.job_left(&status) {
            involvement.label(&status, span);
            *is_vital = true;
        }
        if let Some(leak) = self.accounts.job_left(&status.party, &view.all, span.failed) {
            emit(Output::Warning(report::memory::add_leak(leak, &status.party, span)));
            *is_vital = true;
        }
    }
}
