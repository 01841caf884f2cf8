"""What watching costs a request on a real GPU: scripts/bench probe_overhead [--loads NAME...]

Copies of one app take turns on the same cores, and each round's times are compared. A round gives every copy
the same fresh input. A second unwatched copy is the control: a load is measured until that reads 0 closely
enough to tell a small cost, or until its time is up.
"""

import argparse
import math
import random
import subprocess
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median

import httpx
from support import APPS, app_command, eventually, free_port
from support.processes import Process, Rig
from support.sink import Sink

OPTIONS = {**{way: ["--timing", way] for way in ("auto", "kernels", "events")}, "guard": ["--guard"]}
# For each load: the app's function, and how many users call it at once.
LOADS = {
    **{name: (name, 1) for name in ("encode", "clips", "mixed", "chat", "compiled", "graph", "unet")},
    "users": ("chat", 4),
    "batching": ("batching", 4),
}
# These get apps of their own, since a graph changes how the rest of its process is watched.
WITH_GRAPHS = ("compiled", "graph")
# Each of several users sends so many in a round, with no pause between them.
CALLS_OF_A_USER = 2
# `--timing auto` learns until so many calls in a row are sampled, as a server that is left on has.
SAMPLED_IN_A_ROW, MOST_CALLS_TO_LEARN = 8, 150
# The other tools cost so much that these rounds show it.
OTHER_TOOLS, THEIR_ROUNDS = ("cupti", "profiler"), 6
WAYS = (*OPTIONS, *OTHER_TOOLS)
FEWEST_ROUNDS = 20
CONTROL_WITHIN = 0.007


@dataclass
class App:
    process: Process
    client: httpx.Client
    sink: Sink | None
    # Of the current load: each round's seconds, and each call's trace by its seed.
    rounds: list[float] = field(default_factory=list)
    traces: dict[int, str] = field(default_factory=dict)

    def call(self, function: str, seed: int) -> float:
        """Returns the seconds that the function took."""
        # Gradio's queue would add a tenth of a second of polling to each turn.
        answer = self.client.post(f"/gradio_api/run/{function}", json={"data": [seed]}).raise_for_status()
        self.traces[seed] = answer.headers.get("x-trace-id", "")
        return float(answer.json()["duration"])

    def play(self, function: str, seeds_by_user: list[list[int]]) -> None:
        with ThreadPoolExecutor(len(seeds_by_user)) as users:
            each = users.map(lambda seeds: sum(self.call(function, seed) for seed in seeds), seeds_by_user)
            self.rounds.append(sum(each) / sum(map(len, seeds_by_user)))

    def is_learning(self) -> bool:
        """By the calls that have been exported so far."""
        assert self.sink is not None
        jobs = [job for job in self.sink.untaken() if job.trace in self.traces.values()][-SAMPLED_IN_A_ROW:]
        sampled = sum(job.attributes.get("gpu.time.method") == "sampled" for job in jobs)
        return sampled < SAMPLED_IN_A_ROW and len(self.traces) < MOST_CALLS_TO_LEARN

    def gpu_times(self) -> dict[int, tuple[str, float | None]]:
        """The method and the figure of each call, by its seed."""
        assert self.sink is not None
        sink, wanted = self.sink, set(self.traces.values())
        eventually(lambda: wanted <= {job.trace for job in sink.untaken()})
        jobs = {job.trace: job.attributes for job in sink.untaken()}
        figures = ((seed, jobs[trace]) for seed, trace in self.traces.items())
        return {seed: (job.get("gpu.time.method", "none"), job.get("gpu.time_ms")) for seed, job in figures}


def start(rig: Rig, ways: list[str], functions: list[str], library: Path) -> dict[str, App]:
    apps = {}
    for way in ("plain", "control", *ways):
        port, watcher = free_port(), {"cupti": library, "profiler": "profiler"}.get(way, "none")
        command = app_command("workloads/app.py", port, watcher, *functions)
        if way in OPTIONS:
            process = rig.gpuspan("run", "--upstream", port, *OPTIONS[way], "--", *command)
            url, sink = process.url, process.sink
        else:
            process, url, sink = rig.start(command), f"http://127.0.0.1:{port}", None
        apps[way] = App(process, httpx.Client(base_url=url, timeout=120), sink)
    return apps


def slowdown(app: App, plain: App) -> tuple[float, float, float]:
    """The median over the rounds, and the 95% interval for it that their ranks give."""
    changes = sorted(ours / theirs - 1 for ours, theirs in zip(app.rounds, plain.rounds, strict=False))
    edge = max(0, math.floor(len(changes) / 2 - math.sqrt(len(changes))))
    return median(changes), changes[edge], changes[-1 - edge]


