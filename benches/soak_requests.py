"""A million requests through the sidecar: PYTHONPATH=tests python benches/soak_requests.py [REQUESTS]

Every span is exported and the history is kept. After each tenth it prints the sidecar's memory and
CPU time. It fails if a request, a span or a row of history is lost.
"""

import sys

from support.processes import Rig
from support.soak import Tenth, growth_mib, soak


def show(tenth: Tenth) -> None:
    print(
        f"{tenth.requests:9,} requests{tenth.cpu_seconds:7.1f} s of CPU"
        f"{tenth.resident_mib:7.1f} MiB resident{tenth.private_mib:7.1f} MiB of it private",
        flush=True,
    )


def main() -> None:
    with Rig() as rig:
        tenths = soak(rig, int(sys.argv[1]) if len(sys.argv) > 1 else 1_000_000, show)
    print(
        f"ten times the requests took {tenths[-1].cpu_seconds / tenths[0].cpu_seconds:.1f} times the CPU time"
    )
    print(f"private memory grew by {growth_mib(tenths):+.1f} MiB")


if __name__ == "__main__":
    main()
