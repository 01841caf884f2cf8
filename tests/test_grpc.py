"""HTTP/2 and gRPC through the proxy, with real clients and a real grpcio server."""

import contextlib
import queue
import signal
import socket
import threading

import grpc
import httpx
import pytest
from support import app_command, eventually, free_port, is_listening, rpc

OOM = "推理: CUDA out of memory. Tried to allocate 2.00 GiB. GPU 0 has a total capacity of 23.99 GiB\n"


@pytest.fixture
def app(rig):
    service = rpc.Service(rig)
    app = rig.gpuspan("proxy", "--upstream", service.port, "--user-header", "x-user")
    app.service, app.channel = service, rpc.connect(rig, app)
    return app


def ending(span):
    return span.outcome, span.attributes.get("rpc.response.status_code"), span.attributes.get("error.type")


def refusal(app, method, message=b""):
    with pytest.raises(grpc.RpcError) as raised:
        app.channel.unary_unary(f"/test.Model/{method}")(message, timeout=20)
    return raised.value


def talk(app):
    """An open call that has had one answer, and the queue that feeds it. `None` ends that."""
    said = queue.Queue()
    call = app.channel.stream_stream("/test.Model/Talk")(iter(said.get, None), timeout=60)
    call.add_callback(lambda: said.put(None))
    said.put(b"one")
    assert next(call) == b"ONE"
    return call, said


def test_a_call_keeps_its_trailers_and_follows_the_conventions(app):
    message = b"hush" * 750_000
    answer, call = app.channel.unary_unary("/test.Model/Echo").with_call(
        message, metadata=[("x-user", "ann")]
    )
    span = app.sink.take("test.Model/Echo", dict(call.initial_metadata())["x-trace-id"])
    assert answer == message
    assert dict(call.trailing_metadata()) == {"seen": f"00-{span.trace}-{span.id}-01", "raw-bin": b"\0\xff"}
    assert ending(span) == ("ok", "OK", None)
    assert span.attributes.items() >= {
        "rpc.system.name": "grpc",
        "rpc.method": "test.Model/Echo",
        "server.address": "127.0.0.1",
        "network.protocol.version": "2",
        "user.id": "ann",
    }.items()  # fmt: skip
    assert "hush" not in "".join(app.sink.bodies)


def test_streams_go_both_ways_at_once_and_share_a_connection(app):
    calls = [talk(app) for _ in range(20)]
    for call, said in calls:
        said.put(b"two")
        assert next(call) == b"TWO"
        said.put(None)
        assert (list(call), call.code()) == ([], grpc.StatusCode.OK)
    assert {ending(app.sink.take("test.Model/Talk")) for _ in calls} == {("ok", "OK", None)}


@pytest.mark.parametrize(
    ("code", "text", "outcome", "error_type"),
    [
        ("INTERNAL", "hush 100%", "error", "INTERNAL"),
        ("INVALID_ARGUMENT", OOM, "rejected", None),
        ("RESOURCE_EXHAUSTED", "too many requests", "rejected", None),
        ("RESOURCE_EXHAUSTED", OOM, "error", "gpu_out_of_memory"),
    ],
)
def test_the_status_decides_the_outcome(app, code, text, outcome, error_type):
    error = refusal(app, "Fail", f"{code} {text}".encode())
    assert (error.code().name, error.details()) == (code, text)
    assert ending(app.sink.take("test.Model/Fail")) == (outcome, code, error_type)
    assert "hush" not in "".join(app.sink.bodies)


def test_a_failure_in_the_trailers_of_a_stream_is_an_incident(app):
    call, said = talk(app)
    said.put(f"INTERNAL {OOM}".encode())
    assert call.code() == grpc.StatusCode.INTERNAL
    span = app.sink.take("test.Model/Talk")
    assert (ending(span), span["gpu.oom.requested_bytes"]) == (
        ("error", "INTERNAL", "gpu_out_of_memory"),
        2 << 30,
    )


def test_an_answer_of_trailers_only_to_a_method_that_nobody_serves(app):
    assert refusal(app, "Absent").code() == grpc.StatusCode.UNIMPLEMENTED
    span = app.sink.take("grpc")
    assert (span["rpc.method"], span["rpc.method_original"]) == ("_OTHER", "test.Model/Absent")
    assert ending(span) == ("error", "UNIMPLEMENTED", "UNIMPLEMENTED")


