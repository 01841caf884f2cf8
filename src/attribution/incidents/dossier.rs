//! One incident while more may be learnt of it, and its span.

use std::collections::HashMap;

use super::case::Case;
use super::diagnosis::Diagnosis;
use super::{DYING, KILLED, NEARBY, Roster, Status, wording};
use crate::model::{
    Attributes, Cause, Confidence, Details, FailureKind, Holder, HolderKind, Incident, Link, MILLISECOND,
    Mark, Nanos, Outcome, Party, Record, SECOND, Source, Span, SpanContext, SpanId, TraceId, TraceParent,
    Window, attr, size,
};

/// Further victims are only counted.
const MAX_VICTIMS: usize = 64;
const MAX_HOLDERS: usize = 16;
/// Requests that fail for the same reason, no longer apart than this, are one incident.
const SPELL: Nanos = 60 * SECOND;
/// The span waits no longer for a victim to end, or for more victims.
const EXPORT_PATIENCE: Nanos = 10 * SECOND;

pub struct Victim {
    pub party: Party,
    opened_at: Nanos,
    /// Once it has ended: whether this failed it, and how it ended.
    fate: Option<(bool, Option<Outcome>)>,
}

pub struct Dossier {
    pub id: SpanId,
    trace: TraceId,
    pub case: Case,
    pub diagnosis: Option<Diagnosis>,
    pub victims: Vec<Victim>,
    pub victim_count: u64,
    is_changed: bool,
    is_exported: bool,
    /// As it was at the first report. The victim whose child it is uses it too, or a step of the
    /// wall clock would part them.
    unix_offset: Option<i64>,
    /// What has been printed: the count of victims, and whether the death.
    announced: Option<(u64, bool)>,
}

/// What a victim's own span says of the incident.
pub struct Involvement {
    pub link: Link,
    attributes: Attributes,
    error_type: Option<&'static str>,
    last_at: Nanos,
    is_certain_end: bool,
}

impl Involvement {
    /// A later word on the same incident adds to the earlier one, and has no figures of its own.
    pub fn after(self, earlier: Option<Self>) -> Self {
        let Some(earlier) = earlier else { return self };
        Self {
            last_at: self.last_at,
            is_certain_end: self.is_certain_end || earlier.is_certain_end,
            ..earlier
        }
    }

    /// A job may get over a shortage, and later fail for a reason of its own.
    fn has_failed(&self, status: &Status) -> bool {
        status.ended.is_some_and(|(at, outcome)| {
            outcome.is_some_and(Outcome::is_failure)
                && (self.is_certain_end || !status.has_reason || at <= self.last_at + NEARBY)
        })
    }

    pub fn label(self, status: &Status, span: &mut Span) {
        let has_failed = self.has_failed(status);
        if let Some(error_type) = self.error_type.filter(|_| has_failed) {
            span.attributes.0.retain(|(key, _)| *key != attr::ERROR_TYPE);
            span.attributes.set(attr::ERROR_TYPE, error_type);
        }
        span.attributes.0.extend(self.attributes.0);
        span.attributes.set(attr::INCIDENT_HANDLED, !has_failed);
        span.links.insert(0, self.link);
    }
}

impl Dossier {
    pub fn new(mut case: Case, roster: &impl Roster) -> Self {
        let statuses = case.jobs.iter().filter_map(|job| roster.status(*job));
        let victims: Vec<_> =
            statuses.map(|Status { party, opened_at, .. }| Victim { party, opened_at, fate: None }).collect();
        let id =
            victims.first().map_or(SpanId(case.kind() as u64), |victim| victim.party.span_id).derive(case.at);
        let trace =
            victims.first().map_or(TraceId(u128::from(id.derive(0).0) << 64 | u128::from(id.0)), |victim| {
                victim.party.trace_id
            });
        let is_oom = case.kind() == FailureKind::DeviceOom;
        let mut diagnosis = case.scene.as_mut().filter(|_| is_oom).map(|scene| {
            scene.mark_victims(&case.jobs);
            scene.diagnose()
        });
        if let (Some(diagnosis), Some(scene), [only]) = (&mut diagnosis, &case.scene, &victims[..])
            && diagnosis.cause == Cause::OwnDemand
        {
            let own =
                Holder::new(HolderKind::Victim, only.party.short_name(), scene.held(&[HolderKind::Victim]));
            diagnosis.culprits.push(Holder { request: Some(only.party.clone()), ..own });
        }
        let victim_count = victims.len() as u64;
        Self {
            id,
            trace,
            case,
            diagnosis,
            victims,
            victim_count,
            is_changed: true,
            is_exported: false,
            unix_offset: None,
            announced: None,
        }
    }

