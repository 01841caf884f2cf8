"""Under `--guard`, has a failed allocation of PyTorch wait, and tells the probe what that needs."""

from __future__ import annotations

import contextlib
import functools
import gc
import re
from ctypes import c_bool, c_uint32, c_uint64
from typing import Any

from . import guard_segments, probe
from .patching import say_once, start_thread

# The probe relies on the layout of these releases' allocator.
OLDEST, NEWEST = (2, 5), (2, 16)


def _why_not(torch: Any) -> str | None:
    version: str = torch.version.__version__
    if not OLDEST <= tuple(map(int, re.findall(r"\d+", version)[:2])) <= NEWEST:
        return "it knows PyTorch {}.{} to {}.{}, and this is ".format(*OLDEST, *NEWEST) + version
    if torch.version.hip:
        return "this PyTorch is built for ROCm"
    if torch._C._cuda_getAllocatorBackend() != "native":
        return "it knows only PyTorch's default allocator. Remove `backend` from PYTORCH_CUDA_ALLOC_CONF"
    return None if probe.for_guard("torch", c_bool)() else "it cannot find PyTorch's allocator"


def _do_chores(torch: Any) -> None:
    cuda, next_chore = torch.cuda, probe.for_guard("next_chore", c_bool, c_bool)
    set_reserved = probe.for_guard("reserved", None, c_uint32, c_uint64)
    # There are chores only on a tight card.
    collects = next_chore(False)
    with contextlib.suppress(Exception):
        guard_segments.expand(torch)
    while True:
        with contextlib.suppress(Exception):
            if collects:
                gc.collect()
            cuda.empty_cache()
            # The allocator tells the probe of its pool only with a tensor.
            for device in range(cuda.device_count()):
                set_reserved(device, cuda.memory_reserved(device))
        collects = next_chore(collects)


def _follow_limit(torch: Any) -> None:
    original, set_limit = torch._C._cuda_setMemoryFraction, probe.for_guard("limit", None, c_uint32, c_uint64)

    def set_fraction(fraction: float, device: int) -> None:
        original(fraction, device)
        set_limit(device, int(fraction * torch.cuda.get_device_properties(device).total_memory))

    torch._C._cuda_setMemoryFraction = set_fraction


def _follow_captures(graph: Any) -> None:
    begin, end, note = graph.capture_begin, graph.capture_end, probe.for_guard("capture", None, c_bool)

    @functools.wraps(begin)
    def capture_begin(*args: Any, **kwargs: Any) -> None:
        begin(*args, **kwargs)
        note(True)

    @functools.wraps(end)
    def capture_end(*args: Any, **kwargs: Any) -> None:
        note(False)
        end(*args, **kwargs)

    graph.capture_begin, graph.capture_end = capture_begin, capture_end


def patch_cuda(cuda: Any) -> None:
    def start() -> None:
        torch = __import__("torch")
        # An error here would fail the app's CUDA start-up.
        try:
            reason = _why_not(torch)
            if reason is None:
                _follow_limit(torch)
                _follow_captures(cuda.CUDAGraph)
                start_thread(_do_chores, (torch,))
        except Exception as error:
            reason = f"{type(error).__name__}: {error}"
        if reason is not None:
            stay_out()
            say_once(f"the guard cannot make PyTorch's allocations wait: {reason}")

    stay_out = probe.for_guard("stay_out", None)
    # By then the app has chosen its allocator, and will not fork any more.
    cuda._lazy_call(start)
