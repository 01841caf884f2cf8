"""Takes memory as `workloads/long_clips_app.py` does, on the doubles, where no real model can run.

Its small tensors live beside huge ones that come and go, so PyTorch's pool breaks into pieces.
Usage: attention_app.py PORT
"""

import os
import sys
import threading
import time

import kernels
import torch
from quick_gradio import gr

LAYERS, HEADS, WIDTH, CHANNELS = 24, 16, 1024, 512
host, threads = threading.Lock(), threading.local()


def result(values):
    """An operator: it takes turns on the host, as under the GIL, and its kernel runs at 2 TB/s."""
    tensor = torch.empty(values, dtype=torch.half, device="cuda")
    with host:
        time.sleep(0.00005)
        kernels.launch(values * 2e-9)
    return tensor


def attend(frames):
    # cuBLAS keeps a workspace for each thread, from the first product on.
    threads.workspace = getattr(threads, "workspace", None) or [result(16 << 20)]
    _projections = [result(frames * WIDTH) for _ in range(3)]
    for _step in ("product", "scaling", "softmax"):
        scores = result(HEADS * frames**2)
    return result(frames * WIDTH), scores


def recognize(clip):
    frames = len(clip) // 2
    kernels.spin(0, 0)
    for stride in (64, 64, 64, 32, 32, 16, 16, 8, 4, 2, 1):
        _hidden = result(frames * stride * CHANNELS)
    for _ in range(LAYERS):
        _hidden = [attend(frames), result(4 * frames * WIDTH), result(frames * WIDTH)][-1]
    kernels.spin(0, 0)


if room := os.environ.get("ROOM_GIB"):
    ballast = torch.empty(
        torch.cuda.mem_get_info()[0] - int(float(room) * 2**30), dtype=torch.uint8, device=0
    )
gr.Interface(recognize, "text", "text", concurrency_limit=4, api_name="recognize").launch(
    server_port=int(sys.argv[1])
)
