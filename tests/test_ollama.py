"""A real Ollama, whose own counts the spans must match."""

import json

import httpx
import pytest
from support import CACHE, free_port, is_listening, llama
from support.processes import Rig

OLLAMA = CACHE / "ollama/bin/ollama"


@pytest.fixture(scope="module")
def proxy():
    with Rig() as rig:
        port = free_port()
        settings = {"OLLAMA_HOST": f"127.0.0.1:{port}", "OLLAMA_NO_CLOUD": 1, "HOME": rig.folder}
        (rig.folder / "Modelfile").write_text(f"FROM {llama.model_file()}\n")
        server = rig.start([OLLAMA, "serve"], **settings, OLLAMA_MODELS=rig.folder / "models")
        server.wait_until(lambda: is_listening(port))
        creation = rig.start([OLLAMA, "create", "smol"], **settings)
        assert creation.popen.wait(120) == 0, creation.output
        yield rig.gpuspan("proxy", "--upstream", port)


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize(
    ("path", "question"),
    [("/api/chat", {"messages": [{"role": "user", "content": "Hi"}]}), ("/api/generate", {"prompt": "One"})],
)
def test_its_counts_are_the_spans(proxy, path, question, stream):
    body = {"model": "smol", "stream": stream, "options": {"num_predict": 8, "temperature": 0}, **question}
    answer = httpx.post(proxy.url + path, json=body, timeout=120)
    last = json.loads(answer.text.splitlines()[-1])
    span = proxy.sink.take(trace=answer.headers["x-trace-id"])
    assert (span.name, span.outcome, span["gen_ai.provider.name"]) == (f"POST {path}", "ok", "ollama")
    assert span["gen_ai.usage.input_tokens"] == last["prompt_eval_count"]
    assert span["gen_ai.usage.output_tokens"] == last["eval_count"]
    assert span["gen_ai.response.finish_reasons"] == [last["done_reason"]]
    assert ("gen_ai.response.time_to_first_chunk" in span) == stream
