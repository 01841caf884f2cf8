"""The continuous batching of transformers behind FastAPI, with a Llama of random weights.

On a GPU the model is of a real size. Elsewhere it is tiny and runs on the CPU, and each step also launches a
kernel of known length on the doubles. Usage: batching_app.py PORT real|doubles CACHE_BLOCKS
"""

import asyncio
import importlib.util
import random
import sys
from pathlib import Path

import uvicorn
from fastapi import FastAPI

IS_REAL = sys.argv[2] == "real"
FIXED_MS, TOKEN_MS, VOCABULARY = 2, 0.1, 1000
WIDTH, LAYERS = (2048, 16) if IS_REAL else (16, 2)
spent = {"ms": 0}


def spin_for_step(_model, _arguments, inputs):
    ms = FIXED_MS + TOKEN_MS * inputs["input_ids"].numel()
    kernels.spin(1, ms)
    spent["ms"] += ms


def copy_back(tensor):
    """As `tolist` does on a GPU."""
    if sys._getframe(1).f_code.co_name == "prepare_batch_update":
        kernels.copy_to_device(tensor.nbytes)
    return torch._C.TensorBase.tolist(tensor)


if not IS_REAL:
    # Not by its name, which transformers would take for a package that it knows.
    found = importlib.util.spec_from_file_location("spins", Path(__file__).parents[1] / "kernels.py")
    kernels = importlib.util.module_from_spec(found)
    found.loader.exec_module(kernels)
    # Before PyTorch brings the real CUPTI, which crashes on the double of the driver.
    kernels.spin(1, 0.01)

import torch  # noqa: E402
import transformers  # noqa: E402

config = transformers.LlamaConfig(
    vocab_size=VOCABULARY,
    hidden_size=WIDTH,
    intermediate_size=4 * WIDTH,
    num_hidden_layers=LAYERS,
    num_attention_heads=LAYERS,
    max_position_embeddings=8192,
)
with torch.device("cuda" if IS_REAL else "cpu"):
    model = transformers.LlamaForCausalLM(config).eval()
if IS_REAL:
    model.to(torch.bfloat16)
else:
    model.register_forward_pre_hook(spin_for_step, with_kwargs=True)
    torch.Tensor.tolist = copy_back
manager = model.init_continuous_batching(
    transformers.GenerationConfig(do_sample=False, eos_token_id=-1),
    transformers.ContinuousBatchingConfig(num_blocks=int(sys.argv[3]), block_size=32, max_batch_tokens=6144),
)
app = FastAPI()


@app.get("/generate")
async def generate(prompt: int, answer: int, seed: int):
    # As `transformers serve` does, the first request starts the engine.
    if not manager.is_running():
        manager.start()
    done, rng = asyncio.get_running_loop().create_future(), random.Random(seed)
    manager.register_result_handler(str(id(done)), done.set_result)
    manager.add_request([rng.randrange(VOCABULARY) for _ in range(prompt)], str(id(done)), answer)
    result = await done
    return {"tokens": len(result.generated_tokens), "error": result.error}


@app.get("/spent")
def spent_ms():
    return spent["ms"]


uvicorn.run(app, host="127.0.0.1", port=int(sys.argv[1]), log_level="warning")
manager.stop()
