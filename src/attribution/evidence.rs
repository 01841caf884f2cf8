//! Brings each source's word of a failure to the incidents, with the jobs that it concerns.

use super::Engine;
use super::incidents::{Case, Roster, Status};
use super::job::Job;
use super::jobs::Jobs;
use super::lifecycle::{Ending, View};
use super::report::{self, FunctionNames};
use crate::model::{
    Exit, Failure, FailureKind, MILLISECOND, Nanos, Outcome, Party, SECOND, Shortage, Source, SpanId, Tag,
    Window,
};

/// Xids that mean the hardware or the driver failed. The others are some program's own fault,
/// perhaps a neighbour's.
const HARDWARE_XIDS: [u64; 10] = [48, 62, 64, 74, 79, 95, 119, 120, 140, 143];
/// The driver cleaned up after a process that was stopped.
const CLEANUP_XID: u64 = 45;
/// SIGHUP, SIGINT and SIGTERM: somebody stopped the app.
const STOPPED: [u8; 3] = [129, 130, 143];

pub struct OpenJobs<'a> {
    pub jobs: &'a Jobs,
    pub functions: &'a FunctionNames,
}

impl OpenJobs<'_> {
    pub fn status_of(&self, view: &View<'_>, ending: Option<&Ending>) -> Status {
        let raised =
            view.all.iter().any(|work| work.ended.as_ref().is_some_and(|end| end.error_type.is_some()));
        Status {
            party: report::party(view, self.functions),
            opened_at: view.job.opened_at,
            ended: ending.map(|ending| (ending.at, ending.outcome)),
            has_reason: raised || view.job.verdict().is_some_and(|verdict| verdict.has_reason),
        }
    }

    fn members(&self, tag: Tag) -> Vec<SpanId> {
        self.jobs
            .works
            .get(&tag)
            .into_iter()
            .flat_map(|work| &work.members)
            .map(|member| member.span)
            .collect()
    }

    /// Whose a tag is, and once its work has ended, whether that failed.
    fn owner(&self, tag: Tag) -> Option<(Party, Option<bool>)> {
        let work = self.jobs.works.get(&tag)?;
        let job = work.members.iter().find_map(|member| self.jobs.open.get(&member.span))?;
        let has_failed = work.ended.as_ref().map(|end| end.outcome.is_some_and(Outcome::is_failure));
        Some((report::party(&self.jobs.view(job), self.functions), has_failed))
    }
}

impl Roster for OpenJobs<'_> {
    fn status(&self, job: SpanId) -> Option<Status> {
        let view = self.jobs.view(self.jobs.open.get(&job)?);
        Some(self.status_of(&view, view.ending().as_ref()))
    }

    fn failed(&self) -> Vec<Status> {
        let each = self.jobs.open.values().map(|job| self.jobs.view(job)).filter_map(|view| {
            let ending = view.ending().filter(|ending| view.has_failed_in_app(ending))?;
            Some(self.status_of(&view, Some(&ending)))
        });
        each.collect()
    }

    fn running_in(&self, window: Window) -> Vec<SpanId> {
        let runs = |job: &Job| {
            self.jobs
                .view(job)
                .running()
                .is_some_and(|ran| ran.start <= window.end && window.start <= ran.end)
        };
        self.jobs.open.values().filter(|job| runs(job)).map(|job| job.context.span).collect()
    }
}

