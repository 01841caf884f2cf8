"""Gradio's own client, of the version installed. Reads one JSON order a line, and answers each."""

import contextlib
import json
import sys
import time

import gradio_client

with contextlib.redirect_stdout(sys.stderr):
    client = gradio_client.Client(sys.argv[1], verbose=False)


def obey(order):
    value = order["input"]
    if order.get("is_file"):
        value = getattr(gradio_client, "handle_file", str)(value)
    jobs = [client.submit(value, api_name="/" + order["name"]) for _ in range(order.get("copies", 1))]
    if not order.get("wait", True):
        return "sent"
    if "cancel_after" in order:
        time.sleep(order["cancel_after"])
        jobs[0].cancel()
        return "cancelled"
    try:
        while not all(job.done() for job in jobs):
            time.sleep(0.02)
        return (jobs[0].outputs() or [jobs[0].result()])[-1]
    except Exception:
        return "failed"


for line in sys.stdin:
    print(json.dumps({"result": obey(json.loads(line)), "session": client.session_hash}), flush=True)
