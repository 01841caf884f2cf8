"""CuPy and JAX in one Gradio app. Usage: frameworks_app.py PORT"""

import sys

import cupy
import gradio as gr
import jax

SPIN = """extern "C" __global__ void spin(unsigned long long nanos) {
    unsigned long long start, now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(start));
    do asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now)); while (now - start < nanos);
}"""
spin = cupy.RawKernel(SPIN, "spin")
matrix = jax.numpy.ones((4096, 4096))
square = jax.jit(lambda x: x @ x)


def by_cupy(count, ms):
    for _ in range(count):
        spin((1,), (1,), (cupy.uint64(ms * 1e6),))
    cupy.cuda.Device().synchronize()


def by_jax(count, _):
    for _ in range(count):
        square(matrix).block_until_ready()


by_cupy(1, 1)
by_jax(1, 0)
with gr.Blocks(analytics_enabled=False) as demo:
    inputs, answer = [gr.Number(precision=0), gr.Number()], gr.Textbox()
    for function in (by_cupy, by_jax):
        gr.Button().click(function, inputs, answer, api_name=function.__name__, concurrency_limit=4)
demo.launch(server_port=int(sys.argv[1]))
