"""How the app's end is reported, and --restart."""

import os
import re
import signal

import httpx
import pytest
from support import GPUSPAN, app_command, free_port
from support.facts import events, facts


@pytest.fixture
def record(rig):
    return rig.folder / "record"


@pytest.fixture
def run(rig, record):
    def start(*command):
        return rig.gpuspan("run", "--restart", "--upstream", free_port(), "--record", record, "--", *command)

    return start


def ends(record):
    return [(end["status"], end["was_asked"]) for end in facts(record, "app_ended")]


def test_the_app_is_restarted_with_growing_pauses_until_it_succeeds(run, record):
    app = run("sh", "-c", "echo >>runs; case $(wc -l <runs) in 1) kill -9 $$;; 2) exit 127;; esac")
    assert app.popen.wait(20) == 0
    assert ends(record) == [(137, False), (127, False), (0, False)]
    assert re.findall(r"status (\d+). Restarting it in (\d+) s", app.output) == [("137", "1"), ("127", "2")]
    first, second, third = (at for at, kind, _ in events(record) if kind == "app_ended")
    assert (1 <= second - first < 2, 2 <= third - second < 4) == (True, True)


def test_a_moved_app_comes_back_behind_the_same_port(rig):
    port = free_port()
    command = ["sh", "-c", 'echo "pid $$"; exec "$@"', "sh", *app_command("http_app.py", port)]
    app = rig.gpuspan("run", "--listen", port, "--upstream", port, "--", *command, GPUSPAN_RESTART="true")
    app.wait_for_app()
    bound = httpx.get(app.url).json()["bound"]
    os.kill(int(app.wait_for(r"pid (\d+)")[1]), signal.SIGKILL)
    app.wait_for("Restarting")
    assert httpx.get(app.url).status_code == 502
    app.wait_for_app()
    assert httpx.get(app.url).json()["bound"] == bound
    assert app.stop() == 143


@pytest.mark.parametrize("sent", [signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT])
def test_an_app_that_was_told_to_stop_stays_stopped(run, record, sent):
    app = run("sh", "-c", "trap 'exit 9' TERM INT HUP QUIT; echo ready; sleep 60 & wait")
    app.wait_for("ready")
    app.popen.send_signal(sent)
    assert (app.popen.wait(10), ends(record)) == (9, [(9, True)])


def test_another_signal_is_no_request_to_stop(run, record):
    app = run("sh", "-c", "[ -e ran ] && exit; touch ran; echo ready; exec sleep 60")
    app.wait_for("ready")
    app.popen.send_signal(signal.SIGUSR1)
    assert (app.popen.wait(10), ends(record)) == (0, [(128 + signal.SIGUSR1, False), (0, False)])


def test_a_signal_cuts_the_pause_short(run, record):
    app = run("sh", "-c", "echo >>runs; exit $((10 + $(wc -l <runs)))")
    app.wait_for("Restarting it in 4 s")
    app.popen.terminate()
    assert (app.popen.wait(2.5), len(ends(record))) == (13, 3)


def test_a_command_that_cannot_start_is_neither_retried_nor_a_death(run, record):
    app = run("no-such-program")
    assert (app.popen.wait(10), app.output.count("cannot run"), ends(record)) == (127, 1, [])


def test_every_run_gets_the_original_file_limit_and_no_stray_descriptor(rig):
    script = 'echo "limit $(ulimit -Sn)"; ls /proc/$$/fd; [ -e ran ] || { touch ran; exit 1; }'
    command = [GPUSPAN, "run", "--restart", "--upstream", free_port(), "--", "sh", "-c", script]
    limited = ["sh", "-c", 'ulimit -Sn 200; exec "$@"', "sh", *command]
    app = rig.start(limited, GPUSPAN_LISTEN=0, GPUSPAN_ADMIN=0)
    assert app.popen.wait(20) == 0
    lines = [line for line in app.output.splitlines() if not line.startswith("gpuspan: ")]
    assert lines == ["limit 200", "0", "1", "2"] * 2