def can_tell(apps: dict[str, App]) -> bool:
    plain = apps["plain"]
    return (
        len(plain.rounds) >= FEWEST_ROUNDS
        and max(map(abs, slowdown(apps["control"], plain))) <= CONTROL_WITHIN
    )


def accuracy(app: App, truth: App | None) -> str:
    """Its GPU times against those of the same inputs with every kernel recorded."""
    ours = app.gpu_times()
    methods = ", ".join(
        f"{count} by {name}" for name, count in Counter(name for name, _ in ours.values()).items()
    )
    if truth is None:
        return methods
    exact = truth.gpu_times()
    pairs = [(ms, true_ms) for seed, (_, ms) in ours.items() if ms and (true_ms := exact[seed][1])]
    if not pairs:
        return methods
    close = sum(abs(ms / true_ms - 1) <= 0.05 for ms, true_ms in pairs) / len(ours)
    total = sum(ms for ms, _ in pairs) / sum(true_ms for _, true_ms in pairs) - 1
    return f"{methods}; {close:.0%} within 5% of kernels, and {total:+.1%} in sum"


def measure(
    load: str, all_apps: dict[str, App], options: argparse.Namespace, chance: random.Random
) -> list[str]:
    function, users = LOADS[load]
    # PyTorch has one profiler for a process, so it cannot be around several requests at once.
    apps = {way: app for way, app in all_apps.items() if users == 1 or way != "profiler"}
    calls = CALLS_OF_A_USER if users > 1 else 1

    def play_round(players: list[App]) -> None:
        seeds = [[chance.randrange(1 << 40) for _ in range(calls)] for _ in range(users)]
        for app in chance.sample(players, len(players)):
            app.play(function, seeds)

    for app in apps.values():
        # One more core is for the probe's thread and CUPTI's.
        app.call("pin", users + 1)
        app.traces = {}
    play_round(list(apps.values()))
    deadline = time.monotonic() + options.learning_seconds
    learners = [app for way, app in apps.items() if way in ("auto", "guard")]
    while time.monotonic() < deadline and any(app.is_learning() for app in learners):
        # All take part, since libraries plan each new size once.
        play_round([app for way, app in apps.items() if way not in OTHER_TOOLS])
    learnt_from = max((len(app.traces) for app in learners), default=0)
    for app in apps.values():
        app.rounds, app.traces = [], {}
    deadline, plain = time.monotonic() + options.seconds, apps["plain"]
    while not plain.rounds or (time.monotonic() < deadline and not can_tell(apps)):
        is_early = len(plain.rounds) < THEIR_ROUNDS
        play_round([app for way, app in apps.items() if is_early or way not in OTHER_TOOLS])

    lines = [
        f"{load}: {median(plain.rounds) * 1000:.1f} ms unwatched, in {len(plain.rounds)} rounds,"
        f" after {learnt_from} calls to learn from"
    ]
    if not can_tell(apps):
        lines.append(
            f"  THE CONTROL IS NOT WITHIN {CONTROL_WITHIN:.1%}. Give more --seconds, or use a quieter host"
        )
    for way, app in apps.items():
        if app is not plain:
            # The median hides the few calls that are traced among sampled ones.
            figures = (*slowdown(app, plain), sum(app.rounds) / sum(plain.rounds[: len(app.rounds)]) - 1)
            lines.append("  {}: {:+.1%} ({:+.1%} to {:+.1%}), and {:+.1%} in sum".format(way, *figures))
        if way == "guard" and "auto" in apps:
            lines.append(
                "    against auto: {:+.1%} ({:+.1%} to {:+.1%})".format(*slowdown(app, apps["auto"]))
            )
        if way in ("auto", "events"):
            lines.append(f"    {accuracy(app, apps.get('kernels'))}")
    return lines


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--loads", nargs="+", choices=LOADS, default=list(LOADS))
    parser.add_argument("--ways", nargs="*", choices=WAYS, default=list(WAYS))
    parser.add_argument("--seconds", type=float, default=120, help="the longest that one load is measured")
    parser.add_argument("--learning-seconds", type=float, default=60, help="and that it is learnt before")
    options, chance = parser.parse_args(), random.Random(1)
    with Rig() as rig:
        library, source = rig.folder / "plain_cupti.so", APPS / "workloads/plain_cupti.c"
        subprocess.run(["cc", "-shared", "-fPIC", "-o", library, source, "-ldl"], check=True)
        functions = defaultdict(set)
        for load in options.loads:
            functions[load in WITH_GRAPHS].add(LOADS[load][0])
        groups = {key: start(rig, options.ways, sorted(names), library) for key, names in functions.items()}
        for apps in groups.values():
            for app in apps.values():
                app.process.wait_for("public link", seconds=600)
        for load in options.loads:
            print(*measure(load, groups[load in WITH_GRAPHS], options, chance), sep="\n", flush=True)


if __name__ == "__main__":
    main()
