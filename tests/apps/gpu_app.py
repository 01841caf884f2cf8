"""A Gradio app whose functions run kernels of known length, in every way that work can run.

Most take a number of kernels and their length in milliseconds. Usage: gpu_app.py PORT
"""

import asyncio
import ctypes
import functools
import multiprocessing.pool
import os
import queue
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import gpuspan
import kernels

FUNCTIONS = []
POOL = ThreadPoolExecutor(2)
SPAWN = multiprocessing.get_context("spawn")


def served(function):
    FUNCTIONS.append(function)
    return function


@served
def plain(count, ms):
    kernels.spin(count, ms)


@served
def burst(count, ms):
    kernels.burst(count, ms)


@served
def steps(count, ms):
    for _ in range(count):
        kernels.spin(1, ms)
        yield


@served
def plain_then_copy(count, ms):
    kernels.spin(count, ms)
    kernels.copy_to_device(1 << 20)
    kernels.spin(2, 10)


@served
def read_back(count, ms):
    """Nothing waits for the kernels but the copy."""
    for _ in range(count):
        kernels.launch(ms)
    kernels.copy_to_device(1 << 10)


@served
def storm_then(count, ms):
    """Ends with a kernel whose shape no other has, and whose length is not part of it."""
    kernels.spin(count, 0.002)
    kernels.launch(ms, blocks=2)
    kernels.spin(0, 0)


@served
def storms_between_look_ups(count, ms):
    """Each look-up brings CUPTI's callbacks back, and they go off again in mid-storm. The end is traced."""
    for _ in range(10):
        kernels.look_up_again()
        kernels.burst(count, ms)
    kernels.copy_to_device(1 << 20)
    kernels.spin(5, 10)


def silence_cupti():
    """Behind the probe's back. The copy is new, so the probe has resumed its records by then."""
    kernels.copy_to_device(1 << 20)
    with open("/proc/self/maps") as maps:
        cupti = next(line.split()[-1] for line in maps if "libcupti" in line)
    concurrent_kernels = 10
    kernels.check(ctypes.CDLL(cupti).cuptiActivityDisable(concurrent_kernels))


@served
def unrecorded(count, ms):
    silence_cupti()
    kernels.spin(count, ms)


@served
def unrecorded_graph(count, ms):
    graph = kernels.capture(count, ms)
    silence_cupti()
    kernels.replay(*graph, 1)


@served
def untimed(count, ms):
    ctypes.c_int.in_dll(kernels.use(), "double_lacks_times").value = 1
    kernels.spin(count, ms)


