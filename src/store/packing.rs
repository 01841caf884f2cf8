//! How larger values are stored: JSON as text, or deflated as a blob when it is long.

use std::io::{Read, Write};

use flate2::Compression;
use flate2::read::DeflateDecoder;
use flate2::write::DeflateEncoder;
use rusqlite::types::{ToSql, ValueRef};
use serde::de::DeserializeOwned;

use super::Error;
use crate::model::KernelLog;

/// A plain request's span is shorter, and is not worth the time.
const MAX_PLAIN_BYTES: usize = 1000;
const MAX_UNPACKED_BYTES: u64 = 256 << 20;

pub fn unwritable(error: impl std::error::Error + Send + Sync + 'static) -> rusqlite::Error {
    rusqlite::Error::ToSqlConversionFailure(error.into())
}

fn deflate(bytes: &[u8]) -> rusqlite::Result<Vec<u8>> {
    let mut encoder = DeflateEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(bytes).and_then(|()| encoder.finish()).map_err(unwritable)
}

fn inflate(packed: &[u8]) -> Result<Vec<u8>, Error> {
    let mut bytes = Vec::new();
    DeflateDecoder::new(packed)
        .take(MAX_UNPACKED_BYTES)
        .read_to_end(&mut bytes)
        .map_err(|_| Error::Damaged)?;
    Ok(bytes)
}

/// A cell that is text or a blob.
pub enum Json<'a> {
    Plain(&'a str),
    Deflated(Vec<u8>),
}

impl Json<'_> {
    pub fn cell(&self) -> &dyn ToSql {
        match self {
            Self::Plain(text) => text,
            Self::Deflated(bytes) => bytes,
        }
    }
}

pub fn json(text: &str) -> rusqlite::Result<Json<'_>> {
    Ok(if text.len() <= MAX_PLAIN_BYTES {
        Json::Plain(text)
    } else {
        Json::Deflated(deflate(text.as_bytes())?)
    })
}

pub fn read_json<T: DeserializeOwned>(cell: ValueRef<'_>) -> Result<T, Error> {
    match cell {
        ValueRef::Text(text) => serde_json::from_slice(text),
        ValueRef::Blob(packed) => serde_json::from_slice(&inflate(packed)?),
        _ => return Err(Error::Damaged),
    }
    .map_err(|_| Error::Damaged)
}

pub fn kernels(log: &KernelLog) -> rusqlite::Result<Vec<u8>> {
    deflate(&postcard::to_stdvec(log).map_err(unwritable)?)
}

pub fn read_kernels(packed: &[u8]) -> Result<KernelLog, Error> {
    let log: KernelLog = postcard::from_bytes(&inflate(packed)?).map_err(|_| Error::Damaged)?;
    let is_whole = log
        .runs
        .iter()
        .all(|run| (run.name as usize) < log.names.len() && usize::from(run.device) < log.devices.len());
    is_whole.then_some(log).ok_or(Error::Damaged)
}
