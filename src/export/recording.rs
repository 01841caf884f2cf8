//! Recordings: gzipped JSON lines, a header and then one [`Event`] a line.

use std::fs::{File, OpenOptions};
use std::io::{self, BufRead, BufReader, BufWriter, ErrorKind, Read, Seek, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use flate2::Compression;
use flate2::bufread::MultiGzDecoder;
use flate2::write::GzEncoder;
use serde::{Deserialize, Serialize};

use crate::model::Event;

const FORMAT: &str = "gpuspan-recording";
/// Every earlier version must stay readable; `tests/fixtures/recordings` holds one of each.
const VERSION: u32 = 1;
const MAX_FILE_BYTES: u64 = 1 << 30;
const MAX_LINE_BYTES: u64 = 16 << 20;
/// No clock has run this long, and sums of later times could overflow.
const MAX_TIME: u64 = 1 << 62;

#[derive(Serialize, Deserialize)]
struct Header {
    format: String,
    version: u32,
}

pub struct Writer(BufWriter<GzEncoder<File>>);

impl Writer {
    /// Never overwrites a file that has content.
    pub fn create(path: &Path) -> io::Result<Self> {
        let file = OpenOptions::new().append(true).create(true).mode(0o600).open(path)?;
        if file.metadata()?.len() > 0 {
            return Err(io::Error::new(ErrorKind::AlreadyExists, "it already exists"));
        }
        let mut writer = Self(BufWriter::with_capacity(1 << 16, GzEncoder::new(file, Compression::fast())));
        writer.write(&Header { format: FORMAT.to_owned(), version: VERSION })?;
        writer.flush()?;
        Ok(writer)
    }

    pub fn write(&mut self, line: &impl Serialize) -> io::Result<()> {
        serde_json::to_writer(&mut self.0, line)?;
        self.0.write_all(b"\n")
    }

    /// All that has been written can then be read, even if the sidecar is killed.
    pub fn flush(&mut self) -> io::Result<()> {
        self.0.flush()?;
        match self.0.get_ref().get_ref().stream_position() {
            Ok(size) if size > MAX_FILE_BYTES => Err(io::Error::other("it has reached its limit of 1 GiB")),
            _ => Ok(()),
        }
    }

    pub fn finish(self) -> io::Result<()> {
        self.0.into_inner()?.finish().map(drop)
    }
}

#[derive(Debug, thiserror::Error)]
pub enum ReadError {
    #[error("{0}. Give a file that `--record` wrote")]
    Io(#[from] io::Error),
    #[error("it is not a gpuspan recording. Give a file that `--record` wrote, gzipped or as UTF-8 text")]
    NotARecording,
    #[error("it has format version {0}, and this gpuspan reads up to {VERSION}. Upgrade gpuspan")]
    Newer(u32),
    #[error("line {line} is damaged or from a newer gpuspan ({reason}). Upgrade, or remove that line")]
    Damaged { line: u64, reason: String },
    #[error("it ends in the middle of line {0}, as it does when the sidecar is killed or still running")]
    CutShort(u64),
}

pub struct Reader {
    source: Box<dyn BufRead>,
    line: Vec<u8>,
    line_number: u64,
}

impl Reader {
    pub fn open(path: &Path) -> Result<Self, ReadError> {
        Self::new(BufReader::new(File::open(path)?))
    }

    pub fn new(mut file: impl BufRead + 'static) -> Result<Self, ReadError> {
        let is_gzip = file.fill_buf()?.starts_with(&[0x1f, 0x8b]);
        let source: Box<dyn BufRead> =
            if is_gzip { Box::new(BufReader::new(MultiGzDecoder::new(file))) } else { Box::new(file) };
        let mut reader = Self { source, line: Vec::new(), line_number: 0 };
        match reader.next_line::<Header>() {
            Ok(Some(header)) if header.format == FORMAT && header.version > VERSION => {
                Err(ReadError::Newer(header.version))
            }
            Ok(Some(header)) if header.format == FORMAT => Ok(reader),
            _ => Err(ReadError::NotARecording),
        }
    }

    pub fn next_event(&mut self) -> Result<Option<Event>, ReadError> {
        match self.next_line::<Event>()? {
            Some(event) if event.at > MAX_TIME => Err(self.damaged("its time is out of range".to_owned())),
            event => Ok(event),
        }
    }

    fn damaged(&self, reason: String) -> ReadError {
        ReadError::Damaged { line: self.line_number, reason }
    }

    fn next_line<T: serde::de::DeserializeOwned>(&mut self) -> Result<Option<T>, ReadError> {
        loop {
            self.line.clear();
            self.line_number += 1;
            match self.source.by_ref().take(MAX_LINE_BYTES).read_until(b'\n', &mut self.line) {
                Ok(0) => return Ok(None),
                Ok(size) if size as u64 == MAX_LINE_BYTES => {
                    return Err(self.damaged("it is over 16 MiB".to_owned()));
                }
                Ok(_) => {}
                Err(error) if error.kind() == ErrorKind::UnexpectedEof => {
                    return Err(ReadError::CutShort(self.line_number));
                }
                Err(error) => return Err(self.damaged(error.to_string())),
            }
            let text = self.line.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&self.line).trim_ascii();
            if text.is_empty() {
                continue;
            }
            return serde_json::from_slice(text).map(Some).map_err(|error| {
                match error.is_eof() && !self.line.ends_with(b"\n") {
                    true => ReadError::CutShort(self.line_number),
                    false => self.damaged(crate::model::printable(&error.to_string())),
                }
            });
        }
    }
}
