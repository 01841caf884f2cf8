"""A real llama.cpp server, with a GGUF file made from the model's original weights."""

import json
import os
from pathlib import Path

import gguf
import numpy
from huggingface_hub import snapshot_download

from . import CACHE

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def server_command(port, *options):
    place = ["--host", "127.0.0.1", "--port", port, "--offline", "--no-webui"]
    size = ["--ctx-size", 2048, "--parallel", 2, "--threads", 1]
    return [CACHE / "llama/bin/llama-server", "--model", model_file(), *place, *size, *options]


def model_file():
    path = CACHE / "smollm2-135m-instruct.gguf"
    if not path.exists():
        wanted = ["config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors"]
        draft = path.with_suffix(f".{os.getpid()}")
        _convert(Path(snapshot_download(MODEL, allow_patterns=wanted)), draft)
        draft.replace(path)
    return path


def _convert(folder, path):
    config = json.loads((folder / "config.json").read_text())
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])

    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    vocabulary = tokenizer["model"]["vocab"]
    tokens = sorted(vocabulary, key=vocabulary.get)
    special = {token["content"] for token in tokenizer["added_tokens"]}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types([gguf.TokenType["CONTROL" if token in special else "NORMAL"] for token in tokens])
    gguf.SpecialVocab(folder, load_merges=True).add_to_gguf(writer, quiet=True)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    head_size = config["hidden_size"] // config["num_attention_heads"]
    for name, weights in _tensors(folder / "model.safetensors"):
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            # llama.cpp rotates neighbouring rows of a head, and transformers its two halves.
            halves = weights.reshape(-1, 2, head_size // 2, weights.shape[1])
            weights = halves.swapaxes(1, 2).reshape(weights.shape)
        stored = weights.astype(numpy.float16) if weights.ndim == 2 else weights
        writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _tensors(path):
    """NumPy has no bfloat16, which is the upper half of a float32."""
    content = numpy.memmap(path, mode="r")
    start = 8 + int.from_bytes(content[:8].tobytes(), "little")
    index = json.loads(content[8:start].tobytes())
    index.pop("__metadata__", None)
    for name, tensor in index.items():
        assert tensor["dtype"] == "BF16", name
        halves = content[start:][slice(*tensor["data_offsets"])].view(numpy.uint16)
        yield name, (halves.astype(numpy.uint32) << 16).view(numpy.float32).reshape(tensor["shape"])
