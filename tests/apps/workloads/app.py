"""Serves the loads through Gradio, for the benchmarks. Usage: app.py PORT WATCHER STACKS LOAD...

WATCHER is `profiler` for torch.profiler around each request, the path of plain_cupti.c's library, or `none`.
STACKS is the path of stacks.c's library.
"""

import ctypes
import gc
import json
import os
import sys
from concurrent.futures import ThreadPoolExecutor

import gradio as gr
import loads
import torch
from stacks import Stacks

# A load that fails must end the app, which the batching engine's thread would otherwise keep alive.
sys.excepthook = lambda *error: (sys.__excepthook__(*error), os._exit(1))
port, watcher, stacks_library, *names = sys.argv[1:]
# cuDNN plans its attention anew for each length and thread, which would dominate every timing.
torch.backends.cuda.enable_cudnn_sdp(False)
if not loads.IS_REAL:
    torch.set_num_threads(1)
# PyTorch keeps a compiled graph for each thread, and Gradio's threads change.
compiled_thread = ThreadPoolExecutor(1)


def function_of(name):
    on_its_thread = (lambda *call: compiled_thread.submit(*call).result()) if name == "compiled" else None
    run = on_its_thread or (lambda function, *arguments: function(*arguments))
    serve = torch.no_grad()(run(torch.no_grad()(getattr(loads, name))))
    for seed in range(4):
        run(serve, seed)

    def function(seed):
        if watcher != "profiler":
            return run(serve, seed)
        with torch.profiler.profile():
            return run(serve, seed)

    function.__name__ = name
    return function


def pin(cores):
    """Keeps all of the process on the last few cores, the probe's thread and CUPTI's too."""
    # A full collection takes longer than a request, and would land on one copy at a time.
    gc.freeze()
    for thread in os.listdir("/proc/self/task"):
        os.sched_setaffinity(int(thread), allowed[-cores:])


def cpu_by_part(_):
    return json.dumps(stacks.take())


allowed, stacks = sorted(os.sched_getaffinity(0)), Stacks(stacks_library)
functions = [*map(function_of, names), pin, cpu_by_part]
if watcher not in ("none", "profiler") and (status := ctypes.CDLL(watcher).start()):
    sys.exit(f"CUPTI did not start: {status}")
with gr.Blocks(analytics_enabled=False) as demo:
    amount, answer = gr.Number(precision=0), gr.Textbox()
    for function in functions:
        gr.Button().click(function, amount, answer, api_name=function.__name__, queue=False)
# The unused queue polls a thousand times a second. Idle copies would take most of the core that they share.
demo._queue.sleep_when_free = demo._queue.progress_update_sleep_when_free = 60
demo.launch(server_port=int(port))
