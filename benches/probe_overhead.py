"""What watching costs a request on a real GPU: scripts/bench probe_overhead [--loads NAME...]

Copies of one app take turns on the same cores, and each round's times are compared. A round gives every copy
the same fresh input. A second unwatched copy is the control: a load is measured until that reads 0 closely
enough to tell a small cost, or until its time is up. All copies have one seed for hashes and no random
addresses, since those alone made two equal copies differ by 5%.

--profile also samples the stacks of the app's own threads. That says where a cost lies, and a noisy host
disturbs it less, since it slows all parts of a process alike.
"""

import argparse
import json
import math
import os
import random
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import repeat
from pathlib import Path
from statistics import median

import httpx
from support import app_command, app_library, eventually, free_port
from support.processes import Process, Rig
from support.prometheus import page_of, values
from support.sink import Sink, Span

OPTIONS = {**{way: ["--timing", way] for way in ("auto", "kernels", "events", "off")}, "guard": ["--guard"]}
# For each load: the app's function, how many users call it at once, and how often each does in a round.
LOADS = {
    **{name: (name, 1, 1) for name in ("encode", "clips", "mixed", "chat", "compiled", "graph", "unet")},
    "users": ("chat", 4, 2),
    "batching": ("batching", 4, 2),
    # Blockers can be compared only while every copy has its requests in the same order.
    "crowd": ("crowd", 4, 1),
}
# These get apps of their own, since a graph or an engine changes how the rest of its process is watched.
APART = {"compiled": "graphs", "graph": "graphs", "batching": "engine"}
# Users begin a round so far apart, which lets each launch its first kernels alone. None pauses between calls.
USERS_APART_SECONDS = 0.04
DELAYED_MS = 100
# `--timing auto` learns until so many calls in a row are sampled, as a server that is left on has.
SAMPLED_IN_A_ROW, MOST_CALLS_TO_LEARN = 16, 150
# These cost so much that a few rounds show it. `kernels` also gives the true GPU times.
MOST_ROUNDS = {"profiler": 3, "cupti": 6, "kernels": 40}
WAYS = (*OPTIONS, "cupti", "profiler")
FEWEST_ROUNDS = 40
# Reading the stacks takes as long as a short request.
ROUNDS_PER_PROFILE = 16
CONTROL_WITHIN = 0.007
SAME_LAYOUT = ["env", "PYTHONHASHSEED=0", "setarch", "--addr-no-randomize"]


@dataclass(eq=False)
class App:
    process: Process
    client: httpx.Client
    sink: Sink | None
    # Of the current load: each round's seconds, each call's trace by its seed, and its stacks by their part.
    rounds: list[float] = field(default_factory=list)
    traces: dict[int, str] = field(default_factory=dict)
    samples: Counter[str] = field(default_factory=Counter)

    def call(self, function: str, seed: int) -> float:
        """Returns the seconds that the function took."""
        # Gradio's queue would add a tenth of a second of polling to each turn.
        answer = self.client.post(f"/gradio_api/run/{function}", json={"data": [seed]}).raise_for_status()
        self.traces[seed] = answer.headers.get("x-trace-id", "")
        return float(answer.json()["duration"])

    def play(self, function: str, seeds_by_user: list[list[int]]) -> None:
        def user(place: int, seeds: list[int]) -> float:
            time.sleep(place * USERS_APART_SECONDS)
            return sum(self.call(function, seed) for seed in seeds)

        with ThreadPoolExecutor(len(seeds_by_user)) as users:
            each = users.map(user, range(len(seeds_by_user)), seeds_by_user)
            self.rounds.append(sum(each) / sum(map(len, seeds_by_user)))

    def cpu_by_part(self) -> Counter[str]:
        """Samples of its stacks since the last call."""
        answer = self.client.post("/gradio_api/run/cpu_by_part", json={"data": [0]}).raise_for_status()
        return Counter(json.loads(answer.json()["data"][0]))

    def is_learning(self) -> bool:
        """By the calls that have been exported so far."""
        assert self.sink is not None
        jobs = [job for job in self.sink.untaken() if job.trace in self.traces.values()][-SAMPLED_IN_A_ROW:]
        sampled = sum(job.attributes.get("gpu.time.method") == "sampled" for job in jobs)
        return sampled < SAMPLED_IN_A_ROW and len(self.traces) < MOST_CALLS_TO_LEARN

    def jobs(self) -> dict[int, Span]:
        """By their seeds."""
        assert self.sink is not None
        sink, wanted = self.sink, set(self.traces.values())
        eventually(lambda: wanted <= {job.trace for job in sink.untaken()})
        jobs = {job.trace: job for job in sink.untaken()}
        return {seed: jobs[trace] for seed, trace in self.traces.items()}

    def gpu_times(self) -> dict[int, tuple[str, float | None]]:
        """The method and the figure of each call, by its seed."""
        jobs = ((seed, job.attributes) for seed, job in self.jobs().items())
        return {seed: (job.get("gpu.time.method", "none"), job.get("gpu.time_ms")) for seed, job in jobs}

    def blocker(self, job: Span) -> int | None:
        """The seed of the call that the job waited for longest."""
        trace = job.attributes.get("gpu.wait.blocker.trace_id")
        return next((seed for seed, its in self.traces.items() if its == trace), None)


