//! The buffers that CUPTI fills with records.
//!
//! CUPTI puts a record in a buffer at the launch, and hands the buffer back only when all its
//! records are complete. So whatever was launched before the oldest buffer that CUPTI still
//! holds was requested has been delivered: that time is the probe's watermark.

use std::collections::HashMap;
use std::ffi::{CStr, c_char, c_void};
use std::sync::Mutex;

use crate::cupti::{self, ApiRecord, CopyRecord, Cupti, KernelRecord};
use crate::os;
use crate::outbox::Outbox;

/// About 300 kernels. A thread that keeps the GPU busy holds its buffer until it is full.
const BUFFER_WORDS: usize = 8 * 1024;
/// About 20 MiB of records that the worker has not collected.
const MAX_RECORDS: usize = 500_000;
const MAX_NAMES: usize = 16_384;
const MAX_NAME_BYTES: usize = 16 * 1024;
pub const NO_NAME: u32 = u32::MAX;

/// Times are on CUPTI's clock.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Record {
    Ran(Ran),
    Called { correlation: u32, thread: u32, start: u64 },
}

impl Record {
    pub fn correlation(&self) -> u32 {
        let (Self::Ran(Ran { correlation, .. }) | Self::Called { correlation, .. }) = self;
        *correlation
    }

    /// CUPTI gives 0 where it has none, as when it is short of the device's memory.
    pub fn has_times(&self) -> bool {
        !matches!(self, Self::Ran(ran) if ran.start == 0 || ran.end < ran.start)
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Ran {
    pub correlation: u32,
    pub device: u32,
    pub is_copy: bool,
    /// A kernel's name id, or a copy's bytes.
    pub detail: u64,
    pub start: u64,
    pub end: u64,
}

/// CUPTI is never called while `state` is locked: its callbacks take that lock.
#[derive(Default)]
pub struct Buffers {
    state: Mutex<State>,
    names: Mutex<Names>,
}

#[derive(Default)]
struct State {
    /// When each buffer that CUPTI holds was requested, by address.
    lent: HashMap<usize, u64>,
    records: Vec<Record>,
}

#[derive(Default)]
struct Names {
    list: Vec<Box<CStr>>,
    /// Records of one kernel share a pointer, which saves hashing a long name for each.
    by_address: HashMap<usize, u32>,
}

/// A new, empty buffer and its size in bytes. [`Buffers::take_back`] frees it, if it is noted as lent.
pub fn allocate() -> (*mut u8, usize) {
    // Words, because CUPTI wants 8-byte alignment.
    let words = Box::into_raw(vec![0_u64; BUFFER_WORDS].into_boxed_slice());
    (words.cast(), BUFFER_WORDS * size_of::<u64>())
}

/// A buffer that CUPTI hands back, as its callback describes it.
pub struct Completed {
    pub context: *mut c_void,
    pub stream: u32,
    pub buffer: *mut u8,
    pub used: usize,
}

impl Buffers {
    /// Notes that CUPTI holds the buffer from now on.
    ///
    /// # Safety
    /// `buffer` must come from [`allocate`].
    pub unsafe fn lend(&self, buffer: *mut u8) {
        os::lock(&self.state).lent.insert(buffer.addr(), os::now());
    }

    /// Keeps the buffer's records for the worker, and frees the buffer.
    ///
    /// # Safety
    /// `completed` must be what CUPTI passed to its callback.
    pub unsafe fn take_back(&self, cupti: &Cupti, outbox: &Outbox, completed: Completed) {
        let Completed { context, stream, buffer, used } = completed;
        let Cupti { next_record, dropped_records, .. } = cupti;
        let (mut record, mut records, mut dropped) = (std::ptr::null(), Vec::new(), 0);
        // SAFETY: the arguments are CUPTI's own, and it steps from record to record itself.
        unsafe {
            while next_record(buffer, used, &mut record) == cupti::SUCCESS {
                records.extend(self.decode(record));
            }
            dropped_records(context, stream, &mut dropped);
        }
        let mut state = os::lock(&self.state);
        if state.records.len() + records.len() > MAX_RECORDS {
            dropped += records.len();
        } else {
            state.records.append(&mut records);
        }
        outbox.count_lost(dropped as u64);
        // A buffer that we did not lend is a profiler's, and not ours to free.
        if state.lent.remove(&buffer.addr()).is_some() {
            // SAFETY: `allocate` made this box, and CUPTI is done with it.
            drop(unsafe {
                Box::from_raw(std::ptr::slice_from_raw_parts_mut(buffer.cast::<u64>(), BUFFER_WORDS))
            });
        }
    }

    /// The delivered records, and when the oldest undelivered buffer was requested.
    pub fn take(&self) -> (Vec<Record>, Option<u64>) {
        let mut state = os::lock(&self.state);
        (std::mem::take(&mut state.records), state.lent.values().copied().min())
    }

    pub fn are_lent(&self) -> bool {
        !os::lock(&self.state).lent.is_empty()
    }

    /// Stops waiting for buffers that another client of CUPTI will be handed.
    pub fn write_off(&self) {
        os::lock(&self.state).lent.values_mut().for_each(|requested| *requested = u64::MAX);
    }

    pub fn names_from(&self, first: usize) -> Vec<String> {
        os::lock(&self.names)
            .list
            .iter()
            .skip(first)
            .map(|name| name.to_string_lossy().into_owned())
            .collect()
    }

    /// # Safety
    /// `name` must be null or a NUL-terminated string.
    unsafe fn name_id(&self, name: *const c_char) -> u32 {
        if name.is_null() {
            return NO_NAME;
        }
        // SAFETY: the caller vouches for the string.
        let text = unsafe { CStr::from_ptr(name) };
        let Names { list, by_address } = &mut *os::lock(&self.names);
        match by_address.get(&name.addr()) {
            // An address may be reused after a module is unloaded.
            Some(&id) if *list[id as usize] == *text => id,
            _ if list.len() == MAX_NAMES || text.count_bytes() > MAX_NAME_BYTES => NO_NAME,
            _ => {
                list.push(text.into());
                by_address.insert(name.addr(), list.len() as u32 - 1);
                list.len() as u32 - 1
            }
        }
    }

    /// # Safety
    /// `record` must point to one of CUPTI's records.
    unsafe fn decode(&self, record: *const u32) -> Option<Record> {
        // SAFETY: each record starts with its kind, which says what layout follows.
        unsafe {
            Some(match *record {
                cupti::KIND_CONCURRENT_KERNEL => {
                    let KernelRecord { correlation, device, start, end, name, .. } =
                        record.cast::<KernelRecord>().read_unaligned();
                    Record::Ran(Ran {
                        correlation,
                        device,
                        is_copy: false,
                        detail: self.name_id(name).into(),
                        start,
                        end,
                    })
                }
                kind @ (cupti::KIND_MEMCPY | cupti::KIND_PEER_MEMCPY) => {
                    let copy = record.cast::<CopyRecord>().read_unaligned();
                    let correlation =
                        if kind == cupti::KIND_MEMCPY { copy.correlation } else { copy.peer_correlation };
                    let CopyRecord { device, bytes, start, end, .. } = copy;
                    Record::Ran(Ran { correlation, device, is_copy: true, detail: bytes, start, end })
                }
                cupti::KIND_DRIVER | cupti::KIND_RUNTIME => {
                    let ApiRecord { correlation, thread, start, .. } =
                        record.cast::<ApiRecord>().read_unaligned();
                    Record::Called { correlation, thread, start }
                }
                _ => return None,
            })
        }
    }
}
