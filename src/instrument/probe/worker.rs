//! The probe's own thread, which does all that could be slow. In each round it joins CUPTI's records to
//! their launches, and sends them to the sidecar with whatever the app's threads have queued.

use std::collections::BTreeMap;
use std::sync::mpsc::SyncSender;
use std::time::{Duration, Instant};

use cudarc::driver::result::device;
use rustc_hash::FxHashSet;

use crate::buffers::{Buffers, Ran, Record};
use crate::connection::Connection;
use crate::control::{Control, Delivery};
use crate::driver;
use crate::forecast::{Forecaster, Forecasting};
use crate::guard::Guard;
use crate::journal::Journal;
use crate::launches::Launches;
use crate::notes::{Note, What};
use crate::os::{self, contained};
use crate::outbox::{Command, Inbox, Outbox};
use crate::receipts::{Owed, Receipts};
use crate::tags::Tags;
use crate::timers::Timers;
use crate::wire::{self, Message, Operation, Tracing};

const ROUND: Duration = Duration::from_millis(50);
/// Keeps a message well under the frame limit.
const OPERATIONS_PER_MESSAGE: usize = 4096;
/// A smaller change of the clocks' offset is noise from reading them.
const CLOCK_NOISE_NS: u64 = 20_000;
/// A launch that was counted this long before CUPTI asked for a buffer may be in it.
const RESUMING_NS: u64 = 10_000_000;
const COST_INTERVAL_NS: u64 = 1_000_000_000;

/// The parts of the probe that the worker shares with the app's threads.
pub struct Shared {
    pub outbox: &'static Outbox,
    pub control: &'static Control,
    pub buffers: &'static Buffers,
    pub forecasting: &'static Forecasting,
    pub owed: &'static Owed,
    pub journal: &'static Journal,
    pub timers: &'static Timers,
    pub tags: Tags,
    pub guard: Option<&'static Guard>,
}

pub struct Worker {
    shared: Shared,
    inbox: Inbox,
    connection: Connection,
    launches: Launches,
    receipts: Receipts,
    forecaster: Forecaster<'static>,
    clock_offset: i64,
    /// UUID and size, by ordinal.
    devices: BTreeMap<u32, (String, Option<u64>)>,
    cost_reported_at: u64,
    /// What the sidecar has been told.
    last_cost: Option<Message>,
    finishing: Option<SyncSender<()>>,
}

impl Worker {
    pub fn new(shared: Shared, inbox: Inbox, connection: Connection) -> Self {
        let (launches, receipts, devices) = Default::default();
        let forecaster = Forecaster::new(shared.forecasting);
        Self {
            shared,
            inbox,
            connection,
            launches,
            receipts,
            forecaster,
            clock_offset: 0,
            devices,
            cost_reported_at: 0,
            last_cost: None,
            finishing: None,
        }
    }

    pub fn run(mut self) {
        while self.finishing.is_none() {
            if let Some(stream) = self.connection.connect_if_due() {
                self.shared.journal.ledger().mark_all_changed();
                (self.cost_reported_at, self.last_cost) = (0, None);
                self.shared.guard.inspect(|guard| guard.listen(stream));
            }
            // The hook's messages go out at once, so that a crash loses none.
            let next_round = Instant::now() + ROUND;
            while let Some(left) = next_round.checked_duration_since(Instant::now())
                && self.finishing.is_none()
                && let Ok(command) = self.inbox.commands.recv_timeout(left)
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
            self.connection.send(&Message::Tracing { at: os::now(), state: Tracing::Off });
        }
        self.finishing.take().map(|done| done.try_send(()));
        // The descriptor stays open until the process ends, as the fork handler expects.
        std::mem::forget(self.connection);
    }

    fn obey(&mut self, command: Command) {
        match command {
            Command::Send(message) => {
                // The guard is about to decide, and a job that ends or a collection may have made room.
                if self
                    .shared
                    .guard
                    .is_some_and(|guard| message == Message::Collected || guard.line.has_questions())
                {
                    self.send_memory();
                }
                self.send(&message, 1);
            }
            Command::SendRoom(ordinal, message) => {
                self.send_memory();
                self.send_about(ordinal, message);
            }
            Command::SendAbout(ordinal, message, _place) => self.send_about(ordinal, message),
            Command::Finish(done) => self.finishing = Some(done),
        }
    }

