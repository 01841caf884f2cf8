"""Records what `gpuspan replay` opens when it is given no file, on a real GPU. Usage: record_demo.py FILE"""

import io
import subprocess
import sys
import time
import wave
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
from support import app_command
from support.gradio import Session
from support.processes import Rig

RATE = 8000
# What the cross-attention cache of Whisper large holds for each 30 s.
CLIP_MIB = 235
# For each login: the second at which a request is sent, and the share of the card that it needs.
PLANS = {
    "voicemail": [(second, 0.002) for second in (1, 3, 5, 7.4, 10, 12.5, 14.6, 18, 20.4, 24)],
    "meetings": [(2, 0.1), (7.2, 0.08), (14.3, 0.12), (22, 0.1)],
    "podcasts": [(6, 0.5), (13, 0.55)],
    "lectures": [(4, 0.2), (13.6, 0.45), (19.5, 0.45)],
}


def silence(clips):
    with wave.open(audio := io.BytesIO(), "wb") as file:
        file.setparams((1, 2, RATE, 0, "NONE", ""))
        file.writeframes(bytes(2 * RATE * 30 * clips))
    return audio.getvalue()


def play(url, login, card_mib, began):
    with httpx.Client(base_url=url) as client:
        client.get("/")
        client.post("/login", data={"username": login, "password": "any"})
        session = Session(url, client.get("/config").json())
        session.http.cookies = client.cookies
    for second, share in PLANS[login]:
        audio = silence(max(1, int(share * card_mib / CLIP_MIB)))
        time.sleep(max(0, began + second - time.monotonic()))
        (path,) = session.http.post(f"{session.api}/upload", files={"files": ("speech.wav", audio)}).json()
        session.join("transcribe", {"path": path, "meta": {"_type": "gradio.FileData"}})
        session.finish()


if __name__ == "__main__":
    query = ["nvidia-smi", "--id=0", "--query-gpu=memory.total", "--format=csv,noheader,nounits"]
    card_mib = int(subprocess.check_output(query))
    options = ["--record", Path(sys.argv[1]).resolve(), "--price-per-hour", "2.5"]
    with Rig() as rig, ThreadPoolExecutor(len(PLANS)) as users:
        app = rig.serve(
            lambda port: app_command("demo_app.py", port), options=options, OTEL_TRACES_EXPORTER="none"
        )
        app.wait_for("Running on")
        began = time.monotonic()
        list(users.map(lambda login: play(app.url, login, card_mib, began), PLANS))
        time.sleep(2)
        assert "gpu out of memory" in app.output, "the large requests missed each other. Record it again"
