//! Writes the history on a thread of its own, so that a slow or full disk holds nothing up.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, SyncSender};
use std::time::{Duration, Instant};

use rusqlite::TransactionBehavior;

use super::{Error, Store, incidents};
use crate::model::Incident;

const MAX_QUEUED: usize = 4096;
/// While the file cannot be written, this many wait for it.
const MAX_WAITING: usize = 256;
const RETRY: Duration = Duration::from_secs(2);

pub enum Entry {
    Incident(Box<Incident>),
}

pub struct Writer {
    entries: SyncSender<Entry>,
    lost: Arc<AtomicU64>,
    ended: Receiver<()>,
}

impl Writer {
    pub fn start(path: PathBuf) -> std::io::Result<Self> {
        let ((entries, queue), (ends, ended)) = (mpsc::sync_channel(MAX_QUEUED), mpsc::channel());
        let lost = Arc::<AtomicU64>::default();
        let worker = Worker { path, store: None, waiting: Vec::new(), failed_at: None, lost: lost.clone() };
        std::thread::Builder::new().name("history".into()).spawn(move || {
            worker.run(&queue);
            drop(ends);
        })?;
        Ok(Self { entries, lost, ended })
    }

    /// Never waits.
    pub fn send(&self, entry: Entry) {
        if self.entries.try_send(entry).is_err() {
            self.lost.fetch_add(1, Ordering::Relaxed);
        }
    }

    pub fn lost(&self) -> u64 {
        self.lost.load(Ordering::Relaxed)
    }

    /// Waits at most `patience` for the rest to be written, and returns how many were lost in all.
    pub fn shut_down(self, patience: Duration) -> u64 {
        drop(self.entries);
        if self.ended.recv_timeout(patience) == Err(RecvTimeoutError::Timeout) {
            tracing::warn!("the disk is too slow, and the last of the history was not written");
        }
        self.lost.load(Ordering::Relaxed)
    }
}

struct Worker {
    path: PathBuf,
    store: Option<Store>,
    waiting: Vec<Entry>,
    failed_at: Option<Instant>,
    lost: Arc<AtomicU64>,
}

impl Worker {
    fn run(mut self, queue: &Receiver<Entry>) {
        self.write_or_keep();
        loop {
            match queue.recv_timeout(RETRY) {
                Ok(entry) => self.waiting.push(entry),
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => break,
            }
            self.waiting.extend(queue.try_iter().take(MAX_QUEUED));
            if !self.waiting.is_empty() && self.failed_at.is_none_or(|at| at.elapsed() >= RETRY) {
                self.write_or_keep();
            }
            let excess = self.waiting.len().saturating_sub(MAX_WAITING);
            self.lost.fetch_add(self.waiting.drain(..excess).len() as u64, Ordering::Relaxed);
        }
        if !self.waiting.is_empty() {
            self.write_or_keep();
        }
        self.lost.fetch_add(self.waiting.len() as u64, Ordering::Relaxed);
    }

    fn write_or_keep(&mut self) {
        let written = self.write();
        match (&written, self.failed_at) {
            (Err(error), None) => tracing::warn!(
                "cannot write the history {:?}: {error}. Requests are still served and traced",
                self.path
            ),
            (Ok(()), Some(_)) => tracing::info!("the history is being written again"),
            _ => {}
        }
        self.failed_at = written.is_err().then(Instant::now);
    }

    /// After an error the file is opened anew, since it may have been moved away.
    fn write(&mut self) -> Result<(), Error> {
        let mut store = self.store.take().map_or_else(|| Store::create(&self.path), Ok)?;
        let transaction = store.0.transaction_with_behavior(TransactionBehavior::Immediate)?;
        for entry in &self.waiting {
            match entry {
                Entry::Incident(incident) => incidents::put(&transaction, incident)?,
            }
        }
        transaction.commit()?;
        self.waiting.clear();
        self.store = Some(store);
        Ok(())
    }
}
