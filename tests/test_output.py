"""What `run` does with the app's output, and --log-file."""

import contextlib
import fcntl
import os
import pty
import random
import re
import select
import signal
import socket
import struct
import subprocess
import sys
import termios
import time
from subprocess import DEVNULL, PIPE, STDOUT

import pytest
from support import GPUSPAN, clean_environment, eventually, free_port
from support.facts import events, facts, kinds

OOM = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB.\n"
PRELUDE = f"import os, signal, sys, time\nOOM = {OOM.encode()!r}\n"


@pytest.fixture
def record(rig):
    return rig.folder / "record"


@pytest.fixture
def command(rig, record):
    options = ["--listen", 0, "--admin", 0, "--upstream", free_port(), "--data-dir", rig.folder / "data"]
    start = [GPUSPAN, "run", *options, "--record", record, "--", sys.executable, "-c"]
    return lambda code: [*map(str, start), PRELUDE + code]


@pytest.fixture
def run(rig, command):
    def start(code, stdout=PIPE, stderr=DEVNULL):
        streams = {"stdin": PIPE, "stdout": stdout, "stderr": stderr}
        popen = subprocess.Popen(command(code), env=clean_environment(), bufsize=0, **streams)
        rig.enter_context(popen)
        rig.callback(popen.kill)
        return popen

    return start


def apps_lines(output):
    return [line for line in output.splitlines() if not line.startswith(b"gpuspan: ")]


def printed(record):
    return [(fact["source"], fact["failure"]["kind"]) for fact in facts(record, "printed")]


def test_any_bytes_pass_unchanged(run):
    app = run("import random; sys.stdout.buffer.write(random.Random(1).randbytes(8 << 20))")
    assert app.communicate(timeout=60)[0] == random.Random(1).randbytes(8 << 20)


def test_half_a_line_is_not_held_back(run):
    app = run("os.write(1, b'name? '); input()")
    assert select.select([app.stdout], [], [], 20)[0]
    assert app.stdout.read(64) == b"name? "


@pytest.mark.parametrize("place", ["pipe", "file"])
def test_the_two_streams_keep_their_order_in_one_place(rig, run, place):
    code = "for n in range(20000): os.write(1 + n % 2, b'%d\\n' % n)"
    with (rig.folder / "log").open("wb") as log:
        piped = run(code, PIPE if place == "pipe" else log, STDOUT).communicate(timeout=60)[0]
    assert apps_lines(piped or (rig.folder / "log").read_bytes()) == [b"%d" % n for n in range(20000)]


@pytest.mark.parametrize("stream", [1, 2])
def test_last_words_are_reported_before_the_end_and_not_stored(run, record, stream):
    app = run(f"os.write({stream}, b'a secret\\n' + OOM.strip()); os.kill(os.getpid(), 9)", stderr=PIPE)
    assert OOM.strip().encode() in app.communicate(timeout=20)[stream - 1]
    assert kinds(record, "printed", "app_ended") == ["printed", "app_ended"]
    assert printed(record) == [("output", "device_oom")]
    assert facts(record, "app_ended") == [{"status": 137, "was_asked": False}]
    assert "secret" not in str(list(events(record)))


@pytest.mark.parametrize("afterwards", ["b''", "b'step\\n'", "b'\\r50%'"])
def test_a_failure_is_reported_while_the_app_lives(run, record, afterwards):
    code = (
        f"print(time.monotonic()); os.write(2, OOM)\nwhile True: os.write(2, {afterwards}); time.sleep(0.02)"
    )
    printed_at = float(run(code).stdout.readline())
    [seen_at] = eventually(lambda: [at for at, kind, _ in events(record) if kind == "printed"])
    assert seen_at - printed_at < 1


def test_the_first_write_after_the_reader_has_left_fails(run):
    code = """
import select
print("ready")
closing = select.poll()
closing.register(1, 0)
closing.poll(20_000)
try: os.write(1, b"x")
except BrokenPipeError: os.write(2, b"still here\\n"); os._exit(32)"""
    app = run(code, stderr=PIPE)
    assert app.stdout.readline() == b"ready\n"
    app.stdout.close()
    assert (app.wait(30), apps_lines(app.stderr.read())) == (32, [b"still here"])