@served
def graph(count, ms):
    kernels.spin_in_graph(count // 2, ms, replays=2, while_capturing=lambda: time.sleep(0.2))


@functools.cache
def kept_graph(ms):
    return kernels.capture(250, ms)


@served
def replays(count, ms):
    kernels.replay(*kept_graph(ms), count)


@served
def unwrapped(count, ms):
    """From now on, launches do not go through the launcher."""
    cuda = kernels.use()
    cuda.cuLaunchKernel = cuda.unwrapped_launch
    kernels.spin(count, ms)


@served
def is_wrapped(*_):
    return kernels.launcher().is_wrapped()


@served
def callbacks(*_):
    """How many the double of CUPTI has made."""
    return ctypes.c_long.in_dll(kernels.use(), "double_callbacks").value


@served
def copy(size, _):
    kernels.copy_to_device(size)


@served
def idle(_, ms):
    time.sleep(ms / 1000)
    return os.getpid()


@served
def second_device(count, ms):
    kernels.spin(count, ms, ordinal=1)


@served
def two_streams(_, ms):
    for stream in (kernels.new_stream(), kernels.new_stream()):
        kernels.launch(ms, stream)
    kernels.use().cuCtxSynchronize()


@served
async def awaiting(count, ms):
    for _ in range(count):
        kernels.launch(ms)
        await asyncio.sleep(ms / 1000)


@served
async def async_steps(count, ms):
    for _ in range(count):
        await awaiting(1, ms)
        yield


@served
async def tasks(count, ms):
    await asyncio.gather(awaiting(count // 2, ms), awaiting(count // 2, ms))


@served
async def to_thread(count, ms):
    await asyncio.to_thread(kernels.spin, count, ms)


@functools.cache
def background_loop():
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop


@served
def on_other_loop(count, ms):
    async def staged_steps():
        with gpuspan.stage("engine"):
            await awaiting(count, ms)

    asyncio.run_coroutine_threadsafe(staged_steps(), background_loop()).result()


@served
def thread(count, ms):
    helper = threading.Thread(target=kernels.spin, args=(count, ms))
    helper.start()
    helper.join()


@served
def executor(count, ms):
    list(POOL.map(kernels.spin, [1] * count, [ms] * count))


@served
def thread_pool(count, ms):
    with multiprocessing.pool.ThreadPool(2) as pool:
        pool.starmap(kernels.spin, [(1, ms)] * count)


@served
def child(count, ms):
    code = f"import kernels; kernels.spin({count}, {ms})"
    subprocess.run([sys.executable, "-c", code], cwd=os.path.dirname(__file__), check=True)


@served
def spawned(count, ms):
    process = SPAWN.Process(target=kernels.spin, args=(count, ms))
    process.start()
    process.join()


@functools.cache
def processes():
    return ProcessPoolExecutor(1, SPAWN)


@served
def process_pool(count, ms):
    processes().submit(kernels.spin, count, ms).result()


@served
def streamer(count, ms):
    """As transformers' TextIteratorStreamer is used: a thread generates, whether or not anyone listens."""
    helper = threading.Thread(target=kernels.spin, args=(count, ms))
    helper.start()
    while helper.is_alive():
        time.sleep(0.05)
        yield


@functools.cache
def orders():
    """The first request starts a worker that then serves all."""
    inbox = queue.Queue()

    def work():
        while True:
            count, ms, done = inbox.get()
            kernels.spin(count, ms)
            done.set()

    threading.Thread(target=work, daemon=True).start()
    return inbox


@served
def by_worker(count, ms):
    done = threading.Event()
    orders().put((count, ms, done))
    done.wait()


@served
def start_worker(_, ms):
    orders()
    time.sleep(ms / 1000)


@served
def stopwatch(_, ms):
    """Returns how long its one kernel waited."""
    began = time.perf_counter()
    kernels.spin(1, ms)
    return (time.perf_counter() - began) * 1000 - ms


@served
def host_work(_, ms):
    """Computes, sleeps as long, touches 40 MB and writes 1 MB."""
    until = time.thread_time() + ms / 1000
    while time.thread_time() < until:
        pass
    time.sleep(ms / 1000)
    with tempfile.TemporaryFile(dir=os.path.dirname(__file__)) as file:
        file.write((b"x" * 40_000_000)[:1_000_000])


class Recognizer:
    def decode(self, count, ms):
        kernels.spin(count, ms)


@gpuspan.stage("punctuation")
def punctuate(ms):
    kernels.spin(1, ms)


@served
def staged(count, ms):
    with gpuspan.stage("asr"):
        kernels.launch(ms)
        Recognizer().decode(count, ms)
        yield
        Recognizer().decode(count, ms)
    punctuate(ms)
    kernels.copy_to_device(1000)
    kernels.spin(1, ms)
    yield


@gpuspan.stage("tokens")
def tokens(ms):
    with gpuspan.stage("inner"):
        while True:
            kernels.spin(1, ms)
            yield


@served
def leaves_early(count, ms):
    threading.Thread(target=threading.Event().wait, daemon=True).start()
    for _ in tokens(ms):
        break
    kernels.spin(count, ms)
    yield
    raise RuntimeError("after the first value")


@served
def profiled(count, ms):
    from torch.autograd import profiler

    profiler._prepare_profiler()
    kernels.spin(count, ms)
    return profiler._disable_profiler()


def batched(counts, lengths):
    kernels.spin(counts[0], lengths[0])
    return [[len(counts)] * len(counts)]


if __name__ == "__main__":
    from quick_gradio import gr

    kernels.spin(1, 0.01)
    with gr.Blocks(analytics_enabled=False) as demo:
        inputs, answer = [gr.Number(precision=0), gr.Number()], gr.Textbox()
        for function in FUNCTIONS:
            gr.Button().click(function, inputs, answer, api_name=function.__name__, concurrency_limit=4)
        gr.Button().click(batched, inputs, answer, api_name="batched", batch=True, max_batch_size=4)
    demo.launch(server_port=int(sys.argv[1]))
