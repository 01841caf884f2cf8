"""A Gradio app whose functions run kernels of known length. Usage: gpu_app.py PORT"""

import asyncio
import sys
import time

import gradio as gr
import kernels


def plain(count, ms):
    kernels.spin(count, ms)


def steps(count, ms):
    for _ in range(count):
        kernels.spin(1, ms)
        yield


def graph(count, ms):
    kernels.spin_in_graph(count // 2, ms, replays=2, while_capturing=lambda: time.sleep(0.2))


def copy(size, _):
    kernels.copy_to_device(size)


def idle(_, ms):
    time.sleep(ms / 1000)


def second_device(count, ms):
    kernels.spin(count, ms, ordinal=1)


async def awaiting(count, ms):
    for _ in range(count):
        kernels.launch(ms)
        await asyncio.sleep(ms / 1000)
    kernels.spin(0, 0)


def batched(counts, lengths):
    kernels.spin(counts[0], lengths[0])
    return [[None] * len(counts)]


FUNCTIONS = [plain, steps, graph, copy, idle, second_device, awaiting]

if __name__ == "__main__":
    kernels.spin(1, 0.01)
    with gr.Blocks(analytics_enabled=False) as demo:
        inputs, answer = [gr.Number(precision=0), gr.Number()], gr.Textbox()
        for function in FUNCTIONS:
            gr.Button().click(function, inputs, answer, api_name=function.__name__, concurrency_limit=4)
        gr.Button().click(batched, inputs, answer, api_name="batched", batch=True, max_batch_size=4)
    demo.launch(server_port=int(sys.argv[1]))
