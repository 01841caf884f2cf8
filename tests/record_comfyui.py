"""Records four users of a real ComfyUI on the CPU, with what its own history says of each prompt.

It writes `fixtures/comfyui`. Usage: record_comfyui.py COMFYUI_FOLDER PYTHON
"""

import json
import random
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
from support import TESTS, eventually
from support.processes import Rig
from websockets.sync.client import connect

FOLDER = TESTS / "fixtures/comfyui"
OPTIONS = ["--cpu", "--disable-api-nodes", "--disable-auto-launch", "--listen", "127.0.0.1"]


def workflow(side, pictures=1):
    size = {"width": side, "height": side, "batch_size": pictures, "color": side}
    return {
        "1": {"class_type": "EmptyImage", "inputs": size},
        "2": {"class_type": "ImageBlur", "inputs": {"image": ["1", 0], "blur_radius": 6, "sigma": 2}},
        "3": {"class_type": "PreviewImage", "inputs": {"images": ["2", 0]}},
    }


def submit(app, prompt, client):
    answer = httpx.post(f"{app.url}/prompt", json={"prompt": prompt, "client_id": client}).raise_for_status()
    return answer.headers["x-trace-id"], answer.json()["prompt_id"]


def result(app, trace, prompt_id):
    """The last of ComfyUI's messages, and the milliseconds from its first."""
    history = eventually(lambda: httpx.get(f"{app.url}/history/{prompt_id}").json(), 120)
    (_, first), *_, (ending, last) = history[prompt_id]["status"]["messages"]
    app.sink.take(trace=trace)
    return trace, {"ending": ending, "ms": last["timestamp"] - first["timestamp"]}


def use(app, user):
    sides = random.Random(user).sample(range(400 + user, 900, 4), 3)
    with connect(f"{app.url}/ws?clientId=tab-{user}".replace("http", "ws"), proxy=None, max_queue=None):
        return [result(app, *submit(app, workflow(side), f"tab-{user}")) for side in sides]


def mishaps(app):
    # It asks for terabytes.
    too_large = result(app, *submit(app, workflow(16_384, 4096), "tab-4"))
    running, (deleted, deleted_id) = (submit(app, workflow(side), "tab-4") for side in (2000, 64))
    eventually(lambda: httpx.get(f"{app.url}/queue").json()["queue_running"])
    httpx.post(f"{app.url}/queue", json={"delete": [deleted_id]})
    httpx.post(f"{app.url}/interrupt")
    app.sink.take(trace=deleted)
    return [too_large, result(app, *running), (deleted, {"ending": "deleted"})]


if __name__ == "__main__":
    main, python = Path(sys.argv[1]).resolve() / "main.py", sys.argv[2]
    FOLDER.mkdir(exist_ok=True)
    with Rig() as rig, ThreadPoolExecutor(4) as users:
        app = rig.serve(
            lambda port: [python, main, *OPTIONS, "--port", port],
            options=["--record", FOLDER / "four-users.jsonl.gz"],
        )
        prompts = [each for some in users.map(lambda user: use(app, user), range(4)) for each in some]
        (FOLDER / "history.json").write_text(json.dumps(dict([*prompts, *mishaps(app)]), indent=1) + "\n")
