"""`gpuspan top`, on a pseudo-terminal and as text and JSON."""

import fcntl
import json
import os
import pwd
import re
import select
import signal
import socket
import struct
import subprocess
import sys
import termios

import httpx
import pytest
from support import GPUSPAN, clean_environment, eventually, free_port
from support.doubles import IDLE, Nvml
from support.listeners import answering, refusing, silent
from support.recordings import gpuspan

FULL = {
    "utilization": 60,
    "memory": 6 << 30,
    "power": 250_000,
    "power_limit": 700_000,
    "temperature": 71,
    "clock": 1200,
    "max_clock": 1980,
    "memory_clock": 2619,
    "throttle": 0x5,
    "fan": 55,
    "generation": 4,
    "lanes": 16,
    "received": 2048,
    "sent": 1024,
}
DRIVER_NOT_LOADED = 9
# Above the kernel's highest.
UNSEEN_PID = 5_000_000
USER = pwd.getpwuid(os.geteuid()).pw_name
CONTROL = re.compile(r"\x1b\[([\d;?]*)([A-Za-z])|([^\x1b])")


class Terminal:
    """Runs `top` on a pseudo-terminal, and follows the cursor to know what is on the screen."""

    def __init__(self, rig, admin, **environment):
        self.outer, self.inner = os.openpty()
        self.resize(80, 24)
        self.modes = termios.tcgetattr(self.inner)
        self.output = b""
        self.process = subprocess.Popen(
            [GPUSPAN, "top", "--admin", str(admin), "--interval", "0.1"],
            env=clean_environment(**{"TERM": "xterm", "NO_COLOR": None, **environment}),
            stdin=self.inner,
            stdout=self.inner,
            stderr=self.inner,
            start_new_session=True,
            preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0),
        )
        rig.callback(os.close, self.inner)
        rig.callback(self.hang_up)
        rig.callback(self.process.wait)
        rig.callback(self.process.kill)

    def hang_up(self):
        if self.outer is not None:
            os.close(self.outer)
        self.outer = None

    def resize(self, columns, rows):
        fcntl.ioctl(self.outer, termios.TIOCSWINSZ, struct.pack("4H", rows, columns, 0, 0))

    def press(self, keys):
        os.write(self.outer, keys)

    def screen(self):
        while select.select([self.outer], [], [], 0)[0]:
            self.output += os.read(self.outer, 65536)
        lines, row, column = {}, 1, 1
        for numbers, command, character in CONTROL.findall(self.output.decode(errors="ignore")):
            if command == "H":
                row, column = map(int, (numbers or "1;1").split(";"))
            elif command == "J":
                lines.clear()
            elif character:
                lines.setdefault(row, [" "] * 400)[column - 1] = character
                column += 1
        return "\n".join("".join(lines.get(row, "")).rstrip() for row in range(1, max(lines, default=0) + 1))

    def wait_for(self, pattern):
        return eventually(lambda: re.search(pattern, self.screen()), explain=self.screen)

    def wait_for_exit(self):
        """Returns the status, once the terminal is as it was."""
        eventually(lambda: self.screen() is not None and self.process.poll() is not None, 5)
        self.screen()
        assert termios.tcgetattr(self.inner) == self.modes
        assert self.output.endswith(b"\x1b[?1049l\x1b[?25h")
        return self.process.returncode


@pytest.fixture
def nobody(rig):
    return refusing(rig)


def as_json(admin, *options, **environment):
    done = gpuspan("top", "--json", "--admin", admin, *options, **environment)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def start_trainer(rig):
    script = rig.folder / "train.py"
    script.write_text("import signal\nprint('ready')\nsignal.pause()")
    trainer = rig.start([sys.executable, script, "--key", "hunter2"])
    trainer.wait_for("ready")
    return trainer.popen.pid, f"{os.path.basename(sys.executable)} train.py"


def test_json_has_each_figure_that_is_known_and_no_other(rig, doubles, nobody):
    pid, command = start_trainer(rig)
    processes = {"present0": UNSEEN_PID, "present1": pid, "held1": 5 << 30, "busy0": pid}
    nvml = Nvml(rig.folder, FULL | processes, {"temperature": 40})
    found = as_json(nobody, **doubles.environment(nvml))
    assert (found["driver_version"], found["cuda_version"]) == ("580.0.1", "13.0")
    assert found["devices"][0] == {
        "index": 0,
        "uuid": "GPU-a0a0a0a0-a0a0-a0a0-a0a0-a0a0a0a0a0a0",
        "name": "Double 0",
        "utilization_percent": 60,
        "memory_used_bytes": 6 << 30,
        "memory_total_bytes": 24 << 30,
        "temperature_c": 71,
        "power_w": 250,
        "power_limit_w": 700,
        "sm_clock_mhz": 1200,
        "sm_clock_max_mhz": 1980,
        "memory_clock_mhz": 2619,
        "throttle_reasons": ["sw_power_cap"],
        "fan_percent": 55,
        "pcie_generation": 4,
        "pcie_width": 16,
        "pcie_rx_bytes_per_s": 2 << 20,
        "pcie_tx_bytes_per_s": 1 << 20,
        "processes": [
            {
                "pid": pid,
                "user": USER,
                "command": command,
                "memory_bytes": 5 << 30,
                "utilization_percent": 40,
            },
            {"pid": UNSEEN_PID, "utilization_percent": 0},
        ],
    }
    assert set(found["devices"][1]) == {"index", "uuid", "name", "temperature_c", "processes"}
    assert "requests" not in found
    assert "no sidecar" in found["requests_error"]


