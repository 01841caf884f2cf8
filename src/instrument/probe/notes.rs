//! What the app's threads tell the worker of their launches, tags and waits.

use crate::shapes::Shape;

#[derive(Clone, Copy)]
pub enum Note {
    Launched(Launch),
    Bound { thread: [u32; 2], tag: u64, at: u64 },
    Ended { owner: u64, at: u64 },
    Waited(Wait),
    Timed { at: u64, nanos: u64 },
}

/// A wait for the device, behind launches that were only counted.
#[derive(Clone, Copy)]
pub struct Wait {
    /// The work that waited.
    pub owner: u64,
    pub since: u64,
    pub at: u64,
    /// The part of the wait that is the device's doing.
    pub nanos: u64,
    /// Whether the wait was for all that had been launched.
    pub is_for_all: bool,
}

#[derive(Clone, Copy)]
pub struct Launch {
    pub correlation: u32,
    pub tag: u64,
    pub at: u64,
    pub shape: Option<Shape>,
    /// Only for one that is counted.
    pub forecast: Option<Forecast>,
    pub is_traced: bool,
    /// Whether the launch is known to have one record at most.
    pub is_single: bool,
}

/// What a record tells of a launch, apart from its times.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct What {
    pub device: u32,
    /// `None` for a copy.
    pub name: Option<u32>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Forecast {
    pub what: What,
    pub nanos: f64,
    /// Whether later works have borne out what was learnt.
    pub is_trusted: bool,
}

impl Note {
    pub fn traced(correlation: u32, tag: u64, at: u64) -> Self {
        Self::Launched(Launch {
            correlation,
            tag,
            at,
            shape: None,
            forecast: None,
            is_traced: true,
            is_single: false,
        })
    }

    pub fn at(&self) -> u64 {
        let (Self::Launched(Launch { at, .. })
        | Self::Bound { at, .. }
        | Self::Ended { at, .. }
        | Self::Timed { at, .. }
        | Self::Waited(Wait { at, .. })) = self;
        *at
    }
}
