"""`vllm serve`, with the worker of vllm_worker.py. Usage: vllm_app.py ARGUMENTS"""

import gc
import sys

from spinning import start_cuda

# The imports make millions of objects, which Python would search for garbage again and again.
gc.set_threshold(100_000)

if __name__ != "__main__":
    start_cuda()

from vllm.platforms.cpu import CpuPlatform  # noqa: E402

# That would turn off async scheduling, which a GPU has by default.
CpuPlatform.check_and_update_config = CpuPlatform.update_block_size_for_backend = lambda *_: None

if __name__ == "__main__":
    from vllm.entrypoints.cli.main import main

    sys.argv[1:] = ["serve", *sys.argv[1:], "--worker-cls=vllm_worker.Worker", "--enforce-eager"]
    main()
