//! Takes bytes from the app, as fast as the writer passes them on.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;

use super::terminal::Resizes;
use super::writer::Queue;
use crate::host::scan::Scan;

/// A pipe's usual capacity.
const CHUNK_BYTES: usize = 64 << 10;
/// The most that a pipe can be grown to without privileges. It bounds the last read, since a
/// process that has escaped the keeper may write for ever.
const MAX_LAST_BYTES: usize = 1 << 20;
/// How soon the app's end is noticed while the writer is stalled.
const STALLED_POLL: Duration = Duration::from_millis(20);

pub struct Reader {
    /// Does not block.
    pub source: OwnedFd,
    pub target: BorrowedFd<'static>,
    pub ended: OwnedFd,
    pub resizes: Option<Resizes>,
    pub queue: Queue,
    pub scan: Scan,
}

impl Reader {
    /// Returning closes the source, which is how the app learns that nobody reads any more.
    pub fn run(mut self) {
        let mut buffer = vec![0; CHUNK_BYTES];
        loop {
            let patience = self.scan.tick();
            let Ok(has_room) = self.queue.wait_for_room(patience.min(STALLED_POLL)) else { break };
            if self.is_over(if has_room { patience } else { Duration::ZERO }) {
                break;
            }
            self.resizes.as_ref().inspect(|resizes| resizes.follow(self.target, self.source.as_fd()));
            if has_room && self.pass_on(&mut buffer).is_none() {
                break;
            }
        }
        let mut last_bytes = 0;
        while last_bytes < MAX_LAST_BYTES
            && let Some(count @ 1..) = self.pass_on(&mut buffer)
        {
            last_bytes += count;
        }
        self.scan.flush();
    }

    /// Waits for anything to happen. Returns whether the app has ended or our reader has left.
    fn is_over(&self, patience: Duration) -> bool {
        let mut watched = vec![
            PollFd::new(&self.ended, PollFlags::IN),
            // A hang-up is reported unasked, so the app's very next write can fail as it would have.
            PollFd::new(&self.target, PollFlags::empty()),
            PollFd::new(&self.source, PollFlags::IN),
        ];
        watched.extend(self.resizes.iter().map(|resizes| PollFd::new(resizes, PollFlags::IN)));
        poll(&mut watched, Timespec::try_from(patience).ok().as_ref()).is_ok()
            && watched[..2].iter().any(|fd| fd.revents().intersects(PollFlags::HUP | PollFlags::ERR))
    }

    /// Returns how many bytes there were, or `None` when no more can come.
    fn pass_on(&mut self, buffer: &mut [u8]) -> Option<usize> {
        match rustix::io::retry_on_intr(|| rustix::io::read(&self.source, &mut *buffer)) {
            Err(Errno::AGAIN) => Some(0),
            // A pseudo-terminal ends with EIO.
            Ok(0) | Err(_) => None,
            Ok(count) => {
                self.queue.push(buffer[..count].to_vec());
                self.scan.feed(&buffer[..count]);
                Some(count)
            }
        }
    }
}
