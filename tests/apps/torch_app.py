"""Whisper with random weights, and PyTorch's own ways to use a GPU. Usage: torch_app.py PORT"""

import json
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import gradio as gr
import torch
from transformers import WhisperConfig, WhisperModel

# cuDNN plans its attention anew for each length and thread, which would dominate every timing.
torch.backends.cuda.enable_cudnn_sdp(False)
# The shape of whisper-base.
CONFIG = {
    "d_model": 512,
    "encoder_layers": 6,
    "decoder_layers": 6,
    "encoder_ffn_dim": 2048,
    "decoder_ffn_dim": 2048,
}
model = (
    WhisperModel(WhisperConfig(**CONFIG, encoder_attention_heads=8, decoder_attention_heads=8))
    .half()
    .cuda()
    .eval()
)
matrix = torch.randn(2048, 2048, device="cuda")


@torch.no_grad()
def transcribe(clips, tokens):
    audio = model.encoder(torch.randn(clips, 80, 3000, dtype=torch.half).cuda())
    token, cache = torch.zeros(clips, 1, dtype=torch.long, device="cuda"), None
    for _ in range(int(tokens)):
        step = model(encoder_outputs=audio, decoder_input_ids=token, past_key_values=cache, use_cache=True)
        token, cache = step.last_hidden_state.argmax(-1), step.past_key_values
    return str(token.sum().item())


def graphed(count, replays):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(count):
            matrix.add_(1)
    for _ in range(int(replays)):
        graph.replay()
    torch.cuda.synchronize()


def profiled(clips, tokens):
    """What torch.profiler makes of the same request."""
    with torch.profiler.profile() as profile:
        transcribe(clips, tokens)
    on_device = [event for event in profile.events() if event.device_type.name == "CUDA"]
    ran = [event for event in on_device if not event.name.startswith(("Memcpy", "Memset"))]
    linked = sum(len(event.kernels) for event in profile.events())
    return json.dumps(
        {"count": len(ran), "ms": sum(event.device_time for event in ran) / 1000, "linked": linked}
    )


def products(count):
    for _ in range(count):
        matrix @ matrix
    torch.cuda.synchronize()


def profiled_beside_a_wait(clips, tokens):
    """A profiler starts while a thread waits for the device. That thread is profiled next."""
    with ThreadPoolExecutor(1) as thread:
        thread.submit(products, 1).result()
        thread.submit(products, 900)
        time.sleep(0.1)
        profiled(1, 1)
        return thread.submit(profiled, clips, tokens).result()


transcribe(2, 2)
with gr.Blocks(analytics_enabled=False) as demo:
    inputs, answer = [gr.Number(precision=0), gr.Number()], gr.Textbox()
    for function in (transcribe, graphed, profiled, profiled_beside_a_wait):
        gr.Button().click(function, inputs, answer, api_name=function.__name__, concurrency_limit=4)
demo.launch(server_port=int(sys.argv[1]))
