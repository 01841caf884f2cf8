"""SGLang's server with a real model on the CPU. Each step also launches a kernel of known length.
Usage: sglang_app.py ARGUMENTS"""

import gc
import sys

from spinning import FIXED_MS, TOKEN_MS, spin, start_cuda

# The imports make millions of objects, which Python would search for garbage again and again.
gc.set_threshold(100_000)

if __name__ == "__main__":
    from sglang.launch_server import run_server
    from sglang.srt.server_args import prepare_server_args

    run_server(prepare_server_args([*sys.argv[1:], "--device=cpu", "--attention-backend=torch_native"]))
else:
    start_cuda()
    from sglang.srt.models.gpt2 import GPT2Model

    original = GPT2Model.forward

    def forward(model, input_ids, *more, **options):
        spin(FIXED_MS + TOKEN_MS * input_ids.numel())
        return original(model, input_ids, *more, **options)

    GPT2Model.forward = forward
