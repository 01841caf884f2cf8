"""Carries a job's tag to the processes that work for it. Each has a probe of its own."""

from __future__ import annotations

import ctypes
import functools
import itertools
import os
from collections.abc import Callable
from typing import Any

from . import probe, threads
from .binding import call_in
from .work import live_scope

_TAG_VARIABLE = "_GPUSPAN_TAG"
_ARGUMENTS_BEFORE_ENV = 10


def _inherited_environment() -> dict[str, str]:
    """What a child gets by default. `os.environ` misses what C code has set."""
    entries, found = ctypes.POINTER(ctypes.c_char_p).in_dll(ctypes.CDLL(None), "environ"), {}
    for entry in itertools.takewhile(bool, map(entries.__getitem__, itertools.count())):
        name, _, value = os.fsdecode(entry).partition("=")
        found[name] = value
    found.pop("", None)
    return found


def patch_subprocess(subprocess: Any) -> None:
    original = subprocess.Popen.__init__

    @functools.wraps(original)
    def init(self: Any, /, *args: Any, **kwargs: Any) -> None:
        if (scope := live_scope()) and len(args) <= _ARGUMENTS_BEFORE_ENV:
            environment = _inherited_environment() if kwargs.get("env") is None else dict(kwargs["env"])
            if "_GPUSPAN_SOCKET" in environment:
                kwargs["env"] = {**environment, _TAG_VARIABLE: str(scope.tag)}
        original(self, *args, **kwargs)

    subprocess.Popen.__init__ = init


def _tagged(tag: int, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Runs in the child."""
    probe.bind(tag)
    try:
        return function(*args, **kwargs)
    finally:
        probe.bind(0)


def _run(process: Any) -> None:
    type(process).run(process)


def patch_process(module: Any) -> None:
    original = module.BaseProcess.start

    @functools.wraps(original)
    def start(self: Any) -> None:
        scope = live_scope()
        if scope is None or "run" in vars(self):
            return original(self)  # type: ignore[no-any-return]
        # The process object is pickled or forked with this in place.
        self.run = functools.partial(_tagged, scope.tag, _run, self)
        try:
            original(self)
        finally:
            del self.run

    module.BaseProcess.start = start


def _follow(pool_class: Any, method: str, is_threaded: Callable[[Any], bool]) -> None:
    original = getattr(pool_class, method)

    @functools.wraps(original)
    def submit(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        scope = live_scope()
        if scope is None:
            return original(self, *args, **kwargs)
        carrier: Any = (threads.as_helper, scope) if is_threaded(self) else (_tagged, scope.tag)
        if args:
            args = (functools.partial(*carrier, args[0]), *args[1:])
        elif "func" in kwargs:
            kwargs["func"] = functools.partial(*carrier, kwargs["func"])
        # Outside the scope, or a worker that the pool starts now would inherit it.
        return call_in(None, original, self, *args, **kwargs)

    setattr(pool_class, method, submit)


def patch_pool(module: Any) -> None:
    for method in ("apply_async", "_map_async", "imap", "imap_unordered"):
        _follow(module.Pool, method, lambda pool: isinstance(pool, module.ThreadPool))


def patch_executor(module: Any) -> None:
    _follow(module.ProcessPoolExecutor, "submit", lambda _: False)
