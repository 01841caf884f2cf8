//! Follows the event streams on which Gradio reports its jobs.

use super::bodies::Said;
use crate::model::{Digest, End, Outcome, QueueEvent, Verdict};
use crate::protocol::bounded::keep;
use crate::protocol::excerpt::Excerpt;
use crate::protocol::json::Scanner;
use crate::protocol::privacy::Salt;
use crate::protocol::sse::{Piece, Splitter};

const MAX_ENDPOINT_BYTES: usize = 1024;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    /// `/queue/data`: all jobs of a session.
    Session,
    /// `/call/<name>/<event>`: one job, with no word of its start.
    Call,
    /// The answer to one MCP request.
    McpReply,
    /// MCP's older transport: answers to all requests of a session.
    McpSession,
}

pub struct Stream {
    kind: Kind,
    salt: Salt,
    channel: Option<Digest>,
    splitter: Splitter,
    message: Scanner<Said>,
    excerpt: Excerpt,
    /// The first data of an MCP session, a URL that names it.
    endpoint: Vec<u8>,
    /// Set once the app has said how the stream ends.
    closing: Option<Closing>,
    pub reply: Option<Verdict>,
}

#[derive(Clone, Copy)]
enum Closing {
    Orderly,
    Failed,
}

/// The ticket of a request in an MCP session.
pub fn rpc_ticket(salt: &Salt, session: Digest, id: &str) -> Digest {
    salt.digest(&format!("{session}/{id}"))
}

impl Stream {
    pub fn open(kind: Kind, channel: Option<Digest>, salt: Salt, emit: &mut impl FnMut(QueueEvent)) -> Self {
        if let Some(channel) = channel {
            emit(QueueEvent::Listening { channel });
        }
        Self {
            kind,
            salt,
            channel,
            splitter: Splitter::default(),
            message: Scanner::default(),
            excerpt: Excerpt::default(),
            endpoint: Vec::new(),
            closing: None,
            reply: None,
        }
    }

    pub fn feed(&mut self, bytes: &[u8], emit: &mut impl FnMut(QueueEvent)) {
        let mut splitter = std::mem::take(&mut self.splitter);
        splitter.feed(bytes, |piece| match piece {
            Piece::Data(data) if self.kind == Kind::McpSession && self.channel.is_none() => {
                keep(&mut self.endpoint, data, MAX_ENDPOINT_BYTES);
            }
            Piece::Data(data) => {
                self.message.feed(data);
                self.excerpt.feed(data);
            }
            Piece::End(event_type) => {
                let said = self.message.finish();
                self.read(event_type, &said).into_iter().for_each(&mut *emit);
                self.excerpt.clear();
            }
        });
        self.splitter = splitter;
    }

    fn explained(&self, verdict: Verdict, said: &Said) -> Verdict {
        match verdict.outcome {
            Outcome::Error => {
                Verdict { has_reason: said.has_reason, failure: self.excerpt.failure(), ..verdict }
            }
            _ => verdict,
        }
    }

    fn read(&mut self, event_type: &[u8], said: &Said) -> Option<QueueEvent> {
        match self.kind {
            Kind::Session => self.read_queue_message(said),
            Kind::Call => {
                let outcome = match event_type {
                    b"complete" if said.is_null => Outcome::Cancelled,
                    b"complete" => Outcome::Ok,
                    b"error" => Outcome::Error,
                    _ => return None,
                };
                self.closing = Some(Closing::Orderly);
                Some(QueueEvent::Finished {
                    ticket: self.channel?,
                    verdict: self.explained(Verdict::new(outcome, None), said),
                })
            }
            Kind::McpReply => {
                self.reply = said.tool_result().map(|verdict| self.explained(verdict, said)).or(self.reply);
                None
            }
            Kind::McpSession if self.channel.is_none() => {
                let endpoint = std::mem::take(&mut self.endpoint);
                let (_, session) = str::from_utf8(&endpoint).ok()?.split_once("session_id=")?;
                self.channel = Some(self.salt.digest(session));
                Some(QueueEvent::Listening { channel: self.channel? })
            }
            Kind::McpSession => {
                let ticket = rpc_ticket(&self.salt, self.channel?, said.rpc_id.as_ref()?);
                Some(QueueEvent::Finished { ticket, verdict: self.explained(said.tool_result()?, said) })
            }
        }
    }

    fn read_queue_message(&mut self, said: &Said) -> Option<QueueEvent> {
        let ticket = || said.event.as_ref().map(|event| self.salt.digest(event));
        match said.msg.as_deref()? {
            "process_starts" => return Some(QueueEvent::Started { ticket: ticket()? }),
            "process_completed" => {
                return Some(QueueEvent::Finished {
                    ticket: ticket()?,
                    verdict: self.explained(said.completion(), said),
                });
            }
            "close_stream" => self.closing = Some(Closing::Orderly),
            "unexpected_error" => self.closing = Some(Closing::Failed),
            _ => {}
        }
        None
    }

    pub fn close(&self, end: End) -> Option<QueueEvent> {
        let stranded = match (self.closing, end) {
            // A job that joined meanwhile gets a new stream.
            (Some(Closing::Orderly), _) => None,
            (Some(Closing::Failed), _) => Some(Outcome::Error),
            (None, End::ClientLeft) => Some(Outcome::Abandoned),
            (None, End::Broken) => Some(Outcome::Crashed),
            (None, End::Complete | End::Unreachable) => None,
        };
        Some(QueueEvent::HungUp { channel: self.channel?, stranded })
    }
}
