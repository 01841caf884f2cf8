"""Carries a job's tag to the processes that work for it. Each has a probe of its own."""

from __future__ import annotations

import ctypes
import functools
import itertools
import os
from collections.abc import Callable
from typing import Any

from . import probe
from .threads import as_helper, follow_pool
from .work import Scope, live_scope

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


def patch_pool(module: Any) -> None:
    def carrier(pool: Any, scope: Scope) -> Callable[..., Any]:
        if isinstance(pool, module.ThreadPool):
            return functools.partial(as_helper, scope)
        return functools.partial(_tagged, scope.tag)

    for method in ("apply_async", "_map_async", "imap", "imap_unordered"):
        follow_pool(module.Pool, method, carrier)


def patch_executor(module: Any) -> None:
    follow_pool(module.ProcessPoolExecutor, "submit", lambda _, scope: functools.partial(_tagged, scope.tag))
