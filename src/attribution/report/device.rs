//! The whole device while a job ran.

use super::{Sources, contention};
use crate::attribution::devices::DeviceUsage;
use crate::attribution::job::Job;
use crate::attribution::usage::Usage;
use crate::model::{
    Attributes, DeviceInfo, FORCED_THROTTLING, Mark, Span, Window, attr, millis, rounded, throttle_names,
};

const MAX_DEVICE_SPANS: usize = 16;
/// With readings for less of the job than this, an estimate would mislead.
const MIN_COVERAGE: f64 = 0.9;

/// Returns the estimate of the job's GPU time, in nanoseconds, on the device that it describes.
pub fn add(job: &Job, usage: &Usage, running: Window, sources: &Sources<'_>, span: &mut Span) -> Option<f64> {
    let own_time = |info: &DeviceInfo| -> f64 {
        let tagged = usage.busy.iter().map(|(device, nanos)| (*device, *nanos as f64));
        let all = tagged.chain(job.gpu.shared_ns.iter().map(|(device, nanos)| (*device, *nanos)));
        let here =
            all.filter(|(device, _)| Some(sources.probes.device_uuid(*device)) == info.uuid.as_deref());
        here.map(|(_, nanos)| nanos).sum()
    };
    let mut devices: Vec<_> = (job.devices.iter())
        .filter_map(|(index, figures)| Some((sources.devices.info(*index)?, &**figures)))
        .map(|(info, figures)| (own_time(info), figures.utilization.get().unwrap_or(0.0), info, figures))
        .collect();
    devices.sort_by(|a, b| b.0.total_cmp(&a.0).then(b.1.total_cmp(&a.1)));
    let (_, _, busiest, figures) = *devices.first()?;
    describe(busiest, figures, &mut span.attributes);
    let used = devices.iter().enumerate().filter(|(place, (own_ns, ..))| *place == 0 || *own_ns > 0.0);
    let used: Vec<_> = used.map(|(_, (_, _, info, figures))| (*info, *figures)).collect();
    add_energy(&used, running, &mut span.attributes);
    contention::add_neighbours(&used, running, span);
    for (info, figures) in used {
        if let Some(at) = figures.throttled_at {
            let mut attributes = Attributes::default();
            attributes.set(attr::DEVICE_INDEX, info.index);
            attributes.set_known(
                attr::THROTTLE_REASONS,
                figures.throttle.map(|bits| throttle_names(bits & FORCED_THROTTLING)),
            );
            span.marks.push(Mark { name: "gpu.throttled", at, attributes });
        }
    }
    if devices.len() > 1 {
        for (own_ns, _, info, figures) in devices.into_iter().take(MAX_DEVICE_SPANS) {
            let mut child = Span::new(format!("gpu {}", info.index), running);
            child.attributes.set_known(attr::BUSY_MS, (own_ns > 0.0).then(|| millis(own_ns)));
            describe(info, figures, &mut child.attributes);
            span.children.push(child);
        }
    }
    (figures.utilization.time as f64 >= MIN_COVERAGE * running.len() as f64).then_some(figures.estimate_ns)
}

fn add_energy(used: &[(&DeviceInfo, &DeviceUsage)], running: Window, attributes: &mut Attributes) {
    let each = || used.iter().map(|(_, figures)| &figures.energy);
    if each().all(|energy| energy.metered as f64 >= MIN_COVERAGE * running.len() as f64) {
        attributes.set(attr::ENERGY_J, rounded(each().map(|energy| energy.joules).sum()));
        attributes.set(attr::IDLE_ENERGY_J, rounded(each().map(|energy| energy.idle_joules).sum()));
    }
}

fn describe(info: &DeviceInfo, figures: &DeviceUsage, attributes: &mut Attributes) {
    attributes.set(attr::DEVICE_INDEX, info.index);
    attributes.set_known(attr::DEVICE_UUID, info.uuid.as_deref());
    attributes.set_known(attr::DEVICE_NAME, info.name.as_deref());
    if let Some(mean) = figures.utilization.get() {
        attributes.set(attr::UTILIZATION_MEAN, rounded(mean));
        attributes.set(attr::UTILIZATION_MAX, figures.utilization_max);
    }
    attributes.set_known(attr::DEVICE_MEMORY_PEAK, figures.memory_peak_bytes);
    attributes.set_known(attr::DEVICE_MEMORY_TOTAL, info.memory_total_bytes);
    attributes.set_known(attr::POWER_MEAN_W, figures.power_w.get().map(rounded));
    attributes.set_known(attr::TEMPERATURE_MAX_C, figures.temperature_max_c);
    attributes.set_known(attr::SM_CLOCK_MIN_MHZ, figures.sm_clock_min_mhz);
    attributes.set_known(attr::THROTTLE_REASONS, figures.throttle.map(throttle_names));
    for (key, mean) in
        [attr::SM_ACTIVITY, attr::TENSOR_ACTIVITY, attr::BANDWIDTH_ACTIVITY].into_iter().zip(figures.activity)
    {
        attributes.set_known(key, mean.get().map(rounded));
    }
    if let Some(nanos) = figures.canary_ns.get() {
        attributes.set(attr::CANARY_MEAN_MS, millis(nanos));
        attributes.set(attr::CANARY_BASELINE_MS, millis(figures.canary_baseline as f64));
    }
}
