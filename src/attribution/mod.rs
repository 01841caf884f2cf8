//! Events in, finished jobs and incidents out. No clock and no I/O, so a recording replays exactly.
//!
//! A job is emitted once: when it has ended and every live source has reported past its end,
//! or, marked incomplete, when a limit is reached.

mod audio;
mod batching;
mod charge;
mod comfyui;
mod devices;
mod division;
mod ending;
mod evidence;
mod gpu_account;
mod gradio;
mod guard_record;
mod guarding;
pub mod imported;
mod incidents;
mod job;
mod jobs;
mod logbook;
mod memory;
mod probes;
mod routes;
mod slots;
mod stage_options;
mod streamlit;
mod summarize;
#[cfg(test)]
mod tests;
mod timeline;
mod uploads;
mod utterance;
mod view;
mod waits;
mod work;

use self::batching::Batching;
use self::devices::Devices;
use self::ending::Ending;
use self::gpu_account::{Item, Kind};
use self::gradio::Called;
use self::guarding::Guarding;
pub use self::incidents::explain_message;
use self::incidents::{Incidents, NEARBY};
use self::job::Job;
use self::jobs::Jobs;
use self::logbook::Logbook;
use self::memory::Accounts;
use self::probes::Probes;
use self::routes::Routes;
use self::slots::Slots;
use self::stage_options::StageOptions;
use self::summarize::Sources;
use self::timeline::Timeline;
use self::view::View;
use self::waits::JobRef;
use self::work::{Work, WorkEnd};
use crate::model::{
    Activity, AskerId, DeviceEvent, End, Event, Expect, Fact, FailureKind, FinishedJob, GuardEvent, Lesson,
    Live, MILLISECOND, Nanos, Output, PROXY, ProbeEvent, SECOND, Source, SpanId, Window, work_of,
};

/// Beyond this many open jobs and exchanges, the oldest are emitted as they are.
const MAX_OPEN_JOBS: usize = 50_000;
const MAX_LIVE_JOBS: usize = 256;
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
    batching: Batching,
    devices: Devices,
    routes: Routes,
    slots: Slots,
    stage_options: StageOptions,
    price_per_hour: Option<f64>,
    unix_offset: i64,
    accounts: Accounts,
    logbook: Logbook,
    label: Option<String>,
    incidents: Incidents,
    guarding: Option<Guarding>,
    /// Whether the app has answered since it last started.
    has_served: bool,
    /// Untagged GPU time while no job ran.
    background_ns: f64,
    now: Nanos,
}

