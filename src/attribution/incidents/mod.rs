//! Turns evidence into incidents: one for each failure, however many sources saw it and
//! however many requests it failed.
//!
//! Evidence waits a moment as a [`Case`], for the other sources and for its job's outcome. It then
//! joins an incident or opens one, which is printed and stored at once and exported when it settles.

mod case;
mod diagnosis;
mod dossier;
mod wording;

use std::collections::{HashMap, HashSet, VecDeque};

pub use self::case::Case;
use self::dossier::Dossier;
pub use self::dossier::Involvement;
pub use self::wording::explain_message;
use crate::model::{
    FailureKind, Incident, MILLISECOND, Nanos, ONGOING, Outcome, Party, SECOND, Source, SpanId, Window,
};

const MAX_CASES: usize = 1024;
const MAX_DOSSIERS: usize = 256;
/// For the sources that speak within moments of each other.
const GATHERING: Nanos = 200 * MILLISECOND;
/// A source that says it again this soon means the same failure.
const REPEAT: Nanos = 50 * MILLISECOND;
/// For a job that was hit to end, so that the first report can say how it fared.
const OUTCOME_PATIENCE: Nanos = 500 * MILLISECOND;
/// The app's output and a job's failure are this far apart at most.
pub const NEARBY: Nanos = SECOND;
/// Output is read this long after it was printed, at most.
const READING: Nanos = 500 * MILLISECOND;
/// A pool that the driver refused waits for the device, empties its cache and asks again.
const RETRY_PATIENCE: Nanos = 5 * SECOND;
/// The keeper ends the app's leftovers before it tells of the exit.
const EXIT_PATIENCE: Nanos = 2500 * MILLISECOND;
/// A process may take this long to die of an error, or of the kernel's signal.
const DYING: Nanos = 10 * SECOND;
/// Buffered output can tell of a failure long after it.
const ECHO: Nanos = 600 * SECOND;
const KILLED: u8 = 128 + 9;

/// A job, as far as incidents need to know it.
#[derive(Clone, Debug)]
pub struct Status {
    pub party: Party,
    pub opened_at: Nanos,
    pub ended: Option<(Nanos, Option<Outcome>)>,
    /// Whether the hook or the answer gave a reason for its failure.
    pub has_reason: bool,
}

/// The jobs that are open.
pub trait Roster {
    fn status(&self, job: SpanId) -> Option<Status>;
    /// Those that failed within the app.
    fn failed(&self) -> Vec<Status>;
    fn running_in(&self, window: Window) -> Vec<SpanId>;
}

#[derive(Default)]
pub struct Incidents {
    cases: Vec<Case>,
    /// The oldest first.
    dossiers: VecDeque<Dossier>,
    /// Pushed out before their export.
    evicted: Vec<Dossier>,
    involved: HashMap<SpanId, Involvement>,
    /// When the kernel last killed a process for memory, and whether in our cgroup.
    oom_kill: Option<(Nanos, bool)>,
    /// When the app last exited.
    exited_at: Option<Nanos>,
    /// The latest time at which a job that is no longer open ran.
    last_run_at: Option<Nanos>,
    pub lost: u64,
}

impl Incidents {
    pub fn add(&mut self, case: Case) {
        let is_same = |known: &&mut Case| {
            known.kind() == case.kind()
                && match case.jobs.is_empty() {
                    _ if case.death.is_some() => known.death.is_some(),
                    true => {
                        // The same source, a moment later, tells of another failure.
                        let reach = if known.sources.is_disjoint(&case.sources) { NEARBY } else { REPEAT };
                        known.jobs.is_empty() && known.could_be(&case) && known.distance_from(case.at) < reach
                    }
                    false => case.jobs.iter().any(|job| known.jobs.contains(job)),
                }
        };
        if let Some(known) = self.cases.iter_mut().find(is_same) {
            known.absorb(case);
        } else if self.cases.len() < MAX_CASES {
            self.cases.push(case);
        } else {
            self.lost += 1;
        }
    }

    /// The driver granted these jobs, or untagged work, what it had just refused.
    pub fn recovered(&mut self, jobs: &[SpanId]) {
        let is_theirs = |case: &Case| if case.is_guessed { jobs.is_empty() } else { case.jobs == jobs };
        self.cases.retain(|case| !(case.is_only_from(Source::Driver) && is_theirs(case)));
    }

    pub fn app_exited(&mut self, at: Nanos) {
        self.exited_at = Some(at);
    }

    /// Whether the app has not been started again in between. Word of a failure may trail the exit.
    fn is_same_process(&self, known: &Case, later: &Case) -> bool {
        self.exited_at.is_none_or(|exit| exit < known.at || later.at <= exit + READING)
    }

