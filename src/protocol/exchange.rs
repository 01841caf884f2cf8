//! Watches one HTTP exchange and says what it was. It only reads: nothing here can change,
//! hold back or fail the traffic.

use std::net::SocketAddr;
use std::sync::Arc;

use http::request::Parts;
use http::{HeaderMap, StatusCode};
use percent_encoding::percent_decode_str;

use super::excerpt::Excerpt;
use super::gradio::bodies::{Asked, ConfigReader, PageSniffer, Said};
use super::gradio::route::{self, Matched, Route};
use super::gradio::streams::{Kind, Stream, rpc_ticket};
use super::gradio::{Api, Site};
use super::headers::{encoding, header};
use super::json::Scanner;
use super::{audio, grpc, inference, request};
use crate::model::{
    Answer, Call, Digest, End, Fact, Failure, Function, GrpcStatus, MAX_NAME_BYTES, Nanos, QueueEvent,
    Request, Response, Role, SpanContext, SpanId, Via, clip,
};

enum Reader {
    Nothing,
    Json(Box<Scanner<Said>>),
    Stream(Box<Stream>),
    Config(Box<ConfigReader>),
    Page(PageSniffer),
    /// A 4xx is not read: it may quote the request.
    ServerError(Excerpt),
    /// With its status, once that has come.
    Grpc(Option<(GrpcStatus, Option<Failure>)>),
}

pub struct Exchange {
    site: Arc<Site>,
    id: SpanId,
    gradio: Option<Matched>,
    /// The folder of the path: the app's root, should this turn out to be its page.
    folder: String,
    is_gradio_page: bool,
    session_in_query: Option<Digest>,
    asked: Option<Box<Scanner<Asked>>>,
    reader: Reader,
    /// Beside the other readers, since Ollama's paths may also be Gradio's.
    inference: Option<Box<inference::Call>>,
    audio: Option<Box<audio::Listener>>,
    status: Option<StatusCode>,
    received: Option<Nanos>,
    request_bytes: u64,
    response_bytes: u64,
}

impl Exchange {
    pub fn open(site: Arc<Site>, head: &Parts, peer: SocketAddr, context: SpanContext) -> (Self, Request) {
        let path = head.uri.path();
        let is_grpc = grpc::is_call(head);
        let gradio = route::classify(&head.method, path, &site).filter(|_| !is_grpc);
        let endpoint = inference::route::classify(&head.method, path).filter(|_| !is_grpc);
        let id = context.span;
        let mut request = request::describe(head, peer, context, gradio.as_ref());
        request.inference_route = endpoint.as_ref().and_then(|endpoint| endpoint.template.clone());
        let has_fields = gradio.as_ref().is_some_and(|matched| {
            use Route::{Call, Cancel, Feed, Join, Mcp, Reset, Run};
            matches!(matched.route, Join | Call { .. } | Run { .. } | Cancel | Reset | Feed { .. } | Mcp)
        });
        let session = gradio.as_ref().and(head.uri.query()).and_then(session_in);
        let exchange = Self {
            id,
            gradio,
            folder: path.rsplit_once('/').map_or("", |(folder, _)| folder).to_owned(),
            is_gradio_page: false,
            session_in_query: session.map(|session| site.salt.digest(&session)),
            asked: has_fields.then(Box::default),
            reader: if is_grpc { Reader::Grpc(None) } else { Reader::Nothing },
            inference: endpoint.map(|endpoint| Box::new(inference::Call::open(endpoint, &head.headers))),
            audio: None,
            status: None,
            received: None,
            request_bytes: 0,
            response_bytes: 0,
            site,
        };
        (exchange, request)
    }

    /// Has the audio files in the request's body handed to `intake`.
    pub fn listen_for_audio(&mut self, headers: &HeaderMap, intake: &audio::Intake) {
        self.audio = audio::Listener::open(self.id, headers, intake).map(Box::new);
    }

    pub fn gradio(&self) -> Option<&Matched> {
        self.gradio.as_ref()
    }

    pub fn request_data(&mut self, bytes: &[u8]) {
        self.request_bytes += bytes.len() as u64;
        if let Some(asked) = &mut self.asked {
            asked.feed(bytes);
        }
        if let Some(call) = &mut self.inference {
            call.request_data(bytes);
        }
        if let Some(listener) = &mut self.audio {
            listener.feed(bytes);
        }
    }

    pub fn request_end(&mut self, now: Nanos) {
        self.received.get_or_insert(now);
        if let Some(listener) = &mut self.audio {
            listener.end();
        }
    }

