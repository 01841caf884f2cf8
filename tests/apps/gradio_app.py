"""One function for each way a job can go, in any Gradio from 3.50. Usage: gradio_app.py PORT [VARIANT]"""

import asyncio
import contextlib
import os
import signal
import sys
import time

# Only newer versions serve MCP, and only if it is there.
with contextlib.suppress(ImportError):
    import mcp  # noqa: F401

from quick_gradio import gr

MAJOR = int(gr.__version__.split(".")[0])
PORT, VARIANT = int(sys.argv[1]), "".join(sys.argv[2:])


def nap(seconds: str) -> str:
    """Sleep."""
    time.sleep(float(seconds))
    return "slept"


def fail(text: str) -> str:
    """Raise."""
    raise ValueError(f"cannot take {text}")


def count(steps):
    for step in range(int(steps)):
        time.sleep(0.1)
        yield str(step)


async def sleep_at_least(seconds):
    """uvloop's timers fire up to a millisecond early."""
    until = time.monotonic() + seconds
    while (left := until - time.monotonic()) > 0:
        await asyncio.sleep(left)


async def doze(seconds):
    await sleep_at_least(float(seconds))
    return "dozed"


async def trickle(steps):
    for step in range(int(steps)):
        await sleep_at_least(0.1)
        yield str(step)


def together(texts):
    time.sleep(0.5)
    return [[str(len(texts))] * len(texts)]


def die(_):
    time.sleep(0.5)
    os.kill(os.getpid(), signal.SIGKILL)


def measure(file):
    return str(os.path.getsize(getattr(file, "name", file)))


with gr.Blocks(analytics_enabled=False) as demo:
    text, answer = gr.Textbox(label="text"), gr.Textbox(label="answer")
    for function in (nap, fail, count, doze, trickle, die):
        gr.Button(function.__name__).click(function, text, answer, api_name=function.__name__)
    gr.Button("together").click(together, text, answer, api_name="together", batch=True, max_batch_size=4)
    gr.Button("unqueued").click(lambda seconds: nap(seconds), text, answer, api_name="unqueued", queue=False)
    gr.Button("measure").click(measure, gr.File(label="file"), answer, api_name="measure")
    if MAJOR >= 5:
        check = {"validator": lambda seconds: gr.validate(float(seconds) >= 0, "too short")}
        gr.Button("checked").click(lambda seconds: nap(seconds), text, answer, api_name="checked", **check)
    if MAJOR == 6:
        microphone = gr.Audio(sources=["microphone"], streaming=True, type="filepath")
        microphone.stream(lambda _: "heard", microphone, answer, api_name="listen", time_limit=30)

demo.queue(max_size=1 if VARIANT == "tiny-queue" else None)
if VARIANT == "mounted":
    import fastapi
    import uvicorn

    uvicorn.run(gr.mount_gradio_app(fastapi.FastAPI(), demo, path="/stt"), port=PORT, log_level="warning")
else:
    options = {"mcp_server": True} if MAJOR >= 5 and not VARIANT else {}
    demo.launch(server_port=PORT, auth=("ada", "open-sesame") if VARIANT == "login" else None, **options)
