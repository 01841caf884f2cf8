//! Everything that attribution gives out is an [`Output`].

use super::{DeviceNews, FinishedJob, Incident};

#[derive(Clone, Debug, PartialEq)]
pub enum Output {
    Job(Box<FinishedJob>),
    Device(DeviceNews),
    /// Each incident comes again whenever more is known of it.
    Incident(Box<Incident>),
    Warning(String),
}
