//! Writes the app's bytes to where they would have gone.

use std::io;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;
use rustix::pipe::PIPE_BUF;
use rustix::termios::isatty;

/// One being written and one waiting. Past that, the app waits.
const MAX_CHUNKS: usize = 2;

pub struct Queue {
    chunks: Sender<Vec<u8>>,
    receipts: Receiver<()>,
    unwritten: usize,
}

/// Nobody reads the target any more.
pub struct Closed;

impl Queue {
    pub fn wait_for_room(&mut self, patience: Duration) -> Result<bool, Closed> {
        loop {
            let has_room = self.unwritten < MAX_CHUNKS;
            match self.receipts.recv_timeout(if has_room { Duration::ZERO } else { patience }) {
                Ok(()) => self.unwritten -= 1,
                Err(RecvTimeoutError::Timeout) => return Ok(has_room),
                Err(RecvTimeoutError::Disconnected) => return Err(Closed),
            }
        }
    }

    /// Never waits, so that the app's last bytes can be taken without room.
    pub fn push(&mut self, chunk: Vec<u8>) {
        self.unwritten += usize::from(self.chunks.send(chunk).is_ok());
    }
}

/// The thread ends when the queue has been dropped and emptied, or the target is closed.
pub fn spawn(target: BorrowedFd<'static>, written: Arc<AtomicU64>) -> io::Result<(Queue, JoinHandle<()>)> {
    let (chunks, waiting) = mpsc::channel::<Vec<u8>>();
    let (receipt, receipts) = mpsc::channel();
    let is_terminal = isatty(target);
    let body = move || {
        let mut has_warned = false;
        for chunk in waiting {
            match write(target, &chunk, &written) {
                Ok(()) => {}
                Err(Errno::PIPE | Errno::CONNRESET) => return,
                Err(Errno::IO) if is_terminal => return,
                // A full disk may empty again, and a closed pipe would kill the app for it.
                Err(error) if !std::mem::replace(&mut has_warned, true) => tracing::warn!(
                    "some of the app's output is lost: {error}. Make room for it, or send it elsewhere"
                ),
                Err(_) => {}
            }
            let _ = receipt.send(());
        }
    };
    let thread = thread::Builder::new().name("output-writer".into()).spawn(body)?;
    Ok((Queue { chunks, receipts, unwritten: 0 }, thread))
}

fn write(target: BorrowedFd<'_>, mut bytes: &[u8], written: &AtomicU64) -> Result<(), Errno> {
    while !bytes.is_empty() {
        match rustix::io::write(target, first_lines(bytes)) {
            Ok(count) => {
                bytes = &bytes[count..];
                written.fetch_add(count as u64, Ordering::Relaxed);
            }
            // Whoever shares the target may have made it non-blocking.
            Err(Errno::AGAIN) => drop(poll(&mut [PollFd::new(&target, PollFlags::OUT)], None)),
            Err(Errno::INTR) => {}
            Err(error) => return Err(error),
        }
    }
    Ok(())
}

/// As many whole lines as a pipe takes in one piece, so that no other writer's land inside one.
fn first_lines(bytes: &[u8]) -> &[u8] {
    if bytes.len() <= PIPE_BUF {
        return bytes;
    }
    let end = memchr::memrchr(b'\n', &bytes[..PIPE_BUF]).or_else(|| memchr::memchr(b'\n', bytes));
    end.map_or(bytes, |end| &bytes[..=end])
}