    /// For a job that is being emitted.
    pub fn job_ran(&mut self, ran: Option<Window>, ended_at: Nanos) {
        let end = ran.map(|ran| if ran.end == ONGOING { ended_at } else { ran.end });
        self.last_run_at = self.last_run_at.max(end);
    }

    pub fn oom_kill(&mut self, at: Nanos, in_cgroup: bool) {
        self.oom_kill = Some((at, in_cgroup));
    }

    /// The app stopped because it was told to, so its broken connections are no incident.
    pub fn excuse_death(&mut self) {
        self.cases.retain(|case| case.death.is_none());
    }

    pub fn is_pending(&self, job: SpanId) -> bool {
        self.cases.iter().any(|case| case.jobs.contains(&job))
    }

    pub fn involves(&self, job: SpanId) -> bool {
        self.involved.contains_key(&job)
    }

    /// Whether its trace is to be kept whatever the sampler says.
    pub fn blames(&self, job: SpanId) -> bool {
        self.dossiers.iter().any(|dossier| dossier.blames(job))
    }

    /// That of the incident whose span is a child of this job's.
    pub fn unix_offset_for(&self, job: SpanId) -> Option<i64> {
        self.dossiers.iter().find_map(|dossier| dossier.unix_offset_for(job))
    }

    /// With `is_last`, nothing more will be learnt, and no case waits.
    pub fn advance(&mut self, now: Nanos, is_last: bool, roster: &impl Roster) {
        let is_due = |case: &Case| is_last || case.at.saturating_add(patience(case, roster)) <= now;
        let has_death = self.cases.iter().any(|case| case.death.is_some() && is_due(case));
        self.place_loose_cases(now, is_last || has_death, roster);
        let mut due: Vec<_> = (self.cases)
            .extract_if(.., |case| {
                (case.death.is_some() || !case.jobs.is_empty()) && (has_death || is_due(case))
            })
            .collect();
        // A death comes last, to join what explains it.
        due.sort_by_key(|case| (case.death.is_some(), case.at));
        due.into_iter().for_each(|case| self.open(case, roster));
        self.dossiers.iter_mut().for_each(|dossier| dossier.follow_victims(&self.involved, roster));
    }

    /// Gives each case that names no job to the nearest thing that it could explain.
    fn place_loose_cases(&mut self, now: Nanos, is_last: bool, roster: &impl Roster) {
        let is_ready = |case: &mut Case| {
            case.jobs.is_empty() && case.death.is_none() && (is_last || case.at + GATHERING <= now)
        };
        let loose: Vec<_> = self.cases.extract_if(.., is_ready).collect();
        let mut failed = if loose.is_empty() { Vec::new() } else { roster.failed() };
        let explained = self.cases.iter().filter(|known| known.death.is_none()).flat_map(|known| &known.jobs);
        let explained: HashSet<_> = explained.collect();
        failed.retain(|job| !self.involves(job.party.span_id) && !explained.contains(&job.party.span_id));
        for mut case in loose {
            let near = |known: &Case| {
                let could_be = known.could_be(&case) && self.is_same_process(known, &case);
                Some(known.distance_from(case.at)).filter(|far| *far <= 2 * NEARBY && could_be)
            };
            let cases = self
                .cases
                .iter()
                .enumerate()
                .filter(|(_, known)| !known.jobs.is_empty() || known.death.is_some());
            let cases = cases.filter_map(|(place, known)| Some((near(known)?, Home::Case(place))));
            let dossiers = self
                .dossiers
                .iter()
                .enumerate()
                .filter_map(|(place, known)| Some((near(&known.case)?, Home::Dossier(place))));
            let known = cases.chain(dossiers).min();
            // A job that failed for a reason of its own is the last resort: it may have run a program that failed.
            let unexplained = failed.iter().filter_map(|job| {
                let (id, distance) = (job.party.span_id, job.ended?.0.abs_diff(case.at));
                let may_claim = !job.has_reason || (known.is_none() && !case.is_weak);
                (may_claim && distance <= NEARBY && job.opened_at <= case.at).then_some((
                    job.has_reason,
                    distance,
                    id,
                ))
            });
            let unexplained = unexplained
                .min()
                .filter(|_| case.kind() != FailureKind::Crash && case.may_be_guessed())
                .map(|(_, distance, id)| (distance, Home::Job(id)));
            match known.into_iter().chain(unexplained).min() {
                Some((_, Home::Case(place))) => self.cases[place].absorb(case),
                Some((_, Home::Dossier(place))) => self.dossiers[place].add_evidence(&case),
                Some((_, Home::Job(id))) => {
                    failed.retain(|job| job.party.span_id != id);
                    (case.jobs, case.is_guessed, case.is_weak) = (vec![id], true, false);
                    self.cases.push(case);
                }
                None if !is_last && case.at + lone_patience(&case) > now => self.cases.push(case),
                None => self.open_alone(case, roster),
            }
        }
    }

