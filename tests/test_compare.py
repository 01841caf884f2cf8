"""`gpuspan compare`."""

import pytest
from support import gpu
from support.histories import Run, error_of, json_of, output_of


def figure(function, name, step=None):
    (row,) = [row for row in function["figures"] if (row["figure"], row.get("step")) == (name, step)]
    return row


def test_two_live_runs_by_their_labels(rig, doubles):
    for label, count in [("few", 1), ("many", 6)]:
        app = gpu.serve(rig, doubles, "13", ["--label", label, "--stage", "decode=gpu_app:Recognizer.decode"])
        for _ in range(5):
            gpu.run(app, "staged", count, 10)
        app.stop()
    functions = json_of(rig.folder / "data", "compare", "few", "many")["functions"]
    (staged,) = [function for function in functions if function["name"] == "gradio staged"]
    whole, decode = figure(staged, "gpu_time_ms"), figure(staged, "gpu_time_ms", "asr/decode")
    assert [whole[side]["median"] for side in "ab"] == pytest.approx([50, 150], rel=0.02)
    assert (decode["verdict"], decode["change"]) == ("higher", pytest.approx(5, rel=0.02))
    assert figure(staged, "gpu_time_ms", "punctuation")["verdict"] == "no_clear_change"
    assert figure(staged, "latency_ms", "run")["of"] == "phase"


@pytest.fixture(scope="module")
def batches(tmp_path_factory):
    folder = tmp_path_factory.mktemp("history")
    small, large = Run("300", minutes_ago=90), Run("500", minutes_ago=30)
    for step in range(9):
        small.request("transcribe", [(0, 800)], 1000 + 10 * step, peak=4 << 30)
        large.request("transcribe", [(0, 800)], 800 + 4 * step, peak=6 << 30)
    large.request("transcribe", [], 5, "oom")
    large.request("transcribe", [], 5, "cancelled")
    large.request("new\x1b[2J", [(0, 5)])
    small.store(folder)
    return large.store(folder)


def test_the_answer_is_on_one_line(batches):
    text = output_of(batches, "compare", "300", "500")
    print(text)
    answer = "B has 22% lower latency, 50% higher peak memory. 1 of 11 failed in B, and 0 of 9 in A."
    assert f"\ngradio transcribe: {answer}\n" in text
    assert "B: 9 timed, 1 failed (1 out of memory), 1 cancelled" in text
    assert r"gradio new\u{1b}[2J: called only in B." in text and "\x1b" not in text
    assert "no difference stands out" in output_of(batches, "compare", "300", "300")


def test_json_has_the_spread_and_periods_give_the_same(batches):
    both, lone = functions = json_of(batches, "compare", "300", "500")["functions"]
    latency = figure(both, "latency_ms")
    assert latency["a"] == pytest.approx({"count": 9, "p25": 1020, "median": 1040, "p75": 1060, "p95": 1076})
    assert latency["b"]["count"] == 9 and latency["p_value"] == pytest.approx(2 / 48620)
    assert both["b"] == {"requests": 11, "timed": 9, "failed": 1, "out_of_memory": 1}
    assert "energy_j" not in [row["figure"] for row in both["figures"]]
    assert "a" not in lone
    assert json_of(batches, "compare", "2h..1h", "1h..")["functions"] == functions


@pytest.mark.parametrize(
    ("side", "remedy"),
    [
        ("400", '`gpuspan run --label NAME`. The history has "500", "300". Or give a period'),
        ("1h..2h", "earlier time first"),
        ("soon..later", "give a time ago"),
        ("9h..8h", "no request started"),
    ],
)
def test_a_side_that_names_nothing_is_an_error_with_its_remedy(batches, side, remedy):
    assert remedy in error_of(batches, "compare", "300", side)
