"""What the end-to-end tests share."""

import contextlib
import fcntl
import os
import random
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

TESTS = Path(__file__).parent.parent
ROOT = TESTS.parent
APPS = TESTS / "apps"
CACHE = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "gpuspan-dev"
GPUSPAN = str(Path(os.environ.get("TEST_GPUSPAN", ROOT / "target/release/gpuspan")).resolve())
RUST_EXAMPLE = Path(GPUSPAN).parent / "examples/axum-cudarc"
# `scripts/setup` puts there the programs that the machine lacks.
os.environ["PATH"] += f"{os.pathsep}{CACHE / 'bin'}"


def app_command(name, *arguments, python=sys.executable):
    return [str(python), str(APPS / name), *map(str, arguments)]


def app_library(name, folder):
    """Compiles one of the apps' C files into the folder."""
    library = folder / f"{Path(name).stem}.so"
    subprocess.run(["cc", "-shared", "-fPIC", "-o", library, APPS / name, "-ldl", "-lrt"], check=True)
    return library


def clean_environment(**extra):
    """Nothing is exported or reported unless a test says where to."""
    kept = {name: value for name, value in os.environ.items() if not name.startswith(("OTEL_", "GPUSPAN_"))}
    quiet = {
        "OTEL_TRACES_EXPORTER": "none",
        "GRADIO_ANALYTICS_ENABLED": "False",
        "HF_HUB_DISABLE_TELEMETRY": "1",
    }
    # Without bytecode, each app would compile Gradio as it starts.
    merged = {**kept, **quiet, "PYTHONUNBUFFERED": "1", "PYTHONDONTWRITEBYTECODE": None, **extra}
    return {name: str(value) for name, value in merged.items() if value is not None}


# Below those that the kernel hands out for port 0 and for connections.
_PORTS = range(20_000, 32_000)
# Every process that runs tests locks a byte of this file for each port that it takes, until it ends.
_claims = os.open(f"{tempfile.gettempdir()}/gpuspan-ports-{os.getuid()}", os.O_CREAT | os.O_WRONLY, 0o600)
_untried = random.sample(_PORTS, len(_PORTS))


def free_port():
    """A port that nothing listens on, and that no other test is given."""
    while True:
        port = _untried.pop()
        with contextlib.suppress(OSError), socket.socket() as probe:
            fcntl.lockf(_claims, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, port)
            probe.bind(("127.0.0.1", port))
            return port


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def eventually(find, seconds=20, explain=lambda: ""):
    """Returns the first true value of `find`."""
    deadline = time.monotonic() + seconds
    while not (found := find()):
        assert time.monotonic() < deadline, f"nothing within {seconds} s\n{explain()}"
        time.sleep(0.03)
    return found