@pytest.mark.parametrize("driver", [{"shareless": 1}, {"busy0": UNSEEN_PID + 1}])
def test_a_share_that_the_driver_does_not_tell_is_not_zero(rig, doubles, nobody, driver):
    nvml = Nvml(rig.folder, IDLE | {"present0": UNSEEN_PID} | driver)
    assert as_json(nobody, **doubles.environment(nvml))["devices"][0]["processes"] == [{"pid": UNSEEN_PID}]


@pytest.mark.parametrize("options", [["--once"], []])
def test_plain_text_has_a_line_for_each_device(rig, doubles, nobody, options):
    pid, command = start_trainer(rig)
    nvml = Nvml(rig.folder, FULL | {"present0": pid, "held0": 5 << 30}, {"temperature": 40}, {})
    lines = gpuspan("top", *options, "--admin", nobody, **doubles.environment(nvml)).stdout.splitlines()
    assert lines[:3] == [
        f"[0]  Double 0  71°C  60%  250/700 W  6.0/24.0 GiB  throttled: sw_power_cap  {USER}:{command}/{pid}(5 GiB)",  # noqa: E501
        "[1]  Double 1  40°C    -          -             -",
        "[2]  Double 2     -    -          -             -  cannot be read: it reports no figure at all",
    ]
    assert lines[3].startswith(f"Requests are unknown: no sidecar is at 127.0.0.1:{nobody}.")


def test_one_reading_ends_though_the_driver_and_the_sidecar_hang(rig, doubles):
    found = as_json(silent(rig), **doubles.environment(Nvml(rig.folder, IDLE, hung=True)))
    assert set(found) == {"devices_error", "requests_error"}
    assert all("did not answer" in reason for reason in found.values())


def test_a_request_is_shown_while_it_runs(rig, doubles, nobody):
    admin, environment = free_port(), doubles.environment(Nvml(rig.folder))
    app = rig.serve_http(GPUSPAN_ADMIN=admin, **environment)
    environment |= {"http_proxy": f"http://127.0.0.1:{nobody}", "no_proxy": None, "NO_PROXY": None}
    terminal = Terminal(rig, admin, **environment)
    terminal.wait_for("0 running, 0 queued")
    # The app waits for a body that is never finished.
    with socket.create_connection(("127.0.0.1", httpx.URL(app.url).port)) as client:
        client.sendall(b"POST /work HTTP/1.1\r\nHost: app\r\nContent-Length: 2\r\n\r\n.")
        terminal.wait_for(r"running .* POST /work")
        (request,) = as_json(admin, **environment)["requests"]
        text = gpuspan("top", GPUSPAN_ADMIN=f"0.0.0.0:{admin}", **environment).stdout
        client.sendall(b".")
        assert request["trace_id"].encode() in client.recv(65536)
    assert (request["name"], request["state"], "gpu_ms" in request) == ("POST /work", "running", False)
    assert re.search(rf"running .* {request['trace_id'][:8]} .* POST /work", text)
    terminal.wait_for("0 running, 0 queued")
    app.stop()
    terminal.wait_for("no sidecar is at")


def test_the_token_is_sent_and_never_shown(rig, doubles):
    def answer(headers):
        return (200, '{"now_unix_ns": 1}') if headers["Authorization"] == "Bearer hunter2" else (401, "")

    admin, environment = answering(rig, answer), doubles.environment(Nvml(rig.folder))
    assert as_json(admin, "--admin-token", "hunter2", **environment)["requests"] == []
    assert as_json(admin, GPUSPAN_ADMIN_TOKEN="hunter2", **environment)["requests"] == []
    assert "--admin-token" in as_json(admin, **environment)["requests_error"]
    assert "hunter2" not in gpuspan("top", "--help", GPUSPAN_ADMIN_TOKEN="hunter2").stdout


@pytest.mark.parametrize("body", ["<html>", "{}"])
def test_another_server_is_not_taken_for_an_idle_sidecar(rig, doubles, body):
    found = as_json(answering(rig, lambda _: (200, body)), **doubles.environment(Nvml(rig.folder)))
    assert "is not gpuspan's admin port" in found["requests_error"]


@pytest.mark.parametrize("seconds", ["0", "nan", "1e99", "fast"])
def test_a_bad_interval_is_refused(nobody, seconds):
    done = gpuspan("top", "--admin", nobody, "--interval", seconds)
    assert (done.returncode, "from 0.1 to 3600" in done.stderr) == (2, True)


