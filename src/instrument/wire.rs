//! What the probe and the sidecar send each other. Both sides compile this file.
//!
//! A frame is a little-endian `u32` length and a postcard-encoded [`Message`], or on the way back a [`Reply`].

use std::fs::File;
use std::io::{self, ErrorKind, Read};
use std::os::fd::AsRawFd;
use std::path::Path;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

/// Raised with each new [`Message`]. An app may outlive an upgrade of its sidecar, so variants are
/// only ever added, at the end.
pub const VERSION: u32 = 6;
pub const MAX_FRAME_BYTES: usize = 1 << 20;
/// The error of a shorter forecast is given as a share of this, since a few tiny kernels vary by a microsecond.
pub const LEAST_JUDGED_NS: u64 = 200_000;
/// The variable that tells the probe where the sidecar listens.
pub const SOCKET_VARIABLE: &str = "_GPUSPAN_SOCKET";

/// Times are nanoseconds on `CLOCK_MONOTONIC`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Message {
    /// The first message. It must stay the first variant and keep its fields.
    Hello {
        version: u32,
        pid: u32,
    },
    Tracing {
        at: u64,
        state: Tracing,
    },
    /// Something that the operator should know.
    Notice(String),
    /// All that was launched or said before this time has been sent.
    Watermark {
        until: u64,
    },
    Lost {
        count: u64,
    },
    KernelName {
        id: u32,
        mangled: String,
    },
    Activity {
        device: String,
        kernels: Vec<Operation>,
        copies: Vec<Operation>,
    },
    Timed {
        tag: u64,
        elapsed: u64,
    },
    /// JSON from the Python hook.
    Hook(String),
    /// What has changed on one device.
    Memory(Memory),
    /// An allocation failed. `memory` has every holder at that instant.
    Shortage {
        at: u64,
        tag: u64,
        requested: u64,
        /// From PyTorch's observer. The driver's failures have none.
        room: Option<Room>,
        memory: Memory,
    },
    /// The driver granted what it had just refused.
    Recovered {
        tag: u64,
    },
    /// As `Activity`, for launches that were only counted: when they ran is a forecast.
    #[serde(rename = "Sampled")]
    Forecast {
        device: String,
        kernels: Vec<Operation>,
        copies: Vec<Operation>,
    },
    /// Asks whether the job of this request may start. Each process numbers its own questions.
    Ready {
        question: u64,
        traceparent: String,
    },
    /// It follows the changes of memory up to its time.
    Room {
        device: String,
        /// What the process has taken of the device, and what is free there.
        reach: Option<u64>,
        /// What it allows PyTorch's pool.
        limit: Option<u64>,
        short: Option<Short>,
    },
    Settled {
        question: u64,
        is_granted: bool,
    },
    Collected,
    /// What PyTorch's pool had cached as an allocation failed, and could not give back.
    Gaps {
        bytes: u64,
    },
    /// Both are shares of the whole.
    Cost {
        /// An estimate of how much watching slows the works.
        overhead: f64,
        /// The bound on the error of the forecasts that follow.
        error: Option<f64>,
    },
}

/// Asks what a failed allocation is to do.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Short {
    pub question: u64,
    pub tag: u64,
    pub requested: u64,
    pub hindrance: Option<Hindrance>,
    /// As opposed to PyTorch's pool.
    pub is_from_driver: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Hindrance {
    Gil,
    EventLoop,
    GraphCapture,
}

/// It is sent only to a process that has asked or told of room, so a probe that does not read gets none.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Reply {
    Wait(u64),
    Retry(u64),
    GoOn(u64),
    EmptyCache,
    CollectGarbage,
}

/// The owner of what is held by works too many to list.
pub const EARLIER: u64 = 1;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Memory {
    pub device: String,
    pub capacity: Option<u64>,
    pub pool: Option<Pool>,
    /// What the driver has handed out beside the pool, if its calls are followed.
    pub driver_bytes: Option<u64>,
    pub shares: Vec<Share>,
}

/// PyTorch's caching allocator. The most is since the previous report.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Pool {
    pub allocated: u64,
    pub reserved: u64,
    pub most_allocated: u64,
    pub most_reserved: u64,
}

/// One work's memory. The peak is since the previous report.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Share {
    pub tag: u64,
    pub held: u64,
    /// The part of it that is a model's parameters and buffers.
    pub weights: u64,
    pub peak: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Room {
    /// The most that the pool may take: the card's size, unless a limit is set.
    pub allowed: u64,
    pub free: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Tracing {
    Off,
    On,
    Paused,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Operation {
    pub tag: u64,
    /// A kernel's name id, or a copy's bytes.
    pub detail: u64,
    pub launched: u64,
    pub start: u64,
    pub end: u64,
}

/// `None` if it is too long.
pub fn frame(content: &impl Serialize) -> Option<Vec<u8>> {
    let mut frame = postcard::to_extend(content, vec![0; 4]).ok()?;
    let length = Some(frame.len() - 4).filter(|length| *length <= MAX_FRAME_BYTES)?;
    frame[..4].copy_from_slice(&(length as u32).to_le_bytes());
    Some(frame)
}

pub fn read<T: DeserializeOwned>(stream: &mut impl Read) -> io::Result<T> {
    let mut length = [0; 4];
    stream.read_exact(&mut length)?;
    let length = u32::from_le_bytes(length) as usize;
    if length > MAX_FRAME_BYTES {
        return Err(io::Error::new(ErrorKind::InvalidData, "it is over 1 MiB"));
    }
    let mut frame = vec![0; length];
    stream.read_exact(&mut frame)?;
    postcard::from_bytes(&frame)
        .map_err(|_| io::Error::new(ErrorKind::InvalidData, "it is damaged, or from a newer gpuspan"))
}

/// Calls `use_path` with a name for `path` that fits the 108 bytes of a socket address.
pub fn with_socket_path<T>(path: &Path, use_path: impl FnOnce(&Path) -> io::Result<T>) -> io::Result<T> {
    match (path.parent(), path.file_name()) {
        (Some(folder), Some(name)) if path.as_os_str().len() > 100 => {
            let folder = File::open(folder)?;
            use_path(&Path::new("/proc/self/fd").join(folder.as_raw_fd().to_string()).join(name))
        }
        _ => use_path(path),
    }
}

/// A CUDA device's UUID as NVML writes it.
pub fn device_uuid(bytes: [std::ffi::c_char; 16]) -> String {
    let mut text = String::from("GPU");
    for (place, byte) in bytes.iter().enumerate() {
        let dash = if matches!(place, 0 | 4 | 6 | 8 | 10) { "-" } else { "" };
        text.push_str(&format!("{dash}{:02x}", byte.to_ne_bytes()[0]));
    }
    text
}