    /// Nothing failed with it: the app went on, or is dying.
    fn open_alone(&mut self, mut case: Case, roster: &impl Roster) {
        let is_text = !case.is_witnessed();
        let is_echo = |known: &Dossier| {
            known.case.asks_as_much_as(&case) == Some(true)
                && known.case.distance_from(case.at) < ECHO
                && self.is_same_process(&known.case, &case)
        };
        let is_dying = self.cases.iter().any(|known| known.death.is_some());
        if (case.is_weak && !is_dying)
            || case.kind() == FailureKind::Crash
            || (is_text && !is_dying && self.dossiers.iter().any(is_echo))
        {
            return;
        }
        // The job that it really hit may have ended since, and left a bystander alone.
        let since = case.at.saturating_sub(if is_text { READING } else { 0 });
        if let [only] = roster.running_in(Window::new(since, case.at))[..]
            && self.last_run_at < Some(since)
            && case.xid.is_none()
            && case.may_be_guessed()
        {
            (case.jobs, case.is_guessed) = (vec![only], true);
        }
        self.open(case, roster);
    }

    /// Joins the incident that the case is part of, or opens one.
    pub fn open(&mut self, mut case: Case, roster: &impl Roster) {
        if let Some(status) = case.death {
            let killed = self.oom_kill.filter(|(at, _)| at.abs_diff(case.at) < DYING);
            if let Some((_, in_cgroup)) =
                killed.filter(|(_, in_cgroup)| *in_cgroup || status.is_none_or(|status| status == KILLED))
            {
                case.failure.kind = FailureKind::HostOom;
                case.failure.is_doubtful = !in_cgroup || status != Some(KILLED);
                case.is_weak = false;
                case.sources.insert(Source::Kernel);
            }
        }
        let is_weak = case.is_weak && case.death.is_some() && case.jobs.is_empty();
        let fresh = Dossier::new(case, roster);
        let place = self
            .dossiers
            .iter()
            .rposition(|known| self.is_same_process(&known.case, &fresh.case) && known.takes(&fresh));
        if place.is_none() && is_weak {
            return;
        }
        let id = place.map_or(fresh.id, |place| self.dossiers[place].id);
        let joined = place.map(|place| &self.dossiers[place]);
        for (job, involvement) in fresh.involvements(joined) {
            let earlier = self.involved.remove(&job).filter(|earlier| earlier.link.span == id);
            self.involved.insert(job, involvement.after(earlier));
        }
        match place {
            Some(place) => self.dossiers[place].join(fresh),
            None => self.dossiers.push_back(fresh),
        }
        if self.dossiers.len() > MAX_DOSSIERS {
            self.evicted.extend(self.dossiers.pop_front());
        }
    }

    /// For a job that is being emitted.
    pub fn job_left(&mut self, status: &Status) -> Option<Involvement> {
        let id = status.party.span_id;
        let involvement = self.involved.remove(&id)?;
        self.dossiers.iter_mut().for_each(|dossier| dossier.settle_victim(status, Some(&involvement)));
        Some(involvement)
    }

    /// The incidents of which there is something new.
    pub fn take_news(&mut self, now: Nanos, is_last: bool, unix_offset: i64, mut emit: impl FnMut(Incident)) {
        self.evicted
            .drain(..)
            .filter_map(|mut dossier| dossier.report(now, true, unix_offset))
            .for_each(&mut emit);
        self.dossiers
            .iter_mut()
            .filter_map(|dossier| dossier.report(now, is_last, unix_offset))
            .for_each(emit);
        self.dossiers.retain(|dossier| dossier.case.last_at + ECHO > now);
    }
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Home {
    Case(usize),
    Dossier(usize),
    Job(SpanId),
}

/// How long a case that names its jobs, or a death, waits for more evidence.
fn patience(case: &Case, roster: &impl Roster) -> Nanos {
    let have_ended =
        || case.jobs.iter().all(|job| roster.status(*job).is_none_or(|status| status.ended.is_some()));
    match case.death {
        Some(Some(_)) => GATHERING,
        Some(None) => EXIT_PATIENCE,
        // Another thread's retry may outlast the job that the refusal was guessed to explain.
        None if case.is_only_from(Source::Driver) && (case.is_guessed || !have_ended()) => RETRY_PATIENCE,
        None if have_ended() => GATHERING,
        None => OUTCOME_PATIENCE,
    }
}

/// How long a case that names no job waits for a failure to explain.
fn lone_patience(case: &Case) -> Nanos {
    if case.is_weak || case.is_only_from(Source::Driver) { RETRY_PATIENCE } else { NEARBY + GATHERING }
}
