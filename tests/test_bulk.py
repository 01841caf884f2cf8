"""Bodies past every inspection limit, and jobs that pile up or never end."""

import hashlib
import itertools
import json

import pytest
from support import eventually
from support.ends import CLOSE, JSON, Ends, passed
from support.raw_http import CHUNKED, MIB, digest, noise
from support.usage import peak_mib, resident_mib

JOIN = "/gradio_api/queue/join"
DEEP = b'[{"a":' * 200_000 + b"1" + b"}]" * 200_000


@pytest.fixture
def ends(rig):
    return Ends(rig)


def join(ends, session, data=b"[]"):
    """Its event has the name of its session. Returns the trace id."""
    asked = b'{"data":%b,"fn_index":0,"session_hash":"%b"}' % (data, session.encode())
    return ends.exchange("POST", JOIN, asked, json.dumps({"event_id": session}).encode())


def join_with_names(ends, session, data=b"[]"):
    """The first join makes the proxy ask for the functions' names."""
    trace = join(ends, session, data)
    config = {"components": [], "dependencies": [{"id": 0, "api_name": "draw"}]}
    ends.accept().respond(200, [CLOSE, JSON], json.dumps(config).encode())
    return trace


def completed(event, output):
    """The pieces of a message whose verdict and id come after its output."""
    yield b'data: {"msg":"process_completed","output":{"data":'
    yield from output
    yield b'},"success":true,"event_id":"%b"}\n\n' % event.encode()


def assert_passes(pieces, sender, received):
    sent = hashlib.sha256()

    def send(pieces):
        for piece in pieces:
            sent.update(piece)
            sender.send_chunk(piece)
        sender.send_chunk(b"")

    assert passed(send, pieces, lambda: digest(received)) == sent.hexdigest()


def long_text(mib):
    return [b'"', *[b"QUJD" * (MIB // 4)] * mib, b'"']


def test_a_gibibyte_upload_arrives_whole_and_the_field_after_it_is_read(ends):
    before, field = resident_mib(ends.proxy), b"--b\r\nContent-Disposition: form-data; name=%b\r\n\r\n"
    block = noise(MIB).replace(b"\r\n--b", b"     ")
    file = (b"%08d" % number + block[8:] for number in range(1024))
    form = itertools.chain([field % b"file"], file, [b"\r\n" + field % b"model" + b"tiny\r\n--b--\r\n"])
    kind = ("Content-Type", "multipart/form-data; boundary=b")
    client, app = ends.ask("POST", "/v1/audio/transcriptions", [kind, CHUNKED])
    assert_passes(form, client, app.iter_body(app.request))
    app.respond(200, [CLOSE, JSON], b"{}")
    assert client.read_response().status == 200
    span = ends.sink.take(trace=client.trace)
    assert (span["gen_ai.request.model"], span["http.request.body.size"] >> 20) == ("tiny", 1024)
    assert peak_mib(ends.proxy) - before < 10


def test_a_line_of_100_mb_is_forwarded_whole_and_gradios_later_events_are_read(ends):
    before, first = resident_mib(ends.proxy), join_with_names(ends, "s")
    second = ends.exchange("POST", JOIN, b'{"fn_index":0,"session_hash":"s"}', b'{"event_id":"next"}')
    client, app = ends.stream("/gradio_api/queue/data?session_hash=s")
    failed = b'data: {"msg":"process_completed","event_id":"next","success":false}\n\n'
    assert_passes([*completed("s", long_text(100)), failed], app, client.pieces)
    assert [ends.sink.take("gradio draw", trace).outcome for trace in (first, second)] == ["ok", "error"]
    assert peak_mib(ends.proxy) - before < 10


@pytest.mark.parametrize("field", [b"data: ", b": ", b"event: ", b""])
def test_a_line_of_100_mb_in_any_field_hides_no_later_count_of_tokens(ends, field):
    before = resident_mib(ends.proxy)
    client, app = ends.stream("/v1/chat/completions", "POST")
    rest = b'\n\ndata: {"usage":{"completion_tokens":7}}\n\ndata: [DONE]\n\n'
    assert_passes([b"\n" + field, *long_text(100), rest], app, client.pieces)
    span = ends.sink.take(trace=client.trace)
    assert (span.outcome, span["gen_ai.usage.output_tokens"]) == ("ok", 7)
    assert peak_mib(ends.proxy) - before < 10


def test_deeply_nested_json_is_forwarded_and_what_follows_it_is_read(ends):
    before, trace = resident_mib(ends.proxy), join_with_names(ends, "s", DEEP)
    client, app = ends.stream("/gradio_api/queue/data?session_hash=s")
    assert_passes(completed("s", [DEEP]), app, client.pieces)
    assert ends.sink.take("gradio draw", trace).outcome == "ok"

    asked, answered = b'{"a":%b,"model":"m"}' % DEEP, b'{"a":%b,"usage":{"prompt_tokens":3}}' % DEEP
    span = ends.sink.take(trace=ends.exchange("POST", "/v1/completions", asked, answered))
    assert (span["gen_ai.request.model"], span["gen_ai.usage.input_tokens"]) == ("m", 3)
    never_closed = b"[" * (4 * MIB)
    assert ends.sink.take(trace=ends.exchange("POST", "/v1/completions", never_closed, never_closed))
    assert peak_mib(ends.proxy) - before < 10


# Thousands of spans must get out within the few seconds that an exit may take.
@pytest.mark.alone
def test_joins_that_nobody_listens_for_hold_up_no_job_and_come_out_at_the_exit(ends):
    count, before = 2000, resident_mib(ends.proxy)
    unheard = {join_with_names(ends, "first"), *(join(ends, f"s{number}") for number in range(count))}
    heard = join(ends, "heard")
    client, app = ends.stream("/gradio_api/queue/data?session_hash=heard")
    assert_passes(completed("heard", [b"1"]), app, client.pieces)
    assert ends.sink.take("gradio draw", heard).outcome == "ok"
    assert (ends.sink.untaken(), ends.figure("gpuspan_losses_total")) == ([], 0)
    each_kib = (peak_mib(ends.proxy) - before) * 1024 / count
    print(f"{each_kib:.1f} KiB a join")
    assert each_kib < 8
    assert ends.proxy.stop() == 0
    assert {(span.trace, span.outcome, span["gpuspan.incomplete"]) for span in ends.sink.untaken()} == {
        (trace, "abandoned", True) for trace in unheard
    }


def test_an_app_that_dies_before_it_answers_the_stream_has_crashed_its_job(ends):
    trace = join_with_names(ends, "s")
    client, app = ends.ask("GET", "/gradio_api/queue/data?session_hash=s")
    app.close()
    assert client.read_response().status == 502
    assert ends.sink.take(trace=trace, seconds=5).outcome == "crashed"


def test_a_stream_that_never_ends_holds_up_no_job_and_does_not_grow(ends):
    client, app = ends.stream("/v1/chat/completions", "POST")

    def go_on(first):
        """With ever new values for whatever is collected."""
        event = b'data: {"model":"m%d","choices":[{"index":%d,"finish_reason":"stop"}]}\n\n'
        chunk = b"".join(event % (number, number) for number in range(first, first + 50_000))
        sizes = itertools.accumulate(map(len, client.pieces))
        passed(app.send_chunk, chunk, lambda: next(size for size in sizes if size == len(chunk)))
        ends.assert_serves()
        return resident_mib(ends.proxy)

    sizes = [go_on(first) for first in range(0, 400_000, 50_000)]
    assert sizes[-1] - sizes[1] < 3
    eventually(lambda: ends.figure("http_server_active_requests") == 1)
