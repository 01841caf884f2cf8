//! Plain data: time, ids, the events that go in and the records that come out.
//!
//! The serialized form of [`Event`] is the recording format. Add variants and defaulted
//! fields freely; renaming or removing one needs a new format version and a migration.

pub mod attr;
mod device;
mod event;
mod failure;
mod history;
mod http;
mod ids;
mod incident;
mod live;
mod memory;
mod output;
mod probe;
mod record;
mod row;
mod text;
mod time;

pub use device::*;
pub use event::*;
pub use failure::*;
pub use history::*;
pub use http::*;
pub use ids::*;
pub use incident::*;
pub use live::*;
pub use memory::*;
pub use output::*;
pub use probe::*;
pub use record::*;
pub use row::*;
pub use text::*;
pub use time::*;
