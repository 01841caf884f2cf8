//! A small process between the sidecar and the app, so that no orphan outlives `run`.
//!
//! It adopts whatever the app leaves behind and ends it, also when the sidecar is killed
//! outright. All three stay in one process group, so the terminal and job control work as
//! they would for the app alone.

use std::collections::HashMap;
use std::ffi::{CStr, OsString, c_int};
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use rustix::io::{FdFlags, fcntl_setfd};
use rustix::pipe::{PipeFlags, pipe_with};
use rustix::process::{self, Pid, Resource, Rlimit, Signal, WaitOptions};
use signal_hook::consts::{SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2};
use signal_hook::iterator::SignalsInfo;
use signal_hook::iterator::exfiltrator::WithRawSiginfo;

/// The hidden subcommand that runs [`keep`].
pub const SUBCOMMAND: &str = "keep";
/// Without "gpuspan" in it: a signal from `pkill gpuspan` must not pass for one sent to the group.
const NAME: &CStr = c"app-keeper";
/// The sidecar holds SIGTERM back for as long as it drains.
const ECHO: Duration = Duration::from_secs(30);
/// How long leftover processes have between SIGTERM and SIGKILL.
const GRACE: Duration = Duration::from_secs(2);

pub type Signals = SignalsInfo<WithRawSiginfo>;

/// The sidecar's means of running the app under a keeper, any number of times.
pub struct Keeper {
    /// The app inherits its environment.
    pub command: Command,
    /// Gets a byte if the app cannot be started. The status would not tell: an app may exit with any.
    reports: OwnedFd,
}

impl Keeper {
    pub fn new(app: &[OsString], file_limit: Rlimit) -> io::Result<Self> {
        let (reports, report) = pipe_with(PipeFlags::CLOEXEC | PipeFlags::NONBLOCK)?;
        let mut command = Command::new("/proc/self/exe");
        command
            .arg0(NAME.to_string_lossy().as_ref())
            .args([SUBCOMMAND, &std::process::id().to_string(), &report.as_raw_fd().to_string(), "--"])
            .args(app);
        let prepare = move || {
            fcntl_setfd(&report, FdFlags::empty())?;
            Ok(process::setrlimit(Resource::Nofile, file_limit)?)
        };
        // SAFETY: the closure makes two system calls and allocates nothing.
        unsafe { command.pre_exec(prepare) };
        Ok(Self { command, reports })
    }

    /// The keeper ends the app when the calling thread ends.
    pub fn start(&mut self, stdout: OwnedFd, stderr: OwnedFd) -> io::Result<Child> {
        let child = self.command.stdout(stdout).stderr(stderr).spawn();
        // Our copies would keep the channels open.
        self.command.stdout(Stdio::null()).stderr(Stdio::null());
        child
    }

    /// Ask once the keeper has exited.
    pub fn could_not_start(&self) -> bool {
        rustix::io::read(&self.reports, &mut [0]) == Ok(1)
    }
}

/// Catches SIGCHLD and the signals that are passed on. One of those that is ignored, as under
/// `nohup`, stays ignored, and the app inherits that.
pub fn catch_signals() -> io::Result<Signals> {
    let is_ignored = |signal| {
        // SAFETY: zeroes are a valid `sigaction`, and with no new action the call only reads.
        unsafe {
            let mut action: libc::sigaction = std::mem::zeroed();
            libc::sigaction(signal, std::ptr::null(), &mut action) == 0
                && action.sa_sigaction == libc::SIG_IGN
        }
    };
    Signals::new(
        [SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2]
            .into_iter()
            .filter(|signal| !is_ignored(*signal))
            .chain([SIGCHLD]),
    )
}

pub fn send(pid: Pid, signal: c_int) {
    if let Some(signal) = Signal::from_named_raw(signal) {
        let _ = process::kill_process(pid, signal);
    }
}

/// Runs the app and returns its exit status; for a death by signal, 128 plus its number.
pub fn keep(sidecar: i32, report: RawFd, app: &[OsString]) -> io::Result<u8> {
    // SAFETY: `Keeper` left this descriptor open for us, and nothing here closes it.
    let report = unsafe { BorrowedFd::borrow_raw(report) };
    fcntl_setfd(report, FdFlags::CLOEXEC)?;
    let mut signals = catch_signals()?;
    process::set_child_subreaper(Some(process::getpid()))?;
    process::set_parent_process_death_signal(Some(Signal::CHILD))?;
    let _ = rustix::thread::set_name(NAME);

    let mut command = Command::new(&app[0]);
    command.args(&app[1..]);
    // SAFETY: the closure makes one system call and allocates nothing.
    unsafe { command.pre_exec(|| Ok(process::set_parent_process_death_signal(Some(Signal::KILL))?)) };
    let app_pid = Pid::from_child(&command.spawn().inspect_err(|_| {
        let _ = rustix::io::write(report, &[0]);
    })?);

    let mut status = None;
    // A signal that reaches the keeper from elsewhere went to the whole group, the app included.
    let mut group_signals = HashMap::<c_int, Instant>::new();
    while status.is_none() && Pid::as_raw(process::getppid()) == sidecar {
        for info in signals.wait() {
            // SAFETY: a signal from `kill` carries its sender.
            let sender = (info.si_code == libc::SI_USER).then(|| unsafe { info.si_pid() });
            match sender {
                Some(sender) if sender != sidecar => {
                    group_signals.insert(info.si_signo, Instant::now());
                }
                Some(_) if group_signals.remove(&info.si_signo).is_some_and(|at| at.elapsed() < ECHO) => {}
                Some(_) if info.si_signo != SIGCHLD => send(app_pid, info.si_signo),
                _ => {}
            }
        }
        reap(|pid, code| status = if pid == app_pid { Some(code) } else { status });
    }
    end_descendants();
    Ok(status.unwrap_or(1))
}

/// Returns whether any child is left.
fn reap(mut ended: impl FnMut(Pid, u8)) -> bool {
    loop {
        match process::wait(WaitOptions::NOHANG) {
            Ok(Some((pid, status))) => {
                let code = status.exit_status().or(status.terminating_signal().map(|signal| 128 + signal));
                ended(pid, code.unwrap_or(1) as u8);
            }
            Ok(None) => return true,
            Err(_) => return false,
        }
    }
}

/// Only direct children are signalled, since their ids cannot be reused before we reap them;
/// as each ends, its own children become ours.
fn end_descendants() {
    let began = Instant::now();
    let mut asked = Vec::new();
    // A process stuck in the driver may not die even of SIGKILL.
    while reap(|_, _| {}) && began.elapsed() < 2 * GRACE {
        for child in children() {
            if began.elapsed() > GRACE {
                send(child, libc::SIGKILL);
            } else if !asked.contains(&child) {
                send(child, SIGTERM);
                asked.push(child);
            }
        }
        std::thread::sleep(Duration::from_millis(20));
    }
}

fn children() -> Vec<Pid> {
    let own_id = std::process::id().to_string();
    let entries = std::fs::read_dir("/proc").into_iter().flatten().flatten();
    let children = entries.filter_map(|entry| {
        let pid = Pid::from_raw(entry.file_name().to_str()?.parse().ok()?)?;
        let stat = std::fs::read(entry.path().join("stat")).ok()?;
        // The fields after the command's name, which may itself hold spaces and brackets.
        let parent = stat.rsplit(|byte| *byte == b')').next()?.split(|byte| *byte == b' ').nth(2)?;
        (parent == own_id.as_bytes()).then_some(pid)
    });
    children.collect()
}