    fn send(&mut self, message: &Message, records: usize) {
        if !self.connection.send(message) {
            self.shared.outbox.count_lost(records as u64);
        }
    }

    fn device(&mut self, ordinal: u32) -> (String, Option<u64>) {
        self.devices.entry(ordinal).or_insert_with(|| describe_device(ordinal)).clone()
    }

    fn send_about(&mut self, ordinal: u32, mut message: Message) {
        match &mut message {
            Message::Memory(memory) | Message::Shortage { memory, .. } => {
                (memory.device, memory.capacity) = self.device(ordinal)
            }
            Message::Room { device, .. } => (*device, _) = self.device(ordinal),
            _ => {}
        }
        self.send(&message, 1);
    }

    fn send_memory(&mut self) {
        let changes = self.shared.journal.ledger().take_changes();
        changes.into_iter().for_each(|(ordinal, memory)| self.send_about(ordinal, Message::Memory(memory)));
    }

    fn choose_method(&mut self, is_all_reported: bool) {
        let Shared { control, forecasting, guard, .. } = self.shared;
        if self.finishing.is_some() {
            return;
        }
        if !self.forecaster.wants_counting(os::now()) {
            control.resume_tracing();
        } else if forecasting.is_tracing() {
            self.report_cost();
            if control.count_launches() {
                self.forecaster.began_counting(os::now());
            }
        } else if is_all_reported && self.forecaster.wants_finalizing() && control.finalize_cupti() {
            self.forecaster.finalized();
        }
        control.wrap_launches();
        // Launches are held during the switch, and CUPTI may wait for a callback in which the guard waits.
        if self.forecaster.wants_tap() && !guard.is_some_and(|guard| guard.line.has_questions()) {
            control.rely_on_wrappers();
        }
        self.forecaster.is_tapped = control.is_tapped();
        if self.cost_reported_at + COST_INTERVAL_NS < os::now() {
            self.report_cost();
        }
    }

    fn report_cost(&mut self) {
        self.cost_reported_at = os::now();
        let Some(overhead) = self.forecaster.overhead() else { return };
        let is_counted = self.forecaster.wants_counting(os::now());
        let error = self.forecaster.error_bound().filter(|_| is_counted);
        let cost = Message::Cost { overhead, error };
        if self.last_cost.as_ref() != Some(&cost) && self.connection.send(&cost) {
            self.last_cost = Some(cost);
        }
    }

    /// Returns the time before which all launches have been reported.
    fn round(&mut self) -> u64 {
        let started = os::now();
        // Taken first and sent last, so that each follows all that its work has said.
        let late_endings = self.shared.outbox.take_late_endings();
        while let Ok(command) = self.inbox.commands.try_recv() {
            self.obey(command);
        }
        late_endings.into_iter().for_each(|command| self.obey(command));
        self.send_memory();
        let owed = self.shared.owed.latest();
        let Delivery { mut records, oldest_lent, clock_offset } = self.shared.control.collect();
        if let Some(offset) =
            clock_offset.filter(|offset| offset.abs_diff(self.clock_offset) > CLOCK_NOISE_NS)
        {
            self.clock_offset = offset;
        }
        let delivered = oldest_lent.map_or(started, |requested| requested.min(started));
        let untimed = records.extract_if(.., |record| !record.has_times()).count();
        // The forced flush before a profiler delivers unfinished records, of jobs that are marked anyway.
        self.shared.outbox.count_lost(clock_offset.map_or(0, |_| untimed as u64));
        // Notes are read after records, so every record's launch is among them.
        self.read_notes(&records);
        let patient_until =
            if self.finishing.is_some() && delivered == started { u64::MAX } else { delivered };
        let traced_until = self.send_traced(records, patient_until).min(delivered);
        if oldest_lent.is_none() {
            self.restart_records_if_missing(owed, started);
        }
        let margin = if oldest_lent.is_some() && self.forecaster.has_counted() { RESUMING_NS } else { 0 };
        let reported = self.send_forecast(traced_until.saturating_sub(margin));

        let oldest_timing = self.shared.timers.harvest(|timing| self.send(&timing, 1));
        let until = oldest_timing.map_or(reported, |oldest| oldest.min(reported));
        let count = self.shared.outbox.take_lost();
        if count > 0 {
            self.send(&Message::Lost { count }, count as usize);
        }
        self.connection.send(&Message::Watermark { until });
        reported
    }