    pub fn response_head(&mut self, status: StatusCode, headers: &HeaderMap, emit: &mut impl FnMut(Fact)) {
        self.status = Some(status);
        if matches!(self.reader, Reader::Grpc(_)) {
            return self.response_trailers(headers);
        }
        if let Some(call) = &mut self.inference {
            call.response_head(status, headers);
        }
        let encoded = encoding(headers).is_some();
        if status.is_server_error() && !encoded {
            self.reader = Reader::ServerError(Excerpt::default());
        }
        if !status.is_success() || encoded {
            return;
        }
        let is = |wanted| header(headers, "content-type").is_some_and(|found| found.starts_with(wanted));
        let events = is("text/event-stream");
        if events && let Some(stream) = self.open_stream(emit) {
            self.reader = stream;
            return;
        }
        self.reader = match self.gradio.as_ref().map(|matched| &matched.route) {
            Some(Route::Config) => Reader::Config(Box::default()),
            Some(Route::Join | Route::Call { .. } | Route::Run { .. } | Route::Upload | Route::Mcp)
                if !events =>
            {
                Reader::Json(Box::default())
            }
            None if is("text/html") => Reader::Page(PageSniffer::default()),
            _ => Reader::Nothing,
        };
    }

    /// `None` unless the request asks for one of Gradio's streams.
    fn open_stream(&self, emit: &mut impl FnMut(Fact)) -> Option<Reader> {
        let salt = self.site.salt;
        let (kind, channel) = match &self.gradio.as_ref()?.route {
            Route::SessionStream => (Kind::Session, self.session_in_query),
            Route::CallStream { event } => (Kind::Call, Some(salt.digest(event))),
            Route::Mcp => (Kind::McpReply, None),
            Route::McpStream => (Kind::McpSession, None),
            _ => return None,
        };
        let stream = Stream::open(kind, channel, salt, &mut |event| emit(Fact::Queue(event)));
        Some(Reader::Stream(Box::new(stream)))
    }

    pub fn response_data(&mut self, bytes: &[u8], now: Nanos, emit: &mut impl FnMut(Fact)) {
        self.response_bytes += bytes.len() as u64;
        if let Some(call) = &mut self.inference {
            call.response_data(bytes, now);
        }
        match &mut self.reader {
            Reader::Nothing | Reader::Grpc(_) => {}
            Reader::Json(scanner) => scanner.feed(bytes),
            Reader::Config(scanner) => scanner.feed(bytes),
            Reader::ServerError(excerpt) => excerpt.feed(bytes),
            Reader::Stream(stream) => stream.feed(bytes, &mut |event| emit(Fact::Queue(event))),
            Reader::Page(sniffer) => {
                if sniffer.finds_gradio(bytes) {
                    self.site.found_app(&self.folder, Api::Bare);
                    self.is_gradio_page = true;
                    self.reader = Reader::Nothing;
                }
            }
        }
    }

    pub fn response_trailers(&mut self, trailers: &HeaderMap) {
        if let Reader::Grpc(status) = &mut self.reader {
            *status = grpc::status(trailers).or(*status);
        }
    }

    pub fn close(mut self, end: End, emit: &mut impl FnMut(Fact)) {
        // An app that dies before it has answered has cut the stream all the same.
        if end == End::Broken
            && !matches!(self.reader, Reader::Stream(_))
            && self.status.is_none_or(|status| status == StatusCode::BAD_GATEWAY)
            && let Some(stream) = self.open_stream(emit)
        {
            self.reader = stream;
        }
        let asked = self.asked.take().map(|mut asked| asked.finish()).unwrap_or_default();
        let (role, files) = match self.gradio.take() {
            Some(matched) => self.conclude(&matched, asked, end, emit),
            None if self.is_gradio_page => (Role::Plumbing, Vec::new()),
            None => (Role::Plain, Vec::new()),
        };
        let call = self.inference.filter(|_| role == Role::Plain);
        let (inference, failure_in_stream) = call.and_then(|call| call.finish()).unzip();
        let (grpc_status, failure) = match self.reader {
            Reader::Grpc(Some((status, failure))) => (Some(status), failure),
            Reader::ServerError(excerpt) => (None, excerpt.failure()),
            _ => (None, failure_in_stream.flatten()),
        };
        emit(Fact::Closed(Box::new(Response {
            id: self.id,
            status: self.status.map(|status| status.as_u16()),
            end,
            role,
            received: self.received,
            request_bytes: self.request_bytes,
            response_bytes: self.response_bytes,
            files,
            are_audio: self.audio.map(|listener| listener.finish()).unwrap_or_default(),
            failure: failure.map(Box::new),
            inference: inference.map(Box::new),
            grpc_status,
        })));
    }