def test_a_full_disk_does_not_kill_the_app(run):
    with open("/dev/full", "wb") as full:
        app = run("for _ in range(100): os.write(1, bytes(65536))", full, PIPE)
    assert app.communicate(timeout=20)[1].count(b"output is lost: No space left") == 1
    assert app.returncode == 0


# Writes until it has had no room for half a second, and says how much that took.
FILL = """
import select
os.set_blocking(1, False)
total = 0
while total < 50 << 20 and select.select([], [1], [], 0.5)[1]: total += os.write(1, bytes(4096))
os.write(2, b"%d\\n" % total)
"""


def filled(app):
    return int(next(line for line in iter(app.stderr.readline, b"") if line[:1].isdigit()))


@pytest.mark.parametrize("blocking", [True, False])
def test_a_stalled_reader_holds_the_app_back_and_loses_nothing(run, record, blocking):
    ours, theirs = os.pipe()
    os.set_blocking(theirs, blocking)
    app = run(FILL, theirs, PIPE)
    os.close(theirs)
    total = filled(app)
    assert total <= 256 << 10
    eventually(lambda: facts(record, "app_ended"))
    assert app.poll() is None
    with open(ours, "rb") as output:
        assert (output.read(), app.wait(10)) == (bytes(total), 0)


def test_a_stalled_reader_hides_no_failure_and_cannot_stop_a_signal(run, record):
    code = FILL + "import fcntl; fcntl.fcntl(1, fcntl.F_SETPIPE_SZ, 1 << 20)"
    app = run(code + "; os.write(1, b'\\n' + OOM); os._exit(3)", stderr=PIPE)
    eventually(lambda: facts(record, "app_ended"))
    assert kinds(record, "printed", "app_ended") == ["printed", "app_ended"]
    app.terminate()
    assert app.wait(10) == 3


def test_a_pipe_that_is_kept_open_does_not_hang_the_exit(rig, run):
    """The test takes the pipe, as a process would that the keeper cannot end."""
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as taker:
        taker.bind(str(rig.folder / "taker"))
        code = "import socket; giver = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)\n"
        app = run(
            code + f"giver.connect({taker.getsockname()!r}); socket.send_fds(giver, [b'.'], [1]); print(7)"
        )
        taker.settimeout(20)
        rig.callback(os.close, socket.recv_fds(taker, 1, 1)[1][0])
    assert (app.communicate(timeout=10)[0], app.returncode) == (b"7\n", 0)


class Terminal:
    """Runs a command as the foreground job of a terminal of its own."""

    def __init__(self, rig, command):
        self.pid, self.fd = pty.fork()
        if self.pid == 0:
            fcntl.ioctl(0, termios.TIOCSWINSZ, struct.pack("4H", 30, 100, 0, 0))
            os.execvpe(command[0], command, clean_environment())
        rig.callback(os.close, self.fd)
        self.shown = b""

    def wait_for(self, pattern):
        def look():
            while select.select([self.fd], [], [], 0)[0] and not re.search(pattern, self.shown):
                self.shown += os.read(self.fd, 65536)
            return re.search(pattern, self.shown)

        return eventually(look, explain=lambda: self.shown)

    def status(self):
        with contextlib.suppress(OSError):
            self.wait_for(b"(?!)")
        return os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])


def test_a_terminal_gets_the_same_bytes_in_order_and_is_scanned(rig, command, record):
    code = "print(os.isatty(1), os.isatty(2), os.tcgetpgrp(0) == os.getpgrp())\n"
    code += "for n in range(5000): os.write(1 + n % 2, b'<%d>' % n)\nos.write(2, b'\\n' + OOM)"
    terminal = Terminal(rig, command(code))
    assert terminal.status() == 0
    expected = "True True True\n" + "".join(f"<{n}>" for n in range(5000)) + "\n" + OOM
    assert re.sub(rb"gpuspan: .*\n", b"", terminal.shown) == expected.replace("\n", "\r\n").encode()
    assert printed(record) == [("output", "device_oom")]