    pub fn cause(&self) -> Option<Cause> {
        let cause = self.diagnosis.as_ref().map_or(Cause::Unknown, |diagnosis| diagnosis.cause);
        (self.case.kind() == FailureKind::DeviceOom).then_some(cause)
    }

    pub fn culprits(&self) -> &[Holder] {
        self.diagnosis.as_ref().map_or(&[], |diagnosis| &diagnosis.culprits)
    }

    pub fn blames(&self, job: SpanId) -> bool {
        self.culprits()
            .iter()
            .any(|culprit| culprit.request.as_ref().is_some_and(|party| party.span_id == job))
    }

    pub fn unix_offset_for(&self, job: SpanId) -> Option<i64> {
        self.unix_offset.filter(|_| self.victims.first().is_some_and(|victim| victim.party.span_id == job))
    }

    fn has_victim(&self, job: SpanId) -> bool {
        self.victims.iter().any(|victim| victim.party.span_id == job)
    }

    /// Whether `later` is this same failure.
    pub fn takes(&self, later: &Self) -> bool {
        let (case, next) = (&self.case, &later.case);
        let apart = case.distance_from(next.at);
        if let Some(status) = next.death {
            if let Some(known) = case.death {
                // Two exits are two deaths.
                return apart <= 3 * NEARBY && (known.is_none() || status.is_none());
            }
            let none_outlived_it = self
                .victims
                .iter()
                .all(|victim| victim.fate.is_none_or(|(_, outcome)| outcome == Some(Outcome::Crashed)));
            let can_kill = if status == Some(KILLED) || next.kind() == FailureKind::HostOom {
                case.kind() == FailureKind::HostOom
            } else {
                !self.is_suspected()
            };
            return can_kill && (apart <= NEARBY || (apart <= DYING && none_outlived_it));
        }
        if case.kind() != next.kind()
            || case.death.is_some()
            || apart > SPELL
            || self.is_suspected() != later.is_suspected()
        {
            return false;
        }
        // A fault spoils the process's context, and with it every later request.
        if self.is_suspected() || case.kind() == FailureKind::DeviceFault {
            return true;
        }
        let any_victim = |test: &dyn Fn(&Victim) -> bool| later.victims.iter().any(test);
        if any_victim(&|victim| self.has_victim(victim.party.span_id)) {
            return !next.is_witnessed() || self.cause() == later.cause();
        }
        let at_once = apart <= 2 * NEARBY && any_victim(&|victim| victim.opened_at <= case.at);
        let main = |dossier: &Self| {
            dossier
                .culprits()
                .first()
                .map(|culprit| (culprit.request.as_ref().map(|party| party.span_id), culprit.pid))
        };
        let same_culprit = self.cause() == later.cause() && main(self).is_some() && main(self) == main(later);
        let each_other =
            self.cause() == later.cause() && any_victim(&|victim| self.blames(victim.party.span_id));
        let same_words = !next.is_witnessed() && case.could_be(next);
        let both_nobodys = self.victims.is_empty()
            && later.victims.is_empty()
            && self.cause() == later.cause()
            && case.could_be(next);
        same_culprit || both_nobodys || (at_once && (each_other || same_words))
    }

    pub fn add_evidence(&mut self, case: &Case) {
        self.case.add_sources(case);
        self.is_changed = true;
    }

    pub fn join(&mut self, later: Self) {
        self.add_evidence(&later.case);
        for victim in later.victims {
            if !self.has_victim(victim.party.span_id) {
                self.victim_count += 1;
                self.victims.extend((self.victims.len() < MAX_VICTIMS).then_some(victim));
            }
        }
    }

    fn is_suspected(&self) -> bool {
        self.case.is_only_from(Source::Device)
    }

