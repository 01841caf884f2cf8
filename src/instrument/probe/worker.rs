//! The probe's own thread, which does all that could be slow.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering;
use std::sync::mpsc::{Receiver, SyncSender};
use std::time::{Duration, Instant};

use cudarc::driver::result::device;
use rustc_hash::FxHashSet;

use crate::buffers::{Ran, Record};
use crate::launches::{Launches, Note};
use crate::link::Link;
use crate::sampling::{Sampler, What};
use crate::session::Session;
use crate::shortages::Place;
use crate::wire::{self, Message, Operation, Tracing};
use crate::{contained, os};

const ROUND: Duration = Duration::from_millis(50);
/// Keeps a message well under the frame limit.
const OPERATIONS_PER_MESSAGE: usize = 4096;
/// A smaller change of the clocks' offset is noise from reading them.
const CLOCK_NOISE_NS: u64 = 20_000;
/// A launch that was counted this long before CUPTI asked for a buffer may be in it.
const RESUMING_NS: u64 = 10_000_000;

pub enum Command {
    Send(Message),
    /// A message that lacks the name and size of this device.
    SendAbout(u32, Message, Place),
    Finish(SyncSender<()>),
}

pub struct Worker {
    session: &'static Session,
    link: Link,
    notes: Receiver<Note>,
    commands: Receiver<Command>,
    launches: Launches,
    sampler: Sampler<'static>,
    clock_offset: i64,
    /// UUID and size, by ordinal.
    devices: BTreeMap<u32, (String, Option<u64>)>,
    finishing: Option<SyncSender<()>>,
}

impl Worker {
    pub fn new(
        session: &'static Session,
        link: Link,
        notes: Receiver<Note>,
        commands: Receiver<Command>,
    ) -> Self {
        let (launches, devices) = Default::default();
        let sampler = Sampler::new(&session.sampling);
        Self { session, link, notes, commands, launches, sampler, clock_offset: 0, devices, finishing: None }
    }

    pub fn run(mut self) {
        while self.finishing.is_none() {
            if self.link.connect_if_due() {
                os::lock(&self.session.ledger).mark_all_changed();
            }
            // The hook's messages go out at once, so that a crash loses none.
            let next_round = Instant::now() + ROUND;
            while let Some(left) = next_round.checked_duration_since(Instant::now())
                && self.finishing.is_none()
                && let Ok(command) = self.commands.recv_timeout(left)
            {
                self.obey(command);
            }
            contained(|| {
                let started = os::now();
                let is_all_reported = self.round() >= started;
                self.choose_method(is_all_reported);
                Some(())
            });
        }
        let started = os::now();
        // With kernels still running, their jobs are to be marked incomplete.
        if contained(|| Some(self.round())).is_some_and(|reported| reported >= started) {
            self.link.send(&Message::Tracing { at: os::now(), state: Tracing::Off });
        }
        self.finishing.take().map(|done| done.try_send(()));
        // The descriptor stays open until the process ends, as the fork handler expects.
        std::mem::forget(self.link);
    }

    fn obey(&mut self, command: Command) {
        match command {
            Command::Send(message) => self.send(&message, 1),
            Command::SendAbout(ordinal, message, _place) => self.send_about(ordinal, message),
            Command::Finish(done) => self.finishing = Some(done),
        }
    }

    fn send(&mut self, message: &Message, records: usize) {
        if !self.link.send(message) {
            self.session.count_lost(records as u64);
        }
    }

    fn device(&mut self, ordinal: u32) -> (String, Option<u64>) {
        self.devices.entry(ordinal).or_insert_with(|| describe_device(ordinal)).clone()
    }

    fn send_about(&mut self, ordinal: u32, mut message: Message) {
        if let Message::Memory(memory) | Message::Shortage { memory, .. } = &mut message {
            (memory.device, memory.capacity) = self.device(ordinal);
        }
        self.send(&message, 1);
    }

    fn choose_method(&mut self, is_all_reported: bool) {
        let is_counting = self.session.sampling.is_counting();
        if !self.sampler.wants_counting(is_counting, os::now()) {
            self.session.resume_tracing();
        } else if is_all_reported
            && self.finishing.is_none()
            && self.session.sampling.is_tracing()
            && self.session.count_launches()
        {
            self.sampler.began_counting();
        }
    }

