//! Follows the driver's allocation calls, through CUPTI's callbacks.

use std::cell::Cell;

use crate::cupti::{CallbackData, Cupti};
use crate::guard::{Guard, allocator};
use crate::journal::Journal;
use crate::ledger::Block;
use crate::outbox::Outbox;
use crate::tags::Tags;
use crate::wire::Message;
use crate::{os, shapes, torch};

/// `cuMemAlloc`, and its forms that are ordered in a stream. All start with the same two arguments.
const ALLOCATE: [u32; 5] = [243, 598, 599, 611, 612];
const ALLOCATE_PITCHED: u32 = 244;
const FREE: [u32; 3] = [245, 600, 601];
/// Physical memory for a range of addresses that the caller manages.
const CREATE: u32 = 549;
const RELEASE: u32 = 550;
/// Keeps handles apart from addresses.
const HANDLE_BIT: u64 = 1 << 63;
const OUT_OF_MEMORY: u32 = 2;
const ON_DEVICE: u32 = 1;

thread_local! {
    /// The size of this thread's last allocation, if it failed.
    static REFUSED: Cell<u64> = const { Cell::new(0) };
}

/// The driver functions that [`DriverMemory::on_call`] must hear of.
pub fn ids() -> impl Iterator<Item = u32> {
    ALLOCATE.into_iter().chain(FREE).chain([ALLOCATE_PITCHED, CREATE, RELEASE])
}

/// Keeps the ledger for memory that comes straight from the driver.
pub struct DriverMemory {
    pub journal: &'static Journal,
    pub outbox: &'static Outbox,
    pub tags: Tags,
    pub guard: Option<&'static Guard>,
}

impl DriverMemory {
    /// Enters an allocation or a free in the ledger. Returns false for a call that is not about memory.
    ///
    /// # Safety
    /// `call` must be CUPTI's data for the driver function `id`.
    pub unsafe fn on_call(&self, cupti: &Cupti, id: u32, call: &CallbackData) -> bool {
        // SAFETY: each argument that is read is a pointer or 64 bits wide, and its function has it.
        let argument = |place: usize| unsafe { call.arguments.add(place).read() };
        if FREE.contains(&id) || id == RELEASE {
            // On entry, because another thread may get the same address before this call returns.
            if call.site == 0 {
                let key = argument(0).addr() as u64 | if id == RELEASE { HANDLE_BIT } else { 0 };
                self.journal.ledger().driver_took_back(key);
            }
            return true;
        }
        if !ALLOCATE.contains(&id) && id != ALLOCATE_PITCHED && id != CREATE {
            return false;
        }
        // The forms that are ordered in a stream draw on a pool first, whose room the driver does not count as free.
        if let Some(guard) = self.guard.filter(|_| id == ALLOCATE[0] && !allocator::is_in_attempt()) {
            // SAFETY: the context is the one that CUPTI has passed.
            match unsafe { cupti.device_of(call.context) }.filter(|_| call.site == 0) {
                Some(device) => guard.before_driver_call(device, argument(1).addr() as u64),
                None => guard.after_driver_call(),
            }
        }
        // SAFETY: on exit, CUPTI points to the call's status.
        let status = (call.site != 0).then(|| unsafe { call.status.read() });
        let Some(status @ (0 | OUT_OF_MEMORY)) = status else { return true };
        let number = |place| argument(place).addr() as u64;
        // SAFETY: the driver got far enough to accept these pointers, and has written its results
        // if it succeeded. A `CUmemAllocationProp` has its location's kind and id third and fourth.
        let (bytes, device, key) = unsafe {
            let key = (status == 0 && !argument(0).is_null()).then(|| argument(0).read());
            match id {
                CREATE => {
                    let [_, _, kind, device] = argument(2).cast::<[u32; 4]>().read();
                    // Expandable segments are made this way, and their tensors are counted already.
                    let key = key.filter(|_| !torch::is_loaded()).map(|handle| handle | HANDLE_BIT);
                    (number(1), (kind == ON_DEVICE).then_some(device), key)
                }
                ALLOCATE_PITCHED => {
                    let width = if status == 0 { argument(1).read() } else { number(2) };
                    (width.saturating_mul(number(3)), cupti.device_of(call.context), key)
                }
                _ => (number(1), cupti.device_of(call.context), key),
            }
        };
        match device {
            Some(device) if status == 0 => {
                self.granted(key, Block { owner: self.tags.owner(), bytes, device, is_weights: false })
            }
            // It may yet succeed, and is made once more if it is to fail.
            Some(_) if allocator::is_in_attempt() => {}
            Some(device) => {
                REFUSED.set(bytes);
                let memory = self.journal.ledger().snapshot(device);
                self.outbox.send_shortage(os::now(), self.tags.owner(), device, bytes, None, memory);
            }
            None => {}
        }
        true
    }

    fn granted(&self, key: Option<u64>, block: Block) {
        // A pool that is refused empties its cache and asks again, or asks for a little less.
        if (1..=block.bytes.saturating_mul(2)).contains(&REFUSED.replace(0)) {
            self.outbox.send(Message::Recovered { tag: block.owner });
        }
        // The growth of PyTorch's pool says nothing of the next launch.
        if !torch::is_loaded() {
            shapes::note_allocation(block.bytes);
        }
        if key.is_some_and(|key| !self.journal.ledger().driver_gave(key, block)) {
            self.outbox.count_lost(1);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::mem::offset_of;

    use cudarc::cupti::sys::CUpti_driver_api_trace_cbid::*;
    use cudarc::cupti::sys::{cuMemAllocAsync_params, cuMemAllocPitch_v2_params, cuMemCreate_params};
    use cudarc::driver::sys::{CUmemAllocationProp, CUmemLocationType, CUresult};

    use super::*;

    #[test]
    fn numbers_and_layouts_match_nvidias() {
        let theirs = [
            CUPTI_DRIVER_TRACE_CBID_cuMemAlloc_v2,
            CUPTI_DRIVER_TRACE_CBID_cuMemAllocAsync,
            CUPTI_DRIVER_TRACE_CBID_cuMemAllocAsync_ptsz,
            CUPTI_DRIVER_TRACE_CBID_cuMemAllocFromPoolAsync,
            CUPTI_DRIVER_TRACE_CBID_cuMemAllocFromPoolAsync_ptsz,
            CUPTI_DRIVER_TRACE_CBID_cuMemFree_v2,
            CUPTI_DRIVER_TRACE_CBID_cuMemFreeAsync,
            CUPTI_DRIVER_TRACE_CBID_cuMemFreeAsync_ptsz,
            CUPTI_DRIVER_TRACE_CBID_cuMemAllocPitch_v2,
            CUPTI_DRIVER_TRACE_CBID_cuMemCreate,
            CUPTI_DRIVER_TRACE_CBID_cuMemRelease,
        ];
        assert_eq!(ids().collect::<Vec<_>>(), theirs.map(|id| id as u32));
        assert_eq!(OUT_OF_MEMORY, CUresult::CUDA_ERROR_OUT_OF_MEMORY as u32);
        assert_eq!(ON_DEVICE, CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE as u32);
        assert_eq!(offset_of!(cuMemAllocAsync_params, bytesize), 8);
        assert_eq!(offset_of!(cuMemAllocPitch_v2_params, Height), 24);
        assert_eq!(
            (offset_of!(cuMemCreate_params, prop), offset_of!(CUmemAllocationProp, location)),
            (16, 8)
        );
    }
}
