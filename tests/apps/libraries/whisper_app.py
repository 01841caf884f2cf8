"""faster-whisper behind FastAPI, with random weights. Nothing is downloaded. Usage: whisper_app.py PORT"""

import contextlib
import ctypes
import importlib.metadata
import sys

import ctranslate2
import faster_whisper
import numpy as np
import tokenizers
import transformers
import uvicorn
from fastapi import FastAPI

DEVICE = "cuda" if ctranslate2.get_cuda_device_count() else "cpu"
MARKS = "endoftext startoftranscript en translate transcribe startoflm startofprev nospeech notimestamps"
TIMES = [f"{step / 50:.2f}" for step in range(1501)]
TOKENS = [*" abcdefgh-'", *(f"<|{mark}|>" for mark in (*MARKS.split(), *TIMES))]
END = TOKENS.index("<|endoftext|>")
WIDTH, LAYERS = (512, 4) if DEVICE == "cuda" else (16, 1)


class RandomWhisper(ctranslate2.converters.TransformersConverter):
    def load_model(self, model_class, path, **_):
        return model_class(transformers.WhisperConfig.from_pretrained(path))

    def load_tokenizer(self, *_, **__):
        return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer)


# CTranslate2 asks for it by name, and its wheel is not on the loader's path.
with contextlib.suppress(importlib.metadata.PackageNotFoundError):
    wheel = importlib.metadata.distribution("nvidia-cublas-cu12")
    ctypes.CDLL(wheel.locate_file("nvidia/cublas/lib/libcublas.so.12"))

tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(dict(map(reversed, enumerate(TOKENS))), "a"))
sizes = {"layers": LAYERS, "attention_heads": 2, "ffn_dim": WIDTH}
transformers.WhisperConfig(
    vocab_size=len(TOKENS),
    d_model=WIDTH,
    **{f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in sizes.items()},
    **dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"), END),
    decoder_start_token_id=END + 1,
    begin_suppress_tokens=[END],
    suppress_tokens=[],
).save_pretrained("random")
RandomWhisper("random").convert("converted")
tokenizer.save("converted/tokenizer.json")
model = faster_whisper.WhisperModel("converted", DEVICE, compute_type="float32", cpu_threads=1)
app = FastAPI()


@app.get("/transcribe")
def transcribe(seconds: int):
    noise = np.random.default_rng().standard_normal(16000 * seconds, np.float32)
    list(model.transcribe(noise, "en", temperature=0, without_timestamps=True, max_new_tokens=40)[0])
    return model.model.device


uvicorn.run(app, host="127.0.0.1", port=int(sys.argv[1]), log_level="warning")