    /// The jobs of that time fall back on their CUDA events.
    fn restart_records_if_missing(&mut self, owed: u64, started: u64) {
        let Shared { control, forecasting, .. } = self.shared;
        let has_switched = forecasting.is_allowed() && self.forecaster.has_ever_counted();
        let Some(since) = self.receipts.check(owed, started).filter(|_| has_switched) else { return };
        if control.count_launches() {
            control.resume_tracing();
        }
        let until = os::now();
        self.receipts.settle(until);
        self.connection.interrupt_tracing(since, until);
    }

    fn read_notes(&mut self, records: &[Record]) {
        for note in self.inbox.notes.try_iter() {
            self.forecaster.note(note);
            if !matches!(note, Note::Launched(launch) if !launch.is_traced) {
                self.launches.note(note);
            }
        }
        if self.forecaster.has_counted() && !records.is_empty() {
            let recorded: FxHashSet<u32> = records.iter().map(Record::correlation).collect();
            self.forecaster
                .take_recorded(|id| recorded.contains(&id))
                .for_each(|note| self.launches.note(note));
        }
    }

    /// Returns the watermark.
    fn send_traced(&mut self, records: Vec<Record>, delivered: u64) -> u64 {
        let offset = self.clock_offset;
        let ours = |time: u64| time.wrapping_add_signed(offset);
        let mut finished = Vec::new();
        for record in records {
            match record {
                Record::Ran(ran) => finished.push(Ran { start: ours(ran.start), end: ours(ran.end), ..ran }),
                Record::Called { correlation, thread, start } => {
                    let tag = Some(self.launches.tag_of(thread, ours(start))).filter(|tag| *tag != 0);
                    let tag = tag.unwrap_or(self.shared.tags.inherited);
                    self.launches.note(Note::traced(correlation, tag, ours(start)));
                }
            }
        }
        let mut operations = Vec::new();
        let watermark = self.launches.join(finished, delivered, |ran, shape, operation| {
            let what = What { device: ran.device, name: (!ran.is_copy).then_some(ran.detail as u32) };
            operations.push((what, operation));
            self.receipts.settle(operation.launched);
            self.forecaster.ran(shape, what, operation);
        });
        self.send_operations(operations, |device, kernels, copies| Message::Activity {
            device,
            kernels,
            copies,
        });
        watermark
    }

    /// Returns the watermark.
    fn send_forecast(&mut self, traced_until: u64) -> u64 {
        let found = self.forecaster.advance(traced_until, os::now());
        self.shared.outbox.count_lost(found.lost);
        // The jobs of that time fall back on their CUDA events, as under a profiler.
        for (since, until) in found.wrong {
            self.connection.interrupt_tracing(since, until);
        }
        self.send_operations(found.operations, |device, kernels, copies| Message::Forecast {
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
        for mangled in self.shared.buffers.names_from(self.connection.names_sent) {
            if !self.connection.send(&Message::KernelName { id: self.connection.names_sent as u32, mangled })
            {
                break;
            }
            self.connection.names_sent += 1;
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
        let handle = driver::is_loaded().then(|| device::get(ordinal as i32))?.ok()?;
        // SAFETY: the handle is the driver's own.
        let size = unsafe { device::total_mem(handle) }.ok();
        Some((wire::device_uuid(device::get_uuid(handle).ok()?.bytes), size.map(|size| size as u64)))
    });
    found.unwrap_or_else(|| (format!("cuda:{ordinal}"), None))
}
