//! Turns a record into OpenTelemetry spans.
//!
//! The SDK's tracer cannot make a span whose id was fixed long before its attributes are known,
//! so `SpanData` is built here. That leaves sampling and limits to this file too.

use std::time::{Duration, SystemTime};

use opentelemetry::trace::{self as otel, SpanKind, Status, TraceContextExt, TraceFlags, TraceState};
use opentelemetry::{Array, Context, InstrumentationScope, KeyValue};
use opentelemetry_sdk::trace::{
    Config, SamplingDecision, ShouldSample, SpanData, SpanEvents, SpanLimits, SpanLinks,
};

use crate::model::{Attributes, Nanos, Record, Span, SpanContext, SpanId, TraceId, Value, attr, clip};

/// Follows `OTEL_TRACES_SAMPLER`. Its answer depends only on the trace id and the caller's flag,
/// so the proxy and the exporter agree without asking each other.
pub struct Sampler(Box<dyn ShouldSample>);

impl Sampler {
    pub fn from_env() -> Self {
        Self(Config::default().sampler)
    }

    pub fn keeps(&self, context: &SpanContext) -> bool {
        let parent = context.parent.map(|parent| {
            let remote = span_context(parent.trace, parent.span, parent.sampled, true, TraceState::NONE);
            Context::new().with_remote_span_context(remote)
        });
        let result =
            self.0.should_sample(parent.as_ref(), context.trace.0.into(), "", &SpanKind::Server, &[], &[]);
        result.decision == SamplingDecision::RecordAndSample
    }
}

fn span_context(
    trace: TraceId,
    span: SpanId,
    sampled: bool,
    is_remote: bool,
    state: TraceState,
) -> otel::SpanContext {
    otel::SpanContext::new(
        trace.0.into(),
        span.0.into(),
        TraceFlags::default().with_sampled(sampled),
        is_remote,
        state,
    )
}

pub struct Converter {
    scope: InstrumentationScope,
    limits: SpanLimits,
    max_value_bytes: usize,
}

impl Converter {
    pub fn from_env() -> Self {
        let limit = ["OTEL_SPAN_ATTRIBUTE_VALUE_LENGTH_LIMIT", "OTEL_ATTRIBUTE_VALUE_LENGTH_LIMIT"];
        Self {
            scope: InstrumentationScope::builder("gpuspan").with_version(env!("CARGO_PKG_VERSION")).build(),
            limits: Config::default().span_limits,
            max_value_bytes: limit
                .iter()
                .find_map(|name| std::env::var(name).ok()?.parse().ok())
                .unwrap_or(usize::MAX),
        }
    }

    pub fn convert(&self, record: &Record) -> Vec<SpanData> {
        let mut spans = Vec::new();
        self.add(record, &record.span, None, &mut spans);
        // Children first: whoever sees the job's span then has the whole trace.
        spans.reverse();
        spans
    }

    fn add(&self, record: &Record, span: &Span, parent: Option<SpanId>, spans: &mut Vec<SpanData>) {
        let job = &record.context;
        let id = if parent.is_none() { job.span } else { job.span.derive(spans.len() as u64) };
        let wall = |at: Nanos| {
            SystemTime::UNIX_EPOCH + Duration::from_nanos(at.saturating_add_signed(record.unix_offset))
        };
        let state = job.tracestate.as_deref().and_then(|state| state.parse().ok()).unwrap_or_default();

        let mut events = SpanEvents::default();
        for mark in span.marks.iter().take(self.limits.max_events_per_span as usize) {
            events.events.push(otel::Event::new(
                mark.name,
                wall(mark.at),
                self.key_values(&mark.attributes),
                0,
            ));
        }
        events.dropped_count = (span.marks.len() - events.len()) as u32;
        let mut links = SpanLinks::default();
        for link in span.links.iter().take(self.limits.max_links_per_span as usize) {
            let target = span_context(link.trace, link.span, true, false, TraceState::NONE);
            links.links.push(otel::Link::new(target, self.key_values(&link.attributes), 0));
        }
        links.dropped_count = (span.links.len() - links.len()) as u32;
        let mut attributes = self.key_values(&span.attributes);
        attributes.truncate(self.limits.max_attributes_per_span as usize);

        let is_server = parent.is_none() && span.attributes.get(attr::INCIDENT).is_none();
        let parent_id = parent.or(job.parent.map(|caller| caller.span));
        spans.push(SpanData {
            span_context: span_context(job.trace, id, true, false, state),
            parent_span_id: parent_id.map_or(otel::SpanId::INVALID, |id| id.0.into()),
            parent_span_is_remote: is_server && job.parent.is_some(),
            span_kind: if is_server { SpanKind::Server } else { SpanKind::Internal },
            name: span.name.clone().into(),
            start_time: wall(span.window.start),
            end_time: wall(span.window.end),
            dropped_attributes_count: (span.attributes.0.len() - attributes.len()) as u32,
            attributes,
            events,
            links,
            status: match span.failed {
                true => Status::error(span.attributes.text(attr::ERROR_TYPE).unwrap_or_default().to_owned()),
                false => Status::Unset,
            },
            instrumentation_scope: self.scope.clone(),
        });
        span.children.iter().for_each(|child| self.add(record, child, Some(id), spans));
    }

    fn key_values(&self, attributes: &Attributes) -> Vec<KeyValue> {
        let text = |text: &String| clip(text, self.max_value_bytes).into();
        let convert = |value: &Value| match value {
            Value::Bool(flag) => opentelemetry::Value::Bool(*flag),
            Value::Int(number) => opentelemetry::Value::I64(*number),
            Value::Float(number) => opentelemetry::Value::F64(*number),
            Value::Text(value) => opentelemetry::Value::String(text(value)),
            Value::List(values) => {
                opentelemetry::Value::Array(Array::String(values.iter().map(text).collect()))
            }
        };
        attributes.0.iter().map(|(key, value)| KeyValue::new(*key, convert(value))).collect()
    }
}
