"""Real architectures with random weights. Each load builds its model, and gives a function for one request.

A request's input follows from its seed, so every copy of the app gets the same ones, and none comes twice.
With no GPU the models are tiny, which is good only for trying the benchmark out.
"""

import functools
import random
import threading

import torch
import transformers

IS_REAL = torch.cuda.is_available()
ON = {"device": "cuda", "dtype": torch.bfloat16} if IS_REAL else {"device": "cpu", "dtype": torch.float32}
ANSWER_TOKENS = 16


def sized(real, tiny):
    return real if IS_REAL else tiny


def built(model, config):
    with torch.device(ON["device"]):
        return model(config).to(**ON).eval()


def tokens(seed, fewest, most):
    """None is the padding, for which transformers would add a mask and so other kernels."""
    chance = random.Random(seed)
    return torch.tensor([chance.choices(range(1, 1000), k=chance.randint(fewest, most))], device=ON["device"])


@functools.cache
def whisper_encoder():
    width, layers = sized((1024, 24), (16, 1))
    config = transformers.WhisperConfig(
        d_model=width, encoder_layers=layers, encoder_attention_heads=16, encoder_ffn_dim=4 * width
    )
    encoder = built(transformers.models.whisper.modeling_whisper.WhisperEncoder, config)
    return lambda clips: encoder(torch.randn(sized(clips, 1), 80, 3000, **ON)).last_hidden_state.sum().item()


def encode():
    """whisper-medium's encoder on 16 clips, which is bound by the GPU."""
    encoder = whisper_encoder()
    return lambda _: encoder(16)


def crowd():
    """The same on 1 to 48 clips, for users who wait for one another on the GPU."""
    encoder = whisper_encoder()
    return lambda seed: encoder(random.Random(seed).randint(1, 48))


def clips():
    """Wav2Vec2-large, on clips of 2 to 30 s."""
    width, layers = sized((1024, 24), (16, 1))
    config = transformers.Wav2Vec2Config(
        hidden_size=width,
        num_hidden_layers=layers,
        num_attention_heads=16,
        intermediate_size=4 * width,
        conv_dim=[width // 2] * 7,
    )
    model = built(transformers.Wav2Vec2Model, config)

    def serve(seed):
        samples = random.Random(seed).randint(2, 30) * sized(16_000, 400) + seed % 1000
        return model(torch.randn(1, samples, **ON)).last_hidden_state.sum().item()

    return serve


def mixed():
    """GPT-2, which is bound by its launches, in a function that serves the encoder one time in four."""
    config = transformers.GPT2Config(**sized({}, {"n_embd": 24, "n_layer": 1}))
    model, encoder = built(transformers.GPT2LMHeadModel, config), encode()
    return lambda seed: answer(model, tokens(seed, 4, 12)) if seed % 4 else encoder(seed)


@functools.cache
def qwen():
    """The shape of Qwen2-0.5B."""
    width, layers = sized((896, 24), (28, 1))
    config = transformers.Qwen2Config(
        vocab_size=sized(151_936, 1000),
        hidden_size=width,
        num_hidden_layers=layers,
        intermediate_size=sized(4864, 64),
        num_attention_heads=14,
        num_key_value_heads=2,
    )
    return built(transformers.Qwen2ForCausalLM, config)


def answer(model, prompt, **options):
    lengths = {"min_new_tokens": ANSWER_TOKENS, "max_new_tokens": ANSWER_TOKENS}
    return model.generate(prompt, do_sample=False, pad_token_id=0, **lengths, **options)[0, -1].item()


def chat():
    """Prompts of 10 to 600 tokens."""
    model = qwen()
    return lambda seed: answer(model, tokens(seed, 10, 600))


def compiled():
    """The same with a static cache, for which transformers compiles each step into a CUDA graph."""
    model = qwen.__wrapped__()
    # A new cache for each request would have new addresses, and so need a new graph.
    cache = transformers.StaticCache(model.config, max_cache_len=600 + ANSWER_TOKENS)

    def serve(seed):
        cache.reset()
        return answer(model, tokens(seed, 10, 600), past_key_values=cache)

    return serve


def graph():
    """A CUDA graph of 300 tiny kernels, replayed 64 times."""
    values = torch.zeros(256, **ON)

    def step():
        for _ in range(300):
            values.add_(1)

    replay = step
    if IS_REAL:
        step()
        with torch.cuda.graph(captured := torch.cuda.CUDAGraph()):
            step()
        replay = captured.replay

    def serve(_):
        for _ in range(64):
            replay()
        return values[0].item()

    return serve


def batching():
    """The chat under transformers' continuous batching."""
    manager = qwen.__wrapped__().init_continuous_batching(
        transformers.GenerationConfig(do_sample=False, eos_token_id=-1),
        transformers.ContinuousBatchingConfig(num_blocks=256, block_size=32, max_batch_tokens=2048),
    )
    manager.start()

    def serve(seed):
        manager.add_request(tokens(seed, 10, 600)[0].tolist(), str(seed), ANSWER_TOKENS)
        # Any of the waiting threads may take any result.
        with taking:
            while str(seed) not in finished:
                result = manager.get_result(timeout=60)
                finished[result.request_id] = len(result.generated_tokens)
            return finished.pop(str(seed))

    taking, finished = threading.Lock(), {}
    return serve


def unet():
    """Four steps of Stable Diffusion 1.5's U-Net, at 512 to 768 pixels."""
    import diffusers

    small = {"block_out_channels": [32] * 4, "layers_per_block": 1}
    model = built(
        lambda options: diffusers.UNet2DConditionModel(cross_attention_dim=768, **options), sized({}, small)
    )

    def serve(seed):
        chance = random.Random(seed)
        height, width = (8 * chance.randint(*sized((8, 12), (2, 3))) for _ in range(2))
        latents, text = (
            torch.randn(sized(8, 1), 4, height, width, **ON),
            torch.randn(sized(8, 1), 77, 768, **ON),
        )
        for step in range(4):
            latents = latents - 0.1 * model(latents, step, text).sample
        return latents.sum().item()

    return serve
