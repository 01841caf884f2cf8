//! A pseudo-terminal that stands in for the real one, for output only.
//!
//! It is nobody's controlling terminal, so keys, Ctrl-C and job control stay with the real one.

use std::io::{self, Read};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;

use rustix::fs::{Mode, OFlags};
use rustix::process::{Signal, kill_current_process_group};
use rustix::pty::{self, OpenptFlags};
use rustix::termios::{self, OptionalActions, OutputModes};
use signal_hook::SigId;
use signal_hook::consts::SIGWINCH;

/// Returns our end and the app's.
pub fn open_like(real: BorrowedFd<'_>) -> io::Result<(OwnedFd, OwnedFd)> {
    let ours = pty::openpt(OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC)?;
    pty::unlockpt(&ours)?;
    let flags = OFlags::RDWR | OFlags::NOCTTY | OFlags::CLOEXEC;
    let apps = rustix::fs::open(pty::ptsname(&ours, Vec::new())?, flags, Mode::empty())?;
    let mut modes = termios::tcgetattr(real)?;
    // The real terminal will do that, and twice would turn "\n" into "\r\r\n".
    modes.output_modes.remove(OutputModes::OPOST);
    termios::tcsetattr(&apps, OptionalActions::Now, &modes)?;
    termios::tcsetwinsize(&apps, termios::tcgetwinsize(real)?)?;
    Ok((ours, apps))
}

/// Becomes readable when the window is resized.
pub struct Resizes {
    alarm: UnixStream,
    handler: SigId,
}

impl Resizes {
    pub fn watch() -> io::Result<Self> {
        let (alarm, trigger) = UnixStream::pair()?;
        alarm.set_nonblocking(true)?;
        Ok(Self { alarm, handler: signal_hook::low_level::pipe::register(SIGWINCH, trigger)? })
    }

    /// Compares the sizes even with no alarm, since a job in the background gets none.
    pub fn follow(&self, real: BorrowedFd<'_>, stand_in: BorrowedFd<'_>) {
        let _ = (&self.alarm).read(&mut [0; 64]);
        if let Ok(size) = termios::tcgetwinsize(real)
            && termios::tcgetwinsize(stand_in).is_ok_and(|known| known != size)
            && termios::tcsetwinsize(stand_in, size).is_ok()
        {
            // The app may have answered the terminal's own signal while the size was still old.
            let _ = kill_current_process_group(Signal::WINCH);
        }
    }
}

impl AsFd for Resizes {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.alarm.as_fd()
    }
}

impl Drop for Resizes {
    fn drop(&mut self) {
        signal_hook::low_level::unregister(self.handler);
    }
}
