"""A FastAPI service that strains the probe's link. Usage: link_app.py PORT"""

import asyncio
import ctypes
import os
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import fastapi
import gpuspan
import kernels
import uvicorn

app = fastapi.FastAPI()
may_go_on = threading.Event()
progress = {"launches": 0}
# The first runs the C library's exit handlers, as a return from `main` does.
EXITS = {
    "exit": lambda: ctypes.CDLL(None).exit(0),
    "_exit": lambda: os._exit(0),
    "kill": lambda: os.kill(os.getpid(), signal.SIGKILL),
}


@app.get("/spin")
def spin(count: int, ms: float):
    kernels.spin(count, ms)


@app.get("/burst")
def burst(count: int):
    """Tiny kernels in stages of 50, with pauses in which a busy machine can keep up."""
    longest, cpu = 0, time.thread_time()
    for _ in range(count // 50):
        started = time.monotonic()
        with gpuspan.stage("step"):
            kernels.spin(50, 0.002)
        longest = max(longest, time.monotonic() - started)
        progress["launches"] += 50
        time.sleep(0.001)
    return {"cpu": time.thread_time() - cpu, "longest": longest}


@app.get("/endless")
def endless():
    while not may_go_on.is_set():
        burst(50)


@app.get("/progress")
def tell_progress():
    return progress


@app.get("/go")
def go():
    may_go_on.set()


@app.get("/chatter")
async def chatter(count: int):
    print("waiting")
    await asyncio.to_thread(may_go_on.wait)
    for _ in range(count):
        with gpuspan.stage("step"):
            pass
    # By then the hook has told of the job's end.
    asyncio.get_running_loop().call_later(0.05, print, "ended")


def in_child(action):
    if pid := os.fork():
        return pid
    try:
        action()
    finally:
        os._exit(1)


def use_the_probe_and(leave):
    with gpuspan.stage("child"):
        pass
    leave()


@app.get("/fork")
def fork(count: int):
    """Each child leaves in another way. Meanwhile two threads launch."""
    actions = [EXITS["exit"], EXITS["_exit"]]
    actions += [lambda leave=leave: use_the_probe_and(leave) for leave in actions]
    is_done = threading.Event()

    def launch():
        launches = 0
        while not is_done.is_set():
            kernels.spin(10, 0.02)
            launches += 10
        return launches

    with ThreadPoolExecutor(2) as pool:
        launchers = [pool.submit(launch) for _ in range(2)]
        statuses = [os.waitpid(in_child(actions[number % 4]), 0)[1] for number in range(count)]
        is_done.set()
    return {"statuses": statuses, "launches": sum(launcher.result() for launcher in launchers)}


@app.get("/orphan")
def orphan():
    return in_child(lambda: time.sleep(60))


@app.get("/leave")
def leave(how: str):
    kernels.spin(2, 10)
    kernels.launch(20_000)
    EXITS[how]()


uvicorn.run(app, port=int(sys.argv[1]), log_level="warning", loop="asyncio", timeout_graceful_shutdown=1)
