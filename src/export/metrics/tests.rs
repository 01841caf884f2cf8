use super::instruments::STALE;
use super::jobs::{MAX_FUNCTIONS, MAX_MODELS};
use super::*;
use crate::clock;
use crate::model::{
    Details, DeviceInfo, FinishedJob, Incident, Lanes, Live, MILLISECOND, Party, Reading, Record, SECOND,
    Sample, Span, SpanContext, SpanId, TraceId, Window, attr,
};

fn metrics() -> Metrics {
    Metrics::new(&Resource::builder_empty().build(), None).unwrap()
}

/// The values of the series whose lines have this start and all these parts.
fn values(metrics: &Metrics, start: &str, parts: &[&str]) -> Vec<f64> {
    metrics.publish(Health::new(&Live::default(), &[], None));
    let page = metrics.page().render().unwrap();
    let lines =
        page.lines().filter(|line| line.starts_with(start) && parts.iter().all(|part| line.contains(part)));
    lines.map(|line| line.rsplit(' ').next().unwrap().parse().unwrap()).collect()
}

fn record(id: u64, span: Span) -> Record {
    let context = SpanContext { trace: TraceId(1), span: SpanId(id), parent: None, tracestate: None };
    Record { context, span, unix_offset: 0, is_vital: false }
}

fn span(name: &str) -> Span {
    Span::new(name, Window::new(0, 3 * SECOND))
}

fn job(name: &str, outcome: &str) -> Span {
    span(name).with(attr::JOB, true).with(attr::OUTCOME, outcome)
}

fn count(metrics: &mut Metrics, id: u64, span: Span) {
    let job = FinishedJob { record: record(id, span), user: None, lanes: Lanes::default(), kernels: None };
    metrics.count(&Output::Job(Box::new(job)));
}

fn chat(model: &str, status: u16) -> Span {
    let span = job("POST /v1/chat/completions", "ok").with(attr::GEN_AI_OPERATION, "chat");
    span.with(attr::REQUEST_MODEL, model).with(attr::STATUS_CODE, status)
}

#[test]
fn names_are_bounded_and_those_that_the_app_refused_take_no_place() {
    let mut metrics = metrics();
    for number in 0..150 {
        count(&mut metrics, 1, job(&format!("gradio junk{number}"), "rejected"));
        count(&mut metrics, 1, job(&format!("gradio real{number}"), "ok"));
    }
    let requests = |parts| values(&metrics, "gpuspan_function_requests_total", parts);
    assert_eq!((requests(&["real"]).len(), requests(&["junk"]).len()), (MAX_FUNCTIONS, 0));
    assert_eq!(requests(&["_OTHER"]), [50.0, 150.0]);

    for number in 0..40 {
        count(&mut metrics, 1, chat(&format!("junk{number}"), 404));
        count(&mut metrics, 1, chat(&format!("real{number}"), 200));
    }
    let calls = |parts| values(&metrics, "gen_ai_server_request_duration_seconds_count", parts);
    assert_eq!((calls(&["real"]).len(), calls(&["_OTHER"])), (MAX_MODELS, vec![48.0]));

    for (route, status) in [("/junk/gradio_api/call/{name}", 404_u32), ("/real", 200)] {
        let span = job("GET", "ok").with(attr::METHOD, "GET").with(attr::ROUTE, route);
        count(&mut metrics, 1, span.with(attr::STATUS_CODE, status));
    }
    let routed = |parts| values(&metrics, "http_server_request_duration_seconds_count", parts).len();
    assert_eq!((routed(&["/junk"]), routed(&["/real"])), (0, 1));
}

#[test]
fn a_name_cannot_forge_a_series() {
    let mut metrics = metrics();
    count(&mut metrics, 1, chat("a\"} 1\nforged{b=\"\\", 200));
    assert_eq!(values(&metrics, "forged", &[]), [0.0; 0]);
    assert_eq!(values(&metrics, "gen_ai_server_request_duration_seconds_count", &["forged"]), [1.0]);
}