impl Engine {
    pub fn handle(&mut self, Event { at, fact }: Event, emit: &mut impl FnMut(Output)) {
        self.now = self.now.max(at);
        let (is_tick, is_for_guard) =
            (fact == Fact::Tick, self.guarding.is_some() && guarding::may_change_rulings(&fact));
        match fact {
            Fact::Clock { unix_ns } => self.unix_offset = (unix_ns as i64).wrapping_sub(at as i64),
            Fact::Tick => self.tick(at, emit),
            Fact::Opened(request) => self.jobs.opened(at, request),
            Fact::Traffic(id) => drop(self.jobs.open.entry(id).and_modify(|job| job.saw_traffic(at))),
            Fact::Price(price) => self.price_per_hour = Some(price),
            Fact::Label(label) => self.label = Some(label),
            Fact::Setup(setup) => {
                (self.incidents.setup, self.guarding) = (setup, setup.guard_timeout.map(Guarding::new))
            }
            Fact::Lessons(lessons) => {
                self.guarding.iter_mut().for_each(|guarding| guarding.learn(lessons.clone()))
            }
            Fact::Guard(event) => self.guard_event(PROXY, event, emit),
            Fact::Closed(response) => {
                self.has_served |= response.end != End::Unreachable;
                self.jobs.closed(at, response);
            }
            Fact::Audio { file, seconds } => self.jobs.audio.add(file, seconds),
            Fact::Queue(event) => self.jobs.gradio.queue_event(at, event),
            Fact::Functions { app, names } => self.jobs.gradio.name_functions(app, names),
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
                if matches!(*event, DeviceEvent::Holders { .. }) {
                    self.look_for_app();
                }
                self.devices.handle(at, *event, |pid| self.probes.is_ours(pid));
            }
            Fact::Probe { probe, event } => self.probe_event(at, probe, *event, emit),
            Fact::AppExited => self.app_ended(at, None),
            Fact::AppEnded(exit) => self.app_ended(at, Some(exit)),
            Fact::Printed { source, failure } => self.hear_of(at, source, *failure, Vec::new(), false),
            Fact::OomKill { in_cgroup } => self.incidents.oom_kill(at, in_cgroup),
        }
        if let Some(guarding) = self.guarding.as_mut().filter(|_| is_for_guard) {
            guarding.decide(self.now, is_tick, &mut self.jobs, &self.accounts, emit);
        }
    }

    fn guard_event(&mut self, asker: AskerId, event: GuardEvent, emit: &mut impl FnMut(Output)) {
        let answer = match &mut self.guarding {
            Some(guarding) => guarding.hear(self.now, asker, event, &mut self.jobs, &self.accounts),
            None => guarding::unguarded(asker, &event),
        };
        answer.into_iter().for_each(emit);
    }

    /// Whether the guard knows of any that it might hold in the proxy.
    pub fn may_hold_requests(&self) -> bool {
        self.guarding.as_ref().is_some_and(Guarding::knows_plain_requests)
    }

    /// Whether anything is open that a device's figures could be charged to.
    pub fn has_jobs(&self) -> bool {
        self.jobs.open.values().any(|job| match job.request.as_ref().map(|request| request.expect) {
            _ if job.is_machinery => false,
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
        self.stage_options.take_warnings().for_each(|warning| emit(Output::Warning(warning)));
    }

    /// Evidence of failures that there was no room for.
    pub fn take_lost(&mut self) -> u64 {
        std::mem::take(&mut self.incidents.lost)
    }

    /// Starts afresh after a fault, keeping what is known of the devices and the probes.
    pub fn abandon_jobs(&mut self) {
        self.jobs.forget_all();
        let setup = self.incidents.setup;
        (self.timeline, self.batching, self.incidents) = Default::default();
        self.incidents.setup = setup;
        self.guarding = setup.guard_timeout.map(Guarding::new);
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
            .map(|view| summarize::live(view, self.now, self.unix_offset, &sources));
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

    fn sources(&self) -> Sources<'_> {
        Sources {
            jobs: &self.jobs,
            slots: &self.slots,
            timeline: &self.timeline,
            probes: &self.probes,
            devices: &self.devices,
            price_per_hour: self.price_per_hour,
        }
    }

    fn probe_event(&mut self, at: Nanos, probe: u32, event: ProbeEvent, emit: &mut impl FnMut(Output)) {
        match event {
            ProbeEvent::Connected { pid } => self.probes.connect(probe, pid, at),
            ProbeEvent::Disconnected => {
                self.probes.disconnect(probe, at);
                self.jobs.probe_left(at, probe);
                self.accounts.probe_left(at, probe);
                self.guarding
                    .iter_mut()
                    .for_each(|guarding| guarding.asker_left(self.now, probe, &mut self.jobs));
            }
            ProbeEvent::Guard(event) => self.guard_event(probe, event, emit),
            ProbeEvent::Tracing(tracing) => self.probes.set_tracing(probe, at, tracing),
            ProbeEvent::Watermark { until } => {
                self.probes.set_watermark(probe, at, until);
                Accounts::round_ended(probe, &mut self.jobs.works);
                self.incidents.round_ended(until);
            }
            ProbeEvent::Lost { .. } => self.probes.lost_records(probe, at),
            ProbeEvent::KernelName { id, name } => self.probes.name_kernel(probe, id, name),
            ProbeEvent::Activity(activity) => self.add_activity(probe, &activity),
            ProbeEvent::Cost { overhead, error } => self.probes.set_cost(probe, overhead, error),
            ProbeEvent::Timed { tag, elapsed } => self.jobs.timed(tag, elapsed),
            ProbeEvent::Queued { member, name, ticket, refused, purpose } => {
                self.jobs.queued(at, member, Called { name, purpose }, ticket, refused)
            }
            ProbeEvent::Prompted { member } => self.jobs.prompted(probe, &member),
            ProbeEvent::Withdrawn { member } => self.jobs.withdrawn(at, &member),
            ProbeEvent::Began { tag, name, kind, members, purpose } => {
                self.jobs.began(at, probe, tag, &Called { name, purpose }, kind, members);
                self.jobs.works.entry(tag).and_modify(|work| self.accounts.began(work));
            }
            ProbeEvent::Called { tag, name, purpose } => self.jobs.called(tag, &Called { name, purpose }),
            ProbeEvent::Machinery { exchange } => self.jobs.machinery(exchange),
            ProbeEvent::Threw { tag, phase, origin } => self.jobs.threw(tag, phase, origin),
            ProbeEvent::Input { tag, size } => self.jobs.input(tag, size),
            ProbeEvent::Memory(memory) => {
                self.accounts.update(at, probe, self.probes.pid(probe), &memory, &mut self.jobs.works);
                self.reconsider_messages();
            }
            ProbeEvent::Shortage(shortage) => self.shortage(at, probe, &shortage),
            ProbeEvent::Recovered { tag } => self.recovered(tag),
            ProbeEvent::Answered { tag } => self.jobs.answered(at, tag),
            ProbeEvent::Raised { tag, failure, is_quoted } => {
                if failure.kind == FailureKind::DeviceFault && !is_quoted {
                    self.probes.set_faulted(probe, at);
                }
                self.hear_of(at, Source::Exception, failure, self.jobs.members(tag), is_quoted);
            }
            ProbeEvent::Phase { tag, phase, window } => self.jobs.phase(tag, phase, window),
            ProbeEvent::Stage { tag, parent, name, window } => self.jobs.stage(tag, parent, name, window),
            ProbeEvent::StageOption { name, target, has_run } => {
                self.stage_options.note(name, target, has_run)
            }
            ProbeEvent::Step { tag, members, engine, sequences } => {
                let engine = engine.map(|id| ((probe, id), sequences));
                if let Some(work) = self.batching.begin(tag, &members, engine, &mut self.jobs, probe, at) {
                    self.accounts.began(work);
                    self.timeline.begin_step(tag);
                }
            }
            ProbeEvent::Submitted { tag, key } => self.batching.submitted(key, at, tag),
            ProbeEvent::Waited { tag, behind } => self.jobs.waited(tag, &behind),
            ProbeEvent::Stints { tag, stints } => {
                self.jobs.works.entry(tag).and_modify(|work| work.stints = stints);
            }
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
            let (launched, is_forecast) = (op.launched, activity.is_forecast);
            if !self.timeline.add(Item { tag: op.tag, device, kind, launched, ran: op.ran, is_forecast }) {
                for member in self.jobs.works.get(&work_of(op.tag)).into_iter().flat_map(Work::jobs) {
                    self.jobs.open.entry(member).and_modify(|job| job.gpu.coverage.lossy = true);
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
        self.incidents.advance(now, self.probes.watermark(now), is_last, &self.jobs);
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
        let lacks_name = view.adapter.is_some_and(|adapter| adapter.awaits_name());
        let work_ends = view.all.iter().filter_map(|work| work.ended.as_ref()).map(|end| end.at);
        let kernel_ends = view
            .all
            .iter()
            .filter_map(|work| self.timeline.account(work.tag))
            .map(|account| account.last_end);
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
                self.remember(&mut finished, &ending, emit);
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
        let mut finished = summarize::job(&view, &ending, &sources, routes)?;
        finished.summary.label.clone_from(&self.label);
        finished.unix_offset = self.incidents.unix_offset_for(id).unwrap_or(self.unix_offset);
        finished.is_vital = self.incidents.blames(id);
        Some((finished, ending))
    }

    /// Keeps what later jobs and incidents need to know of one that is leaving, and adds to its
    /// summary what those say of it.
    fn remember(&mut self, job: &mut FinishedJob, ending: &Ending, emit: &mut impl FnMut(Output)) {
        let id = job.context.span;
        let view = self.jobs.view(&self.jobs.open[&id]);
        self.incidents.job_ran(view.running(), ending.at);
        if let Some(guarding) = &mut self.guarding {
            guarding.learn(Lesson::of(&view.reference().name, &job.summary));
        }
        if let (Some(slot), Some(running)) = (view.slot(), view.running()) {
            let holder = JobRef { trace: job.context.trace, span: id, name: job.name.clone() };
            self.slots.remember(slot, holder, Window::new(running.start, running.end.min(job.window.end)));
        }
        if !self.incidents.involves(id) && view.all.iter().all(|work| work.memory.is_pooled.is_none()) {
            return;
        }
        let status = self.jobs.status_of(&view, Some(ending));
        if let Some(involvement) = self.incidents.job_left(&status) {
            involvement.add_to(job, &status);
        }
        if let Some(leak) = self.accounts.job_left(&status.party, &view.all, job.has_failed()) {
            emit(Output::Warning(summarize::add_leak(job, leak, &status.party)));
        }
    }
}
