//! Runs the view. The driver, the sidecar, the keyboard and signals each have a thread, so none
//! can hold up another. They are never joined: a hung driver must not hold up the exit.

use std::io;
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::time::{Duration, Instant};

use ratatui::DefaultTerminal;
use ratatui::crossterm::event::{self, Event, KeyCode, KeyModifiers};
use ratatui::crossterm::{cursor, execute};
use signal_hook::consts::{SIGHUP, SIGINT, SIGQUIT, SIGTERM};
use signal_hook::iterator::Signals;

use super::state::State;
use super::{Admin, screen};
use crate::device::survey::{self, Survey};
use crate::model::Live;

const MAX_UPDATES: usize = 64;
const REDRAW: Duration = Duration::from_secs(1);
/// A reading that is this late is said to be.
const LATE: Duration = Duration::from_secs(3);
/// What a Rust program exits with after a panic.
const PANICKED: i32 = 101;

enum Update {
    Survey(Result<Survey, String>),
    Live(Result<Live, String>),
    Input(io::Result<Event>),
    Signal(i32),
}

/// Returns the exit status.
pub fn watch(admin: Admin, interval: Duration) -> io::Result<u8> {
    let signals = Signals::new([SIGHUP, SIGINT, SIGQUIT, SIGTERM])?;
    let report = std::panic::take_hook();
    let terminal = ratatui::try_init();
    // In place of ratatui's, under which the view would draw on after a panic on another thread.
    std::panic::set_hook(Box::new(move |panic| {
        let _no_more_frames = io::stdout().lock();
        restore();
        report(panic);
        std::process::exit(PANICKED);
    }));
    let status = terminal.and_then(|terminal| {
        // Dropping it prints to stderr, which panics if the terminal has gone.
        let mut terminal = std::mem::ManuallyDrop::new(terminal);
        show(&mut terminal, &start_feeds(signals, admin, interval)?, interval)
    });
    restore();
    status
}

fn start_feeds(mut signals: Signals, admin: Admin, interval: Duration) -> io::Result<Receiver<Update>> {
    let (updates, inbox) = mpsc::sync_channel(MAX_UPDATES);
    feed("signals", &updates, move |send| _ = signals.forever().all(|signal| send(Update::Signal(signal))))?;
    feed("keys", &updates, |send| while send(Update::Input(event::read())) {})?;
    feed("devices", &updates, move |send| survey::repeat(interval, |survey| send(Update::Survey(survey))))?;
    feed("sidecar", &updates, move |send| {
        while send(Update::Live(admin.live())) {
            std::thread::sleep(interval);
        }
    })?;
    Ok(inbox)
}

fn restore() {
    let _ = ratatui::try_restore();
    let _ = execute!(io::stdout(), cursor::Show);
}

fn feed(
    name: &str,
    updates: &SyncSender<Update>,
    source: impl FnOnce(&dyn Fn(Update) -> bool) + Send + 'static,
) -> io::Result<()> {
    let updates = updates.clone();
    let body = move || source(&|update| updates.send(update).is_ok());
    std::thread::Builder::new().name(name.into()).spawn(body).map(drop)
}

fn show(terminal: &mut DefaultTerminal, inbox: &Receiver<Update>, interval: Duration) -> io::Result<u8> {
    let is_plain = std::env::var_os("NO_COLOR").is_some_and(|value| !value.is_empty());
    let mut state = State { is_plain, ..State::default() };
    let mut surveyed_at = Instant::now();
    loop {
        state.silence = Some(surveyed_at.elapsed()).filter(|silence| *silence > interval + LATE);
        terminal.draw(|frame| screen::draw(frame, &state))?;
        let first = inbox.recv_timeout(REDRAW).ok();
        for update in first.into_iter().chain(inbox.try_iter().take(MAX_UPDATES)) {
            match update {
                Update::Survey(survey) => {
                    state.surveyed(survey);
                    surveyed_at = Instant::now();
                }
                Update::Live(live) => state.live = Some(live),
                Update::Signal(signal) => return Ok(128 + signal as u8),
                Update::Input(input) => {
                    let Some(key) = input?.as_key_press_event() else { continue };
                    match key.code {
                        KeyCode::Char('q' | 'Q') | KeyCode::Esc => return Ok(0),
                        KeyCode::Char('c') if key.modifiers.contains(KeyModifiers::CONTROL) => return Ok(0),
                        KeyCode::Up | KeyCode::Char('k') => state.select(-1),
                        KeyCode::Down | KeyCode::Char('j') => state.select(1),
                        _ => {}
                    }
                }
            }
        }
    }
}
