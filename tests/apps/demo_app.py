"""Whisper large with random weights, all of a file's clips in one batch. Usage: demo_app.py PORT"""

import sys
import wave

import gpuspan
import gradio as gr
import torch
from transformers import WhisperConfig, WhisperModel

torch.backends.cuda.enable_cudnn_sdp(False)
SHAPE = {"layers": 32, "ffn_dim": 5120, "attention_heads": 20}
CONFIG = {f"{half}_{key}": value for half in ("encoder", "decoder") for key, value in SHAPE.items()}
with torch.device("cuda"):
    model = WhisperModel(WhisperConfig(d_model=1280, **CONFIG)).half().eval()
torch.cuda.empty_cache()


@torch.no_grad()
def run(clips, tokens):
    with gpuspan.stage("encode"):
        audio = model.encoder(torch.zeros(clips, 80, 3000, dtype=torch.half).cuda())
    with gpuspan.stage("decode"):
        token, cache = torch.zeros(clips, 1, dtype=torch.long, device="cuda"), None
        for _ in range(tokens):
            step = model(
                encoder_outputs=audio, decoder_input_ids=token, past_key_values=cache, use_cache=True
            )
            token, cache = step.last_hidden_state.argmax(-1), step.past_key_values
        return str(token.sum().item())


def transcribe(path):
    with wave.open(path) as file:
        clips = -(-file.getnframes() // (30 * file.getframerate()))
    try:
        return run(clips, 1 + clips // 100)
    except torch.OutOfMemoryError as error:
        message = str(error)
    # Outside the block, or Gradio would keep the tensors with the traceback.
    raise RuntimeError(message)


run(1, 1)
with gr.Blocks(analytics_enabled=False) as demo:
    gr.Button().click(
        transcribe, gr.Audio(type="filepath"), gr.Textbox(), api_name="transcribe", concurrency_limit=3
    )
demo.launch(server_port=int(sys.argv[1]), auth=lambda _name, _password: True)
