//! Watches the kernel's count of the processes that it has killed for memory.

use std::fs::read_to_string;
use std::path::{Component, Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use crate::bus::Bus;
use crate::model::Fact;

const POLL: Duration = Duration::from_millis(500);

pub struct OomKills {
    counter: Option<Mutex<Counter>>,
    bus: Bus,
}

impl OomKills {
    /// Looks twice a second, until the result is dropped.
    pub fn watch(bus: Bus) -> std::io::Result<Arc<Self>> {
        let kills = Arc::new(Self { counter: Counter::find(Path::new("/proc")).map(Mutex::new), bus });
        let watched = Arc::downgrade(&kills);
        std::thread::Builder::new().name("oom-kills".into()).spawn(move || {
            while watched.upgrade().map(|kills| kills.look()).is_some() {
                std::thread::sleep(POLL);
            }
        })?;
        Ok(kills)
    }

    /// On return, every kill so far has been reported, by this call or another.
    pub fn look(&self) {
        if let Some(Ok(mut counter)) = self.counter.as_ref().map(Mutex::lock)
            && counter.has_risen()
        {
            self.bus.send(Fact::OomKill { in_cgroup: counter.in_cgroup });
        }
    }
}

struct Counter {
    file: PathBuf,
    in_cgroup: bool,
    count: u64,
}

impl Counter {
    fn find(proc: &Path) -> Option<Self> {
        let ours = cgroup_files(proc).into_iter().map(|file| (file, true));
        ours.chain([(proc.join("vmstat"), false)])
            .find_map(|(file, in_cgroup)| Some(Self { count: count_in(&file)?, file, in_cgroup }))
    }

    fn has_risen(&mut self) -> bool {
        count_in(&self.file).is_some_and(|count| count > std::mem::replace(&mut self.count, count))
    }
}

/// All three kinds of file have the same line.
fn count_in(file: &Path) -> Option<u64> {
    read_to_string(file).ok()?.lines().find_map(|line| line.strip_prefix("oom_kill ")?.parse().ok())
}

/// Where our cgroup's count may be, nearest first: a cgroup without the memory controller is
/// charged to the closest ancestor that has it.
fn cgroup_files(proc: &Path) -> Vec<PathBuf> {
    let text =
        |name| String::from_utf8_lossy(&std::fs::read(proc.join(name)).unwrap_or_default()).into_owned();
    let (memberships, mounts) = (text("self/cgroup"), text("self/mountinfo"));
    let files_in = |mount: &str| {
        let (place, filesystem) = mount.split_once(" - ")?;
        let (controller, name) = match filesystem.split(' ').collect::<Vec<_>>()[..] {
            ["cgroup2", ..] => ("", "memory.events"),
            ["cgroup", _, options] if lists(options, "memory") => ("memory", "memory.oom_control"),
            _ => return None,
        };
        let ours = memberships.lines().find_map(|line| {
            let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
            lists(controllers, controller).then_some(Path::new(path))
        })?;
        // A container is often given only its own part of the tree.
        let mut fields = place.split(' ').skip(3).map(unescape);
        let (root, mount_point) = (fields.next()?, fields.next()?);
        let below = ours.strip_prefix(root).ok()?;
        let is_inside = !below.components().any(|part| part == Component::ParentDir);
        is_inside
            .then(|| below.ancestors().map(|folder| mount_point.join(folder).join(name)).collect::<Vec<_>>())
    };
    mounts.lines().filter_map(files_in).flatten().collect()
}

fn lists(list: &str, wanted: &str) -> bool {
    list.split(',').any(|item| item == wanted)
}

/// systemd's names have backslashes in them.
fn unescape(field: &str) -> PathBuf {
    field.replace("\\040", " ").replace("\\134", "\\").into()
}

#[cfg(test)]
mod tests {
    use super::*;

    struct Machine(tempfile::TempDir);

    impl Machine {
        /// `mounts` are the root of each and what follows the dash. They are at `fs0`, `fs1` and so on.
        fn new(memberships: &str, mounts: &[(&str, &str)]) -> Self {
            let machine = Self(tempfile::tempdir().unwrap());
            let top = machine.0.path().display();
            let lines = mounts.iter().enumerate().map(|(index, (root, filesystem))| {
                format!("4{index} 36 0:3{index} {root} {top}/fs{index} rw shared:9 - {filesystem}\n")
            });
            machine.write("proc/self/mountinfo", &lines.collect::<String>());
            machine.write("proc/self/cgroup", memberships);
            machine.write("proc/vmstat", "pgfault 9\noom_kill 7\n");
            machine
        }

        fn write(&self, name: &str, text: &str) {
            let path = self.0.path().join(name);
            std::fs::create_dir_all(path.parent().unwrap()).unwrap();
            std::fs::write(path, text).unwrap();
        }

        /// Raises the count in `file` from 2 to 3, and returns the `in_cgroup` of each fact sent.
        fn kill(&self, file: &str) -> Vec<bool> {
            let write = |others, kills| {
                self.write(file, &format!("oom_kill_disable {others}\noom {others}\noom_kill {kills}\n"))
            };
            write(0, 2);
            let (bus, inbox) = crate::bus::channel();
            let kills = OomKills { counter: Counter::find(&self.0.path().join("proc")).map(Mutex::new), bus };
            for (others, count) in [(0, 2), (1, 2), (1, 3), (1, 3)] {
                write(others, count);
                kills.look();
            }
            let mut sent = Vec::new();
            inbox.receive(Duration::ZERO, |event| match event.fact {
                Fact::OomKill { in_cgroup } => sent.push(in_cgroup),
                other => panic!("{other:?}"),
            });
            sent
        }
    }

    const V2: &str = "cgroup2 cgroup2 rw,nsdelegate";

    #[test]
    fn version_2_is_read_in_the_nearest_cgroup_that_counts() {
        let machine = Machine::new("0::/slice/app\n", &[("/", "ext4 /dev/sda rw"), ("/", V2)]);
        assert_eq!(machine.kill("fs1/slice/memory.events"), [true]);
        assert_eq!(machine.kill("fs1/slice/app/memory.events"), [true]);
        assert_eq!(machine.kill("fs1/slice/memory.events"), [false; 0]);
        assert_eq!(machine.kill("proc/vmstat"), [false; 0]);
    }

    #[test]
    fn version_1_is_read_beside_an_empty_version_2() {
        let mounts = [("/", V2), ("/", "cgroup cgroup rw,cpu"), ("/", "cgroup cgroup rw,memory")];
        let machine = Machine::new("5:cpu:/other\n4:memory:/app\n0::/\n", &mounts);
        assert_eq!(machine.kill("fs2/app/memory.oom_control"), [true]);
    }

    #[test]
    fn a_container_has_its_cgroup_at_the_mount_point() {
        let machine =
            Machine::new("4:memory:/pods/a\\x2db\n", &[("/pods/a\\134x2db", "cgroup cgroup ro,memory")]);
        assert_eq!(machine.kill("fs0/memory.oom_control"), [true]);
        assert_eq!(Machine::new("0::/\n", &[("/", V2)]).kill("fs0/memory.events"), [true]);
    }

    #[test]
    fn the_machines_count_serves_when_ours_cannot_be_read() {
        assert_eq!(Machine::new("0::/app\n", &[("/", V2)]).kill("proc/vmstat"), [false]);
        let outside = Machine::new("0::/../app\n", &[("/", V2)]);
        outside.write("fs0/memory.events", "oom_kill 0\n");
        assert_eq!(outside.kill("proc/vmstat"), [false]);
    }
}
