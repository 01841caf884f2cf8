//! Reads the model, the tokens and the ending of a call of an OpenAI-compatible, Ollama or KServe
//! API as its bytes pass, in bounded memory. No prompt or generated text comes out.

mod answer;
mod form;
mod message;
pub mod route;
#[cfg(test)]
mod tests;

use std::io::Write;

use flate2::write::GzDecoder;
use http::{HeaderMap, StatusCode};

use self::answer::{Answer, Framing};
use self::form::Form;
use self::message::Question;
use self::route::{Api, Endpoint};
use super::headers::{encoding, header};
use super::json::Scanner;
use super::sse::Splitter;
use crate::model::{Failure, Inference, Nanos};

/// Deflate grows at most about a thousandfold, so this bounds what one step gives.
const GUNZIP_STEP_BYTES: usize = 256;

enum Asking {
    Unread,
    Json(Scanner<Question>),
    Form(Box<Form>),
}

pub struct Call {
    endpoint: Endpoint,
    asking: Asking,
    provider: Option<&'static str>,
    answer: Option<Answer>,
    gunzip: Option<GzDecoder<Vec<u8>>>,
    /// How much of the answer is still JSON. Triton puts binary tensors after it.
    json_bytes: usize,
}

impl Call {
    pub fn open(endpoint: Endpoint, headers: &HeaderMap) -> Self {
        let asking = match header(headers, "content-type") {
            _ if endpoint.api == Api::KServe || encoding(headers).is_some() => Asking::Unread,
            Some(kind) if kind.to_ascii_lowercase().starts_with("multipart/") => {
                Form::new(kind).map_or(Asking::Unread, |form| Asking::Form(Box::new(form)))
            }
            // `curl -d` calls its JSON a form, and the servers accept that.
            _ => Asking::Json(Scanner::default()),
        };
        Self { endpoint, asking, provider: None, answer: None, gunzip: None, json_bytes: usize::MAX }
    }

    pub fn request_data(&mut self, bytes: &[u8]) {
        match &mut self.asking {
            Asking::Unread => {}
            Asking::Json(scanner) => scanner.feed(bytes),
            Asking::Form(form) => form.feed(bytes),
        }
    }

    pub fn response_head(&mut self, status: StatusCode, headers: &HeaderMap) {
        self.provider = (header(headers, "server") == Some("llama.cpp")).then_some("llama.cpp");
        let kind = header(headers, "content-type").unwrap_or_default().to_ascii_lowercase();
        let json_bytes =
            header(headers, "inference-header-content-length").and_then(|text| text.parse().ok());
        let framing = match kind.split(';').next().unwrap_or_default().trim() {
            _ if !status.is_success() => return,
            "text/event-stream" => Framing::Events(Splitter::default()),
            "application/x-ndjson" | "application/jsonl" => Framing::Lines,
            "application/json" => Framing::Whole,
            _ if json_bytes.is_some() => Framing::Whole,
            _ => return,
        };
        match encoding(headers) {
            Some("gzip") => self.gunzip = Some(GzDecoder::new(Vec::new())),
            Some(_) => return,
            None => {}
        }
        self.json_bytes = json_bytes.unwrap_or(usize::MAX);
        // Silence has no transcript, and a Triton model need not answer.
        let must_speak = self.endpoint.api != Api::KServe && self.endpoint.operation != "transcription";
        self.answer = Some(Answer::new(framing, must_speak));
    }

    pub fn response_data(&mut self, bytes: &[u8], now: Nanos) {
        let Some(answer) = &mut self.answer else { return };
        let mut feed = |bytes: &[u8]| {
            let json = &bytes[..bytes.len().min(self.json_bytes)];
            self.json_bytes -= json.len();
            answer.feed(json, now);
        };
        let Some(gunzip) = &mut self.gunzip else { return feed(bytes) };
        let unzipped = bytes.chunks(GUNZIP_STEP_BYTES).try_for_each(|step| {
            gunzip.write_all(step).and_then(|()| gunzip.flush())?;
            feed(&std::mem::take(gunzip.get_mut()));
            std::io::Result::Ok(())
        });
        if unzipped.is_err() {
            self.answer = None;
        }
    }

    /// `None` if only the path looked like the API's.
    pub fn finish(self) -> Option<(Inference, Option<Failure>)> {
        let request_model = match self.asking {
            Asking::Unread => self.endpoint.model,
            Asking::Json(mut scanner) => scanner.finish().model,
            Asking::Form(form) => form.model,
        };
        let (found, failure) = self.answer.map(Answer::finish).unwrap_or_default();
        let is_proven = request_model.is_some()
            || found.response_model.is_some()
            || (self.endpoint.api == Api::OpenAi && self.endpoint.template.is_some());
        let inference = Inference {
            operation: self.endpoint.operation.to_owned(),
            provider: self.provider.map(str::to_owned).or(found.provider),
            request_model,
            ..found
        };
        is_proven.then_some((inference, failure))
    }
}
