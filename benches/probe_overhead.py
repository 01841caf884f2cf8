"""What the probe costs a request on a real GPU: PYTHONPATH=tests python benches/probe_overhead.py

Four copies of the tests' Whisper app take turns, and each round's times are compared.
"""

import statistics

from support import app_command, free_port
from support.gradio import Session
from support.processes import Rig

ROUNDS = 40
# Clips and tokens: launch-bound, which is the probe's worst case.
ORDER = (1, 30)


def function_seconds(url: str) -> float:
    session = Session(url)
    session.join("transcribe", *ORDER)
    return float(session.finish()["output"]["duration"])


def main() -> None:
    with Rig() as rig:
        ports = {way: free_port() for way in ("plain", "plain again", "kernels", "events")}
        apps = []
        for way, port in ports.items():
            command = app_command("torch_app.py", port)
            watched = ["run", "--upstream", port, "--timing", way, "--", *command]
            apps.append(rig.start(command) if way.startswith("plain") else rig.gpuspan(*watched))
        for app in apps:
            app.wait_for("public link")
        urls = [f"http://127.0.0.1:{port}" for port in ports.values()]
        rounds = [[function_seconds(url) for url in urls] for _ in range(ROUNDS)]
        print(f"plain: {statistics.median(times[0] for times in rounds) * 1000:.0f} ms")
        for place, way in list(enumerate(ports))[1:]:
            print(f"{way}: {statistics.median(times[place] / times[0] for times in rounds) - 1:+.1%}")


if __name__ == "__main__":
    main()
