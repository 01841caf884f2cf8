use std::collections::BTreeMap;

use opentelemetry_proto::tonic::collector::trace::v1::ExportTraceServiceRequest;
use prost::Message;
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};

use super::backlog::{Batch, Parcel};
use super::encoder::Pending;
use super::*;
use crate::attribution::Engine;
use crate::export::recording::Reader;
use crate::export::resource;
use crate::export::spans::{Converter, Sizes};
use crate::export::transport::Channel;
use crate::model::{Link, Output, Span, SpanContext, SpanId, TraceId, Value, Window};

fn encoder(is_json: bool) -> Encoder {
    let client = reqwest::blocking::Client::builder().tls_certs_only([]).build().unwrap();
    Encoder::new(&Channel::Http { client, is_json }, &resource::instance()).unwrap()
}

fn queue(is_json: bool, batch_spans: usize, backlog: Backlog) -> Queue {
    Queue::new(encoder(is_json), batch_spans, backlog)
}

fn record(id: u64, children: usize, is_vital: bool) -> Record {
    let mut span = Span::new("job", Window::new(1, 2));
    span.children = vec![span.clone(); children];
    let context = SpanContext { trace: TraceId(id.into()), span: SpanId(id), parent: None, tracestate: None };
    Record { context, span, unix_offset: 0, is_vital }
}

fn bodies(queue: &mut Queue) -> Vec<bytes::Bytes> {
    queue.seal_all();
    let batches = std::iter::from_fn(|| queue.backlog.take()).flat_map(|parcel| parcel.batches);
    batches.map(|batch| batch.request().unwrap().into_body()).collect()
}

fn spans(body: &[u8]) -> Vec<opentelemetry_proto::tonic::trace::v1::Span> {
    ExportTraceServiceRequest::decode(body).unwrap().resource_spans.remove(0).scope_spans.remove(0).spans
}

/// How many spans each trace has left.
fn survivors(queue: &mut Queue) -> BTreeMap<u128, usize> {
    let mut counts = BTreeMap::new();
    for span in bodies(queue).iter().flat_map(|body| spans(body)) {
        *counts.entry(u128::from_be_bytes(span.trace_id.try_into().unwrap())).or_default() += 1;
    }
    counts
}

#[test]
fn whole_traces_are_dropped_the_ordinary_first_and_the_oldest_first() {
    // A trace has 7 spans: more than a batch of 3 holds, and not a divisor of 10.
    for batch_spans in [3, 10, 14] {
        let mut queue = queue(false, batch_spans, Backlog::new(42));
        (1..=30).for_each(|id| _ = queue.add(&record(id, 6, id <= 2)));
        assert_eq!(survivors(&mut queue), [1, 2, 27, 28, 29, 30].map(|id| (id, 7)).into());
        assert_eq!(queue.lost(), 24 * 7);

        (1..=30).for_each(|id| _ = queue.add(&record(id, 6, id <= 10)));
        assert_eq!(survivors(&mut queue), (5..=10).map(|id| (id, 7)).collect());
    }
}

#[test]
fn no_more_than_64_mib_wait() {
    // With its head, it takes 1 MiB. It is not packed, since it says that it is.
    let body = bytes::Bytes::from(vec![0; 1023 << 10]);
    let request = http::Request::builder().header("content-encoding", "gzip").body(body).unwrap();
    let mut backlog = Backlog::new(u64::MAX);
    for spans in 1..=100 {
        backlog.add(Parcel { batches: [Batch::new(request.clone(), spans)].into(), is_vital: spans == 1 });
        assert!(backlog.bytes() <= 64 << 20);
    }
    let left: Vec<_> = std::iter::from_fn(|| backlog.take()).map(|parcel| parcel.spans()).collect();
    assert_eq!(left, [1].into_iter().chain(38..=100).collect::<Vec<_>>());
    assert_eq!(backlog.dropped(), (2..38).sum::<u64>());
}

