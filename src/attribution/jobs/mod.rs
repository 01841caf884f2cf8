//! The table of open jobs, and how the wire's events find their job in it.

use std::collections::hash_map::Entry;
use std::collections::{HashMap, VecDeque};

use indexmap::IndexMap;
use rustc_hash::FxBuildHasher;

use super::job::{Job, Work};
use super::lifecycle::View;
use super::uploads::{Uploaded, Uploads};
use crate::model::{
    Answer, Digest, End, Expect, Nanos, QueueEvent, Request, Response, Role, SpanId, Tag, Window,
};

mod hook;

/// Stream messages for tickets that no join has returned yet.
const MAX_EARLY_MESSAGES: usize = 1024;
/// Further ones are jobs of their own.
const MAX_INNER_JOINS: usize = 4096;
const MAX_NEVER_STARTED: usize = 4096;

#[derive(Default)]
pub struct Jobs {
    /// Its order follows from the events alone, as a replay needs.
    pub open: IndexMap<SpanId, Box<Job>, FxBuildHasher>,
    pub works: HashMap<Tag, Work>,
    /// Version 3 gives repeated calls the same ticket.
    by_ticket: HashMap<Digest, Vec<SpanId>>,
    /// Open streams, by channel.
    listeners: HashMap<Digest, u32>,
    early: VecDeque<(Nanos, QueueEvent)>,
    /// The join that an MCP call made through the proxy, and that call.
    inner_joins: HashMap<SpanId, SpanId>,
    uploads: Uploads,
    /// Emitted jobs that were still queued. Gradio 4 and 5 run a cancelled one all the same.
    never_started: VecDeque<SpanId>,
}

impl Jobs {
    pub fn view<'a>(&'a self, job: &'a Job) -> View<'a> {
        View::new(job, job.works.iter().filter_map(|tag| self.works.get(tag)).collect())
    }

    /// In the tables that have no limit of their own.
    #[cfg(test)]
    pub fn entries(&self) -> usize {
        self.open.len()
            + self.works.len()
            + self.by_ticket.len()
            + self.listeners.len()
            + self.inner_joins.len()
    }

    /// Removes a job, and returns the work that no other job needs.
    pub fn remove(&mut self, id: SpanId) -> Vec<Tag> {
        let Some(job) = self.open.swap_remove(&id) else { return Vec::new() };
        self.revoke(id, job.queue.ticket);
        if job.hook.queued_at.is_some() && job.works.is_empty() {
            self.never_started.truncate(MAX_NEVER_STARTED - 1);
            self.never_started.push_front(id);
        }
        self.inner_joins.retain(|_, outer| *outer != id);
        let mut finished = job.works;
        finished.retain(|tag| {
            let needed = |work: &Work| work.members.iter().any(|member| self.open.contains_key(&member.span));
            !self.works.get(tag).is_some_and(needed) && self.works.remove(tag).is_some()
        });
        finished
    }

    pub fn opened(&mut self, at: Nanos, request: Box<Request>) {
        let id = request.context.span;
        let caller = request.context.parent.map(|parent| parent.span);
        let is_tool_call =
            |job: &Job| job.request.as_ref().is_some_and(|outer| outer.expect == Expect::ToolCall);
        match caller.filter(|caller| self.open.get(caller).is_some_and(|job| is_tool_call(job))) {
            Some(outer) if request.expect == Expect::Queued && self.inner_joins.len() < MAX_INNER_JOINS => {
                self.inner_joins.insert(id, outer);
            }
            _ => drop(self.open.insert(id, Box::new(Job::new(request.context.clone(), at, Some(request))))),
        }
    }

    pub fn closed(&mut self, at: Nanos, mut response: Box<Response>) {
        let id = response.id;
        let Some(job) = self.open.get_mut(&id) else { return };
        let Some(client) = job.request.as_ref().map(|request| request.client) else { return };
        let files = std::mem::take(&mut response.files);
        let mut ticket = None;
        if let Role::Gradio(call) = &response.role {
            job.uploads = self.uploads.claim(&files, client, job.opened_at);
            if let Answer::Ticket(issued) = call.answer {
                ticket = Some(issued);
            }
        } else if !files.is_empty() {
            self.uploads.add(files, client, Window::new(job.opened_at, at), response.request_bytes);
        }
        let failed_from = match response.role {
            Role::Plumbing => 500,
            Role::Upload => 400,
            Role::Plain | Role::Gradio(_) => 0,
        };
        let is_traced = matches!(response.end, End::Unreachable | End::Broken)
            || response.status.unwrap_or(0) >= failed_from;
        job.closed = Some((at, response));
        if let Some(ticket) = ticket {
            self.issue(id, ticket, at);
        } else if !is_traced && job.hook.name.is_none() {
            self.remove(id);
        }
    }

