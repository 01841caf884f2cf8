//! What a probe says of its process's device memory. All figures are bytes.

use serde::{Deserialize, Serialize};

use super::Tag;

pub const MIB: u64 = 1 << 20;
pub const GIB: u64 = 1 << 30;

/// Holds what a probe has merged, of works too many to keep apart.
pub const EARLIER: Tag = 1;

/// One process on one device.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Memory {
    /// The device's UUID, as NVML writes it.
    pub device: String,
    pub capacity: Option<u64>,
    pub pool: Option<Pool>,
    /// What the driver has handed out beside the pool, if its calls are followed.
    pub driver_bytes: Option<u64>,
    /// What is in neither these nor the pool's cache has no tag.
    pub shares: Vec<Share>,
}

/// PyTorch's caching allocator. The most is since the previous report.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Pool {
    pub allocated: u64,
    pub reserved: u64,
    pub most_allocated: u64,
    pub most_reserved: u64,
}

/// One work's memory. The peak is since the previous report.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Share {
    pub tag: Tag,
    pub held: u64,
    /// The part of it that is a model's parameters and buffers.
    pub weights: u64,
    pub peak: u64,
}

/// An allocation that failed.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Shortage {
    pub tag: Tag,
    pub requested: u64,
    /// From PyTorch's observer. The driver's failures have none.
    pub room: Option<Room>,
    /// Every holder at that instant.
    pub memory: Memory,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Room {
    /// The most that the pool may take: the card's size, unless a limit is set.
    pub allowed: u64,
    pub free: u64,
}
