//! The ledger as the threads share it.
//!
//! A model makes and frees a few tensors for each kernel. Entered one at a time, each would find the ledger's
//! code and tables gone from the processor's caches. So they are listed, and entered many at once.

use std::sync::{Mutex, MutexGuard};

use crate::ledger::{Block, Ledger};
use crate::os;
use crate::outbox::Outbox;

const MAX_LISTED: usize = 256;

/// What PyTorch's allocator has reported.
pub struct Tensor {
    pub address: u64,
    /// Negative for a free.
    pub size: i64,
    pub owner: u64,
    pub device: u32,
    /// Of the whole pool.
    pub allocated: u64,
    pub reserved: u64,
}

pub struct Journal {
    /// It is locked before `listed`.
    ledger: Mutex<Ledger>,
    listed: Mutex<Vec<Tensor>>,
    outbox: &'static Outbox,
}

impl Journal {
    pub fn new(outbox: &'static Outbox) -> Self {
        Self { ledger: Mutex::default(), listed: Mutex::default(), outbox }
    }

    pub fn list(&self, tensor: Tensor) {
        let mut listed = os::lock(&self.listed);
        listed.push(tensor);
        if listed.len() >= MAX_LISTED {
            drop(listed);
            drop(self.ledger());
        }
    }

    /// With every tensor so far entered.
    #[inline(never)]
    pub fn ledger(&self) -> MutexGuard<'_, Ledger> {
        let mut ledger = os::lock(&self.ledger);
        for Tensor { address, size, owner, device, allocated, reserved } in os::lock(&self.listed).drain(..) {
            // A forked child can drop its parent's tensors, but the pool is not its own.
            if size < 0 && !ledger.has_pool(device) {
                continue;
            }
            ledger.set_pool(device, allocated, reserved);
            match u64::try_from(size) {
                Ok(bytes) if ledger.pool_gave(address, Block { owner, bytes, device, is_weights: false }) => {
                }
                Ok(_) => self.outbox.count_lost(1),
                Err(_) => ledger.pool_took_back(address),
            }
        }
        ledger
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reader_sees_every_tensor_and_the_list_stays_short() {
        let journal = Journal::new(Box::leak(Box::new(Outbox::open().0)));
        let tensor =
            |address, size| Tensor { address, size, owner: 256, device: 0, allocated: 0, reserved: 0 };
        (0..1000).for_each(|address| journal.list(tensor(address, 10)));
        (0..300).for_each(|address| journal.list(tensor(address, -10)));
        assert!(os::lock(&journal.listed).len() < MAX_LISTED);
        let [share] = &journal.ledger().snapshot(0).shares[..] else { panic!() };
        assert_eq!((share.held, share.peak), (7000, 10_000));
    }
}