#[test]
fn a_request_stays_under_4_mib_whatever_the_spans_hold() {
    let wide = |bytes| "\u{1}".repeat(bytes);
    let mut huge = record(1, 0, false);
    huge.span = Span::new(wide(5 << 20), huge.span.window)
        .with("text", wide(5 << 20))
        .with("list", vec![String::new(); 1 << 20])
        .with("small", true);
    huge.span.links = vec![Link::new(TraceId(1), SpanId(1), &wide(20_000), &wide(20_000)); 128];
    let mut many = record(2, 100, false);
    many.span.children.iter_mut().for_each(|child| child.attributes.set("text", wide(100_000)));
    let mut long = record(3, 30_000, false);
    long.span.children.iter_mut().for_each(|child| child.attributes.set("list", vec![wide(1); 3]));

    for is_json in [false, true] {
        let mut queue = queue(is_json, usize::MAX, Backlog::new(u64::MAX));
        [&huge, &many, &huge, &long].into_iter().for_each(|record| _ = queue.add(record));
        assert_eq!(queue.waiting(), 1 + 101 + 1 + 30_001);
        let bodies = bodies(&mut queue);
        assert_eq!((bodies.iter().all(|body| body.len() < 4 << 20), queue.lost()), (true, 0));
        if !is_json {
            let cut = spans(&bodies[0]).remove(0);
            assert_eq!((&*cut.attributes[0].key, cut.dropped_attributes_count), ("small", 2));
        }
    }
}

/// Gives every id, time and measure a new value, as real traffic would. Copies would pack too well.
fn vary(span: &mut Span, random: &mut StdRng) {
    span.window = Window::new(
        span.window.start + random.random_range(0..1 << 24),
        span.window.end + (1 << 24) + random.random_range(0..1 << 24),
    );
    for (_, value) in &mut span.attributes.0 {
        match value {
            Value::Float(number) => *number *= random.random_range(0.5..2.0),
            Value::Int(number) => *number = random.random_range(0..=*number),
            _ => {}
        }
    }
    span.links.iter_mut().for_each(|link| link.trace = TraceId(random.random()));
    span.children.iter_mut().for_each(|child| vary(child, random));
}

fn whisper_jobs() -> Vec<Record> {
    let recording = include_bytes!("../../../tests/fixtures/recordings/v1-whisper.jsonl.gz");
    let (mut reader, mut engine) = (Reader::new(&recording[..]).unwrap(), Engine::default());
    let mut jobs = Vec::new();
    while let Some(event) = reader.next_event().unwrap() {
        engine.handle(event, &mut |output| {
            if let Output::Job(job) = output {
                jobs.push(job.record);
            }
        });
    }
    jobs
}

#[test]
fn spans_that_are_encoded_one_by_one_make_the_exporters_own_request() {
    let (mut encoder, converter) = (encoder(false), Converter::from_env(Sizes::PROTOBUF));
    let requests = |encoder: &Encoder| {
        let mut pending = Pending::default();
        whisper_jobs().iter().for_each(|job| encoder.add(converter.convert(job), &mut pending));
        [1, 7, pending.sizes().len() - 8].map(|count| {
            let (head, body) = encoder.request(&mut pending, count).unwrap().into_parts();
            (head.method, head.uri, head.headers, ExportTraceServiceRequest::decode(body).unwrap())
        })
    };
    let ours = requests(&encoder);
    assert!(encoder.envelope.take().is_some());
    assert_eq!(ours, requests(&encoder));
}

#[test]
fn a_minute_of_200_whisper_jobs_a_second_fits() {
    let largest = whisper_jobs().into_iter().max_by_key(|record| record.span.children.len()).unwrap();

    let mut queue = queue(false, DEFAULT_BATCH_SPANS as usize, Backlog::new(u64::MAX));
    let mut random = StdRng::seed_from_u64(0);
    for index in 0..60 * 200 {
        let mut job = largest.clone();
        (job.context.trace, job.context.span) = (TraceId(random.random()), SpanId(random.random()));
        job.unix_offset += index * 5_000_000;
        vary(&mut job.span, &mut random);
        queue.add(&job);
    }
    let (waiting, bytes) = (queue.waiting(), queue.backlog.bytes());
    println!("{waiting} spans wait in {} MiB", bytes >> 20);
    assert_eq!((queue.lost(), waiting > 300_000), (0, true));
    assert_eq!(bodies(&mut queue).iter().map(|body| spans(body).len() as u64).sum::<u64>(), waiting);
}
