//! Follows a log by its name, as `tail -F` does.

use std::fs::{File, Metadata};
use std::io::{self, ErrorKind, Read, Seek, SeekFrom};
use std::os::unix::fs::{FileExt, FileTypeExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::scan::Scan;
use crate::bus::Bus;
use crate::model::Source;

const POLL: Duration = Duration::from_millis(50);
/// A log on a hung disk must not hold up the report of the app's end.
const CATCH_UP_PATIENCE: Duration = Duration::from_millis(500);
const CHUNK_BYTES: usize = 64 << 10;
/// So many bytes before the place reached are compared, to notice a file that was written anew.
const MARK_BYTES: u64 = 256;

/// Each log has a thread, which ends when this is dropped.
pub struct LogFiles {
    /// A follower answers on the sender that it is given once it has reached the end.
    followers: Vec<Sender<Sender<()>>>,
}

impl LogFiles {
    /// Whatever is written after this returns is read.
    pub fn follow(paths: &[PathBuf], bus: &Bus) -> io::Result<Self> {
        let mut followers = Vec::new();
        for path in paths {
            let mut follower = Follower::new(path.clone(), bus.clone());
            follower.find_file();
            let (ask, asked) = mpsc::channel();
            std::thread::Builder::new().name("log-file".into()).spawn(move || follower.run(&asked))?;
            followers.push(ask);
        }
        Ok(Self { followers })
    }

    /// Returns once all that the logs hold has been reported.
    pub fn catch_up(&self) {
        let deadline = Instant::now() + CATCH_UP_PATIENCE;
        let (answer, answers) = mpsc::channel();
        let asked = self.followers.iter().filter(|follower| follower.send(answer.clone()).is_ok()).count();
        for _ in 0..asked {
            let _ = answers.recv_timeout(deadline.saturating_duration_since(Instant::now()));
        }
    }
}

struct Follower {
    path: PathBuf,
    bus: Bus,
    current: Option<Log>,
    /// A writer stays with the renamed file until it is told to reopen, which may be never.
    rotated: Option<Log>,
    /// A file that was there from the start holds old failures.
    skips_to_end: bool,
    said: Vec<ErrorKind>,
}

impl Follower {
    fn new(path: PathBuf, bus: Bus) -> Self {
        Self { path, bus, current: None, rotated: None, skips_to_end: true, said: Vec::new() }
    }

    fn run(mut self, asked: &Receiver<Sender<()>>) {
        let mut buffer = vec![0; CHUNK_BYTES];
        let mut patience = Duration::ZERO;
        let mut waiting = None;
        loop {
            match asked.recv_timeout(patience) {
                Ok(answer) => waiting = Some(answer),
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => return,
            }
            self.find_file();
            patience = POLL;
            if self.read(&mut buffer) {
                patience = Duration::ZERO;
            } else if let Some(answer) = waiting.take() {
                self.rotated.iter_mut().chain(&mut self.current).for_each(|log| log.scan.flush());
                let _ = answer.send(());
            } else if self.current.as_ref().is_some_and(Log::wait_for_writer) {
                patience = Duration::ZERO;
            }
        }
    }

    /// Returns whether there was anything.
    fn read(&mut self, buffer: &mut [u8]) -> bool {
        let mut has_read = false;
        for slot in [&mut self.rotated, &mut self.current] {
            let Some(log) = slot else { continue };
            // Asked first, so that nothing written before the deletion is missed.
            let is_deleted =
                !log.file.metadata().is_ok_and(|metadata| metadata.nlink() > 0 || !metadata.is_file());
            if log.read(buffer) {
                has_read = true;
            } else if is_deleted && !log.is_at(&self.path) {
                // Holding it would keep its space taken.
                *slot = None;
            }
        }
        has_read
    }

    fn find_file(&mut self) {
        if self.current.as_ref().is_some_and(|log| log.is_at(&self.path)) {
            return;
        }
        if self.rotated.as_ref().is_some_and(|log| log.is_at(&self.path)) {
            return std::mem::swap(&mut self.current, &mut self.rotated);
        }
        match Log::open(&self.path, self.skips_to_end, &self.bus) {
            Ok(log) => {
                self.rotated = self.current.replace(log).or(self.rotated.take());
                self.skips_to_end = false;
                // The gap in a rotation is not worth a line.
                self.is_new(ErrorKind::NotFound);
            }
            Err(error) => {
                self.skips_to_end &= error.kind() != ErrorKind::NotFound;
                if self.is_new(error.kind()) {
                    explain(&self.path, &error);
                }
            }
        }
    }

    fn is_new(&mut self, problem: ErrorKind) -> bool {
        let is_new = !self.said.contains(&problem);
        self.said.extend(is_new.then_some(problem));
        is_new
    }
}

fn explain(path: &Path, error: &io::Error) {
    let remedy = match error.kind() {
        ErrorKind::NotFound => {
            return tracing::info!("waiting for the log {path:?}, which does not exist yet");
        }
        ErrorKind::PermissionDenied => "Let gpuspan's user read it",
        _ => "Give --log-file the file or named pipe that the app writes to",
    };
    tracing::warn!("cannot follow the log {path:?}: {error}. {remedy}");
}

/// One open file or named pipe.
struct Log {
    file: File,
    opened: Metadata,
    offset: u64,
    /// The bytes before `offset`.
    mark: Vec<u8>,
    scan: Scan,
}

impl Log {
    fn open(path: &Path, skips_to_end: bool, bus: &Bus) -> io::Result<Self> {
        let kind = path.metadata()?.file_type();
        if kind.is_dir() {
            return Err(io::Error::new(ErrorKind::IsADirectory, "it is a folder"));
        }
        if !kind.is_file() && !kind.is_fifo() {
            return Err(io::Error::new(ErrorKind::InvalidInput, "it is a device or a socket"));
        }
        // Opening a named pipe would otherwise wait for its writer.
        let mut file = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path)?;
        let opened = file.metadata()?;
        let offset = if skips_to_end && opened.is_file() { file.seek(SeekFrom::End(0))? } else { 0 };
        let mark = mark_before(&file, offset).unwrap_or_default();
        Ok(Self { file, opened, offset, mark, scan: Scan::new(Source::LogFile, bus.clone()) })
    }

    fn is_at(&self, path: &Path) -> bool {
        path.metadata().is_ok_and(|now| (now.dev(), now.ino()) == (self.opened.dev(), self.opened.ino()))
    }

    /// Returns whether there was anything.
    fn read(&mut self, buffer: &mut [u8]) -> bool {
        if self.was_truncated() && self.file.rewind().is_ok() {
            (self.offset, self.mark) = (0, Vec::new());
            self.scan.start_over();
        }
        let Ok(count @ 1..) = self.file.read(buffer) else {
            self.scan.tick();
            return false;
        };
        self.offset += count as u64;
        self.mark.extend(&buffer[count.saturating_sub(MARK_BYTES as usize)..count]);
        self.mark.drain(..self.mark.len().saturating_sub(MARK_BYTES as usize));
        self.scan.feed(&buffer[..count]);
        true
    }

    /// The length would not tell, if the file has already grown past the old one.
    fn was_truncated(&self) -> bool {
        self.opened.is_file()
            && mark_before(&self.file, self.offset)
                .map_or_else(|error| error.kind() == ErrorKind::UnexpectedEof, |mark| mark != self.mark)
    }

    /// Sleeping would stall the writer of a full pipe. Returns false if there is none to wait for.
    fn wait_for_writer(&self) -> bool {
        let mut pipe = [PollFd::new(&self.file, PollFlags::IN)];
        !self.opened.is_file()
            && poll(&mut pipe, Timespec::try_from(POLL).ok().as_ref())
                .is_ok_and(|ready| ready == 0 || pipe[0].revents().contains(PollFlags::IN))
    }
}

impl Drop for Log {
    fn drop(&mut self) {
        self.scan.flush();
    }
}

fn mark_before(file: &File, offset: u64) -> io::Result<Vec<u8>> {
    let mut mark = vec![0; offset.min(MARK_BYTES) as usize];
    file.read_exact_at(&mut mark, offset.saturating_sub(MARK_BYTES))?;
    Ok(mark)
}
