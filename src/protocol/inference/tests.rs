use std::io::Write;

use flate2::write::GzEncoder;
use http::{HeaderMap, Method, StatusCode};
use rand::prelude::*;

use super::{Call, route};
use crate::fuzz::{Splitter, however_split};
use crate::model::{Failure, FailureKind, Inference, Progress};

const CHAT: &str = "/v1/chat/completions";
const JSON: &str = "content-type: application/json";
const EVENTS: &str = "content-type: text/event-stream; charset=utf-8";
const LINES: &str = "content-type: application/x-ndjson";
const ASKED: (&str, &[u8]) =
    (JSON, br#"{"messages":[{"model":"hush","content":"hush \"model\":"}],"model":"m"}"#);
const WORD: &str = r#"data: {"model":"r","choices":[{"delta":{"content":"hush 语"},"finish_reason":null}]}"#;
const STOP: &str = r#"data: {"choices":[{"finish_reason":"stop","index":0}],"usage":null,"error":null}"#;

type Read = Option<(Inference, Option<Failure>)>;

fn headers(lines: &str) -> HeaderMap {
    let pairs = lines.lines().filter_map(|line| line.split_once(": "));
    pairs.map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap())).collect()
}

/// Also checks that the result is the same wherever the chunks split, and holds none of the text.
fn read(path: &str, request: (&str, &[u8]), answer: (&str, &[u8])) -> Read {
    let mut rng = StdRng::seed_from_u64(6);
    let read_by = |split: Splitter<'_>| {
        let mut call = Call::open(route::classify(&Method::POST, path).unwrap(), &headers(request.0));
        split(request.1).into_iter().for_each(|chunk| call.request_data(chunk));
        call.response_head(StatusCode::OK, &headers(answer.0));
        split(answer.1).into_iter().for_each(|chunk| call.response_data(chunk, 7));
        call.finish()
    };
    let whole = (0..100).fold(None, |_, _| however_split(&mut rng, read_by));
    assert!(!format!("{whole:?}").contains("hush"));
    whole
}

fn stream(path: &str, events: &[&str]) -> (Inference, Option<Failure>) {
    let body: String = events.iter().map(|event| format!("{event}\r\n\r\n")).collect();
    read(path, ASKED, (EVENTS, body.as_bytes())).unwrap()
}

#[test]
fn a_whole_answer_plain_or_gzipped() {
    let body = br#"{"choices":[{"index":1,"finish_reason":"length","message":{"content":"hush","error":1}},
        {"finish_reason":"hush now","index":0}],"model":"r",
        "usage":{"prompt_tokens":9,"completion_tokens":4,"prompt_tokens_details":{"input_tokens":1}}}"#;
    let expected = Inference {
        operation: "chat".into(),
        request_model: Some("m".into()),
        response_model: Some("r".into()),
        input_tokens: Some(9),
        output_tokens: Some(4),
        finish_reasons: vec!["_OTHER".into(), "length".into()],
        ..Inference::default()
    };
    assert_eq!(read(CHAT, ASKED, (JSON, body)), Some((expected.clone(), None)));
    let mut zipped = GzEncoder::new(Vec::new(), flate2::Compression::fast());
    zipped.write_all(body).unwrap();
    let head = format!("{JSON}\ncontent-encoding: gzip");
    assert_eq!(read(CHAT, ASKED, (&head, &zipped.finish().unwrap())), Some((expected, None)));
    assert_eq!(read(CHAT, ASKED, (&head, body)).unwrap().0.progress, Progress::Unknown);
}