    /// Returns the time before which all launches have been reported.
    fn round(&mut self) -> u64 {
        let started = os::now();
        // Taken first and sent last, so that each follows all that its work has said.
        let late_endings = std::mem::take(&mut *os::lock(&self.session.late_endings));
        while let Ok(command) = self.commands.try_recv() {
            self.obey(command);
        }
        late_endings.into_iter().for_each(|command| self.obey(command));
        let changes = os::lock(&self.session.ledger).take_changes();
        changes.into_iter().for_each(|(ordinal, memory)| self.send_about(ordinal, Message::Memory(memory)));
        let (records, oldest_lent) = {
            let control = os::lock(&self.session.control);
            if let Some(tracer) = control.tracer.as_ref().filter(|_| self.session.sampling.is_tracing()) {
                tracer.flush();
                let offset = tracer.clock_offset();
                if offset.abs_diff(self.clock_offset) > CLOCK_NOISE_NS {
                    self.clock_offset = offset;
                }
            }
            self.session.buffers.take()
        };
        let delivered = oldest_lent.map_or(started, |requested| requested.min(started));
        // Notes are read after records, so every record's launch is among them.
        self.read_notes(&records);
        let patient_until =
            if self.finishing.is_some() && delivered == started { u64::MAX } else { delivered };
        let traced_until = self.send_traced(records, patient_until).min(delivered);
        let margin = if oldest_lent.is_some() && self.sampler.has_counted() { RESUMING_NS } else { 0 };
        let reported = self.send_sampled(traced_until.saturating_sub(margin));

        let oldest_timing = self.session.timers.harvest(|timing| self.send(&timing, 1));
        let until = oldest_timing.map_or(reported, |oldest| oldest.min(reported));
        let count = self.session.lost.swap(0, Ordering::Relaxed);
        if count > 0 {
            self.send(&Message::Lost { count }, count as usize);
        }
        self.link.send(&Message::Watermark { until });
        reported
    }

    fn read_notes(&mut self, records: &[Record]) {
        for note in self.notes.try_iter() {
            self.sampler.note(note);
            if !matches!(note, Note::Launched(launch) if !launch.is_traced) {
                self.launches.note(note);
            }
        }
        if self.sampler.has_counted() && !records.is_empty() {
            let recorded: FxHashSet<u32> = records.iter().map(Record::correlation).collect();
            self.sampler.take_recorded(|id| recorded.contains(&id)).for_each(|note| self.launches.note(note));
        }
    }

    /// Returns the watermark.
    fn send_traced(&mut self, records: Vec<Record>, delivered: u64) -> u64 {
        let offset = self.clock_offset;
        let ours = |time: u64| time.wrapping_add_signed(offset);
        let mut finished = Vec::new();
        for record in records {
            match record {
                // A forced flush delivers unfinished records, whose times are 0.
                Record::Ran(ran) if ran.start == 0 || ran.end < ran.start => {}
                Record::Ran(ran) => finished.push(Ran { start: ours(ran.start), end: ours(ran.end), ..ran }),
                Record::Called { correlation, thread, start } => {
                    let tag = Some(self.launches.tag_of(thread, ours(start))).filter(|tag| *tag != 0);
                    let tag = tag.unwrap_or(self.session.inherited_tag);
                    self.launches.note(Note::traced(correlation, tag, ours(start)));
                }
            }
        }
        let mut operations = Vec::new();
        let watermark = self.launches.join(finished, delivered, |ran, shape, operation| {
            let what = What { device: ran.device, name: (!ran.is_copy).then_some(ran.detail as u32) };
            operations.push((what, operation));
            if self.session.sampling.is_allowed() {
                self.sampler.ran(shape, what, operation);
            }
        });
        self.send_operations(operations, |device, kernels, copies| Message::Activity {
            device,
            kernels,
            copies,
        });
        watermark
    }

    /// Returns the watermark.
    fn send_sampled(&mut self, traced_until: u64) -> u64 {
        let found = self.sampler.advance(traced_until, os::now());
        self.session.count_lost(found.lost);
        // The jobs of that time fall back on their CUDA events, as under a profiler.
        for (since, until) in found.wrong {
            self.link.interrupt_tracing(since, until);
        }
        self.send_operations(found.operations, |device, kernels, copies| Message::Sampled {
            device,
            kernels,
            copies,
        });
        found.watermark
    }

    fn send_operations(
        &mut self,
        operations: Vec<(What, Operation)>,
        message: fn(String, Vec<Operation>, Vec<Operation>) -> Message,
    ) {
        let mut groups = BTreeMap::<(u32, bool), Vec<Operation>>::new();
        for (what, operation) in operations {
            groups.entry((what.device, what.name.is_none())).or_default().push(operation);
        }
        for mangled in self.session.buffers.names_from(self.link.names_sent) {
            if !self.link.send(&Message::KernelName { id: self.link.names_sent as u32, mangled }) {
                break;
            }
            self.link.names_sent += 1;
        }
        for ((ordinal, is_copy), operations) in groups {
            let (device, _) = self.device(ordinal);
            for chunk in operations.chunks(OPERATIONS_PER_MESSAGE) {
                let (kernels, copies) =
                    if is_copy { (Vec::new(), chunk.to_vec()) } else { (chunk.to_vec(), Vec::new()) };
                self.send(&message(device.clone(), kernels, copies), chunk.len());
            }
        }
    }
}

/// Ordinals depend on `CUDA_VISIBLE_DEVICES`, so only the UUID means the same to NVML.
fn describe_device(ordinal: u32) -> (String, Option<u64>) {
    let found = contained(|| {
        // PyTorch's pool may be another vendor's.
        os::open_library(c"libcuda.so.1", true)?;
        let handle = device::get(ordinal as i32).ok()?;
        // SAFETY: the handle is the driver's own.
        let size = unsafe { device::total_mem(handle) }.ok();
        Some((wire::device_uuid(device::get_uuid(handle).ok()?.bytes), size.map(|size| size as u64)))
    });
    found.unwrap_or_else(|| (format!("cuda:{ordinal}"), None))
}
