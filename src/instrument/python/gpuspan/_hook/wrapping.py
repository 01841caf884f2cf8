"""Wraps a function of any kind in one of the same kind: frameworks tell kinds by inspection."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import AsyncGenerator, Callable, Generator
from contextlib import AbstractContextManager
from typing import Any

from .binding import call, enter
from .work import Scope, current, live_scope

Function = Callable[..., Any]
Guard = Callable[[], AbstractContextManager[Any]]


class _Step:
    """Each step of a generator may run on another thread, in a fresh context. A stage that is
    open at a `yield` must be open again at the next step, and only there."""

    def __init__(self, is_the_job: bool) -> None:
        self._is_the_job = is_the_job
        self._open_stage: Scope | None = None

    def __enter__(self) -> None:
        self._outer = current.get()
        if self._open_stage is not None:
            enter(self._open_stage)
        self._mark(midway=True)

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        # A cancel leaves it midway; its last value or a failure does not.
        if kind is not None and issubclass(kind, Exception):
            self._mark(midway=False)
        inner = current.get()
        self._open_stage = None if inner is self._outer else inner
        if inner is not self._outer:
            enter(self._outer)

    def _mark(self, midway: bool) -> None:
        if self._is_the_job and (scope := live_scope()):
            scope.work.is_midway = midway


def _first_step(generator: AsyncGenerator[Any, Any]) -> Any:
    """Hides it from the event loop, which at shutdown would close it and its wrapper at once."""
    hooks = sys.get_asyncgen_hooks()
    sys.set_asyncgen_hooks(None, lambda _: None)
    try:
        return generator.asend(None)
    finally:
        sys.set_asyncgen_hooks(*hooks)


def around(guard: Guard, function: Function, is_the_job: bool = False) -> Function:
    """Each call, or each step of a generator, runs inside a fresh `guard()`."""

    def plain(*args: Any, **kwargs: Any) -> Any:
        with guard():
            return call(function, *args, **kwargs)

    async def coroutine(*args: Any, **kwargs: Any) -> Any:
        with guard():
            return await function(*args, **kwargs)

    # Values go through a list, so that no local keeps one alive while the generator is paused.
    def generator(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
        inner, step = function(*args, **kwargs), _Step(is_the_job)
        del args, kwargs
        resume = inner.send
        values: list[Any] = [None]
        while True:
            try:
                with guard(), step:
                    values.append(call(resume, values.pop()))
            except StopIteration as stop:
                return stop.value
            try:
                resume, values = inner.send, [(yield values.pop())]
            except GeneratorExit:
                with step:
                    inner.close()
                raise
            except BaseException as error:
                resume, values = inner.throw, [error]

    async def async_generator(*args: Any, **kwargs: Any) -> AsyncGenerator[Any, Any]:
        inner, step = function(*args, **kwargs), _Step(is_the_job)
        del args, kwargs
        resume: Function = _first_step
        values: list[Any] = [inner]
        while True:
            try:
                with guard(), step:
                    values.append(await resume(values.pop()))
            except StopAsyncIteration:
                return
            try:
                resume, values = inner.asend, [(yield values.pop())]
            except GeneratorExit:
                with step:
                    await inner.aclose()
                raise
            except BaseException as error:
                resume, values = inner.athrow, [error]

    wrapper: Function = plain
    if inspect.isasyncgenfunction(function):
        wrapper = async_generator
    elif inspect.iscoroutinefunction(function):
        wrapper = coroutine
    elif inspect.isgeneratorfunction(function):
        wrapper = generator
    return functools.wraps(function)(wrapper)
