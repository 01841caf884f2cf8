"""Speaks the inference APIs that no small real server does, and fails as the model's name says.

Usage: inference_app.py PORT [PEM file with a key and its certificate, for TLS]
"""

import asyncio
import json
import sys

import uvicorn
from fastapi import FastAPI, Request
from fastapi.responses import Response, StreamingResponse

OOM = "CUDA out of memory. Tried to allocate 2.00 GiB. GPU 0 has a total capacity of 23.99 GiB."
app = FastAPI()


def stream(messages, form="data: {}\n\n", kind="text/event-stream", pause=0.0):
    async def each():
        for message in messages:
            await asyncio.sleep(pause)
            yield form.format(message if isinstance(message, str) else json.dumps(message))

    return StreamingResponse(each(), media_type=kind)


@app.post("/v1/chat/completions")
async def chat(request: Request):
    model = (await request.json())["model"]
    word = {"model": model, "choices": [{"index": 0, "delta": {"content": "hush"}, "finish_reason": None}]}
    stop = {"choices": [{"index": 0, "delta": {}, "finish_reason": "stop"}]}
    usage = {"choices": [], "usage": {"prompt_tokens": 3, "completion_tokens": 8, "total_tokens": 11}}
    endings = {
        "short": [],
        "error": [{"error": {"message": "hush", "type": "server_error"}}, "[DONE]"],
        "oom": [{"error": {"message": OOM, "type": "server_error"}}, "[DONE]"],
    }
    return stream([word, *endings.get(model, [stop, usage, "[DONE]"])], pause=0.3 * (model == "slow"))


@app.post("/v1/audio/transcriptions")
async def transcribe(request: Request):
    form = await request.form()
    usage = {"type": "tokens", "input_tokens": form["file"].size, "output_tokens": 2}
    if form.get("stream") != "true":
        return {"text": "hush", "usage": usage}
    done = {"type": "transcript.text.done", "text": "hush", "usage": usage}
    return stream([{"type": "transcript.text.delta", "delta": "hush"}, done])


@app.post("/api/{action}")
async def ollama(action: str, request: Request):
    asked = await request.json()
    model = {"model": asked["model"]}
    totals = {**model, "total_duration": 5_000_000, "prompt_eval_count": 26}
    if action == "embed":
        return {**totals, "embeddings": [[0.1, -0.2]]}
    text = (
        {"response": "hush"}
        if action == "generate"
        else {"message": {"role": "assistant", "content": "hush"}}
    )
    last = {**totals, **text, "done": True, "done_reason": "stop", "eval_count": 7}
    if asked.get("stream") is False:
        return last
    ending = {"short": [], "error": [{"error": "hush"}]}.get(asked["model"], [last])
    return stream([{**model, **text, "done": False}, *ending], "{}\n", "application/x-ndjson")


@app.post("/v2/models/{name}/{action}")
@app.post("/v2/models/{name}/versions/{version}/{action}")
async def kserve(name: str, action: str):
    model = {"model_name": name, "model_version": "1"}
    if action == "infer":
        head = json.dumps({**model, "outputs": [{"name": "out", "parameters": {"binary_data_size": 12}}]})
        length = {"Inference-Header-Content-Length": str(len(head))}
        return Response(head + '{"error":1,[', media_type="application/octet-stream", headers=length)
    word = {**model, "text_output": "hush"}
    return word if action == "generate" else stream([word, {"error": "hush"} if name == "error" else word])


@app.api_route("/echo", methods=["GET", "POST"])
async def echo(request: Request):
    return {
        "version": request.scope["http_version"],
        "headers": request.headers.items(),
        "query": request.url.query,
        "bytes": len(await request.body()),
    }


uvicorn.run(app, port=int(sys.argv[1]), ssl_certfile=next(iter(sys.argv[2:]), None), log_level="warning")