    pub fn confidence(&self) -> Confidence {
        let case = &self.case;
        let is_shaky = self.diagnosis.as_ref().zip(case.scene.as_ref()).is_some_and(|(diagnosis, scene)| {
            let is_plain = scene.requested > scene.capacity && scene.capacity.is_some();
            diagnosis.cause != Cause::Unknown && !is_plain && !(diagnosis.is_sufficient && scene.is_exact)
        });
        let is_hearsay = case.is_only_from(Source::Driver) || case.is_only_from(Source::Connection);
        match () {
            () if self.is_suspected() => Confidence::Suspected,
            () if is_shaky || is_hearsay || case.is_guessed || case.failure.is_doubtful => {
                Confidence::Probable
            }
            () => Confidence::Confirmed,
        }
    }

    /// `None` until its victims have ended, and if there are none.
    pub fn is_handled(&self) -> Option<bool> {
        let fates = || self.victims.iter().map(|victim| victim.fate.map(|(has_failed, _)| has_failed));
        match self.case.death.is_some() || fates().any(|fate| fate == Some(true)) {
            true => Some(false),
            false => (!self.victims.is_empty() && fates().all(|fate| fate.is_some())).then_some(true),
        }
    }

    pub fn follow_victims(&mut self, involved: &HashMap<SpanId, Involvement>, roster: &impl Roster) {
        let unsettled: Vec<_> = self
            .victims
            .iter()
            .filter(|victim| victim.fate.is_none())
            .map(|victim| victim.party.span_id)
            .collect();
        for status in
            unsettled.into_iter().filter_map(|job| roster.status(job)).filter(|status| status.ended.is_some())
        {
            self.settle_victim(&status, involved.get(&status.party.span_id));
        }
    }

    pub fn settle_victim(&mut self, status: &Status, latest: Option<&Involvement>) {
        let has_failed =
            latest.is_some_and(|latest| latest.link.span == self.id && latest.has_failed(status));
        let fate = Some((has_failed, status.ended.and_then(|(_, outcome)| outcome)));
        if let Some(victim) =
            self.victims.iter_mut().find(|victim| victim.party.span_id == status.party.span_id)
        {
            self.is_changed |= std::mem::replace(&mut victim.fate, fate) != fate;
        }
    }

    /// What each victim's span is to say. Each keeps its own figures when it joins an incident.
    pub fn involvements(&self, joined: Option<&Self>) -> Vec<(SpanId, Involvement)> {
        let incident = joined.unwrap_or(self);
        let story = if self.case.is_witnessed() { self } else { incident };
        let each = self.victims.iter().map(|victim| {
            let mut attributes = story.attributes(Some(&victim.party));
            attributes.set(attr::INCIDENT_ID, incident.id.to_string());
            let involvement = Involvement {
                link: Link::new(incident.trace, incident.id, "incident", wording::name(incident.case.kind())),
                attributes,
                error_type: (!incident.is_suspected()).then(|| incident.case.kind().error_type()),
                last_at: self.case.last_at,
                is_certain_end: self.case.was_raised() || self.case.death.is_some(),
            };
            (victim.party.span_id, involvement)
        });
        each.collect()
    }

    /// Those that the incident's span and its victims' share.
    fn attributes(&self, victim: Option<&Party>) -> Attributes {
        let mut attributes = Attributes::default();
        attributes.set(attr::INCIDENT_CONFIDENCE, self.confidence().as_str());
        attributes.set(attr::INCIDENT_EXPLANATION, wording::explanation(self, victim));
        attributes.set_known(attr::OOM_REQUESTED_BYTES, self.case.requested());
        attributes.set_known(attr::OOM_CAUSE, self.cause().map(Cause::as_str));
        if let Some(culprit) = self.culprits().first() {
            attributes.set_known(
                attr::OOM_CULPRIT_TRACE_ID,
                culprit.request.as_ref().map(|party| party.trace_id.to_string()),
            );
            attributes.set(
                attr::OOM_CULPRIT_NAME,
                culprit.request.as_ref().map_or(culprit.label.as_str(), |party| &party.name),
            );
            attributes.set_known(attr::OOM_CULPRIT_PID, culprit.pid);
        }
        attributes
    }

