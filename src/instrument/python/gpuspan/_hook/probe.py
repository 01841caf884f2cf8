"""Calls into the probe library, which is loaded at the first need. If it cannot be, they do nothing."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import json
import os
import time
from collections.abc import Callable
from typing import Any

from .patching import warn_once

_USES_EVENTS = bool(os.environ.get("_GPUSPAN_CUDA"))
HAS_GUARD = bool(os.environ.get("_GPUSPAN_GUARD"))
_to_json = json.JSONEncoder(ensure_ascii=False, default=str).encode


@functools.lru_cache(maxsize=None)
def _load() -> tuple[ctypes.PyDLL, ctypes.CDLL] | None:
    """Two views of the library. Calls through the first keep the GIL, since getting it back can take
    milliseconds; calls through the second release it. Of the first, only `bind` can wait, while
    CUPTI starts again, and the GIL then keeps other threads away from CUDA too."""
    try:
        path = os.environ["_GPUSPAN_LIBRARY"]
        quick, slow = ctypes.PyDLL(path), ctypes.CDLL(path)
    except (KeyError, OSError) as error:
        warn_once("jobs without its probe library", error)
        return None
    quick.gpuspan_bind.argtypes = [ctypes.c_uint64]
    quick.gpuspan_send.argtypes = [ctypes.c_char_p, ctypes.c_uint64]
    quick.gpuspan_mark_weights.argtypes = [ctypes.c_uint64]
    quick.gpuspan_out_of_memory.argtypes = [ctypes.c_uint32, *[ctypes.c_uint64] * 3]
    slow.gpuspan_timer_start.restype = ctypes.c_void_p
    slow.gpuspan_timer_stop.argtypes = [ctypes.c_void_p, ctypes.c_uint64]
    return quick, slow


def bind(tag: int) -> None:
    if library := _load():
        library[0].gpuspan_bind(tag)


def has_launched() -> bool:
    """Whether this thread is known to have launched a kernel since it was last bound."""
    library = _load()
    return bool(library and library[0].gpuspan_has_launched())


def send(kind: str, /, **fields: Any) -> None:
    if library := _load():
        text = _to_json({"at": time.monotonic_ns(), kind: fields})
        library[0].gpuspan_send(text.encode(errors="replace"), fields["tag"] if kind == "ended" else 0)


def start_timer() -> int | None:
    library = _load() if _USES_EVENTS else None
    timer: int | None = library[1].gpuspan_timer_start() if library else None
    return timer


def stop_timer(timer: int | None, tag: int) -> None:
    if timer and (library := _load()):
        library[1].gpuspan_timer_stop(timer, tag)


def step_aside(aside: bool) -> None:
    if library := _load():
        library[1].gpuspan_step_aside(int(aside))


def stand_before_torch() -> None:
    """Libraries loaded from now on find the probe's functions before PyTorch's of the same name."""
    if _load():
        ctypes.CDLL(os.environ["_GPUSPAN_LIBRARY"], os.RTLD_GLOBAL)


def follow_torch() -> None:
    if library := _load():
        library[1].gpuspan_follow_torch()


def out_of_memory(device: int, requested: int, allowed: int, free: int, *_: object) -> None:
    if library := _load():
        library[0].gpuspan_out_of_memory(device, requested, allowed, free)


def mark_weights(address: int) -> None:
    if library := _load():
        library[0].gpuspan_mark_weights(address)


def note_event_loop() -> None:
    """This thread serves other jobs too, so the guard must not make it wait for them."""
    if HAS_GUARD and (library := _load()):
        library[0].gpuspan_guard_event_loop()


def for_guard(name: str, result: Any, *arguments: Any) -> Callable[..., Any]:
    """One of the guard's functions, with these types. It releases the GIL, since some of them wait."""
    library = _load()
    if library is None:
        raise OSError("the probe library is not loaded")
    function: Callable[..., Any] = ctypes.CFUNCTYPE(result, *arguments)((f"gpuspan_guard_{name}", library[1]))
    return function


def finish() -> None:
    """Does nothing unless the probe is in this process already."""
    with contextlib.suppress(KeyError, OSError):
        ctypes.CDLL(os.environ["_GPUSPAN_LIBRARY"], os.RTLD_NOLOAD).gpuspan_finish()
