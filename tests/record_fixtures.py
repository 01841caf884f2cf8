"""Records four users, and each cause of running out of memory, on a real GPU.

They are for `fixtures/recordings`. Usage: record_fixtures.py FOLDER [NAME...]
"""

import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from support import app_command, shortages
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


def record_shortage(path, cause):
    with Rig() as rig:
        app = shortages.serve(rig, None, "real", options=["--record", path])
        shortages.exported_incident(app, shortages.provoke(app, cause)[0])


if __name__ == "__main__":
    folder = Path(sys.argv[1]).resolve()
    for name in sys.argv[2:] or [*RUNS, *shortages.CULPRITS]:
        if name in RUNS:
            record(folder / f"{name}.jsonl.gz", *RUNS[name])
        else:
            record_shortage(folder / f"oom-{name}.jsonl.gz", name)
