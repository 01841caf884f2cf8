//! Runs `trial.py` as `run` would run an app, and gathers what it and its probe say.

use std::ffi::OsString;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::unix::net::UnixListener;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process_group};
use serde::Deserialize;

use super::folder::Workplace;
use crate::device::canary;
use crate::instrument::environment::{DEFAULT_OVERHEAD_PERCENT, Instrumentation, Timing, withhold_secrets};
use crate::instrument::wire::{self, Message, Tracing};
use crate::model::{MAX_TEXT_BYTES, clip};
use crate::timed::Timed;

/// Tells the script's lines from all else that is printed.
const MARK: &str = "gpuspan-doctor:";
const HOOK_WARNING: &str = "gpuspan: warning: ";
const MAX_LINE_BYTES: u64 = 16_384;
const MAX_NEWS: usize = 256;
const EXIT_PATIENCE: Duration = Duration::from_secs(5);

/// What the script says after a step. Each step has only some of the fields.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct StepResult {
    step: String,
    pub error: Option<String>,
    pub pid: u32,
    pub python: String,
    pub is_old: bool,
    pub is_isolated: bool,
    pub is_hooked: bool,
    pub package: Option<PathBuf>,
    pub sitecustomize: Option<PathBuf>,
    pub torch: Option<String>,
    pub cupti: Option<String>,
}

#[derive(Default)]
pub struct Heard {
    pub is_connected: bool,
    pub is_tracing: bool,
    pub has_kernel: bool,
    /// The probe's first complaint.
    pub notice: Option<String>,
    /// The hook's.
    pub warning: Option<String>,
    results: Vec<StepResult>,
    last_line: Option<String>,
    has_ended: bool,
}

enum News {
    Line(String),
    Probe(Message),
    Ended,
}

pub struct Trial {
    child: Option<Child>,
    news: Receiver<News>,
    pub heard: Heard,
}

impl Trial {
    pub fn start(python: &[OsString], workplace: &Workplace) -> io::Result<Self> {
        let (output, writer) = io::pipe()?;
        let mut command = Command::new(&python[0]);
        command.args(&python[1..]).args(["-c", include_str!("trial.py"), MARK, canary::KERNEL]);
        command.stdin(Stdio::piped()).stdout(writer.try_clone()?).stderr(writer).process_group(0);
        withhold_secrets(&mut command);
        let (assets, socket) = (&workplace.assets, workplace.socket.path());
        Instrumentation {
            assets,
            socket,
            timing: Timing::Auto,
            overhead_percent: DEFAULT_OVERHEAD_PERCENT,
            stages: &[],
            move_port: None,
            guards: false,
        }
        .apply(&mut command);

        let (from_probe, news) = mpsc::sync_channel(MAX_NEWS);
        let (from_script, socket) = (from_probe.clone(), workplace.socket.as_file().try_clone()?);
        let trial = Self { child: Some(command.spawn()?), news, heard: Heard::default() };
        std::thread::Builder::new().spawn(move || read_lines(output, &from_script))?;
        std::thread::Builder::new().spawn(move || read_probe(&socket, &from_probe))?;
        Ok(trial)
    }

    /// Returns whether `is_done` came true in time.
    pub fn wait(&mut self, limit: Duration, is_done: impl Fn(&Heard) -> bool) -> bool {
        let deadline = Instant::now() + limit;
        while !is_done(&self.heard)
            && !self.heard.has_ended
            && let Some(left) = deadline.checked_duration_since(Instant::now())
            && let Ok(news) = self.news.recv_timeout(left)
        {
            self.heard.note(news);
        }
        is_done(&self.heard)
    }

    /// The result of the next step. An error says what the interpreter did instead.
    pub fn step(&mut self, step: &str, limit: Duration) -> Result<StepResult, String> {
        let place = |heard: &Heard| heard.results.iter().position(|result| result.step == step);
        self.wait(limit, |heard| place(heard).is_some());
        match (place(&self.heard), &self.heard.last_line) {
            (Some(place), _) => Ok(self.heard.results.remove(place)),
            _ if !self.heard.has_ended => Err(format!("did not answer in {} s", limit.as_secs())),
            (None, Some(line)) => Err(format!("ended, saying {line:?}")),
            (None, None) => Err("ended without a word".to_owned()),
        }
    }

    pub fn allow_context(&mut self) {
        if let Some(input) = self.child.as_mut().and_then(|child| child.stdin.as_mut()) {
            // If it has ended, the next step says so.
            let _ = input.write_all(b"\n");
        }
    }
}

impl Drop for Trial {
    /// The end of its input tells the script to give the context back and exit.
    fn drop(&mut self) {
        let Some(mut child) = self.child.take() else { return };
        drop(child.stdin.take());
        let patience = if self.heard.is_connected { EXIT_PATIENCE } else { Duration::ZERO };
        self.wait(patience, |heard| heard.has_ended);
        // It has not been reaped, so the group's id is still its own.
        let _ = kill_process_group(Pid::from_child(&child), Signal::KILL);
        // A process that is stuck in the driver outlives even that.
        let _ = Timed::start(EXIT_PATIENCE, move || child.wait()).map(Timed::wait);
    }
}

impl Heard {
    fn note(&mut self, news: News) {
        match news {
            News::Line(line) => {
                if let Some(json) = line.strip_prefix(MARK) {
                    self.results.extend(serde_json::from_str(json).ok());
                } else if let Some(warning) = line.strip_prefix(HOOK_WARNING) {
                    self.warning.get_or_insert(clip(warning, MAX_TEXT_BYTES));
                } else if !line.is_empty() {
                    self.last_line = Some(clip(&line, MAX_TEXT_BYTES));
                }
            }
            News::Probe(Message::Hello { .. }) => self.is_connected = true,
            News::Probe(Message::Tracing { state, .. }) => self.is_tracing |= state == Tracing::On,
            News::Probe(Message::Activity { kernels, .. }) => self.has_kernel |= !kernels.is_empty(),
            News::Probe(Message::Notice(text)) => _ = self.notice.get_or_insert(clip(&text, MAX_TEXT_BYTES)),
            News::Probe(_) => {}
            News::Ended => self.has_ended = true,
        }
    }
}

fn read_lines(output: impl Read, news: &SyncSender<News>) {
    let (mut output, mut line) = (BufReader::new(output), Vec::new());
    while output.by_ref().take(MAX_LINE_BYTES).read_until(b'\n', &mut line).is_ok_and(|length| length > 0) {
        if news.send(News::Line(String::from_utf8_lossy(&line).trim().to_owned())).is_err() {
            return;
        }
        line.clear();
    }
    let _ = news.send(News::Ended);
}

fn read_probe(socket: &UnixListener, news: &SyncSender<News>) {
    for mut stream in socket.incoming().map_while(Result::ok).map(BufReader::new) {
        while wire::read(&mut stream).is_ok_and(|message| news.send(News::Probe(message)).is_ok()) {}
    }
}
