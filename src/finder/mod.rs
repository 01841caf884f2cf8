//! Follows the port that the app listens on, from outside it, so that it works for any language.
//!
//! It points the proxy there, says when the app is ready, and says so if the hook cannot be in it.

mod choice;
mod listeners;
mod process;

use std::collections::{BTreeSet, HashMap, HashSet};
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::path::PathBuf;
use std::sync::mpsc::Receiver;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use self::choice::{Candidate, Chooser};
pub use self::choice::{FIRST_DEFAULT, Hints};
use self::listeners::Listener;
use self::process::Process;
use crate::host::processes;
use crate::instrument::assets::Assets;
use crate::instrument::keeper::Line;
use crate::proxy::{Asker, Target, Whereabouts};

/// A request that finds no app causes a look at once, so these only decide how soon a line is printed.
const SHORTEST_PAUSE: Duration = Duration::from_millis(200);
const LONGEST_PAUSE: Duration = Duration::from_secs(2);
/// However many requests ask, looking takes no more than a part of a core.
const REST: Duration = Duration::from_millis(10);
/// A process can be missed while its parent ends, so a search that found no server is repeated.
const SEARCH_AGAIN: Duration = Duration::from_secs(5);
const DOUBT_PATIENCE: Duration = Duration::from_secs(10);

pub struct Search {
    pub whereabouts: Arc<Whereabouts>,
    /// `None` if `--upstream` has named the port.
    pub askers: Option<Receiver<Asker>>,
    pub hints: Hints,
    pub listen: SocketAddr,
    /// What to open once the app is ready.
    pub invitation: String,
    pub assets: Option<Assets>,
    pub keeper: Arc<Line>,
    /// Gets the app's Python.
    pub interpreter: Arc<OnceLock<PathBuf>>,
}

/// Call it before the app starts: what listens by then is another program's.
pub fn start(search: Search) -> io::Result<()> {
    let is_fixed = search.whereabouts.is_fixed();
    let strangers = match processes::listening_sockets() {
        Ok(sockets) => sockets,
        Err(_) if is_fixed => return Ok(()),
        Err(error) => {
            tracing::warn!(
                "cannot look for the app's port in /proc/net/tcp: {error}. Unless it is 6006, give --upstream"
            );
            if search.listen.port() != FIRST_DEFAULT {
                search.whereabouts.move_to(Some(target(&[Ipv4Addr::LOCALHOST.into()], FIRST_DEFAULT)));
            }
            return Ok(());
        }
    };
    if !is_fixed
        && search.listen.port() != FIRST_DEFAULT
        && strangers.values().any(|at| at.port() == FIRST_DEFAULT)
    {
        tracing::info!("another program has port 6006. If requests are to go there, give --upstream 6006");
    }
    let finder = Finder {
        chooser: Chooser::new(search.hints),
        search,
        strangers: strangers.into_keys().collect(),
        sockets: HashMap::new(),
        listeners: Vec::new(),
        searched_at: Instant::now(),
        server: None,
        has_doubted: false,
        has_named_outsider: false,
        has_examined_hook: false,
    };
    std::thread::Builder::new().name("finder".into()).spawn(move || finder.run()).map(drop)
}

struct Finder {
    search: Search,
    chooser: Chooser,
    /// The inodes of the sockets that listened before the app started.
    strangers: HashSet<u64>,
    /// The others, with when each was first seen.
    sockets: HashMap<u64, (SocketAddr, Instant)>,
    listeners: Vec<Listener>,
    searched_at: Instant,
    /// Its port and, unless it is outside the app, its process.
    server: Option<(u16, Option<u32>)>,
    has_doubted: bool,
    has_named_outsider: bool,
    has_examined_hook: bool,
}

