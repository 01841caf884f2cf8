"""Records four users on a real GPU, for `fixtures/recordings`. Usage: record_fixtures.py FOLDER"""

import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from support import app_command
from support.gradio import Session
from support.processes import Rig

RUNS = {
    "known-kernels": (
        "gpu_app.py",
        [("plain", 100, 5), ("executor", 10, 30), ("steps", 30, 4), ("awaiting", 40, 3)],
    ),
    "whisper": (
        "torch_app.py",
        [("transcribe", 32, 4), ("transcribe", 1, 8), ("transcribe", 8, 6), ("transcribe", 16, 2)],
    ),
}


def record(path, app, orders):
    with Rig() as rig, ThreadPoolExecutor(len(orders)) as users:
        sidecar = rig.serve(lambda port: app_command(app, port), options=["--record", path])
        sidecar.wait_for("Running on")
        sessions = [Session(sidecar.url) for _ in orders]
        for trace, _ in list(users.map(lambda session, order: session.call(*order), sessions, orders)):
            print(sidecar.sink.take(trace=trace))


if __name__ == "__main__":
    for name, (app, orders) in RUNS.items():
        record(Path(sys.argv[1], f"{name}.jsonl.gz").resolve(), app, orders)