def test_a_cancel_reaches_the_app(app):
    call, _ = talk(app)
    assert not app.service.was_hung_up_on.is_set()
    call.cancel()
    assert app.service.was_hung_up_on.wait(20)
    assert ending(app.sink.take("test.Model/Talk")) == ("cancelled", None, None)


def outwait(app, timeout):
    """Unlike a gRPC client, this one does not hang up at its deadline."""
    headers = {"content-type": "application/grpc", "te": "trailers", "grpc-timeout": timeout}
    with httpx.Client(http1=False, http2=True) as client:
        answer = client.post(f"{app.url}/test.Model/Wait", headers=headers, content=bytes(5), timeout=20)
    return answer.headers["grpc-status"], ending(app.sink.take())


def test_the_deadline_reaches_the_app(app):
    assert outwait(app, "300m") == ("4", ("error", "DEADLINE_EXCEEDED", "DEADLINE_EXCEEDED"))


def test_a_call_that_is_broken_off_has_failed_only_before_its_deadline(rig):
    listener = rig.enter_context(socket.create_server(("127.0.0.1", 0)))

    def hang_up():
        with contextlib.suppress(OSError):
            while True:
                with listener.accept()[0] as connection:
                    connection.recv(1)

    rig.callback(listener.shutdown, socket.SHUT_RDWR)
    threading.Thread(target=hang_up, daemon=True).start()
    app = rig.gpuspan("proxy", "--upstream", listener.getsockname()[1])
    assert outwait(app, "1H") == ("14", ("error", "UNAVAILABLE", "upstream_reset"))
    assert outwait(app, "1n") == ("4", ("cancelled", None, None))


def test_an_app_that_is_away_is_unavailable_and_is_found_again(rig):
    port = free_port()
    app = rig.gpuspan("proxy", "--upstream", port)
    app.channel = rpc.connect(rig, app)
    for _ in range(2):
        error = refusal(app, "Echo")
        assert (error.code(), "loading its model" in error.details()) == (grpc.StatusCode.UNAVAILABLE, True)
        span = app.sink.take(trace=dict(error.trailing_metadata())["x-trace-id"])
        assert ending(span) == ("error", "UNAVAILABLE", "upstream_unreachable")
        service = rpc.Service(rig, port)
        call, _ = talk(app)
        service.server.stop(None).wait()
        assert call.code() != grpc.StatusCode.OK
        assert app.sink.take("test.Model/Talk").failed


def test_sigterm_waits_for_an_open_stream(app):
    call, said = talk(app)
    app.popen.send_signal(signal.SIGTERM)
    eventually(lambda: not is_listening(httpx.URL(app.url).port))
    said.put(b"two")
    said.put(None)
    assert (list(call), call.code()) == ([b"TWO"], grpc.StatusCode.OK)
    assert app.popen.wait(5) == 0
    assert app.sink.take("test.Model/Talk", seconds=0).outcome == "ok"


def test_other_http2_reaches_the_app_as_http1(rig):
    app = rig.serve(lambda port: app_command("inference_app.py", port), "proxy")
    client = rig.enter_context(httpx.Client(http1=False, http2=True, base_url=app.url, timeout=60))
    cookies = [("cookie", "a=1"), ("cookie", "b=2")]
    for content in (b"x" * 3_000_000, iter([b"x" * 1_000_000] * 3)):
        answer = client.post("/echo?q=1", headers=cookies, content=content)
        seen = answer.json()
        assert (answer.http_version, seen["version"], seen["query"], seen["bytes"]) == (
            "HTTP/2",
            "1.1",
            "q=1",
            3_000_000,
        )
        assert sorted(pair for pair in seen["headers"] if pair[0] in ("cookie", "host")) == [
            ["cookie", "a=1; b=2"],
            ["host", app.url.removeprefix("http://")],
        ]
        span = app.sink.take("POST /echo")
        assert (span.outcome, span["network.protocol.version"], span["server.address"]) == (
            "ok",
            "2",
            "127.0.0.1",
        )
    assert client.get("/echo").json()["bytes"] == 0
    assert client.post("/v1/chat/completions", json={"model": "m"}).text.endswith("[DONE]\n\n")
    assert app.sink.take("POST /v1/chat/completions")["gen_ai.usage.output_tokens"] == 8