impl Finder {
    fn run(mut self) {
        let (mut changed_at, mut took) = (Instant::now(), Duration::ZERO);
        loop {
            // The kernel takes 15 ms to list the sockets of a machine with much memory.
            let affordable = took * if self.server.is_some() { 200 } else { 30 };
            let pause = (changed_at.elapsed() / 20).max(affordable).clamp(SHORTEST_PAUSE, LONGEST_PAUSE);
            let waiting: Vec<_> = match &self.search.askers {
                Some(askers) => askers.recv_timeout(pause).into_iter().chain(askers.try_iter()).collect(),
                None => Vec::new(),
            };
            let (before, began) = (self.server, Instant::now());
            self.look();
            took = began.elapsed();
            drop(waiting);
            changed_at = if self.server == before { changed_at } else { Instant::now() };
            std::thread::sleep(if self.search.askers.is_some() { REST } else { pause });
        }
    }

    fn look(&mut self) {
        // Descriptors may have run out for a moment.
        let Ok(mut sockets) = processes::listening_sockets() else { return };
        sockets.retain(|inode, _| !self.strangers.contains(inode));
        self.update_listeners(sockets);

        let in_use = self.server.map(|(port, _)| port);
        let candidates = self.candidates();
        let port = match self.search.whereabouts.is_fixed() {
            true => Some(self.search.whereabouts.target().port),
            false => self.chooser.choose(&candidates, in_use),
        };
        let chosen: Vec<_> =
            self.listeners.iter().filter(|one| Some(one.address.port()) == port).cloned().collect();
        let server = match chosen.first() {
            Some(first) => Some((first.address.port(), Some(first.pid()))),
            None => self.has_server_outside().then_some((FIRST_DEFAULT, None)),
        };
        if server != self.server {
            self.server = server;
            self.follow(&chosen, in_use);
        }
        self.doubt();
        self.name_outsider();
    }

    /// Reading every process is the costly part, so it is done only after a change.
    fn update_listeners(&mut self, sockets: HashMap<u64, SocketAddr>) {
        let is_same = sockets.len() == self.sockets.len()
            && sockets.keys().all(|inode| self.sockets.contains_key(inode));
        let are_alive = self.listeners.iter().all(|listener| processes::parent_of(listener.pid()).is_some());
        // Other programs' sockets come and go, and cannot matter while the named port is served.
        let is_served = self.search.whereabouts.is_fixed()
            && self.server.is_some()
            && self.listeners.iter().all(|listener| sockets.contains_key(&listener.inode));
        let is_settled = is_served || is_same;
        if is_settled && are_alive && (self.server.is_some() || self.searched_at.elapsed() < SEARCH_AGAIN) {
            return;
        }
        self.searched_at = Instant::now();
        self.sockets.retain(|inode, _| sockets.contains_key(inode));
        for (inode, address) in &sockets {
            self.sockets.entry(*inode).or_insert((*address, self.searched_at));
        }
        self.listeners = listeners::of_app(sockets);
    }

    fn candidates(&self) -> Vec<Candidate> {
        let candidate = |listener: &Listener| Candidate {
            port: listener.address.port(),
            age: self.sockets[&listener.inode].1.elapsed(),
            side: listener.side,
            is_pythons: listener.is_pythons,
        };
        self.listeners.iter().map(candidate).collect()
    }

    /// An app in a container, or under another user, cannot be seen to be the app. On 6006 it is taken for it.
    fn has_server_outside(&self) -> bool {
        !self.search.whereabouts.is_fixed()
            && self.search.listen.port() != FIRST_DEFAULT
            && self.sockets.values().any(|(address, _)| address.port() == FIRST_DEFAULT)
    }

