//! The state of each connected probe, and how far their reports can be trusted.

use std::collections::{BTreeMap, HashMap, VecDeque};

use super::gpu_account::{DeviceId, NameId};
use crate::model::{LiveProbe, Nanos, ONGOING, SECOND, Tracing, Window};

/// A probe that has been silent this long is not waited for.
const SILENCE: Nanos = 5 * SECOND;
/// Nor is one that is this far behind, as it would be behind a kernel that never ends.
const MAX_LAG: Nanos = 60 * SECOND;
const MAX_KERNEL_NAMES: usize = 16_384;
const MAX_PIDS: usize = 1024;

struct Probe {
    pid: u32,
    heard_at: Nanos,
    watermark: Nanos,
    tracing: Tracing,
    tracing_since: Nanos,
    names: HashMap<u32, NameId>,
    /// When its device faulted. The kernels in flight then never end, and hold its watermark back.
    faulted_at: Nanos,
    overhead: Option<f64>,
    forecast_error: Option<f64>,
}

/// What the kernel records of a stretch of time are worth.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Coverage {
    pub traced: bool,
    pub paused: bool,
    /// Some may be missing.
    pub lossy: bool,
}

impl Coverage {
    pub fn add(&mut self, other: Self) {
        self.traced |= other.traced;
        self.paused |= other.paused;
        self.lossy |= other.lossy;
    }

    /// Whether the kernel records tell the job's GPU time.
    pub fn is_whole(self) -> bool {
        self.traced && !self.paused
    }

    fn of(tracing: Tracing) -> Self {
        Self { traced: tracing == Tracing::On, paused: tracing == Tracing::Paused, lossy: false }
    }

    const LOSSY: Self = Self { traced: false, paused: false, lossy: true };
}

#[derive(Default)]
pub struct Probes {
    connected: BTreeMap<u32, Probe>,
    /// Finished stretches that the sweep has not passed yet.
    past: Vec<(Window, Coverage)>,
    /// The app's processes, the latest first.
    pids: VecDeque<u32>,
    kernel_names: Vec<String>,
    name_ids: HashMap<String, NameId>,
    device_uuids: Vec<String>,
}

impl Probes {
    pub fn is_ours(&self, pid: u32) -> bool {
        self.pids.contains(&pid) || self.connected.values().any(|state| state.pid == pid)
    }

    pub fn is_empty(&self) -> bool {
        self.connected.is_empty()
    }

    pub fn pid(&self, probe: u32) -> u32 {
        self.connected.get(&probe).map_or(0, |state| state.pid)
    }

    pub fn connect(&mut self, probe: u32, pid: u32, at: Nanos) {
        self.pids.truncate(MAX_PIDS - 1);
        self.pids.push_front(pid);
        let state = Probe {
            pid,
            heard_at: at,
            watermark: at,
            tracing: Tracing::Off,
            tracing_since: at,
            names: HashMap::new(),
            faulted_at: 0,
            overhead: None,
            forecast_error: None,
        };
        self.connected.insert(probe, state);
    }

    pub fn disconnect(&mut self, probe: u32, at: Nanos) {
        // A probe that leaves in good order stops tracing first.
        if self.connected.get(&probe).is_some_and(|state| state.tracing == Tracing::On) {
            self.lost_records(probe, at);
        }
        self.set_tracing(probe, at, Tracing::Off);
        self.connected.remove(&probe);
    }

    pub fn set_tracing(&mut self, probe: u32, at: Nanos, tracing: Tracing) {
        if let Some(state) = self.connected.get_mut(&probe) {
            self.past.push((Window::new(state.tracing_since, at), Coverage::of(state.tracing)));
            (state.tracing, state.tracing_since) = (tracing, at);
        }
    }

    pub fn set_faulted(&mut self, probe: u32, at: Nanos) {
        self.connected.entry(probe).and_modify(|state| state.faulted_at = at);
    }

