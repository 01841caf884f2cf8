"""Two real architectures with random weights, for the benchmarks. Usage: workloads_app.py PORT"""

import gc
import os
import sys

import gradio as gr
import torch
from transformers import GPT2Config, GPT2LMHeadModel, WhisperConfig
from transformers.models.whisper.modeling_whisper import WhisperEncoder

# cuDNN plans its attention anew for each length and thread, which would dominate every timing.
torch.backends.cuda.enable_cudnn_sdp(False)
# The shape of whisper-medium's.
ENCODER = WhisperConfig(d_model=1024, encoder_layers=24, encoder_attention_heads=16, encoder_ffn_dim=4096)
with torch.device("cuda"):
    encoder = WhisperEncoder(ENCODER).half().eval()
    gpt2 = GPT2LMHeadModel(GPT2Config()).half().eval()


@torch.no_grad()
def encode(clips):
    """Bound by the GPU."""
    audio = torch.randn(clips, 80, 3000, dtype=torch.half, device="cuda")
    return encoder(audio).last_hidden_state.sum().item()


@torch.no_grad()
def decode(tokens):
    """Bound by its launches."""
    ids, cache = torch.randint(50_000, (1, 8), device="cuda"), None
    for _ in range(tokens):
        step = gpt2(input_ids=ids, past_key_values=cache, use_cache=True)
        ids, cache = step.logits[:, -1:].argmax(-1), step.past_key_values
    return ids.item()


def pin(core):
    """Keeps all of the process on one core, the probe's thread and CUPTI's too."""
    # A full collection takes longer than a request, and would land on one copy at a time.
    gc.freeze()
    for thread in os.listdir("/proc/self/task"):
        os.sched_setaffinity(int(thread), {core})


encode(16)
decode(16)
with gr.Blocks(analytics_enabled=False) as demo:
    amount, answer = gr.Number(precision=0), gr.Textbox()
    for function in (encode, decode, pin):
        gr.Button().click(function, amount, answer, api_name=function.__name__, queue=False)
# The unused queue polls a thousand times a second. Idle copies would take most of the core that they share.
demo._queue.sleep_when_free = demo._queue.progress_update_sleep_when_free = 60
demo.launch(server_port=int(sys.argv[1]))
