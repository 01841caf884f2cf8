//! Where a job's time went.

use crate::attribution::job::Job;
use crate::attribution::lifecycle::View;
use crate::attribution::usage::Usage;
use crate::model::{Attributes, HostUse, Nanos, Span, Window, attr, millis};

/// The parts do not overlap and add up to the span's duration: the host has what is left.
pub fn add_parts(job: &Job, usage: &Usage, queue: Option<Window>, span: &mut Span) {
    let own_kernels: Nanos = usage.periods.list.iter().map(|period| period.busy).sum();
    let parts = [
        (attr::PART_UPLOAD_MS, Window::new(span.window.start, job.submitted_at()).len()),
        (attr::PART_QUEUE_MS, queue.map_or(0, Window::len)),
        (attr::PART_GPU_MS, own_kernels + job.gpu.shared_ns.values().sum::<f64>() as Nanos),
        (attr::PART_COPY_MS, usage.only_copying_ns),
        (attr::PART_BLOCKED_MS, usage.only_waiting_ns),
        (attr::PART_HOST_MS, Nanos::MAX),
    ];
    let mut left = span.window.len();
    for (key, nanos) in parts {
        let part = nanos.min(left);
        left -= part;
        span.attributes.set(key, millis(part as f64));
    }
}

/// A batch's use is split among its members.
pub fn add_host_use(view: &View<'_>, attributes: &mut Attributes) {
    let total = |figure: fn(&HostUse) -> u64| {
        let each = view
            .all
            .iter()
            .filter_map(|work| Some(figure(&work.ended.as_ref()?.host?) / work.members.len() as u64));
        each.reduce(u64::saturating_add)
    };
    attributes.set_known(attr::CPU_MS, total(|host| host.cpu_ns).map(|nanos| millis(nanos as f64)));
    attributes.set_known(attr::VOLUNTARY_SWITCHES, total(|host| host.voluntary_switches));
    attributes.set_known(attr::INVOLUNTARY_SWITCHES, total(|host| host.involuntary_switches));
    attributes.set_known(attr::MINOR_FAULTS, total(|host| host.minor_faults));
    attributes.set_known(attr::MAJOR_FAULTS, total(|host| host.major_faults));
    attributes.set_known(attr::DISK_READ_BYTES, total(|host| host.read_bytes));
    attributes.set_known(attr::DISK_WRITTEN_BYTES, total(|host| host.written_bytes));
}