    /// Decides what an exchange on one of Gradio's paths was, and which files it concerned.
    fn conclude(
        &mut self,
        matched: &Matched,
        asked: Asked,
        end: End,
        emit: &mut impl FnMut(Fact),
    ) -> (Role, Vec<Digest>) {
        let salt = self.site.salt;
        let app = salt.digest(&matched.root);
        let digests = |paths: &[String]| paths.iter().map(|path| salt.digest(path)).collect::<Vec<_>>();
        let accepted = self.status.is_some_and(|status| status.is_success());
        let (mut said, mut reply, mut proven) = (Said::default(), None, false);
        match &mut self.reader {
            Reader::Json(scanner) => said = scanner.finish(),
            Reader::Stream(stream) => {
                reply = stream.reply;
                stream.close(end).into_iter().for_each(|event| emit(Fact::Queue(event)));
            }
            Reader::Config(scanner) => {
                if let Some(names) = scanner.finish().functions().filter(|_| end == End::Complete) {
                    emit(Fact::Functions { app, names });
                    proven = true;
                }
            }
            Reader::Nothing | Reader::Page(_) | Reader::ServerError(_) | Reader::Grpc(_) => {}
        }

        let named = |name: &str| Function::Named(clip(name, MAX_NAME_BYTES));
        let indexed = asked.fn_index.map(|index| Function::Indexed { app, index });
        let ticket = said.event.as_ref().map(|event| Answer::Ticket(salt.digest(event)));
        let call = match &matched.route {
            Route::Join => {
                proven = ticket.is_some() && indexed.is_some();
                Some((Via::Queue, indexed.unwrap_or(Function::Unknown), ticket))
            }
            Route::Call { name } => {
                proven = ticket.is_some();
                Some((Via::Call, named(name), ticket))
            }
            Route::Run { name } => {
                let result = said.direct_result();
                proven = result.is_some();
                Some((Via::Run, indexed.unwrap_or_else(|| named(name)), result.map(Answer::Result)))
            }
            Route::Mcp if asked.calls_tool => {
                let later = self.session_in_query.zip(asked.rpc_id.as_ref()).filter(|_| accepted);
                let later = later.map(|(session, id)| Answer::Ticket(rpc_ticket(&salt, session, id)));
                let answer = reply.or(said.tool_result()).map(Answer::Result).or(later);
                Some((Via::Mcp, asked.tool.as_deref().map_or(Function::Unknown, named), answer))
            }
            route => {
                if let Some(event) =
                    side_effect(route, &asked, |secret| salt.digest(secret)).filter(|_| accepted)
                {
                    emit(Fact::Queue(event));
                }
                None
            }
        };
        if proven || (matched.certain && accepted) {
            self.site.found_app(&matched.root, matched.api());
        }

        // Without the prefix a path proves little, even under a known root: the bodies must fit too.
        let fits = match matched.route {
            Route::Run { .. } | Route::Call { .. } => asked.has_data && !accepted,
            Route::Upload => !said.files.is_empty() || !accepted,
            Route::Cancel | Route::Reset => asked.event.is_some() || asked.session.is_some(),
            _ => true,
        };
        let is_gradio =
            proven || matched.api() == Api::Prefixed || (fits && self.site.app_at(&matched.root).is_some());
        let session = asked.session.as_ref().map(|session| salt.digest(session)).or(self.session_in_query);
        match (call, &matched.route) {
            (None, Route::Upload) => {
                (if is_gradio { Role::Upload } else { Role::Plain }, digests(&said.files))
            }
            (_, Route::JoinSocket) => (Role::Plain, Vec::new()),
            _ if !is_gradio => (Role::Plain, Vec::new()),
            (None, _) => (Role::Plumbing, Vec::new()),
            (Some((via, function, answer)), _) => {
                let call = Call { via, function, session, answer: answer.unwrap_or(Answer::Unread) };
                (Role::Gradio(Box::new(call)), digests(&asked.files))
            }
        }
    }
}

/// What a request that is no job itself does to one.
fn side_effect(route: &Route, asked: &Asked, digest: impl Fn(&str) -> Digest) -> Option<QueueEvent> {
    match route {
        Route::Cancel => Some(QueueEvent::Cancelled { ticket: digest(asked.event.as_ref()?) }),
        // This is how version 3 makes its event ids.
        Route::Reset => Some(QueueEvent::Cancelled {
            ticket: digest(&format!("{}_{}", asked.session.as_ref()?, asked.fn_index?)),
        }),
        Route::Feed { event } => Some(QueueEvent::Fed {
            ticket: digest(event),
            files: asked.files.iter().map(|path| digest(path)).collect(),
        }),
        _ => None,
    }
}

fn session_in(query: &str) -> Option<String> {
    let mut pairs = query.split('&').filter_map(|pair| pair.split_once('='));
    let (_, value) = pairs.find(|(key, _)| matches!(*key, "session_hash" | "session_id"))?;
    Some(percent_decode_str(&value.replace('+', " ")).decode_utf8_lossy().into_owned())
}
