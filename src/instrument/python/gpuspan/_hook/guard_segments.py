"""Turns on PyTorch's expandable segments once the card is tight.

Otherwise a small tensor that is cut from a large cached block pins all of it. The room that the guard
counts on is then in pieces, and a request can fail even when it is alone.
"""

from __future__ import annotations

import ctypes
import os
import sys
from typing import Any

from .patching import say

# The driver's attributes for virtual memory, and for the kind of handle that PyTorch asks of it.
_NEEDED_ATTRIBUTES = (102, 103)


def _settings() -> str:
    return os.environ.get("PYTORCH_CUDA_ALLOC_CONF") or os.environ.get("PYTORCH_ALLOC_CONF") or ""


def _has_app_chosen(cuda: Any) -> bool:
    """With a `max_split_size_mb`, expandable segments grow without bound."""
    return "expandable_segments" in _settings() or cuda.memory_stats()["max_split_size"] > 0


def _shares_tensors() -> bool:
    """Sharing them would then take a system call that containers forbid. A CUDA tensor's key is bytes."""
    shared = getattr(sys.modules.get("torch.multiprocessing.reductions"), "shared_cache", ())
    return any(isinstance(key, bytes) for key in list(shared))


def _is_supported(device: int) -> bool:
    ask, value = ctypes.CDLL("libcuda.so.1").cuDeviceGetAttribute, ctypes.c_int()
    return all(ask(ctypes.byref(value), name, device) == 0 and value.value for name in _NEEDED_ATTRIBUTES)


def expand(torch: Any) -> None:
    cuda = torch.cuda
    if _has_app_chosen(cuda) or _shares_tensors() or not all(map(_is_supported, range(cuda.device_count()))):
        return
    configure = getattr(torch._C, "_accelerator_setAllocatorSettings", cuda.memory._set_allocator_settings)
    # What is left out goes back to its default.
    configure(",".join(filter(None, [_settings(), "expandable_segments:True"])))
    say("the card is tight, so the guard has turned on PyTorch's expandable_segments")
