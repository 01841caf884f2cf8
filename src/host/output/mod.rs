//! Carries the app's stdout and stderr to ours, and scans them on the way.
//!
//! Each channel has two threads. Only the writer ever waits for whoever reads our output, so a
//! stalled reader delays neither a failure's report nor that of the app's end.

mod reader;
mod terminal;
mod writer;

use std::io::{self, PipeWriter};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, LazyLock};
use std::thread::{self, JoinHandle};

use rustix::fs::fstat;
use rustix::termios::{isatty, tcgetsid};

use self::reader::Reader;
use self::terminal::Resizes;
use super::scan::Scan;
use crate::bus::Bus;
use crate::model::Source;

static STDOUT: LazyLock<io::Stdout> = LazyLock::new(io::stdout);
static STDERR: LazyLock<io::Stderr> = LazyLock::new(io::stderr);

/// The output of one run of the app.
pub struct Output {
    /// Closing it tells the readers that the app has ended.
    running: PipeWriter,
    readers: Vec<JoinHandle<()>>,
    delivery: Delivery,
}

/// The output that is still on its way out.
#[derive(Default)]
pub struct Delivery {
    writers: Vec<JoinHandle<()>>,
    written: Arc<AtomicU64>,
}

impl Output {
    /// Also returns the app's stdout and stderr.
    pub fn open(bus: &Bus) -> io::Result<(Self, [OwnedFd; 2])> {
        let (ended, running) = io::pipe()?;
        let mut output = Self { running, readers: Vec::new(), delivery: Delivery::default() };
        let (stdout, stderr) = (STDOUT.as_fd(), STDERR.as_fd());
        let apps_stdout = output.channel(stdout, ended.as_fd(), bus)?;
        // Only one channel can keep the order between the two.
        let apps_stderr = match is_same_place(stdout, stderr) {
            true => apps_stdout.try_clone()?,
            false => output.channel(stderr, ended.as_fd(), bus)?,
        };
        Ok((output, [apps_stdout, apps_stderr]))
    }

    /// Returns the app's end of it.
    fn channel(
        &mut self,
        target: BorrowedFd<'static>,
        ended: BorrowedFd<'_>,
        bus: &Bus,
    ) -> io::Result<OwnedFd> {
        let (source, apps_end) = match isatty(target).then(|| terminal::open_like(target)) {
            Some(Ok(ends)) => ends,
            Some(Err(error)) => {
                tracing::warn!(
                    "the app's output is not watched, since no pseudo-terminal can be opened: {error}. \
                     Mount /dev/pts, or use --log-file"
                );
                return target.try_clone_to_owned();
            }
            None => io::pipe().map(|(ours, apps)| (ours.into(), apps.into()))?,
        };
        rustix::io::ioctl_fionbio(&source, true)?;
        let (queue, writer) = writer::spawn(target, self.delivery.written.clone())?;
        self.delivery.writers.push(writer);
        let reader = Reader {
            resizes: isatty(&source).then(Resizes::watch).transpose()?,
            source,
            target,
            ended: ended.try_clone_to_owned()?,
            queue,
            scan: Scan::new(Source::Output, bus.clone()),
        };
        self.readers.push(thread::Builder::new().name("output-reader".into()).spawn(|| reader.run())?);
        Ok(apps_end)
    }

    /// Call it once the app has ended. On return, all that it printed has been reported.
    pub fn finish(self) -> Delivery {
        drop(self.running);
        self.readers.into_iter().for_each(|reader| drop(reader.join()));
        self.delivery
    }
}

impl Delivery {
    pub fn is_done(&self) -> bool {
        self.writers.iter().all(JoinHandle::is_finished)
    }

    pub fn written_bytes(&self) -> u64 {
        self.written.load(Ordering::Relaxed)
    }
}

fn is_same_place(one: BorrowedFd<'_>, other: BorrowedFd<'_>) -> bool {
    let identity = |fd| fstat(fd).ok().map(|stat| (stat.st_dev, stat.st_ino));
    // The controlling terminal is also /dev/tty, which is a file of its own.
    identity(one).is_some_and(|one| Some(one) == identity(other))
        || tcgetsid(one).is_ok_and(|one| Ok(one) == tcgetsid(other))
}
