"""Tells the probe which job each thread works for, and the sidecar what each job does.

Every Python process under gpuspan imports this, so the rest is loaded only when the
module that it patches is. It needs nothing but the standard library, and keeps no
reference to the app's arguments, results or exceptions.
"""

from __future__ import annotations

import os

from .patching import when_imported

# The app's module, and the function of ours that patches it.
PATCHES = {
    "gradio.blocks": "gradio.patch_blocks",
    "gradio.queueing": "gradio.patch_queueing",
    "gradio.utils": "gradio.patch_utils",
    "anyio.to_thread": "binding.patch_anyio",
    "torch.autograd.profiler": "profiler.patch_torch",
}


def install() -> None:
    if not os.environ.get("_GPUSPAN_SOCKET"):
        return
    patches = dict(PATCHES)
    if os.environ.get("_GPUSPAN_MOVE_PORT"):
        patches["socket"] = "ports.patch_socket"
    when_imported(patches)
