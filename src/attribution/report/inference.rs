//! The OpenTelemetry conventions for generative AI, and what a token cost.

use crate::attribution::job::Job;
use crate::model::{Attributes, SECOND, attr};

/// After the job's GPU time and energy have been set.
pub fn add(job: &Job, attributes: &mut Attributes) {
    let Some(call) = job.response().and_then(|response| response.inference.as_ref()) else { return };
    attributes.set(attr::GEN_AI_OPERATION, call.operation.as_str());
    attributes.set_known(attr::GEN_AI_PROVIDER, call.provider.as_deref());
    attributes.set_known(attr::REQUEST_MODEL, call.request_model.as_deref());
    attributes.set_known(attr::RESPONSE_MODEL, call.response_model.as_deref());
    attributes.set_known(attr::INPUT_TOKENS, call.input_tokens);
    attributes.set_known(attr::OUTPUT_TOKENS, call.output_tokens);
    let first_chunk = call.first_chunk_at.map(|at| at.saturating_sub(job.opened_at) as f64 / SECOND as f64);
    attributes.set_known(attr::TIME_TO_FIRST_CHUNK, first_chunk);
    if !call.finish_reasons.is_empty() {
        attributes.set(attr::FINISH_REASONS, call.finish_reasons.clone());
    }
    let Some(tokens) = call.output_tokens.filter(|tokens| *tokens > 0) else { return };
    for (total, each) in
        [(attr::GPU_TIME_MS, attr::GPU_TIME_PER_TOKEN_MS), (attr::ENERGY_J, attr::ENERGY_PER_TOKEN_J)]
    {
        attributes.set_known(each, attributes.number(total).map(|total| total / tokens as f64));
    }
}