#[test]
fn tokens_are_timed_after_the_first_and_only_in_streams_that_succeed() {
    let mut metrics = metrics();
    let tokens = |model, output: u32| chat(model, 200).with(attr::OUTPUT_TOKENS, output);
    let stream = |model, output| tokens(model, output).with(attr::TIME_TO_FIRST_CHUNK, 1.0);
    let broken = stream("broken", 5).with(attr::ERROR_TYPE, "_OTHER");
    for span in
        [stream("many", 5).with(attr::INPUT_TOKENS, 7u32), stream("one", 1), tokens("whole", 5), broken]
    {
        count(&mut metrics, 1, span);
    }
    assert_eq!(values(&metrics, "gen_ai_server_time_per_output_token_seconds_sum", &[]), [0.5]);
    assert_eq!(values(&metrics, "gen_ai_server_time_to_first_token_seconds_sum", &[]), [1.0; 2]);
    assert_eq!(values(&metrics, "gen_ai_server_request_duration_seconds_sum", &[]), [3.0; 4]);
    assert_eq!(values(&metrics, "gpuspan_tokens_total", &["input"]), [7.0]);
    assert_eq!(values(&metrics, "gpuspan_tokens_total", &["output"]).iter().sum::<f64>(), 16.0);
}

#[test]
fn late_work_has_a_cost_but_is_no_request_and_an_unknown_figure_has_no_series() {
    let mut metrics = metrics();
    count(&mut metrics, 1, job("gradio speak", "cancelled"));
    assert_eq!(values(&metrics, "gpuspan_function_gpu", &[]), [0.0; 0]);
    let late = span("late speak").with(attr::LATE, true).with(attr::API_NAME, "speak");
    count(&mut metrics, 2, late.with(attr::GPU_TIME_MS, 1500.0));
    assert_eq!(values(&metrics, "gpuspan_function_gpu", &["\"speak\""]), [1.5]);
    assert_eq!(values(&metrics, "gpuspan_function_requests_total", &[]), [1.0]);
}

#[test]
fn an_incident_counts_once_whether_it_comes_before_or_after_its_victim() {
    let mut metrics = metrics();
    assert_eq!(values(&metrics, "gpuspan_incidents_total", &[]), [0.0; 10]);
    let tell = |metrics: &mut Metrics, victim| {
        for (cause, is_due_for_export) in [("unknown", false), ("own_demand", true), ("own_demand", false)] {
            let span = span("oom").with(attr::ERROR_TYPE, "gpu_out_of_memory").with(attr::OOM_CAUSE, cause);
            let name = "POST /users/alice".to_owned();
            let party =
                Party { trace_id: TraceId(1), span_id: SpanId(victim), name, user: None, input: None };
            let details = Details { victims: vec![party], ..Details::default() };
            let incident = Incident { record: record(9, span), details, news: Vec::new(), is_due_for_export };
            metrics.count(&Output::Incident(Box::new(incident)));
        }
    };
    let victim = || job("POST /users/{name}", "error").with(attr::INCIDENT_ID, "9");
    tell(&mut metrics, 1);
    (1..=3).for_each(|id| count(&mut metrics, id, victim()));
    tell(&mut metrics, 2);
    let totals = values(&metrics, "gpuspan_incidents_total", &[]);
    assert_eq!((totals.len(), totals.iter().sum()), (10, 2.0));
    assert_eq!(values(&metrics, "gpuspan_function_incidents_total", &["{name}", "own_demand"]), [2.0]);
}

#[test]
fn a_devices_totals_outlast_a_reset_and_its_stale_figures_have_no_series() {
    let (mut metrics, now) = (metrics(), clock::now());
    let reading = Reading { temperature_c: Some(60), throttle: Some(0x40), ..Reading::default() };
    let read = DeviceEvent::Read { index: 0, reading };
    metrics.device_event(0, &DeviceEvent::Found(DeviceInfo::default()));
    metrics.device_event(now - 2 * STALE, &read);
    assert_eq!(values(&metrics, "hw_", &[]), [0.0; 0]);

    metrics.device_event(now - 250 * MILLISECOND, &read);
    metrics.device_event(now, &read);
    for counter in [90_000, 93_000, 500, 2500] {
        let sample = Sample { energy_mj: Some(counter), ..Sample::default() };
        metrics.device_event(now, &DeviceEvent::Sampled { index: 0, sample });
    }
    assert_eq!(values(&metrics, "hw_", &[]), [5.0, 60.0]);
    assert_eq!(values(&metrics, "gpuspan_gpu_throttled", &["hw_thermal"]), [0.25]);
    metrics.device_event(now - STALE, &read);
    assert_eq!(values(&metrics, "hw_", &[]), [0.0; 0]);
}