    /// Acts on a change of server. `chosen` has its sockets, unless it is outside the app.
    fn follow(&mut self, chosen: &[Listener], port_before: Option<u16>) {
        let Search { whereabouts, hints, listen, invitation, keeper, .. } = &self.search;
        let Some((port, _)) = self.server else { return whereabouts.move_to(None) };
        let mut hosts: Vec<_> = chosen.iter().flat_map(|one| hosts_for(one.address, *listen)).collect();
        if hosts.is_empty() {
            hosts.push(Ipv4Addr::LOCALHOST.into());
        }
        if !whereabouts.is_fixed() {
            whereabouts.move_to(Some(target(&hosts, port)));
        }
        // To the app and its user, the private port is the one that it asked for.
        let shown = if hints.private == Some(port) { listen.port() } else { port };
        match port_before.filter(|before| *before != port) {
            Some(_) => tracing::info!("requests now go to the app's port {shown}"),
            None => tracing::info!("the app is ready on port {shown}. {invitation}"),
        }
        chosen.first().inspect(|listener| keeper.tell_of_server(&listener.lineage));
        self.examine_hook(chosen);
    }

    fn examine_hook(&mut self, chosen: &[Listener]) {
        let Some((pid, process)) =
            chosen.first().and_then(|one| Some((one.pid(), Process::read(one.pid())?)))
        else {
            return;
        };
        process.interpreter().map(|path| self.search.interpreter.set(path));
        let problem = self.search.assets.as_ref().and_then(|assets| process.hook_problem(assets));
        if let Some(problem) = problem.filter(|_| !self.has_examined_hook) {
            self.has_examined_hook = true;
            tracing::warn!(
                "requests get no kernels of their own, since Python (pid {pid}) lacks gpuspan's hook: {problem}"
            );
        }
    }

    /// Says once why an app that has ports gets no requests.
    fn doubt(&mut self) {
        if self.server.is_some() || self.has_doubted {
            return;
        }
        let settled = self.candidates().into_iter().filter(|candidate| candidate.age > DOUBT_PATIENCE);
        let ports: BTreeSet<_> = settled.map(|candidate| candidate.port).collect();
        let list = ports.iter().map(u16::to_string).collect::<Vec<_>>().join(", ");
        self.has_doubted = !ports.is_empty();
        match self.search.whereabouts.is_fixed() {
            _ if ports.is_empty() => {}
            true => tracing::warn!(
                "the app listens on {list}, and so far not on the port of --upstream. Without --upstream, gpuspan finds it"
            ),
            false => tracing::info!(
                "the app listens on {list}, which may be for its own use, so gpuspan waits for another port. If its server is there, give that port as --upstream"
            ),
        }
    }

    /// Says once that a server has come up which may be the app's, though it cannot be seen to be.
    fn name_outsider(&mut self) {
        if self.server.is_some() || self.has_named_outsider || self.search.whereabouts.is_fixed() {
            return;
        }
        let outsider = self.sockets.iter().find(|(inode, (address, since))| {
            choice::is_usual_for_servers(address.port())
                && since.elapsed() > DOUBT_PATIENCE
                && self.listeners.iter().all(|listener| listener.inode != **inode)
        });
        if let Some(port) = outsider.map(|(_, (address, _))| address.port()) {
            self.has_named_outsider = true;
            tracing::info!(
                "a program that gpuspan cannot see into has opened port {port}. If that is the app, under sudo or in a container, give --upstream {port}"
            );
        }
    }
}

/// Where to connect to a socket that is bound to `address`.
fn hosts_for(address: SocketAddr, listen: SocketAddr) -> Vec<IpAddr> {
    match address.ip() {
        IpAddr::V4(ip) if ip.is_unspecified() => vec![Ipv4Addr::LOCALHOST.into()],
        // A container may have no IPv6 loopback. With our own port, IPv4 would lead back to the proxy.
        IpAddr::V6(ip) if ip.is_unspecified() => {
            let over_ipv4 = (address.port() != listen.port()).then_some(Ipv4Addr::LOCALHOST.into());
            [Ipv6Addr::LOCALHOST.into()].into_iter().chain(over_ipv4).collect()
        }
        ip => vec![ip],
    }
}

fn target(hosts: &[IpAddr], port: u16) -> Target {
    Target { hosts: hosts.iter().map(IpAddr::to_string).collect(), port, tls_name: None }
}
