//! A device at the instant that it ran out of memory.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use super::Accounts;
use super::book::{Book, allocated_and_taken};
use super::card::Card;
use crate::model::{
    AllocatorSetting, Curve, EARLIER, Figures, GIB, Holder, HolderKind, Holding, Nanos, Party, SECOND,
    Shortage, SpanId, Tag,
};

/// A context, with the code of cuBLAS and cuDNN, takes up to this much.
const MAX_OVERHEAD: u64 = 2 * GIB;
const REQUESTS_IN_CURVE: usize = 6;
const FULL_PERCENT: u64 = 95;
const CACHE: &str = "PyTorch's cache (reserved, not allocated)";
const STRANGERS_OR_LIBRARIES: &str = "other processes, or other libraries in the app";

#[derive(Clone, Debug, Default)]
pub struct Scene {
    pub requested: Option<u64>,
    pub capacity: Option<u64>,
    pub free: Option<u64>,
    /// The most that the process's pool may take, and what it has taken.
    pub limit: Option<(u64, u64)>,
    /// The largest first.
    pub holders: Vec<Holder>,
    /// Whether the holders come from a probe.
    pub has_accounts: bool,
    /// Whether all this was measured at that instant, tensor by tensor.
    pub is_exact: bool,
    pub curve: Option<Curve>,
    pub device_index: Option<u32>,
    pub setting: Option<AllocatorSetting>,
}

/// The job behind a tag, if it has not been emitted: who, and once it has ended, whether it failed.
pub type OpenJob<'a> = &'a dyn Fn(Tag) -> Option<(Party, Option<bool>)>;

impl Accounts {
    /// The failure's own report must have been given to [`Self::report_all`] first.
    pub fn scene_of_shortage(
        &self,
        at: Nanos,
        probe: u32,
        shortage: &Shortage,
        open: OpenJob<'_>,
    ) -> Option<Scene> {
        let card = self.cards.get(&shortage.memory.device)?;
        let book = card.books.get(&probe)?;
        let mut scene = card.scene(at, Some(book), shortage.room.map(|room| room.free), open);
        scene.requested = Some(shortage.requested);
        if let Some(room) = shortage.room {
            let is_limit = scene.capacity.is_some_and(|capacity| room.allowed < capacity / 100 * 99);
            scene.limit = book.totals.pool.filter(|_| is_limit).map(|pool| (room.allowed, pool.reserved));
            scene.is_exact =
                book.totals.pool.is_some() && (card.knows_pid(book.pid) || card.strangers().is_empty());
        } else {
            // The driver's refusal proves that less was free than NVML's last reading may show.
            scene.free = scene.free.map(|free| free.min(shortage.requested.saturating_sub(1)));
        }
        Some(scene)
    }

    /// For a failure that only a message tells of.
    pub fn scene_of_message(&self, at: Nanos, figures: &Figures, open: OpenJob<'_>) -> Scene {
        let fits = |card: &&Card| {
            figures
                .capacity_bytes
                .is_none_or(|printed| card.total.is_some_and(|total| total.abs_diff(printed) < total / 20))
        };
        let card = self
            .cards
            .values()
            .filter(fits)
            .max_by_key(|card| card.percent_full(at.saturating_sub(SECOND), at));
        let book =
            card.and_then(|card| card.books.values().max_by_key(|book| allocated_and_taken(&book.totals)));
        // An allocator may refuse without asking the driver. The probe's accounts say who held the
        // memory then too, if they add up to what the message says.
        let agrees = book.zip(figures.allocated_bytes).is_some_and(|(book, printed)| {
            allocated_and_taken(&book.totals).0.abs_diff(printed) < printed / 20
        });
        if figures.capacity_bytes.is_some() && !agrees {
            return Scene::of_figures(figures).on(card, at);
        }
        let scene = card.map_or_else(Scene::default, |card| card.scene(at, book, figures.free_bytes, open));
        Scene { requested: figures.requested_bytes, setting: figures.setting, ..scene }
    }

    /// The card that was full at some time in these last moments of a job, if one was.
    pub fn scene_of_full_card(&self, since: Nanos, at: Nanos) -> Option<Scene> {
        let card = self.cards.values().find(|card| card.percent_full(since, at) >= Some(FULL_PERCENT))?;
        let free = card.total.zip(card.most_used(since, at)).map(|(total, used)| total.saturating_sub(used));
        Some(Scene { capacity: card.total, free, ..Scene::default() }.on(Some(card), at))
    }
}