impl Engine {
    fn open_jobs(&self) -> OpenJobs<'_> {
        OpenJobs { jobs: &self.jobs, functions: &self.functions }
    }

    /// A message told of it. `tag` is the work whose exception that was.
    pub(super) fn hear_of(&mut self, at: Nanos, source: Source, failure: Failure, tag: Option<Tag>) {
        let jobs = tag.map(|tag| self.open_jobs().members(tag)).unwrap_or_default();
        self.add_message(at, source, failure, jobs);
    }

    fn add_message(&mut self, at: Nanos, source: Source, failure: Failure, jobs: Vec<SpanId>) {
        // Only the death itself is a crash. A job that tells of one ran a program that crashed.
        if failure.kind == FailureKind::Crash && !jobs.is_empty() {
            return;
        }
        let mut case = Case::new(at, source, failure, jobs);
        case.is_weak |= failure.kind == FailureKind::Crash;
        if failure.kind == FailureKind::DeviceOom {
            let open = self.open_jobs();
            case.scene = Some(self.accounts.scene_of_message(at, &failure.figures, &|tag| open.owner(tag)));
        }
        self.incidents.add(case);
    }

    pub(super) fn shortage(&mut self, at: Nanos, probe: u32, shortage: &Shortage) {
        self.accounts.report_all(at, probe, self.probes.pid(probe), &shortage.memory, &mut self.jobs.works);
        let source = if shortage.room.is_some() { Source::Allocator } else { Source::Driver };
        let open = self.open_jobs();
        let mut case = Case::new(at, source, Failure::of(FailureKind::DeviceOom), open.members(shortage.tag));
        case.scene = self.accounts.scene_of_shortage(at, probe, shortage, &|tag| open.owner(tag));
        self.incidents.add(case);
    }

    pub(super) fn recovered(&mut self, tag: Tag) {
        self.incidents.recovered(&self.open_jobs().members(tag));
    }

    pub(super) fn xid(&mut self, at: Nanos, code: u64) {
        let case = Case::new(at, Source::Xid, Failure::of(FailureKind::DeviceFault), Vec::new());
        if code != CLEANUP_XID {
            self.incidents.add(Case { xid: Some(code), is_weak: !HARDWARE_XIDS.contains(&code), ..case });
        }
    }

    pub(super) fn app_ended(&mut self, at: Nanos, exit: Option<Exit>) {
        let was_asked = exit.is_some_and(|exit| exit.was_asked);
        for job in self.jobs.open.values_mut() {
            job.app_exited_at.get_or_insert(at);
            job.is_death_told |= was_asked;
        }
        self.incidents.app_exited(at);
        let has_served = std::mem::take(&mut self.has_served);
        match exit {
            Some(_) if was_asked => self.incidents.excuse_death(),
            Some(Exit { status, .. }) => {
                // An app that gives up as it starts has said why itself.
                let is_weak = status == 0 || STOPPED.contains(&status) || (status < 128 && !has_served);
                let case = Case::new(at, Source::Exit, Failure::of(FailureKind::Crash), Vec::new());
                self.incidents.add(Case { death: Some(Some(status)), is_weak, ..case });
            }
            None => {}
        }
    }

    /// What the way that a job failed says, each thing once.
    pub(super) fn examine_failure(&mut self, id: SpanId, ending: &Ending) {
        let Some(job) = self.jobs.open.get(&id) else { return };
        let told = job.told_failure().filter(|_| !job.is_answer_told);
        let lost_its_process = self
            .jobs
            .view(job)
            .all
            .iter()
            .any(|work| work.ended.as_ref().is_some_and(|end| end.outcome.is_none()));
        let has_died = ending.outcome == Some(Outcome::Crashed)
            && !job.is_death_told
            && (lost_its_process || job.app_exited_at.is_some() || self.probes.is_empty());
        self.jobs.open.entry(id).and_modify(|job| {
            job.is_answer_told |= told.is_some();
            job.is_death_told |= has_died;
        });
        if let Some(failure) = told {
            self.add_message(ending.at, Source::Response, failure, vec![id]);
        }
        if has_died {
            let case = Case::new(ending.at, Source::Connection, Failure::of(FailureKind::Crash), vec![id]);
            self.incidents.add(Case { death: Some(None), ..case });
        }
    }

    /// The last resort, for a failed job that nothing has explained.
    pub(super) fn suspect_full_card(&mut self, id: SpanId, ending: &Ending) {
        let open = OpenJobs { jobs: &self.jobs, functions: &self.functions };
        let Some(view) = self.jobs.open.get(&id).map(|job| self.jobs.view(job)) else { return };
        if ending.outcome != Some(Outcome::Error)
            || !view.has_failed_in_app(ending)
            || self.incidents.involves(id)
        {
            return;
        }
        let since = ending.at.saturating_sub(SECOND).max(view.job.opened_at);
        if let Some(scene) = self.accounts.scene_of_full_card(since, ending.at + 100 * MILLISECOND)
            && !open.status_of(&view, Some(ending)).has_reason
        {
            let case = Case::new(ending.at, Source::Device, Failure::of(FailureKind::DeviceOom), vec![id]);
            self.incidents.open(Case { scene: Some(scene), ..case }, &open);
        }
    }
}
