//! Charges device readings to the jobs that were running in the time they describe.

use std::collections::BTreeMap;

use super::share::Occupancy;
use super::utilization::Windower;
use crate::model::{DeviceEvent, DeviceInfo, Nanos, Reading, SECOND, Window};

/// A device that has been silent this long is not waited for.
const SILENCE: Nanos = 2 * SECOND;

/// A mean over time.
#[derive(Clone, Copy, Debug, Default)]
pub struct Mean {
    weighted: f64,
    pub time: Nanos,
}

impl Mean {
    fn add(&mut self, value: f64, time: Nanos) {
        self.weighted += value * time as f64;
        self.time += time;
    }

    pub fn get(self) -> Option<f64> {
        (self.time > 0).then(|| self.weighted / self.time as f64)
    }
}

/// One whole device while one job ran.
#[derive(Clone, Debug, Default)]
pub struct DeviceUsage {
    pub utilization: Mean,
    pub utilization_max: f64,
    /// The job's share of the busy time, going by utilization alone.
    pub estimate_ns: f64,
    pub power_w: Mean,
    pub memory_peak_bytes: Option<u64>,
    pub temperature_max_c: Option<u32>,
    pub sm_clock_min_mhz: Option<u32>,
    pub throttle: Option<u64>,
}

impl DeviceUsage {
    fn add_gauges(&mut self, reading: &Reading) {
        self.memory_peak_bytes = self.memory_peak_bytes.max(reading.memory_used_bytes);
        self.temperature_max_c = self.temperature_max_c.max(reading.temperature_c);
        self.sm_clock_min_mhz = self.sm_clock_min_mhz.into_iter().chain(reading.sm_clock_mhz).min();
        if let Some(bits) = reading.throttle {
            *self.throttle.get_or_insert(0) |= bits;
        }
    }
}

/// A running job, as the readings need it.
pub struct Running<'a> {
    pub window: Window,
    pub devices: &'a mut BTreeMap<u32, DeviceUsage>,
}

enum Figure {
    Utilization(f64),
    PowerWatts(f64),
    Gauges(Reading),
}

#[derive(Default)]
struct Device {
    info: DeviceInfo,
    windower: Windower,
    last_read: Option<Nanos>,
    described_until: Nanos,
    /// Figures whose windows the engine has not reached yet.
    waiting: Vec<(Window, Figure)>,
}

#[derive(Default)]
pub struct Devices(BTreeMap<u32, Device>);

impl Devices {
    pub fn handle(&mut self, at: Nanos, event: DeviceEvent) {
        match event {
            DeviceEvent::Found(info) => {
                let device = self.0.entry(info.index).or_default();
                device.info = info;
            }
            DeviceEvent::Read { index, reading } => {
                if let Some(device) = self.0.get_mut(&index) {
                    device.read(at, reading);
                }
            }
        }
    }

    pub fn info(&self, index: u32) -> Option<&DeviceInfo> {
        self.0.get(&index).map(|device| &device.info)
    }

    /// Every live device's figures have been charged up to this time.
    pub fn settled_until(&self, now: Nanos) -> Nanos {
        let live = self.0.values().filter(|device| device.last_read.is_some_and(|at| at + SILENCE > now));
        let limits = live.flat_map(|device| {
            device.waiting.iter().map(|(window, _)| window.start).chain([device.described_until])
        });
        limits.min().unwrap_or(now)
    }

    /// Charges the figures that lie wholly before `until`.
    pub fn charge(&mut self, until: Nanos, running: &mut [Running<'_>]) {
        for (&index, device) in &mut self.0 {
            for (window, figure) in device.waiting.extract_if(.., |(window, _)| window.end <= until) {
                let estimates = match figure {
                    Figure::Utilization(fraction) => estimate(window, fraction, running),
                    _ => Vec::new(),
                };
                for (place, job) in running.iter_mut().enumerate() {
                    let Some(overlap) = job.window.overlap(window) else { continue };
                    let usage = job.devices.entry(index).or_default();
                    match &figure {
                        Figure::Utilization(fraction) => {
                            usage.utilization.add(*fraction, overlap.len());
                            usage.utilization_max = usage.utilization_max.max(*fraction);
                            usage.estimate_ns += estimates[place];
                        }
                        Figure::PowerWatts(watts) => usage.power_w.add(*watts, overlap.len()),
                        Figure::Gauges(reading) => usage.add_gauges(reading),
                    }
                }
            }
        }
    }
}

/// Takes the window's busy time to have fallen while jobs ran, as far as it fits there.
fn estimate(window: Window, fraction: f64, running: &[Running<'_>]) -> Vec<f64> {
    let time =
        Occupancy::new(window, running.iter().map(|job| job.window)).split(|segment| segment.len() as f64);
    let occupied = window.len() as f64 - time.unclaimed;
    let density = if occupied > 0.0 { (fraction * window.len() as f64 / occupied).min(1.0) } else { 0.0 };
    time.shares.iter().map(|share| share * density).collect()
}

impl Device {
    fn read(&mut self, at: Nanos, reading: Reading) {
        let since = self.last_read.replace(at).filter(|then| then + SILENCE > at).unwrap_or(at);
        let polled = Window::new(since, at);
        self.described_until = at;
        if let Some(percent) = reading.utilization_percent {
            self.windower.poll(at, percent, self.info.utilization_window, |window, fraction| {
                self.waiting.push((window, Figure::Utilization(fraction)));
            });
            self.described_until = self.described_until.min(self.windower.described_until());
        }
        if let Some(milliwatts) = reading.power_mw {
            // A mean over a window stands for the window's middle.
            let described = polled.earlier_by(self.info.power_window / 2);
            self.waiting.push((described, Figure::PowerWatts(f64::from(milliwatts) / 1000.0)));
            self.described_until = self.described_until.min(described.end);
        }
        self.waiting.push((polled, Figure::Gauges(reading)));
    }
}
