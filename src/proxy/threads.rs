//! The threads that carry the traffic. Each has a runtime of its own, and a connection stays on one.
//!
//! Such a runtime runs its tasks in the order that they woke, so under load it reads all that is
//! ready before it writes, and a burst of writes wakes the peer once. With tokio's shared scheduler,
//! forwarding takes a quarter more CPU time.

use std::io;

use tokio::net::TcpStream;
use tokio::runtime::{Builder, Handle};
use tokio_util::sync::{CancellationToken, DropGuard};

/// GPU hosts have a hundred cores, and the app needs them more.
const MAX_THREADS: usize = 4;

/// Never empty.
#[derive(Clone)]
pub struct Threads(Vec<Handle>);

impl Threads {
    /// They end, and drop their connections, when the guard is dropped.
    pub fn start() -> io::Result<(Self, DropGuard)> {
        let stop = CancellationToken::new();
        let guard = stop.clone().drop_guard();
        let count = std::thread::available_parallelism().map_or(1, usize::from).min(MAX_THREADS);
        let handles = (0..count).map(|_| {
            let runtime = Builder::new_current_thread().thread_name("proxy").enable_all().build()?;
            let (handle, stopped) = (runtime.handle().clone(), stop.clone().cancelled_owned());
            std::thread::Builder::new().name("proxy".into()).spawn(move || runtime.block_on(stopped))?;
            Ok(handle)
        });
        Ok((Self(handles.collect::<io::Result<_>>()?), guard))
    }

    pub fn first(&self) -> &Handle {
        &self.0[0]
    }

    /// Serves a connection that the first thread accepted, on the thread that has the fewest.
    pub fn assign<F>(&self, stream: TcpStream, serve: impl FnOnce(TcpStream) -> F)
    where
        F: Future<Output = ()> + Send + 'static,
    {
        let tasks = |place: &usize| self.0[*place].metrics().num_alive_tasks();
        match (0..self.0.len()).min_by_key(tasks) {
            Some(0) | None => drop(self.first().spawn(serve(stream))),
            Some(place) => {
                let Ok(stream) = stream.into_std() else { return };
                let _within = self.0[place].enter();
                if let Ok(stream) = TcpStream::from_std(stream) {
                    tokio::spawn(serve(stream));
                }
            }
        }
    }
}
