//! A span for each named stage, however often it was entered. It includes the stages within it.

use std::collections::HashMap;

use super::{gpu, phases};
use crate::attribution::job::Work;
use crate::attribution::lifecycle::View;
use crate::attribution::probes::Probes;
use crate::attribution::usage::{Usage, tally};
use crate::model::{Span, Tag, attr, millis};
use crate::protocol::kernel_name;

const MAX_STAGES: usize = 32;
const TOP_KERNELS: usize = 5;

pub fn add(view: &View<'_>, usage: &Usage, probes: &Probes, span: &mut Span) {
    let kernels = gpu::has_kernel_records(view.job, usage).then_some((usage, probes));
    let mut room = MAX_STAGES;
    for work in view.all.iter().filter(|work| work.stages.len() <= MAX_STAGES) {
        let Some(left) = room.checked_sub(work.stages.len()) else { break };
        room = left;
        // A stage whose parent never ended, as in a thread that outlived the job, moves up.
        let outermost = work
            .stages
            .iter()
            .filter(|(tag, stage)| stage.parent >= **tag || !work.stages.contains_key(&stage.parent));
        span.children.extend(outermost.map(|(tag, _)| stage(work, *tag, kernels).0));
    }
}

/// The stage's span, and the tags of it and of all within it. Inner stages have higher tags.
fn stage(work: &Work, tag: Tag, kernels: Option<(&Usage, &Probes)>) -> (Span, Vec<Tag>) {
    let own = &work.stages[&tag];
    let mut span = phases::child(&own.name, own.steps, "hook").with(attr::STAGE, true);
    let mut tags = vec![tag];
    for (inner, _) in work.stages.range(tag..).skip(1).filter(|(_, inner)| inner.parent == tag) {
        let (child, within) = stage(work, *inner, kernels);
        span.children.push(child);
        tags.extend(within);
    }
    span.attributes
        .set_known(attr::GPU_EVENTS_MS, work.events_ns.get(&tag).map(|nanos| millis(*nanos as f64)));
    if let Some((usage, probes)) = kernels {
        let (mut count, mut time, mut by_name) = (0, 0, HashMap::new());
        for ((_, name), total) in usage.by_stage.iter().filter(|((stage, _), _)| tags.contains(stage)) {
            count += total.count;
            time = total.time.saturating_add(time);
            name.inspect(|name| tally(&mut by_name, *name, *total));
        }
        let top = gpu::ranked(&by_name).into_iter().take(TOP_KERNELS).map(|(name, total)| {
            format!(
                "{} x{} {:.3} ms",
                kernel_name::short(probes.kernel_name(*name)),
                total.count,
                millis(total.time as f64)
            )
        });
        span.attributes.set(attr::KERNEL_COUNT, count);
        span.attributes.set(attr::KERNEL_TIME_MS, millis(time as f64));
        span.attributes.set(attr::KERNEL_TOP, top.collect::<Vec<_>>());
    }
    (span, tags)
}