@pytest.mark.parametrize("end", [b"q", b"\x1b", b"\x03", signal.SIGTERM, signal.SIGINT])
def test_it_ends_and_restores_the_terminal_though_all_else_hangs(rig, doubles, end):
    terminal = Terminal(rig, silent(rig), **doubles.environment(Nvml(rig.folder, IDLE, hung=True)))
    terminal.wait_for("Reading the GPUs")
    assert termios.tcgetattr(terminal.inner) != terminal.modes
    if isinstance(end, bytes):
        terminal.press(end)
    else:
        terminal.process.send_signal(end)
    assert terminal.wait_for_exit() == (0 if isinstance(end, bytes) else 128 + end)


def test_it_ends_when_its_terminal_goes(rig, doubles, nobody):
    terminal = Terminal(rig, nobody, **doubles.environment(Nvml(rig.folder)))
    terminal.wait_for("Double 0")
    terminal.hang_up()
    assert terminal.process.wait(5) in (1, 128 + signal.SIGHUP)


def test_the_screen_follows_the_driver_through_an_outage_and_a_hang(rig, doubles, nobody):
    nvml = Nvml(rig.folder)
    nvml.set(IDLE, error=DRIVER_NOT_LOADED)
    terminal = Terminal(rig, nobody, **doubles.environment(nvml))
    terminal.wait_for("No GPU readings: NVML did not start")
    nvml.set(FULL)
    terminal.wait_for("Utilization 60%")
    nvml.set(FULL, hung=True)
    terminal.wait_for(r"The driver has not answered for \d+ s")
    nvml.set(IDLE)
    terminal.wait_for(r"\Agpuspan top.*\nGPU 0.*\nUtilization 0%")


def test_keys_choose_a_device_and_the_layout_follows_the_size(rig, doubles, nobody):
    nvml = Nvml(rig.folder, *(FULL | {"fan": 10 + index} for index in range(8)))
    terminal = Terminal(rig, nobody, **doubles.environment(nvml))
    terminal.wait_for("Fan 10%")
    terminal.press(b"\x1b[Bjjk")
    terminal.wait_for("Fan 12%")
    terminal.resize(5, 2)
    terminal.wait_for(r"\Agpus…")
    terminal.resize(160, 60)
    terminal.wait_for(r"(?s)(Fan 1\d%.*){8}")


@pytest.mark.parametrize("no_color", [None, "1"])
def test_no_color_is_honoured(rig, doubles, nobody, no_color):
    terminal = Terminal(rig, nobody, NO_COLOR=no_color, **doubles.environment(Nvml(rig.folder, FULL)))
    terminal.wait_for("sw_power_cap")
    assert (b"\x1b[38;" in terminal.output) == (no_color is None)


@pytest.mark.gpu
def test_a_real_card_reads_as_in_nvidia_smi(rig, nobody):
    script = rig.folder / "busy.py"
    script.write_text(
        "import torch\n"
        "held, x = torch.ones(1 << 28, device='cuda'), torch.ones(4096, 4096, device='cuda')\n"
        "while True:\n"
        "    (x @ x).sum().item()\n"
    )
    rig.start([sys.executable, script])
    terminal = Terminal(rig, nobody)

    def busy_card():
        terminal.screen()
        card = as_json(nobody)["devices"][0]
        return card if card["utilization_percent"] > 80 else None

    eventually(busy_card, 120)
    terminal.wait_for("(?m)^.{0,19}█{20}")
    card = eventually(busy_card)
    fields = {
        "uuid": (card["uuid"], None),
        "name": (card["name"], None),
        "memory.total": (card["memory_total_bytes"] >> 20, 2),
        "memory.used": (card["memory_used_bytes"] >> 20, 64),
        "utilization.gpu": (card["utilization_percent"], 20),
        "temperature.gpu": (card["temperature_c"], 5),
        "power.draw": (card["power_w"], 0.25 * card["power_limit_w"]),
        "enforced.power.limit": (card["power_limit_w"], 1),
        "clocks.sm": (card["sm_clock_mhz"], 300),
        "clocks.max.sm": (card["sm_clock_max_mhz"], 0),
        "clocks.mem": (card["memory_clock_mhz"], 0),
        "fan.speed": (card.get("fan_percent"), 10),
        "pcie.link.gen.current": (card.get("pcie_generation"), 0),
        "pcie.link.width.current": (card.get("pcie_width"), 0),
    }

    def smi(query):
        command = ["nvidia-smi", "--id=0", query, "--format=csv,noheader,nounits"]
        return [line.split(", ") for line in subprocess.check_output(command, text=True).splitlines()]

    (theirs,), apps = smi("--query-gpu=" + ",".join(fields)), smi("--query-compute-apps=pid")
    print(terminal.screen(), gpuspan("top", "--admin", nobody).stdout, json.dumps(card), theirs, sep="\n\n")
    for (field, (ours, tolerance)), text in zip(fields.items(), theirs, strict=True):
        if text.startswith("["):
            assert ours is None, field
        else:
            assert ours == (text if tolerance is None else pytest.approx(float(text), abs=tolerance)), field
    assert {process["pid"] for process in card["processes"]} >= {int(pid) for (pid,) in apps}
    terminal.press(b"q")
    assert terminal.wait_for_exit() == 0
