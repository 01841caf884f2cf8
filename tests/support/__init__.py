"""What the end-to-end tests share."""

import os
import socket
import sys
import time
from pathlib import Path

TESTS = Path(__file__).parent.parent
ROOT = TESTS.parent
APPS = TESTS / "apps"
CACHE = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "gpuspan-dev"
GPUSPAN = str(Path(os.environ.get("TEST_GPUSPAN", ROOT / "target/release/gpuspan")).resolve())
RUST_EXAMPLE = Path(GPUSPAN).parent / "examples/axum-cudarc"


def app_command(name, *arguments, python=sys.executable):
    return [str(python), str(APPS / name), *map(str, arguments)]


def clean_environment(**extra):
    """Nothing is exported or reported unless a test says where to."""
    kept = {name: value for name, value in os.environ.items() if not name.startswith(("OTEL_", "GPUSPAN_"))}
    quiet = {
        "OTEL_TRACES_EXPORTER": "none",
        "GRADIO_ANALYTICS_ENABLED": "False",
        "HF_HUB_DISABLE_TELEMETRY": "1",
    }
    merged = {**kept, **quiet, "PYTHONUNBUFFERED": "1", **extra}
    return {name: str(value) for name, value in merged.items() if value is not None}


_handed_out = set()


def free_port():
    while True:
        with socket.create_server(("127.0.0.1", 0)) as server:
            port = server.getsockname()[1]
        if port not in _handed_out:
            _handed_out.add(port)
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