def start(rig: Rig, ways: list[str], functions: list[str], cupti: Path, stacks: Path) -> dict[str, App]:
    apps = {}
    for way in ("plain", "control", *ways):
        port, watcher = free_port(), {"cupti": cupti, "profiler": "profiler"}.get(way, "none")
        command = [*SAME_LAYOUT, *app_command("workloads/app.py", port, watcher, stacks, *functions)]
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
    both = ((ours[seed][1], true_ms) for seed, (_, true_ms) in exact.items())
    pairs = [(ms, true_ms) for ms, true_ms in both if true_ms and ms is not None]
    if not pairs:
        return methods
    close = sum(abs(ms / true_ms - 1) <= 0.05 for ms, true_ms in pairs) / len(exact)
    total = sum(ms for ms, _ in pairs) / sum(true_ms for _, true_ms in pairs) - 1
    return f"{methods}; {close:.0%} of {len(exact)} within 5% of kernels, and {total:+.1%} in sum"


def while_sampled(app: App, plain: App) -> list[str]:
    """For one user, whose rounds are its calls. A young server still traces those that bring a new size."""
    methods = [method for method, _ in app.gpu_times().values()]
    rounds = zip(methods, app.rounds, plain.rounds, strict=True)
    changes = [ours / theirs - 1 for method, ours, theirs in rounds if method == "sampled"]
    return [f"    while sampled: {median(changes):+.1%}"] if 0 < len(changes) < len(methods) else []


def profile(app: App) -> str:
    samples = app.samples.copy()
    own = samples.pop("app", 0)
    shares = (f"{part} {count / own:.1%}" for part, count in sorted(samples.items()))
    return f"beside the {own} samples in the app's own code: {', '.join(shares) or 'none'}"


def blockers(app: App, truth: App) -> str:
    """Of the calls that were delayed with every kernel recorded, for how many it names the same blocker."""
    ours, exact = app.jobs(), truth.jobs()
    delayed = [seed for seed, job in exact.items() if job.attributes.get("gpu.wait_ms", 0) > DELAYED_MS]
    same = sum(app.blocker(ours[seed]) == truth.blocker(exact[seed]) for seed in delayed)
    return f"{len(delayed)} waited over {DELAYED_MS} ms for the GPU, and {same} of them name the same blocker"


def measure(
    load: str, all_apps: dict[str, App], options: argparse.Namespace, chance: random.Random
) -> list[str]:
    function, users, calls = LOADS[load]
    # PyTorch has one profiler for a process, so it cannot be around several requests at once.
    apps = {way: app for way, app in all_apps.items() if users == 1 or way != "profiler"}

    def draw_seeds() -> list[list[int]]:
        return [[chance.randrange(1 << 40) for _ in range(calls)] for _ in range(users)]

    def play_round(players: list[App]) -> None:
        seeds = draw_seeds()
        for app in chance.sample(players, len(players)):
            app.play(function, seeds)
            if options.profile and len(app.rounds) % ROUNDS_PER_PROFILE == 1:
                app.samples += app.cpu_by_part()

    for app in apps.values():
        app.call("pin", os.cpu_count() or 1)
        app.traces = {}
    deadline = time.monotonic() + options.learning_seconds
    learners = [app for way, app in apps.items() if way in ("auto", "guard")]
    others = [app for way, app in apps.items() if app not in learners and way != "profiler"]
    while True:
        seeds = draw_seeds()
        for app in learners:
            app.play(function, seeds)
        # Libraries plan each new size once, so all must meet the same ones. These may share the GPU for it.
        with ThreadPoolExecutor(len(others)) as pool:
            list(pool.map(App.play, others, repeat(function), repeat(seeds)))
        if time.monotonic() > deadline or not any(app.is_learning() for app in learners):
            break
    learnt_from = max((len(app.traces) for app in learners), default=0)
    for app in apps.values():
        # One more core is for the probe's thread and CUPTI's.
        app.call("pin", users + 1)
        app.rounds, app.traces, app.samples = [], {}, Counter()
        if options.profile:
            app.cpu_by_part()
    deadline, plain = time.monotonic() + options.seconds, apps["plain"]
    while not plain.rounds or (time.monotonic() < deadline and not can_tell(apps)):
        play_round([app for way, app in apps.items() if len(app.rounds) < MOST_ROUNDS.get(way, math.inf)])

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
        if options.profile and way != "plain":
            app.samples += app.cpu_by_part()
            lines.append(f"    {profile(app)}")
        if way == "auto":
            estimates = values(page_of(app.process), "gpuspan_probe_overhead_ratio")
            lines += [f"    by its own estimate: {share:+.1%}" for share in estimates]
            lines += while_sampled(app, plain) if users == 1 else []
        if way == "guard" and "auto" in apps:
            lines.append(
                "    against auto: {:+.1%} ({:+.1%} to {:+.1%})".format(*slowdown(app, apps["auto"]))
            )
        if way in ("auto", "events"):
            lines.append(f"    {accuracy(app, apps.get('kernels'))}")
            if users > 1 and "kernels" in apps:
                lines.append(f"    {blockers(app, apps['kernels'])}")
    return lines


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--loads", nargs="+", choices=LOADS, default=list(LOADS))
    parser.add_argument("--ways", nargs="*", choices=WAYS, default=list(WAYS))
    parser.add_argument("--seconds", type=float, default=120, help="the longest that one load is measured")
    parser.add_argument("--learning-seconds", type=float, default=60, help="and that it is learnt before")
    parser.add_argument("--profile", action="store_true")
    options, chance = parser.parse_args(), random.Random(1)
    with Rig() as rig:
        libraries = [app_library(f"workloads/{name}.c", rig.folder) for name in ("plain_cupti", "stacks")]
        functions = defaultdict(set)
        for load in options.loads:
            functions[APART.get(load)].add(LOADS[load][0])
        groups = {key: start(rig, options.ways, sorted(its), *libraries) for key, its in functions.items()}
        for apps in groups.values():
            for app in apps.values():
                app.process.wait_for("public link", seconds=600)
        for load in options.loads:
            print(*measure(load, groups[APART.get(load)], options, chance), sep="\n", flush=True)


if __name__ == "__main__":
    main()