    /// The error outlasts the forecasts, since their jobs end later.
    pub fn set_cost(&mut self, probe: u32, overhead: f64, error: Option<f64>) {
        if let Some(state) = self.connected.get_mut(&probe) {
            (state.overhead, state.forecast_error) = (Some(overhead), error.or(state.forecast_error));
        }
    }

    /// The largest, since a job's kernels may be those of any process.
    pub fn forecast_error(&self) -> Option<f64> {
        self.connected.values().filter_map(|state| state.forecast_error).reduce(f64::max)
    }

    pub fn live(&self) -> Vec<LiveProbe> {
        self.connected
            .values()
            .map(|state| LiveProbe { pid: state.pid, tracing: state.tracing, overhead: state.overhead })
            .collect()
    }

    pub fn lost_records(&mut self, probe: u32, at: Nanos) {
        if let Some(state) = self.connected.get(&probe) {
            self.past.push((Window::new(state.watermark, at), Coverage::LOSSY));
        }
    }

    pub fn set_watermark(&mut self, probe: u32, at: Nanos, until: Nanos) {
        if let Some(state) = self.connected.get_mut(&probe) {
            state.heard_at = at;
            state.watermark = state.watermark.max(until);
        }
    }

    /// Every probe that is worth waiting for has reported up to this time.
    pub fn watermark(&self, now: Nanos) -> Nanos {
        let live = self
            .connected
            .values()
            .filter(|state| state.heard_at + SILENCE > now && state.watermark >= state.faulted_at);
        live.map(|state| state.watermark).min().unwrap_or(now).max(now.saturating_sub(MAX_LAG))
    }

    /// The stretches that concern a sweep up to `until`. Older ones are then forgotten.
    pub fn take_coverage(&mut self, until: Nanos) -> Vec<(Window, Coverage)> {
        let mut stretches = self.past.clone();
        self.past.retain(|(window, _)| window.end > until);
        for state in self.connected.values() {
            stretches.push((Window::new(state.tracing_since, ONGOING), Coverage::of(state.tracing)));
            stretches.push((Window::new(state.watermark, until), Coverage::LOSSY));
        }
        stretches
    }

    pub fn name_kernel(&mut self, probe: u32, id: u32, name: String) {
        let Some(state) = self.connected.get_mut(&probe).filter(|state| state.names.len() < MAX_KERNEL_NAMES)
        else {
            return;
        };
        if !self.name_ids.contains_key(&name) && self.kernel_names.len() < MAX_KERNEL_NAMES {
            self.name_ids.insert(name.clone(), self.kernel_names.len() as NameId);
            self.kernel_names.push(name.clone());
        }
        state.names.extend(self.name_ids.get(&name).map(|global| (id, *global)));
    }

    pub fn name_id(&self, probe: u32, id: u64) -> Option<NameId> {
        self.connected.get(&probe)?.names.get(&u32::try_from(id).ok()?).copied()
    }

    pub fn kernel_name(&self, id: NameId) -> &str {
        &self.kernel_names[id as usize]
    }

    /// Whether any probe has ever reported a kernel or a copy.
    pub fn has_seen_activity(&self) -> bool {
        !self.device_uuids.is_empty()
    }

    pub fn has_seen_activity_on(&self, uuid: &str) -> bool {
        self.device_uuids.iter().any(|known| known == uuid)
    }

    /// Devices past the 256th count as the 256th.
    pub fn device_id(&mut self, uuid: &str) -> DeviceId {
        let known = self.device_uuids.iter().position(|known| known == uuid);
        if known.is_none() && self.device_uuids.len() <= usize::from(DeviceId::MAX) {
            self.device_uuids.push(uuid.to_owned());
        }
        known.unwrap_or(self.device_uuids.len() - 1) as DeviceId
    }

    pub fn device_uuid(&self, id: DeviceId) -> &str {
        &self.device_uuids[usize::from(id)]
    }
}