def test_the_app_hears_of_a_resize_and_ctrl_c_counts_as_asking(rig, command, record):
    code = """
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGWINCH, signal.SIGINT])
print("size", *os.get_terminal_size(1))
while signal.sigwait([signal.SIGWINCH, signal.SIGINT]) != signal.SIGINT:
    print("size", *os.get_terminal_size(2))
os._exit(5)"""
    terminal = Terminal(rig, command(code))
    terminal.wait_for(b"size 100 30")
    fcntl.ioctl(terminal.fd, termios.TIOCSWINSZ, struct.pack("4H", 50, 132, 0, 0))
    terminal.wait_for(b"size 132 50")
    os.write(terminal.fd, b"\x03")
    assert terminal.status() == 5
    assert facts(record, "app_ended") == [{"status": 5, "was_asked": True}]


def test_ctrl_z_stops_the_job_and_fg_resumes_it(rig, command):
    script = '"$@"; echo "stopped $?"; fg >/dev/null; exit $?'
    app = command("print('ready'); print('got', input()); sys.exit(6)")
    terminal = Terminal(rig, ["bash", "--norc", "-mc", script, "bash", *app])
    terminal.wait_for(b"ready\r\n")
    os.write(terminal.fd, b"\x1a")
    terminal.wait_for(b"stopped %d" % (128 + signal.SIGTSTP))
    os.write(terminal.fd, b"keys\n")
    terminal.wait_for(b"got keys")
    assert terminal.status() == 6


def append(path, text):
    with path.open("a") as log:
        log.write(text)


@pytest.fixture
def log(rig):
    return rig.folder / "app.log"


@pytest.fixture
def follow(rig, record):
    def start(*logs, **environment):
        options = [word for log in logs for word in ("--log-file", log)]
        return rig.gpuspan("proxy", "--upstream", free_port(), "--record", record, *options, **environment)

    return start


def reaches(record, count):
    eventually(lambda: len(printed(record)) >= count)
    assert printed(record) == [("log_file", "device_oom")] * count


def test_logs_are_followed_from_their_end(rig, follow, record, log):
    other = rig.folder / "other.log"
    for path in (log, other):
        path.write_text(OOM)
    proxy = follow(log, other)
    written_at = time.monotonic()
    append(log, OOM)
    append(other, OOM)
    reaches(record, 2)
    proxy.stop()
    delays = [at - written_at for at, kind, _ in events(record) if kind == "printed"]
    assert [0 < delay < 1 for delay in delays] == [True, True]


def test_a_log_is_awaited_rotated_and_truncated(rig, follow, record, log):
    proxy = follow(GPUSPAN_LOG_FILE=log)
    log.write_text(OOM)
    reaches(record, 1)
    old = log.rename(rig.folder / "app.log.1")
    log.write_text("new\n" + OOM)
    reaches(record, 2)
    append(old, OOM)
    reaches(record, 3)
    log.write_text(OOM)
    reaches(record, 4)
    log.write_text(OOM.replace("2.00", "3.00") + "longer than it was before\n")
    reaches(record, 5)
    log.unlink()
    log.write_text(OOM)
    reaches(record, 6)
    assert proxy.output.count("waiting for the log") == 1


def test_a_named_pipe_outlives_its_writers(follow, record, log):
    os.mkfifo(log)
    follow(log)
    for count in (1, 2):
        append(log, "a line\n" * 100_000)
        append(log, OOM)
        reaches(record, count)


@pytest.mark.parametrize(
    ("path", "cause"),
    [(".", "it is a folder"), ("/dev/zero", "it is a device"), ("loop", "Too many levels of symbolic links")],
)
def test_a_log_that_cannot_be_read_gets_one_line(rig, follow, record, log, path, cause):
    (rig.folder / "loop").symlink_to("loop")
    proxy = follow(path, log)
    log.write_text(OOM)
    reaches(record, 1)
    [line] = re.findall("cannot follow.*", proxy.output)
    assert (cause in line, "Give --log-file the file" in line) == (True, True)


def test_the_apps_last_log_lines_come_before_its_end(rig, record, log):
    code = f"open({str(log)!r}, 'w').write({OOM!r}); exit(1)"
    options = ["--upstream", free_port(), "--record", record, "--log-file", log]
    assert rig.gpuspan("run", *options, "--", sys.executable, "-c", code).popen.wait(20) == 1
    assert kinds(record, "printed", "app_ended") == ["printed", "app_ended"]