#[test]
fn a_stream_says_how_far_it_got() {
    let second = r#"data: {"choices":[{"index":1,"finish_reason":""}]}"#;
    let cases: [(&[&str], _); 9] = [
        (&[WORD, STOP, "data: [DONE]"], Progress::Finished),
        (&[WORD, STOP], Progress::Finished),
        (&[WORD, "data: [DONE]"], Progress::Finished),
        (&[WORD, "data: {}"], Progress::Midway),
        (&[WORD, second, STOP], Progress::Midway),
        (&[": ping"], Progress::Midway),
        (&["data: hush"], Progress::Unknown),
        (&[WORD, r#"data: {"error":{"message":"hush"}}"#, "data: [DONE]"], Progress::Failed),
        (&[WORD, STOP, "event: error\r\ndata: hush"], Progress::Failed),
    ];
    for (events, progress) in cases {
        assert_eq!(stream(CHAT, events).0.progress, progress, "{events:?}");
    }
}

#[test]
fn only_an_errors_text_tells_of_a_failure() {
    let talk = r#"data: {"choices":[{"text":"RuntimeError: CUDA error: out of memory"}]}"#;
    assert_eq!(stream(CHAT, &[talk, r#"data: {"error":"hush"}"#]).1, None);
    let long =
        format!(r#"data: {{"error":"{}\nRuntimeError: CUDA error: out of memory"}}"#, "hush ".repeat(300));
    assert_eq!(stream(CHAT, &[WORD, &long]).1.unwrap().kind, FailureKind::DeviceOom);
}

#[test]
fn the_first_chunk_is_the_first_whole_message() {
    let mut call = Call::open(route::classify(&Method::POST, CHAT).unwrap(), &HeaderMap::new());
    call.response_head(StatusCode::OK, &headers(EVENTS));
    for (now, chunk) in (1..).zip([": ping\n\n", WORD, "\n\n", STOP, "\n\n"]) {
        call.response_data(chunk.as_bytes(), now);
    }
    let (found, _) = call.finish().unwrap();
    assert_eq!((found.first_chunk_at, found.input_tokens, found.output_tokens), (Some(3), None, None));
}

#[test]
fn ollamas_lines() {
    let body = br#"{"model":"r","response":"hush","done":false}
        {"model":"r","done":true,"done_reason":"stop","total_duration":5,"prompt_eval_count":3,"eval_count":2}"#;
    let (found, _) = read("/api/generate", ASKED, (LINES, body)).unwrap();
    assert_eq!(
        (found.input_tokens, found.output_tokens, found.progress),
        (Some(3), Some(2), Progress::Finished)
    );
    assert_eq!((found.provider.as_deref(), found.finish_reasons), (Some("ollama"), vec!["stop".to_owned()]));
    for end in 0..body.len() {
        let mut call = Call::open(route::classify(&Method::POST, "/api/chat").unwrap(), &HeaderMap::new());
        call.request_data(ASKED.1);
        call.response_head(StatusCode::OK, &headers(LINES));
        call.response_data(&body[..end], 1);
        assert_eq!(call.finish().unwrap().0.progress, Progress::Midway, "cut at {end}");
    }
}

#[test]
fn the_model_field_after_a_file_that_imitates_it() {
    let field = "Content-Disposition: form-data; name=\"model\"";
    let form = format!(
        "--xyz\r\n{field}; filename=\"a\"\r\n\r\nhush\r\n--xy\r\n{field}\r\n\r\nhush\r\n\
         --xyz\r\n{field}\r\n\r\nwhisper\r\n--xyz--\r\n"
    );
    let request = ("content-type: multipart/form-data; boundary=\"xyz\"", form.as_bytes());
    let (found, _) =
        read("/v1/audio/transcriptions", request, ("content-type: text/plain", b"hush")).unwrap();
    assert_eq!(found.request_model.as_deref(), Some("whisper"));
}

#[test]
fn kserve_names_the_model_in_the_path_and_has_no_last_message() {
    let path = "/v2/models/a%20b/versions/3/generate_stream";
    let template = route::classify(&Method::POST, path).unwrap().template;
    assert_eq!(template.as_deref(), Some("/v2/models/{name}/versions/{version}/generate_stream"));
    let (found, _) = stream(path, &[r#"data: {"model_name":"r","text_output":"hush"}"#]);
    assert_eq!((found.request_model.as_deref(), found.progress), (Some("a b"), Progress::Unknown));
    let cut = read(path, ASKED, (EVENTS, b"data: {}\n\ndata: {\"text_output\":\"hush")).unwrap();
    assert_eq!(cut.0.progress, Progress::Midway);

    let head = "content-type: application/octet-stream\ninference-header-content-length: 18";
    let (found, _) = read("/v2/models/m/infer", ASKED, (head, br#"{"model_name":"r"}{"error":1,["#)).unwrap();
    assert_eq!((found.response_model.as_deref(), found.progress), (Some("r"), Progress::Unknown));
}

#[test]
fn a_path_alone_proves_little() {
    assert_eq!(read("/api/chat", (JSON, br#"{"data":["hush"]}"#), (JSON, br#"{"error":"hush"}"#)), None);
    assert!(read("/openai/v1/completions", ASKED, (JSON, b"{}")).is_some());
    assert_eq!(route::classify(&Method::GET, CHAT), None);
}
