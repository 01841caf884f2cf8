"""Speech to text with Whisper, on port 6006. It knows nothing of gpuspan."""

import os
import time

import gradio as gr
import numpy as np
import torch
from numpy.typing import NDArray
from scipy.signal import resample_poly
from transformers import WhisperForConditionalGeneration, WhisperProcessor

MODEL = os.environ.get("WHISPER_MODEL", "openai/whisper-tiny")
PORT = int(os.environ.get("APP_PORT", "6006"))
RATE = 16_000
CLIP_SAMPLES = 30 * RATE
CLIPS_PER_BATCH = 8
# To run out of memory on purpose: this much audio needs the whole card, as it might with a huge model.
SECONDS_TO_FILL_CARD = float(os.environ.get("SECONDS_TO_FILL_CARD", "0"))

device, dtype = ("cuda", torch.float16) if torch.cuda.is_available() else ("cpu", torch.float32)
# cuDNN plans its attention anew for each length, which makes every new token slow.
torch.backends.cuda.enable_cudnn_sdp(False)
if SECONDS_TO_FILL_CARD and device != "cuda":
    raise SystemExit("Running out of GPU memory takes a GPU. The README says how to replay it without one.")
processor = WhisperProcessor.from_pretrained(MODEL)
model = WhisperForConditionalGeneration.from_pretrained(MODEL, dtype=dtype).to(device)


def to_mono_16k(rate: int, samples: NDArray[np.number]) -> NDArray[np.float32]:
    scale = np.iinfo(samples.dtype.name).max if np.issubdtype(samples.dtype, np.integer) else 1
    mono = samples.reshape(len(samples), -1).mean(axis=1) / scale
    return np.asarray(resample_poly(mono, RATE, rate), dtype=np.float32)


def ballast(seconds: float) -> torch.Tensor | None:
    if not SECONDS_TO_FILL_CARD:
        return None
    size = int(torch.cuda.mem_get_info()[1] * seconds / SECONDS_TO_FILL_CARD)
    held = torch.empty(size, dtype=torch.uint8, device=device)
    # Long enough for the other users to arrive.
    time.sleep(3)
    return held


def transcribe(audio: tuple[int, NDArray[np.number]] | None) -> str:
    if audio is None or audio[1].size == 0:
        raise gr.Error("Record or upload some audio first.")
    speech = to_mono_16k(*audio)
    _held_until_the_end = ballast(len(speech) / RATE)
    clips = [speech[start : start + CLIP_SAMPLES] for start in range(0, len(speech), CLIP_SAMPLES)]
    texts: list[str] = []
    for first in range(0, len(clips), CLIPS_PER_BATCH):
        batch = processor(clips[first : first + CLIPS_PER_BATCH], sampling_rate=RATE, return_tensors="pt")
        tokens = model.generate(batch.input_features.to(device, dtype), task="transcribe")
        texts += processor.batch_decode(tokens, skip_special_tokens=True)
    return " ".join(text.strip() for text in texts)


demo = gr.Interface(
    transcribe,
    gr.Audio(sources=["upload", "microphone"], label="Speech"),
    gr.Textbox(label="Transcript"),
    title="Speech to text",
    api_name="transcribe",
    concurrency_limit=4,
    flagging_mode="never",
    analytics_enabled=False,
)

if __name__ == "__main__":
    demo.launch(server_port=PORT)
