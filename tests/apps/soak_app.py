"""A FastAPI service that keeps nothing of a request. Usage: soak_app.py PORT CHAT_ANSWER"""

import os
import sys

import fastapi
import gpuspan
import kernels
import uvicorn
from fastapi.responses import PlainTextResponse

KERNEL_MS = 0.001
app = fastapi.FastAPI(default_response_class=PlainTextResponse)


@app.get("/items/{number}")
async def on_the_event_loop():
    with gpuspan.stage("lookup"):
        kernels.spin(2, KERNEL_MS)
    return "ok"


@app.post("/v1/chat/completions")
def on_a_thread():
    kernels.copy_to_device(1024)
    kernels.spin(2, KERNEL_MS)
    return fastapi.Response(sys.argv[2], media_type="application/json")


@app.get("/broken/{number}")
def broken():
    raise ValueError


app.add_exception_handler(ValueError, lambda *_: PlainTextResponse("oops", 500))
app.add_exception_handler(404, lambda *_: PlainTextResponse("no", 404))
print(f"the app is process {os.getpid()}")
uvicorn.run(app, port=int(sys.argv[1]), log_level="warning")
