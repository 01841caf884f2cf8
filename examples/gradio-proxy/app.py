"""Speech to text with Whisper, on port 6006. It knows nothing of gpuspan."""

import os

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

device, dtype = ("cuda", torch.float16) if torch.cuda.is_available() else ("cpu", torch.float32)
# cuDNN plans its attention anew for each length, which makes every new token slow.
torch.backends.cuda.enable_cudnn_sdp(False)
processor = WhisperProcessor.from_pretrained(MODEL)
model = WhisperForConditionalGeneration.from_pretrained(MODEL, dtype=dtype).to(device)


def to_mono_16k(rate: int, samples: NDArray[np.number]) -> NDArray[np.float32]:
    scale = np.iinfo(samples.dtype.name).max if np.issubdtype(samples.dtype, np.integer) else 1
    mono = samples.reshape(len(samples), -1).mean(axis=1) / scale
    return np.asarray(resample_poly(mono, RATE, rate), dtype=np.float32)


def transcribe(audio: tuple[int, NDArray[np.number]] | None) -> str:
    if audio is None or audio[1].size == 0:
        raise gr.Error("Record or upload some audio first.")
    speech = to_mono_16k(*audio)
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