impl Scene {
    /// What a message's figures say by themselves.
    pub fn of_figures(figures: &Figures) -> Self {
        let (allocated, cached) = (figures.allocated_bytes, figures.reserved_unallocated_bytes);
        let reserved = allocated.unwrap_or(0).saturating_add(cached.unwrap_or(0));
        let in_use =
            figures.capacity_bytes.zip(figures.free_bytes).map(|(all, free)| all.saturating_sub(free));
        let mut holders = vec![
            Holder::new(HolderKind::Untagged, "the app's tensors", allocated.unwrap_or(0)),
            Holder::new(HolderKind::Cached, CACHE, cached.unwrap_or(0)),
        ];
        let rest = in_use.unwrap_or(0).saturating_sub(reserved);
        holders.extend(split_rest(rest, HolderKind::Untagged, STRANGERS_OR_LIBRARIES));
        Self {
            requested: figures.requested_bytes,
            capacity: figures.capacity_bytes,
            free: figures.free_bytes,
            limit: figures.limit_bytes.map(|limit| (limit, reserved)),
            holders: ranked(holders),
            setting: figures.setting,
            ..Self::default()
        }
    }

    pub fn mark_victims(&mut self, victims: &[SpanId]) {
        let is_victim = |holder: &&mut Holder| {
            holder
                .request
                .as_ref()
                .is_some_and(|party| victims.contains(&party.span_id) && party.short_name() == holder.label)
        };
        for holder in self.holders.iter_mut().filter(is_victim) {
            holder.kind = HolderKind::Victim;
            let series = self.curve.iter_mut().flat_map(|curve| &mut curve.series);
            series
                .filter(|series| series.label == holder.label)
                .for_each(|series| series.kind = HolderKind::Victim);
        }
    }

    /// Adds what NVML knows of the card. With no probe, no process can be told from the app's.
    fn on(mut self, card: Option<&Card>, at: Nanos) -> Self {
        if let Some(card) = card {
            (self.device_index, self.curve) = (card.index, card.curve(at, &[]));
            if self.holders.is_empty() {
                self.holders = ranked(
                    card.processes
                        .iter()
                        .map(|process| process_holder(process, HolderKind::Untagged))
                        .collect(),
                );
            }
        }
        self
    }
}

fn ranked(mut holders: Vec<Holder>) -> Vec<Holder> {
    holders.retain(|holder| holder.bytes > 0);
    holders.sort_by_key(|holder| Reverse(holder.bytes));
    holders
}

/// Memory in use that nothing accounts for: the context first, and `label` for any more.
fn split_rest(bytes: u64, kind: HolderKind, label: &str) -> [Holder; 2] {
    let overhead = if bytes > MAX_OVERHEAD { GIB } else { bytes };
    [
        Holder::new(HolderKind::Overhead, "the CUDA context and libraries", overhead),
        Holder::new(kind, label, bytes - overhead),
    ]
}

fn process_holder(process: &Holding, kind: HolderKind) -> Holder {
    let label = format!("{} (pid {})", process.name.as_deref().unwrap_or("a process"), process.pid);
    Holder { pid: Some(process.pid), ..Holder::new(kind, label, process.bytes.unwrap_or(0)) }
}

/// A request, or finished requests of one function, with their tags.
type Group = (Holder, Vec<Tag>);

impl Card {
    fn percent_full(&self, since: Nanos, now: Nanos) -> Option<u64> {
        self.most_used(since, now)?.saturating_mul(100).checked_div(self.total?)
    }

    /// `own` is the book of the process that failed.
    fn scene(&self, at: Nanos, own: Option<&Book>, free: Option<u64>, open: OpenJob<'_>) -> Scene {
        let capacity = own.and_then(|book| book.totals.capacity).or(self.total);
        let by_nvml = self.total.zip(self.used(at)).map(|(total, used)| total.saturating_sub(used));
        let Some(own) = own else {
            return Scene { capacity, free: free.or(by_nvml), ..Scene::default() }.on(Some(self), at);
        };
        let (mut requests, mut holders) = (Vec::new(), Vec::new());
        for book in self.books.values() {
            let (baseline, untagged) = book.sort_shares(open, &mut requests);
            let (allocated, taken) = allocated_and_taken(&book.totals);
            if std::ptr::eq(book, own) {
                holders.push(Holder::new(HolderKind::Baseline, "the model and the app's baseline", baseline));
                holders.push(Holder::new(HolderKind::Untagged, "the app, for no known request", untagged));
                holders.push(Holder::new(HolderKind::Cached, CACHE, taken - allocated));
            } else {
                let bytes = baseline.saturating_add(untagged).saturating_add(taken - allocated);
                let label = format!("another process of the app (pid {})", book.pid);
                holders
                    .push(Holder { pid: Some(book.pid), ..Holder::new(HolderKind::Process, label, bytes) });
            }
        }
        holders
            .extend(self.strangers().into_iter().map(|process| process_holder(process, HolderKind::Process)));
        let requests = gather(requests);
        let named = requests.iter().filter(|(_, tags)| tags.len() == 1).take(REQUESTS_IN_CURVE);
        let named: Vec<_> =
            named.map(|(holder, tags)| (holder.kind, holder.label.clone(), tags.clone())).collect();
        holders.extend(requests.into_iter().map(|(holder, _)| holder));

        let known = holders.iter().map(|holder| holder.bytes).fold(0, u64::saturating_add);
        let free = free.or_else(|| Some(capacity?.saturating_sub(known).min(by_nvml.unwrap_or(u64::MAX))));
        let rest = capacity.zip(free).map_or(0, |(all, free)| all.saturating_sub(free).saturating_sub(known));
        // A container may hide other processes. Unless all the app's own calls are seen, it could be either.
        let listed = self.processes.iter().filter_map(|process| process.bytes).fold(0, u64::saturating_add);
        let unlisted = self.used(at).map_or(rest, |used| used.saturating_sub(listed));
        holders.extend(match own.follows_driver() && unlisted >= rest / 2 {
            true => split_rest(rest, HolderKind::Process, "processes that are not visible from here"),
            false => split_rest(rest, HolderKind::Untagged, STRANGERS_OR_LIBRARIES),
        });
        Scene {
            capacity,
            free,
            holders: ranked(holders),
            curve: self.curve(at, &named),
            device_index: self.index,
            has_accounts: true,
            ..Scene::default()
        }
    }
}

