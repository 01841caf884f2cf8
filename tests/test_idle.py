"""How much an idle sidecar asks of the driver. `benches/idle.py` measures what that costs."""

import socket
import time
from collections import Counter

import httpx
from support import eventually
from support.doubles import IDLE, Nvml
from support.facts import events


def test_costly_calls_are_rare_when_idle_even_with_a_quiet_websocket(rig, doubles):
    log, record = rig.folder / "calls", rig.folder / "record"
    environment = doubles.environment(Nvml(rig.folder, {**IDLE, "energy": 70_000}))
    app = rig.serve_http(options=["--record", record], DOUBLE_NVML_CALLS=log, **environment)
    app.wait_for("GPU 0")

    def calls():
        return Counter(log.read_text().split())

    def rates_over(samples):
        began, before = time.monotonic(), calls()
        eventually(lambda: (calls() - before)["energy"] >= samples)
        made, seconds = calls() - before, time.monotonic() - began
        # One of each may fall just inside both ends.
        return {call: (count - 1) / seconds for call, count in made.items()}

    with socket.create_connection(("127.0.0.1", httpx.URL(app.url).port)) as quiet:
        quiet.sendall(b"GET /socket HTTP/1.1\r\nHost: a\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n")
        assert quiet.recv(12) == b"HTTP/1.1 101"
        app.sink.take(trace=httpx.get(f"{app.url}/work?sleep=1.5").headers["x-trace-id"])
        assert calls()["shares"] > 0
        rates_over(2)
        rates = rates_over(3)
    most = {"energy": 0.5, "utilization": 6.25, "processes": 1, "events": 1}
    assert {call: rate for call, rate in rates.items() if rate > most.get(call, -1)} == {}

    # A request does not wait for the next of those slow polls.
    for _ in range(12):
        app.sink.take(trace=httpx.get(app.url).headers["x-trace-id"])
        polls = calls()["utilization"]
        eventually(lambda polls=polls: calls()["utilization"] > polls + 2)
    app.stop()
    told = list(events(record))
    woken = []
    for place, (_, kind, _) in enumerate(told):
        if kind == "opened":
            tick = next(at for at, kind, _ in told[place:] if kind == "tick")
            woken.append(next(at for at, kind, _ in told[place:] if kind == "read" and at > tick) - tick)
    assert sorted(woken)[len(woken) // 2] < 0.03
