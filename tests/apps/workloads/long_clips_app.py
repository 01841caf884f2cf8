"""Wav2Vec2-large with random weights, whose memory grows with the square of a clip's length.

A text stands for the clip, with 100 characters for each second. Where ROOM_GIB is set, the app takes all of
the card but that much, as a larger model would. Usage: long_clips_app.py PORT
"""

import os
import sys

import gradio as gr
import torch
import transformers

config = transformers.Wav2Vec2Config(
    hidden_size=1024,
    num_hidden_layers=24,
    num_attention_heads=16,
    intermediate_size=4096,
    attn_implementation="eager",
)
with torch.device("cuda"):
    model = transformers.Wav2Vec2Model(config).half().eval()


@torch.no_grad()
def recognize(clip):
    samples = torch.randn(1, len(clip) * 160).to("cuda", torch.half)
    return str(model(samples).last_hidden_state.argmax().item())


torch.cuda.empty_cache()
if room := os.environ.get("ROOM_GIB"):
    ballast = torch.empty(
        torch.cuda.mem_get_info()[0] - int(float(room) * 2**30), dtype=torch.uint8, device=0
    )
gr.Interface(recognize, "text", "text", concurrency_limit=4, api_name="recognize").launch(
    server_port=int(sys.argv[1])
)