    /// `None` if there is nothing new.
    pub fn report(&mut self, now: Nanos, is_last: bool, unix_offset: i64) -> Option<Incident> {
        let unix_offset = *self.unix_offset.get_or_insert(unix_offset);
        let case = &self.case;
        // With no victim, the process may be about to die of it.
        let quiet = if case.death.is_none() && self.victims.is_empty() { DYING / 2 } else { NEARBY };
        let has_settled =
            case.last_at + quiet <= now && self.victims.iter().all(|victim| victim.fate.is_some());
        let is_due_for_export =
            !self.is_exported && (is_last || has_settled || case.at + EXPORT_PATIENCE <= now);
        if !std::mem::take(&mut self.is_changed) && !is_due_for_export {
            return None;
        }
        self.is_exported |= is_due_for_export;
        let state = (self.victim_count, case.death.is_some());
        let news = wording::news(self, self.trace, self.announced);
        self.announced = Some(state);
        let parent = self.victims.first().filter(|victim| victim.party.trace_id == self.trace);
        let parent =
            parent.map(|victim| TraceParent { trace: self.trace, span: victim.party.span_id, sampled: true });
        let context = SpanContext { trace: self.trace, span: self.id, parent, tracestate: None };
        let details = Details {
            victims: self.victims.iter().take(MAX_VICTIMS).map(|victim| victim.party.clone()).collect(),
            culprits: self.culprits().to_vec(),
            holders: case.scene.iter().flat_map(|scene| &scene.holders).take(MAX_HOLDERS).cloned().collect(),
            curve: case.scene.as_ref().and_then(|scene| scene.curve.clone()),
        };
        let record = Record { context, span: self.span(&details), unix_offset, is_vital: true };
        Some(Incident { record, details, news, is_due_for_export })
    }

    fn span(&self, details: &Details) -> Span {
        let case = &self.case;
        let mut span = Span::new(wording::name(case.kind()), Window::new(case.at, case.last_at));
        span.failed = self.is_handled() != Some(true);
        span.attributes = self.attributes(None);
        let attributes = &mut span.attributes;
        attributes.set(attr::INCIDENT, true);
        attributes.set(attr::INCIDENT_ID, self.id.to_string());
        attributes.set(attr::ERROR_TYPE, case.kind().error_type());
        attributes.set_known(attr::INCIDENT_HANDLED, self.is_handled());
        attributes.set(
            attr::INCIDENT_SOURCES,
            case.sources.iter().map(|source| source.as_str().to_owned()).collect::<Vec<_>>(),
        );
        attributes.set(attr::INCIDENT_VICTIMS, self.victim_count);
        attributes.set(attr::INCIDENT_FATAL, case.death.is_some());
        attributes.set_known(attr::EXIT_CODE, case.death.flatten().map(u32::from));
        attributes.set_known(attr::XID, case.xid);
        if let Some(scene) = &case.scene {
            attributes.set_known(attr::DEVICE_INDEX, scene.device_index);
            attributes.set_known(attr::DEVICE_MEMORY_TOTAL, scene.capacity);
            attributes.set_known(attr::OOM_FREE_BYTES, scene.free);
            attributes.set_known(attr::OOM_LIMIT_BYTES, scene.limit.map(|(limit, _)| limit));
            let holders: Vec<_> = details
                .holders
                .iter()
                .map(|holder| format!("{}: {}", size(holder.bytes), wording::holder(holder)))
                .collect();
            attributes.set_known(attr::OOM_HOLDERS, (!holders.is_empty()).then_some(holders));
        }
        let link = |party: &Party, kind| Link::new(party.trace_id, party.span_id, kind, &party.name);
        span.links.extend(
            details.culprits.iter().filter_map(|culprit| Some(link(culprit.request.as_ref()?, "culprit"))),
        );
        span.links.extend(details.victims.iter().map(|victim| link(victim, "victim")));
        if let Some(curve) = &details.curve {
            for (before, bytes) in curve.ms_before.iter().zip(curve.totals()) {
                let mut attributes = Attributes::default();
                attributes.set(attr::MEMORY_USED_BYTES, bytes);
                span.marks.push(Mark {
                    name: "gpu.memory",
                    at: case.at.saturating_sub(before * MILLISECOND),
                    attributes,
                });
            }
        }
        span
    }
}
