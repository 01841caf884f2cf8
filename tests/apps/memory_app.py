"""Ways to use up a GPU's memory with PyTorch, in shares of the card. It launches no kernel, so it
also runs on the doubles. Usage: memory_app.py PORT"""

import asyncio
import gc
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import torch
from quick_gradio import gr

CAPACITY = torch.cuda.mem_get_info()[1]
kept, released, worker = [], threading.Event(), ThreadPoolExecutor(1)
lock, orders, tasks = threading.Lock(), asyncio.Queue(), []


def tensor(share):
    return torch.empty(int(share * CAPACITY) >> 21 << 21, dtype=torch.uint8, device="cuda")


def wait_with(memory, name):
    print(f"{name} is holding", flush=True)
    released.wait(60)
    return str(memory.numel())


def hog(share):
    return wait_with(tensor(share), "hog")


def innocent(share):
    return wait_with(tensor(share), "innocent")


def release(_):
    released.set()


def take(share):
    return str(tensor(share).numel())


async def take_on_loop(share):
    return take(share)


def take_with_gil(share):
    """As a compiled graph does."""
    return str(
        torch._C._dynamo.guards._empty_strided_cuda((int(share * CAPACITY),), (1,), torch.uint8).numel()
    )


def take_by_worker(share):
    return worker.submit(take, share).result()


def take_twice(share):
    first = tensor(share)
    wait_with(first, "take_twice")
    return take(share)


def behind_lock(share):
    _input = tensor(share)
    with lock:
        return take_twice(0.2)


def behind_worker(share):
    _input = tensor(share)
    return worker.submit(take_twice, 0.2).result()


async def by_shared_task(share):
    """The task outlives each request's failure."""

    async def serve():
        while True:
            wanted, result = await orders.get()
            try:
                result.set_result(await asyncio.to_thread(take, wanted))
            except Exception as error:
                result.set_exception(error)

    tasks[:] = tasks or [asyncio.create_task(serve())]
    result = asyncio.get_running_loop().create_future()
    await orders.put((share, result))
    return await result


def in_steps(text):
    """Its peak is a hundredth of the card for each 100 characters. A text of `s` is slow."""
    pieces = []
    for _ in range(4):
        pieces.append(tensor(len(text) / 40_000))
        time.sleep(0.75 if text[0] == "s" else 0.12)


def at_once(text):
    time.sleep(0.08)
    _held = tensor(len(text) / 10_000)
    time.sleep(0.08)


def transcribe(audio):
    """As the example does when it is to run out of memory."""
    _held = tensor(len(audio[1]) / audio[0] / 150)
    time.sleep(1.5)
    return ""


def grow(share):
    pieces = []
    while True:
        pieces.append(tensor(share))


def grow_and_log(share):
    try:
        grow(share)
    except torch.OutOfMemoryError as error:
        kept.append(error)
        raise


def keep(share):
    kept.append(tensor(share))
    return str(kept[-1].numel())


def cache(share):
    """Keeps only the largest buffer so far."""
    if not kept or kept[0].numel() < int(share * CAPACITY) >> 21 << 21:
        kept[:] = [tensor(share)]


def fragment(share):
    """Leaves one segment of this size with every other part of it in use."""
    tensor(share)
    kept.extend([tensor(share / 20) for _ in range(20)][::2])


def limit(share):
    torch.cuda.set_per_process_memory_fraction(float(share))


def hide(share):
    try:
        tensor(share)
    except torch.OutOfMemoryError:
        return "used a smaller batch"


def announce(share):
    if hide(share):
        print("there was no room", flush=True)


def insist(share):
    failures, deadline = 0, time.monotonic() + 1.5
    while time.monotonic() < deadline:
        failures += hide(share) is not None
    return str(failures)


def disguise(share):
    try:
        tensor(share)
    except torch.OutOfMemoryError:
        raise gr.Error("Sorry, try again.") from None


def load_model(share):
    kept.append(torch.nn.Linear(1024, int(share * CAPACITY) >> 12, device="meta").to_empty(device="cuda"))


def bad_index(_):
    return str(torch.zeros(4, device="cuda")[torch.tensor([9], device="cuda")].item())


def reset(_):
    kept.clear()
    released.clear()
    # A failed job's tensors are in a cycle with its traceback, which may outlive its answer a little.
    for _ in range(40):
        gc.collect()
        if torch.cuda.memory_allocated() < 0.07 * CAPACITY:
            break
        time.sleep(0.05)
    torch.cuda.set_per_process_memory_fraction(1.0)
    torch.cuda.empty_cache()


model = tensor(0.05)
FUNCTIONS = [hog, innocent, release, take, grow, keep, cache, fragment, limit, hide, disguise, load_model]
FOR_THE_GUARD = [take_on_loop, take_with_gil, take_by_worker, take_twice, announce]
FOR_THE_GUARD += [behind_lock, behind_worker, by_shared_task]
with gr.Blocks(analytics_enabled=False) as demo:
    share, answer = gr.Number(), gr.Textbox()
    for function in (*FUNCTIONS, grow_and_log, insist, bad_index, reset):
        gr.Button().click(function, share, answer, api_name=function.__name__, concurrency_limit=8)
    for function in FOR_THE_GUARD:
        gr.Button().click(function, share, answer, api_name=function.__name__, concurrency_limit=8)
    for function in (in_steps, at_once):
        gr.Button().click(function, answer, answer, api_name=function.__name__, concurrency_limit=4)
    gr.Button().click(lambda text: in_steps(text), answer, answer, api_name="in_steps_alone")
    gr.Button().click(transcribe, gr.Audio(), answer, api_name="transcribe", concurrency_limit=4)
# The libraries' objects would make each collection in `reset` a long pause.
gc.freeze()
demo.launch(server_port=int(sys.argv[1]))
