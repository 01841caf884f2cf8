"""Plays several users who send audio to the example at the same time."""

import argparse
import math
import struct
import sys
import tempfile
import time
import wave
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
from gradio_client import Client, handle_file
from gradio_client.exceptions import AppError

RATE = 16_000
TONE_SECONDS = [3, 10, 45, 120]


def write_tone(folder: Path, seconds: int) -> Path:
    """Not speech, but the encoder works just as hard on it."""
    second = b"".join(
        struct.pack("<h", int(4000 * math.sin(2 * math.pi * 220 * i / RATE))) for i in range(RATE)
    )
    path = folder / f"tone-{seconds}s.wav"
    with wave.open(str(path), "wb") as file:
        file.setparams((1, 2, RATE, 0, "NONE", ""))
        file.writeframes(second * seconds)
    return path


def play(url: str, user: int, recordings: list[Path], rounds: int) -> None:
    client = Client(url, verbose=False, analytics_enabled=False)
    try:
        for turn in range(rounds):
            audio = recordings[(user + turn) % len(recordings)]
            began = time.monotonic()
            try:
                text = client.predict(handle_file(audio), api_name="/transcribe")
            except AppError:
                text = "(it failed, and gpuspan's output says why)"
            print(
                f"user {user}: {audio.name} took {time.monotonic() - began:.1f} s: {text[:80]!r}", flush=True
            )
    finally:
        client.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url", nargs="?", default="http://127.0.0.1:6007")
    parser.add_argument("--users", type=int, default=4)
    parser.add_argument("--rounds", type=int, default=2, help="requests that each user sends")
    parser.add_argument("--audio", type=Path, nargs="+", help="recordings to send in place of tones")
    options = parser.parse_args()
    try:
        httpx.get(options.url).raise_for_status()
    except httpx.HTTPError:
        sys.exit(f"The app does not answer at {options.url}. Start the example and let it load its model.")
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(options.users) as pool:
        recordings = options.audio or [write_tone(Path(folder), seconds) for seconds in TONE_SECONDS]
        users = [
            pool.submit(play, options.url, user, recordings, options.rounds) for user in range(options.users)
        ]
        for user in users:
            user.result()


if __name__ == "__main__":
    main()
