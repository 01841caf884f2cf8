"""Sends many requests, no two alike, and notes the memory and CPU time of the sidecar or the app.

The clients and the app of the sidecar's soak are bare protocols on one event loop, since an HTTP
library would be slower than the sidecar.
"""

import asyncio
import itertools
from dataclasses import dataclass

from . import app_command, free_port, is_listening
from .load import CountedSidecar
from .usage import cpu_seconds, private_mib, resident_mib

CONNECTIONS = 16
REQUESTS_A_CONNECTION = 200
END_OF_HEAD = b"\r\n\r\n"
FIELDS = "Host: soak\r\nUser-Agent: soak/{0}\r\nX-User: user{1}\r\ntraceparent: 00-{0:032x}-{0:016x}-01"
CHAT = b'{"model": "m", "choices": [{"finish_reason": "stop"}], "usage": {"completion_tokens": 7}}'
ANSWERS = {b"GET /items/": (200, b"ok"), b"GET /absent": (404, b"no"), b"GET /broken": (500, b"oops")}


def _request(number):
    """Returns it with the status that it must get. Every body is a JSON object without a blank line."""
    fields = FIELDS.format(number, number % 1000)
    if number % 10 == 0:
        body = f'{{"model": "model{number}", "messages": []}}'
        fields += f"\r\nContent-Type: application/json\r\nContent-Length: {len(body)}"
        return f"POST /v1/chat/completions HTTP/1.1\r\n{fields}\r\n\r\n{body}".encode(), b"200"
    folder, status = {1: ("absent", b"404"), 2: ("broken", b"500")}.get(number % 100, ("items", b"200"))
    return f"GET /{folder}/{number}?key{number}=1 HTTP/1.1\r\n{fields}\r\n\r\n".encode(), status


class _App(asyncio.Protocol):
    def connection_made(self, transport):
        self._transport, self._heard = transport, b""

    def data_received(self, data):
        self._heard += data
        if self._heard.endswith(b"]}" if self._heard.startswith(b"POST") else END_OF_HEAD):
            status, body = ANSWERS.get(self._heard[:11], (200, CHAT))
            head = b"HTTP/1.1 %d -\r\nContent-Type: application/json\r\nContent-Length: %d\r\n\r\n"
            self._transport.write(head % (status, len(body)) + body)
            self._heard = b""


class _Client(asyncio.Protocol):
    def __init__(self, numbers):
        self._numbers, self.done = iter(numbers), asyncio.get_running_loop().create_future()

    def connection_made(self, transport):
        self._transport = transport
        self._ask()

    def _ask(self):
        self._heard = b""
        if (number := next(self._numbers, None)) is None:
            self.done.set_result(None)
            self._transport.close()
        else:
            request, self._status = _request(number)
            self._transport.write(request)

    def data_received(self, data):
        self._heard += data
        if len(self._heard) >= 12 and self._heard[9:12] != self._status:
            self._transport.close()
        elif self._heard.partition(END_OF_HEAD)[2] in (b"ok", b"no", b"oops", CHAT):
            self._ask()

    def connection_lost(self, _):
        if not self.done.done():
            self.done.set_exception(AssertionError(f"wanted {self._status}, and got {self._heard}"))


async def _send(port, numbers):
    async def connect_again_and_again():
        while share := list(itertools.islice(numbers, REQUESTS_A_CONNECTION)):
            client = _Client(share)
            await asyncio.get_running_loop().create_connection(lambda made=client: made, "127.0.0.1", port)
            await client.done

    await asyncio.gather(*(connect_again_and_again() for _ in range(CONNECTIONS)))


@dataclass
class Tenth:
    """All from the start, and taken once the last span and row have arrived."""

    requests: int
    cpu_seconds: float
    resident_mib: float
    private_mib: float


async def _soak(sidecar, watched_pid, requests, report):
    port, step = int(sidecar.url.rpartition(":")[2]), requests // 10
    at_start, tenths = cpu_seconds(watched_pid), []
    for sent in range(step, 10 * step + 1, step):
        await _send(port, iter(range(sent - step + 1, sent + 1)))
        assert sidecar.settle(sent, 60), f"{sidecar.sink.spans} spans and {sidecar.rows()} rows of {sent}"
        memory = resident_mib(watched_pid), private_mib(watched_pid)
        tenths.append(Tenth(sent, cpu_seconds(watched_pid) - at_start, *memory))
        report(tenths[-1])
    assert sidecar.count_rows() == sent
    assert "lost so far" not in sidecar.process.output
    return tenths


def soak_sidecar(rig, requests, report=print):
    """Fails unless each request is answered, exported and stored."""

    async def serve_and_soak():
        async with await asyncio.get_running_loop().create_server(_App, "127.0.0.1", 0) as app:
            sidecar = CountedSidecar(rig, app.sockets[0].getsockname()[1], ["--user-header", "X-User"])
            tenths = await _soak(sidecar, sidecar.pid, requests, report)
        assert sidecar.sink.spans == tenths[-1].requests
        return tenths

    return asyncio.run(serve_and_soak())


def soak_app(rig, requests, **environment):
    """The same for `soak_app.py` under `run`, and the figures are the app's."""
    port = free_port()
    command = ["--", *app_command("soak_app.py", port, CHAT.decode())]
    sidecar = CountedSidecar(rig, port, command, mode="run", **environment)
    pid = int(sidecar.process.wait_for(r"the app is process (\d+)")[1])
    sidecar.process.wait_until(lambda: is_listening(port))
    return asyncio.run(_soak(sidecar, pid, requests, print))


def growth_mib(tenths):
    """From the second to the fourth tenth, to the last three. The least of each: queues ebb and flow."""
    early, late = (min(tenth.private_mib for tenth in some) for some in (tenths[1:4], tenths[-3:]))
    return late - early


def cpu_ratio(tenths):
    """How many times the CPU time of the first tenth all ten took."""
    return tenths[-1].cpu_seconds / tenths[0].cpu_seconds