    fn revoke(&mut self, id: SpanId, ticket: Option<Digest>) {
        if let Some(Entry::Occupied(mut holders)) = ticket.map(|ticket| self.by_ticket.entry(ticket)) {
            holders.get_mut().retain(|holder| *holder != id);
            if holders.get().is_empty() {
                holders.remove();
            }
        }
    }

    /// The latest ticket counts: Gradio 5 makes one for its validator first.
    fn issue(&mut self, id: SpanId, ticket: Digest, at: Nanos) {
        let Some(earlier) = self.open.get_mut(&id).map(|job| job.queue.ticket.replace(ticket)) else {
            return;
        };
        self.revoke(id, earlier);
        self.by_ticket.entry(ticket).or_default().push(id);
        let Some(job) = self.open.get_mut(&id) else { return };
        if job.session().is_some_and(|session| self.listeners.contains_key(&session)) {
            job.queue.heard_at.get_or_insert(at.min(job.opened_at));
        }
        let (mine, others): (VecDeque<_>, _) = std::mem::take(&mut self.early)
            .into_iter()
            .partition(|(_, event)| ticket_of(event) == Some(ticket));
        self.early = others;
        mine.into_iter().for_each(|(at, event)| self.queue_event(at, event));
    }

    pub fn queue_event(&mut self, at: Nanos, event: QueueEvent) {
        match event {
            QueueEvent::Listening { channel } => {
                *self.listeners.entry(channel).or_default() += 1;
                self.on_channel(channel, |job| job.queue.heard_at = job.queue.heard_at.or(Some(at)));
            }
            QueueEvent::HungUp { channel, stranded } => {
                match self.listeners.get_mut(&channel) {
                    Some(count) if *count > 1 => *count -= 1,
                    _ => drop(self.listeners.remove(&channel)),
                }
                self.on_channel(channel, |job| match stranded {
                    Some(outcome) => job.queue.stranded = job.queue.stranded.or(Some((at, outcome))),
                    None if job.queue.finished.is_none() => job.queue.heard_at = None,
                    None => {}
                });
            }
            event => self.ticket_event(at, event),
        }
    }

    fn on_channel(&mut self, channel: Digest, mut change: impl FnMut(&mut Job)) {
        for id in self.by_ticket.values().flatten() {
            if let Some(job) = self.open.get_mut(id).filter(|job| job.listens_on(channel)) {
                change(job);
            }
        }
    }

    fn ticket_event(&mut self, at: Nanos, event: QueueEvent) {
        let Some(ids) = ticket_of(&event).and_then(|ticket| self.by_ticket.get(&ticket)) else {
            // A cached result can overtake the join's answer. A cancel cannot, and version 3's
            // would hit the next call with the same ticket.
            if matches!(event, QueueEvent::Started { .. } | QueueEvent::Finished { .. }) {
                if self.early.len() == MAX_EARLY_MESSAGES {
                    self.early.pop_front();
                }
                self.early.push_back((at, event));
            }
            return;
        };
        for id in ids {
            let Some(job) = self.open.get_mut(id) else { continue };
            let queue = &mut job.queue;
            match &event {
                QueueEvent::Started { .. } => queue.started_at = queue.started_at.or(Some(at)),
                QueueEvent::Finished { verdict, .. } => {
                    queue.finished.get_or_insert_with(|| (at, Box::new(*verdict)));
                }
                QueueEvent::Cancelled { .. } => queue.cancelled_at = queue.cancelled_at.or(Some(at)),
                QueueEvent::Fed { files, .. } => {
                    let more = job
                        .request
                        .as_ref()
                        .and_then(|request| self.uploads.claim(files, request.client, at));
                    job.uploads = job.uploads.into_iter().chain(more).reduce(Uploaded::plus);
                }
                QueueEvent::Listening { .. } | QueueEvent::HungUp { .. } => {}
            }
        }
    }
}

fn ticket_of(event: &QueueEvent) -> Option<Digest> {
    match event {
        QueueEvent::Started { ticket }
        | QueueEvent::Finished { ticket, .. }
        | QueueEvent::Cancelled { ticket }
        | QueueEvent::Fed { ticket, .. } => Some(*ticket),
        QueueEvent::Listening { .. } | QueueEvent::HungUp { .. } => None,
    }
}
