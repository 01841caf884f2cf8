"""Follows Gradio 3.50 to 6. It looks at what each object has, not at version numbers."""

from __future__ import annotations

import contextlib
import functools
import inspect
import time
from collections.abc import Callable
from typing import Any

from . import inputs, probe
from .binding import Bound
from .jobs import CarryOut, begin, phase
from .patching import warn_once
from .work import Work, live_scope
from .wrapping import Function, around

MAX_TEXT_CHARS = 1024


def _safely(describe: Callable[[], Any]) -> Any:
    """A Gradio that has changed inside must still serve."""
    try:
        return describe()
    except Exception as error:
        warn_once("this Gradio", error)
        return None


def _name(blocks: Any, function: Any) -> str:
    """`function` is an index in version 3, and an object from version 4."""
    block_fn = blocks.fns[function] if isinstance(function, int) else function
    name = block_fn.api_name if hasattr(block_fn, "api_name") else blocks.dependencies[function]["api_name"]
    if isinstance(name, str) and name != "false":
        return name
    return str(getattr(block_fn.fn, "__name__", "unnamed"))


def _clipped(sent: object) -> str | None:
    """What a client has sent may be of any length, and the probe's queue counts only messages."""
    return None if sent is None else str(sent)[:MAX_TEXT_CHARS]


def _member(request: Any, caller: Any) -> dict[str, Any]:
    headers = getattr(request, "headers", None)
    traceparent = None if headers is None else headers.get("traceparent")
    return {
        "traceparent": _clipped(traceparent),
        "session": _clipped(getattr(caller, "session_hash", None)),
        "user": _clipped(getattr(caller, "username", None)),
        "queued_at": getattr(caller, "_gpuspan_queued_at", None),
    }


def _event_member(event: Any) -> dict[str, Any]:
    member = _member(event.websocket if hasattr(event, "websocket") else event.request, event)
    # In version 3, all functions share their slots.
    return {**member, "slot": str(getattr(event, "concurrency_id", ""))}


def _event_name(queue: Any, event: Any) -> str:
    return (
        _name(None, event.fn)
        if hasattr(event, "fn")
        else _name(queue.server_app.get_blocks(), event.fn_index)
    )


def _report_queued(queue: Any, event: Any, refused: bool) -> None:
    probe.send(
        "queued",
        member=_event_member(event),
        name=_event_name(queue, event),
        event=_clipped(event._id),
        refused=refused,
    )


def patch_queueing(queueing: Any) -> None:
    init, push, process = queueing.Event.__init__, queueing.Queue.push, queueing.Queue.process_events
    is_version_3 = not inspect.iscoroutinefunction(push)
    push_signature = inspect.signature(push)

    @functools.wraps(init)
    def event_init(self: Any, *args: Any, **kwargs: Any) -> None:
        init(self, *args, **kwargs)
        self._gpuspan_queued_at = time.monotonic_ns()
        if not is_version_3:
            _safely(lambda: _report_queued(None, self, refused=False))

    @functools.wraps(push)
    def push_event(self: Any, event: Any) -> Any:
        rank = push(self, event)
        _safely(lambda: _report_queued(self, event, refused=rank is None))
        return rank

    @functools.wraps(push)
    async def push_body(self: Any, *args: Any, **kwargs: Any) -> Any:
        # A validator runs first, and may be all that runs: the job's name must be known by then.
        with contextlib.suppress(Exception):
            given = push_signature.bind(self, *args, **kwargs).arguments
            name = _name(self.blocks, given["body"].fn_index)
            probe.send("queued", member=_member(given["request"], None), name=name, refused=False)
        return await push(self, *args, **kwargs)

    @functools.wraps(process)
    async def process_events(self: Any, events: list[Any], *args: Any, **kwargs: Any) -> Any:
        alive = [event for event in events if getattr(event, "alive", True)]
        work = alive and _safely(
            lambda: begin(_event_name(self, alive[0]), "queued", list(map(_event_member, alive)))
        )
        if not work:
            return await process(self, events, *args, **kwargs)
        with CarryOut(work):
            return await Bound(process(self, events, *args, **kwargs))

    queueing.Event.__init__ = event_init
    queueing.Queue.process_events = process_events
    queueing.Queue.push = push_event if is_version_3 else push_body


def _direct_work(arguments: dict[str, Any]) -> Work:
    request = arguments.get("request")
    request = request[0] if isinstance(request, list) else request
    function = arguments["block_fn"] if "block_fn" in arguments else arguments["fn_index"]
    member = _member(request, request)
    member["session"] = _clipped(arguments.get("session_hash")) or member["session"]
    return begin(_name(arguments["self"], function), "direct", [member])


def patch_blocks(blocks: Any) -> None:
    original = blocks.Blocks.process_api
    signature = inspect.signature(original)

    @functools.wraps(original)
    async def process_api(*args: Any, **kwargs: Any) -> Any:
        scope = live_scope()
        if scope is not None and scope.work.kind != "http":
            try:
                return await original(*args, **kwargs)
            except BaseException as error:
                # The queue swallows it further up.
                scope.work.failed(error)
                raise
        work = _safely(lambda: _direct_work(signature.bind(*args, **kwargs).arguments))
        if work is None:
            return await original(*args, **kwargs)
        with CarryOut(work):
            return await Bound(original(*args, **kwargs))

    blocks.Blocks.process_api = process_api
    blocks.Blocks.preprocess_data = _as_phase("preprocess", _with_sizes(blocks.Blocks.preprocess_data))
    blocks.Blocks.postprocess_data = _as_phase("postprocess", blocks.Blocks.postprocess_data)


def _with_sizes(preprocess: Function) -> Function:
    """Version 3's is not a coroutine function."""

    def report(blocks: Any, args: tuple[Any, ...], values: Any) -> Any:
        with contextlib.suppress(Exception):
            function = blocks.fns[args[0]] if isinstance(args[0], int) else args[0]
            if (scope := live_scope()) and (sizes := inputs.describe(function.inputs, values)):
                probe.send("input", tag=scope.work.tag, size=sizes)
        return values

    def plain(self: Any, *args: Any, **kwargs: Any) -> Any:
        return report(self, args, preprocess(self, *args, **kwargs))

    async def coroutine(self: Any, *args: Any, **kwargs: Any) -> Any:
        return report(self, args, await preprocess(self, *args, **kwargs))

    return functools.wraps(preprocess)(coroutine if inspect.iscoroutinefunction(preprocess) else plain)


def patch_utils(utils: Any) -> None:
    original = utils.get_function_with_locals

    @functools.wraps(original)
    def get_function_with_locals(*args: Any, **kwargs: Any) -> Function:
        return _as_phase("run", original(*args, **kwargs))

    utils.get_function_with_locals = get_function_with_locals


def _as_phase(name: str, function: Function) -> Function:
    return around(lambda: phase(name), function, is_the_job=True)
