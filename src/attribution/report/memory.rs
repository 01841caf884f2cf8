//! A job's own memory, and the size of its input.

use crate::attribution::lifecycle::View;
use crate::attribution::memory::Leak;
use crate::model::{Attributes, InputSize, Mark, Party, Span, attr, rounded, size};

/// A smaller request is only its envelope.
const NOTABLE_BODY_BYTES: u64 = 10_000;

fn input_size(view: &View<'_>) -> InputSize {
    // A batch's input is not one job's.
    view.all
        .iter()
        .filter(|work| work.members.len() == 1)
        .fold(InputSize::default(), |all, work| all.plus(work.input))
}

/// A batch's memory is split among its members.
pub fn add(view: &View<'_>, attributes: &mut Attributes) {
    let input = input_size(view);
    attributes.set_known(attr::AUDIO_SECONDS, input.audio_seconds.map(rounded));
    attributes.set_known(attr::IMAGE_WIDTH, input.image.map(|(width, _)| width));
    attributes.set_known(attr::IMAGE_HEIGHT, input.image.map(|(_, height)| height));

    let known = || view.all.iter().filter(|work| work.memory.is_known());
    let pool = view.all.iter().filter_map(|work| work.memory.pool).max();
    attributes.set_known(attr::POOL_ALLOCATED_BYTES, pool.map(|(allocated, _)| allocated));
    attributes.set_known(attr::POOL_RESERVED_BYTES, pool.map(|(_, reserved)| reserved));
    let Some(peak) = known().map(|work| work.memory.peak / work.members.len() as u64).max() else { return };
    let retained =
        known().map(|work| work.memory.retained / work.members.len() as u64).fold(0, u64::saturating_add);
    attributes.set(attr::MEMORY_PEAK_BYTES, peak.max(retained));
    attributes.set(attr::MEMORY_RETAINED_BYTES, retained);
    let is_pooled = known().any(|work| work.memory.is_pooled == Some(true));
    attributes.set(attr::MEMORY_METHOD, if is_pooled { "allocator" } else { "driver" });
}

/// For example `310 MB upload, 53 min of audio`.
pub fn input_in_words(view: &View<'_>) -> Option<String> {
    let body = view
        .job
        .response()
        .map(|response| response.request_bytes)
        .filter(|bytes| *bytes >= NOTABLE_BODY_BYTES);
    let upload = view.job.uploads.map(|upload| upload.bytes).or(body).map(|bytes| match bytes {
        ..1_000_000 => format!("{} kB upload", bytes.div_ceil(1000)),
        _ => format!("{:.0} MB upload", bytes as f64 / 1e6),
    });
    let input = input_size(view);
    let audio = input.audio_seconds.map(|seconds| match seconds {
        ..120.0 => format!("{seconds:.0} s of audio"),
        _ => format!("{:.0} min of audio", seconds / 60.0),
    });
    let image = input.image.map(|(width, height)| format!("{width}x{height} image"));
    let parts: Vec<_> = [upload, audio, image].into_iter().flatten().collect();
    (!parts.is_empty()).then(|| parts.join(", "))
}

/// Marks the span, and returns the warning.
pub fn add_leak(Leak { held, per_call, calls_left }: Leak, party: &Party, span: &mut Span) -> String {
    let mut attributes = Attributes::default();
    attributes.set(attr::LEAK_HELD_BYTES, held);
    attributes.set(attr::LEAK_BYTES_PER_REQUEST, per_call);
    attributes.set(attr::LEAK_REQUESTS_LEFT, calls_left);
    span.attributes.0.extend(attributes.0.clone());
    span.marks.push(Mark { name: "gpu.memory.leak", at: span.window.end, attributes });
    format!(
        "{} seems to leak GPU memory: its finished requests hold {}, about {} more with each. At that rate the card \
         is full in about {calls_left} requests. Look for tensors that it leaves in a global, a cache or session state",
        party.function(),
        size(held),
        size(per_call),
    )
}
