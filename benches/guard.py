"""What `--guard` saves, with four users and no pause: scripts/bench guard [--real] [--loads NAME...]

Each run begins with a new app and an empty history. With `--real`, the loads `model` and `calm` are a real
model; the others only allocate and sleep. Without it, all run with PyTorch 2.5's allocator on the driver's
double. `calm` gives what the guard costs when there is room for all.
"""

from __future__ import annotations

import argparse
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from statistics import mean, stdev

from support.crowds import crowd, peaks
from support.doubles import Doubles
from support.processes import Rig
from support.shortages import serve

GUARD = ["--guard"]
# The longest clip needs 3 GiB.
TIGHT, TIGHTER = {"ROOM_GIB": 8}, {"ROOM_GIB": 5}
# The turns of the load `calm`, and the factor that gives a 95% interval for so many.
CALM_TURNS, STUDENT_95 = 10, 2.26


@dataclass
class Run:
    name: str
    function: str
    # The range of the inputs: shares of the card, or for the model hundreds of seconds.
    sizes: tuple[float, float]
    options: list[str] = field(default_factory=list)
    environment: dict[str, int] = field(default_factory=dict)


CLIPS, MIXED, MILDER, SMALL = (0.05, 1.4), (0.03, 0.7), (0.03, 0.45), (0.03, 0.2)
LOADS = {
    "model": [
        Run("with room for all", "recognize", CLIPS),
        Run("8 GiB, unguarded", "recognize", CLIPS, [], TIGHT),
        Run("8 GiB, guarded", "recognize", CLIPS, GUARD, TIGHT),
        Run("5 GiB, unguarded", "recognize", CLIPS, [], TIGHTER),
        Run("5 GiB, guarded", "recognize", CLIPS, GUARD, TIGHTER),
    ],
    "at_once": [
        Run("with room for all", "at_once", SMALL),
        Run("milder, unguarded", "at_once", MILDER),
        Run("milder, guarded", "at_once", MILDER, GUARD),
        Run("unguarded", "at_once", MIXED),
        Run("guarded", "at_once", MIXED, GUARD),
    ],
    "in_steps": [Run("unguarded", "in_steps", MIXED), Run("guarded", "in_steps", MIXED, GUARD)],
    "one_at_a_time": [Run("in steps, with concurrency_limit=1", "in_steps_alone", MIXED)],
}


def model_app(torch: str) -> str:
    return "workloads/long_clips_app.py" if torch == "real" else "attention_app.py"


def play(run: Run, count: int, doubles: Doubles, torch: str) -> str:
    name = model_app(torch) if run.function == "recognize" else "memory_app.py"
    with Rig() as rig:
        app = serve(rig, doubles, torch, run.options, name, **run.environment)
        results, seconds = crowd(app, run.function, peaks(count, *run.sizes))
    return f"{run.name}: {list(results.values()).count(False)} of {count} failed, {seconds:.1f} s"


def calm_cost(count: int, doubles: Doubles, torch: str) -> str:
    """With room for all, a guarded app and another take turns at the same requests."""
    with Rig() as plain_rig, Rig() as guarded_rig:
        # Sampling would start at another moment in each.
        ways = ((plain_rig, ["--timing=kernels"]), (guarded_rig, ["--timing=kernels", *GUARD]))
        apps = [serve(rig, doubles, torch, options, model_app(torch)) for rig, options in ways]
        changes, failed = [], 0
        for turn in range(-1, CALM_TURNS):
            shares = peaks(count // CALM_TURNS, *(CLIPS if torch == "real" else SMALL), seed=turn + 1)
            seconds = [0.0, 0.0]
            for which in (turn % 2, 1 - turn % 2):
                results, seconds[which] = crowd(apps[which], "recognize", shares)
                failed += list(results.values()).count(False)
            changes.append(100 * (seconds[1] / seconds[0] - 1))
    # The first turn warms both up.
    change, error = mean(changes[1:]), STUDENT_95 * stdev(changes[1:]) / CALM_TURNS**0.5
    interval = f"{change - error:+.1f} to {change + error:+.1f}"
    return f"calm: {failed} failed, and the guard adds {change:+.1f}% ({interval})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--real", action="store_true", help="run on a GPU")
    parser.add_argument("--loads", nargs="+", choices=[*LOADS, "calm"], default=[*LOADS, "calm"])
    parser.add_argument("--requests", type=int, default=200)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        doubles, torch = Doubles(Path(folder)), "real" if options.real else "2.5"
        lines = [
            f"{load}, {play(run, options.requests, doubles, torch)}"
            for load in options.loads
            for run in LOADS.get(load, [])
        ]
        if "calm" in options.loads:
            lines.append(calm_cost(options.requests, doubles, torch))
    print("\n".join(["Results:", *lines]))


if __name__ == "__main__":
    main()
