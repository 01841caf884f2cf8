"""Keeps each thread's tag in the probe equal to the work that the thread is doing."""

from __future__ import annotations

import functools
import threading
from collections.abc import Awaitable, Callable, Coroutine, Generator
from typing import Any

from . import probe, work


class _Thread(threading.local):
    tag = 0


_thread = _Thread()


def switch(tag: int) -> int:
    """Gives this thread the tag, and returns the one it had."""
    previous = _thread.tag
    if tag != previous:
        _thread.tag = tag
        probe.bind(tag)
    return previous


def _current_tag() -> int:
    doing = work.current.get()
    return doing.tag if doing else 0


def call(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Calls the function with the tag of the current context."""
    previous = switch(_current_tag())
    try:
        return function(*args, **kwargs)
    finally:
        switch(previous)


class Bound(Coroutine[Any, Any, Any]):
    """A coroutine that is tagged at each resume, because all coroutines share one thread."""

    def __init__(self, inner: Awaitable[Any]) -> None:
        self._inner: Any = inner

    def send(self, value: Any) -> Any:
        return call(self._inner.send, value)

    def throw(self, *error: Any) -> Any:
        return call(self._inner.throw, *error)

    def close(self) -> None:
        call(self._inner.close)

    def __next__(self) -> Any:
        return self.send(None)

    def __await__(self) -> Generator[Any, Any, Any]:
        return self

    def __getattr__(self, name: str) -> Any:
        # asyncio and AnyIO look at a task's frame, name and state.
        return getattr(self._inner, name)


def patch_anyio(to_thread: Any) -> None:
    """Gradio and Starlette run sync code this way, and the context goes along to the worker."""
    original = to_thread.run_sync

    @functools.wraps(original)
    async def run_sync(func: Callable[..., Any], *args: Any, **options: Any) -> Any:
        if work.current.get() is not None:
            func = functools.partial(call, func)
        return await original(func, *args, **options)

    to_thread.run_sync = run_sync