impl Book {
    /// Adds each request's share to `requests`. Returns the baseline, and the rest that is no request's.
    fn sort_shares(&self, open: OpenJob<'_>, requests: &mut Vec<Group>) -> (u64, u64) {
        let mut baseline = self.untagged().min(self.baseline);
        let mut untagged = self.untagged() - baseline;
        for share in self.shares.values() {
            let (kind, party, has_failed, bytes) = match (open(share.tag), self.finished.get(&share.tag)) {
                (Some((party, None)), _) => (HolderKind::Running, party, false, share.held),
                (Some((party, Some(has_failed))), _) => {
                    let is_retained = has_failed || self.has_other_loader(&party.name, share.tag);
                    let model = if is_retained { 0 } else { share.weights.min(share.held) };
                    baseline = baseline.saturating_add(model);
                    (HolderKind::Finished, party, has_failed, share.held - model)
                }
                (None, Some(finished)) => {
                    let (model, retained) = self.model_and_retained(share, finished);
                    baseline = baseline.saturating_add(model);
                    untagged = untagged.saturating_add(share.held - model - retained);
                    (HolderKind::Finished, finished.party.clone(), finished.has_failed, retained)
                }
                (None, None) if share.tag == EARLIER && self.totals.pool.is_some() => {
                    let holder =
                        Holder::new(HolderKind::Finished, "thousands of earlier requests", share.held);
                    requests.push((holder, vec![share.tag]));
                    continue;
                }
                (None, None) => {
                    untagged = untagged.saturating_add(share.held);
                    continue;
                }
            };
            // Another framework's pool keeps what a request made it take, for whoever comes next.
            let kind = if kind == HolderKind::Finished && self.totals.pool.is_none() {
                HolderKind::Untagged
            } else {
                kind
            };
            let holder = Holder {
                has_failed,
                request: Some(party.clone()),
                ..Holder::new(kind, party.short_name(), bytes)
            };
            requests.push((holder, vec![share.tag]));
        }
        (baseline, untagged)
    }
}

/// Merges the finished requests of each function, but for those that stand out. The largest first.
fn gather(mut requests: Vec<Group>) -> Vec<Group> {
    requests.sort_by_key(|(holder, _)| Reverse(holder.bytes));
    let (mut listed, mut by_function) = (Vec::new(), BTreeMap::<String, Vec<Group>>::new());
    for group in requests {
        match (&group.0.request, group.0.kind) {
            (Some(party), HolderKind::Finished | HolderKind::Untagged) => {
                by_function.entry(party.name.clone()).or_default().push(group)
            }
            _ => listed.push(group),
        }
    }
    for mut groups in by_function.into_values() {
        let sum =
            |groups: &[Group]| groups.iter().map(|(holder, _)| holder.bytes).fold(0, u64::saturating_add);
        let total = sum(&groups);
        let rest = groups.split_off(groups.partition_point(|(holder, _)| holder.bytes >= total / 4).min(4));
        listed.extend(groups);
        if let Some((largest, _)) = rest.first() {
            let more = if rest.len() > 1 { format!(" and {} more", rest.len() - 1) } else { String::new() };
            let holder =
                Holder { label: format!("{}{more}", largest.label), bytes: sum(&rest), ..largest.clone() };
            listed.push((holder, rest.iter().flat_map(|(_, tags)| tags.iter().copied()).collect()));
        }
    }
    listed.sort_by_key(|(holder, _)| Reverse(holder.bytes));
    listed
}
