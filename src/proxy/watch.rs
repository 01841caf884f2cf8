//! Lets the halves of an exchange report to one watcher, and ends it exactly once.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Instant;

use tokio_util::task::task_tracker::TaskTrackerToken;

use super::Proxy;
use super::names::Lookup;
use crate::model::{End, Fact};
use crate::protocol::exchange::Exchange;

#[derive(Clone)]
pub struct Watch(Arc<Shared>);

struct Shared {
    proxy: Arc<Proxy>,
    exchange: Mutex<Option<Exchange>>,
    lookup: Option<Lookup>,
    /// A gRPC client's.
    deadline: Option<Instant>,
}

impl Watch {
    pub fn new(
        proxy: Arc<Proxy>,
        exchange: Option<Exchange>,
        lookup: Option<Lookup>,
        deadline: Option<Instant>,
    ) -> Self {
        Self(Arc::new(Shared { proxy, exchange: Mutex::new(exchange), lookup, deadline }))
    }

    pub fn is_overdue(&self) -> bool {
        self.0.deadline.is_some_and(|deadline| deadline <= Instant::now())
    }

    /// Does nothing once the exchange has ended.
    pub fn observe(&self, read: impl FnOnce(&mut Exchange, &mut dyn FnMut(Fact))) {
        self.with_slot(|slot, emit| slot.iter_mut().next().map(|exchange| read(exchange, emit)));
    }

    pub fn end(&self, end: End) {
        // Both sides reset a call at its deadline, and either may be first.
        let end = if end == End::Broken && self.is_overdue() { End::ClientLeft } else { end };
        self.with_slot(|slot, mut emit| slot.take().map(|exchange| exchange.close(end, &mut emit)));
    }

    /// A fault in reading the traffic must not break the traffic.
    fn with_slot(&self, body: impl FnOnce(&mut Option<Exchange>, &mut dyn FnMut(Fact)) -> Option<()>) {
        let Shared { proxy, exchange, lookup, .. } = &*self.0;
        let mut slot = exchange.lock().unwrap_or_else(PoisonError::into_inner);
        let mut emit = |fact| {
            proxy.names.consider(&fact, lookup.as_ref(), proxy);
            proxy.bus.send(fact);
        };
        let _ = catch_unwind(AssertUnwindSafe(|| body(&mut slot, &mut emit)));
    }
}

/// Goes with whatever serves the client. hyper drops that when the client leaves.
pub struct Guard {
    pub watch: Watch,
    pub _in_flight: Option<TaskTrackerToken>,
}

impl Drop for Guard {
    fn drop(&mut self) {
        self.watch.end(End::ClientLeft);
    }
}
