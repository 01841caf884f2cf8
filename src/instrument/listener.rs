//! The Unix socket that probes connect to, with a thread for each.

use std::fs::{self, Permissions};
use std::io::{self, BufReader, ErrorKind, Read};
use std::os::unix::fs::{FileTypeExt, MetadataExt, PermissionsExt};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use super::decode;
use super::wire::{self, Message};
use crate::bus::Bus;
use crate::clock;
use crate::model::{Event, Fact, MAX_TEXT_BYTES, ProbeEvent, clip, printable};
use crate::protocol::privacy::Salt;

const MAX_PROBES: usize = 256;

/// Removes the socket when dropped.
pub struct Socket(PathBuf);

impl Socket {
    pub fn path(&self) -> &Path {
        &self.0
    }

    /// Lets the group of its folder connect, if that group may enter the folder.
    pub fn admit_group(&self) -> io::Result<()> {
        let folder = self.0.parent().unwrap_or(&self.0).metadata()?;
        if folder.mode() & 0o010 == 0 {
            return Ok(());
        }
        std::os::unix::fs::lchown(&self.0, None, Some(folder.gid()))?;
        fs::set_permissions(&self.0, Permissions::from_mode(0o660))
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.0);
    }
}

/// The absolute form of a path that the operator chose. Its folder decides who takes part: a
/// stranger could otherwise listen there first, and be told the app's sessions.
pub fn shared_path(path: &Path) -> io::Result<PathBuf> {
    let path = std::path::absolute(path)?;
    let (folder, name) = (path.parent().zip(path.file_name()))
        .filter(|_| !path.is_dir())
        .ok_or_else(|| io::Error::other("it is a folder"))?;
    let folder = folder.canonicalize()?;
    if folder.metadata()?.mode() & 0o007 != 0 {
        return Err(io::Error::other("its folder is open to all users"));
    }
    rustix::fs::access(&folder, rustix::fs::Access::EXEC_OK)
        .map_err(|_| io::Error::other("this user may not enter its folder"))?;
    Ok(folder.join(name))
}

pub fn listen(path: PathBuf, bus: Bus, salt: Salt) -> io::Result<Socket> {
    let is_socket = path.symlink_metadata().is_ok_and(|metadata| metadata.file_type().is_socket());
    if is_socket && wire::with_socket_path(&path, |path| UnixStream::connect(path)).is_err() {
        // Left by a sidecar that was killed.
        fs::remove_file(&path)?;
    }
    let listener = wire::with_socket_path(&path, |path| UnixListener::bind(path))?;
    let socket = Socket(path);
    fs::set_permissions(socket.path(), Permissions::from_mode(0o600))?;
    std::thread::Builder::new().name("probes".into()).spawn(move || accept(&listener, bus, salt))?;
    Ok(socket)
}

fn accept(listener: &UnixListener, bus: Bus, salt: Salt) {
    let bus = Arc::new(bus);
    for (probe, stream) in (1..).zip(listener.incoming()) {
        match stream {
            Ok(stream) if Arc::strong_count(&bus) <= MAX_PROBES => {
                let bus = bus.clone();
                let _ = std::thread::Builder::new()
                    .name("probe".into())
                    .spawn(move || serve(stream, probe, &bus, salt));
            }
            Ok(_) => {
                tracing::warn!("more than {MAX_PROBES} processes have the probe; the rest are not followed")
            }
            Err(_) => std::thread::sleep(Duration::from_millis(100)),
        }
    }
}

fn serve(stream: UnixStream, probe: u32, bus: &Bus, salt: Salt) {
    let send =
        |at, event| bus.send_from_probe(Event { at, fact: Fact::Probe { probe, event: Box::new(event) } });
    let mut stream = BufReader::new(stream);
    let pid = match read(&mut stream) {
        Ok(Message::Hello { version: 1..=wire::VERSION, pid }) => pid,
        Ok(Message::Hello { pid, .. }) => {
            tracing::warn!(
                "process {pid} has the probe of a newer gpuspan. Upgrade this one, or restart it with this one"
            );
            // Hanging up would only make it connect again.
            return drop(io::copy(&mut stream, &mut io::sink()));
        }
        _ => return,
    };
    send(clock::now(), ProbeEvent::Connected { pid });
    loop {
        match read(&mut stream) {
            Ok(Message::Notice(text)) => {
                tracing::warn!("process {pid}: {}", printable(&clip(&text, MAX_TEXT_BYTES)))
            }
            Ok(message) => decode::event(message, clock::now(), &salt)
                .into_iter()
                .for_each(|(at, event)| send(at, event)),
            Err(error) => {
                if error.kind() == ErrorKind::InvalidData {
                    tracing::warn!(
                        "process {pid} sent an unreadable message ({error}), and was disconnected"
                    );
                }
                return send(clock::now(), ProbeEvent::Disconnected);
            }
        }
    }
}

pub fn read(stream: &mut impl Read) -> io::Result<Message> {
    let mut length = [0; 4];
    stream.read_exact(&mut length)?;
    let length = u32::from_le_bytes(length) as usize;
    if length > wire::MAX_FRAME_BYTES {
        return Err(io::Error::new(ErrorKind::InvalidData, "too long"));
    }
    let mut frame = vec![0; length];
    stream.read_exact(&mut frame)?;
    postcard::from_bytes(&frame).map_err(|error| io::Error::new(ErrorKind::InvalidData, error))
}
