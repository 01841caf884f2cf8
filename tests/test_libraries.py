"""The stages that real libraries get with no flag, and that the app is none the different for them."""

import functools
import json
import re
import sys
from types import SimpleNamespace

import httpx
import pytest
from support import CACHE, app_command, free_port, is_listening
from support.gpu import REAL, gpu_environment, run
from support.processes import Rig

# The apps have their own folder: transformers would take `apps/kernels.py` for a package that it knows.
PYTHON = CACHE / "libraries/bin/python"
ONE_THREAD = {"OMP_NUM_THREADS": 1, "OPENBLAS_NUM_THREADS": 1, "CUDA_VISIBLE_DEVICES": ""}

PAINTING = ["encode_prompt", "denoise", "vae_decode", "safety_check"]
SPEECH = [f"automatic-speech-recognition.{step}" for step in ("input", "model", "output")]
TEXT = [f"text-classification.{step}" for step in ("input", "model", "output")]
# The functions of `all_app.py`, and the stages of each in the order of their starts.
STAGES = {
    "funasr": ["vad", "asr", "punctuation"],
    "funasr_speakers": ["vad", "asr", "speaker", "punctuation", "cluster_speakers"],
    "funasr_one_by_one": ["vad", "punctuation"],
    "whisper_lazily": [
        *("load_audio", "vad", "features", "detect_language", "detect_language/encode"),
        *("encode", "decode", "align"),
    ],
    "whisper_batched": ["load_audio", "vad", "features", "encode_and_decode", "encode_and_decode/encode"],
    "two_tasks": ["load_audio", *SPEECH, *TEXT],
    "own_pipeline": TEXT,
    "loader_in_a_fork": TEXT[1:],
    "unet": PAINTING,
    "image_to_image": ["encode_prompt", "vae_encode", *PAINTING[1:]],
    "transformer": PAINTING[:3],
    "unconditional": ["denoise"],
    "interrupted": ["denoise", *TEXT],
    "offloaded": PAINTING,
    "copied": [*PAINTING, "punctuation"],
    "compiled": ["encode_prompt", "denoise", "safety_check"],
    "lifetimes": ["vae_decode"],
    "signatures": [],
    "imported": [],
}


def stages(span):
    """The paths of the stages within it."""
    own = sorted(
        (child for child in span.children if "gpuspan.stage" in child), key=lambda child: child.start
    )
    return [
        path for stage in own for path in (stage.name, *(f"{stage.name}/{more}" for more in stages(stage)))
    ]


@pytest.fixture(scope="module")
def seen():
    """Each function's job, and what the same function gives in a process without gpuspan."""
    with Rig() as rig, Rig() as bare:
        written = bare.folder / "answers.json"
        alone = bare.start(app_command("libraries/all_app.py", written, python=PYTHON), **ONE_THREAD)
        assert alone.popen.wait(500) == 0, alone.output
        app = serve(rig, lambda port: app_command("libraries/all_app.py", port, python=PYTHON), **ONE_THREAD)
        jobs = {name: run(app, name) for name in STAGES}
        return SimpleNamespace(jobs=jobs, unwatched=json.loads(written.read_text()), output=app.output)


def serve(rig, command_for, options=(), **environment):
    """As `Rig.serve`, with more patience: these libraries take long to import."""
    port = free_port()
    app = rig.gpuspan("run", "--upstream", port, *options, "--", *command_for(port), **environment)
    app.wait_until(lambda: is_listening(port), 500)
    return app


@pytest.mark.parametrize("name", STAGES)
def test_a_library_has_its_stages_and_gives_what_it_gives_unwatched(seen, name):
    job = seen.jobs[name]
    assert (stages(job), stages(job.child("run"))) == ([], STAGES[name])
    assert job.output == seen.unwatched[name]


def test_the_functions_really_did_their_work(seen):
    assert seen.unwatched.keys() == STAGES.keys()
    assert "gpuspan: warning: the hook" not in seen.output
    state, *texts = seen.unwatched["whisper_lazily"]
    assert state == "GEN_CREATED"
    for heard in (texts, seen.unwatched["whisper_batched"], seen.unwatched["two_tasks"]):
        assert "quick brown fox" in heard[0].lower()
    assert seen.unwatched["offloaded"] == [seen.unwatched["unet"], 1]
    _, graphs_at_start, graphs, breaks = seen.unwatched["compiled"]
    assert (graphs_at_start, len(graphs), breaks) == (2, 2, 0)
    # Before 3.11, the caller itself holds the arguments.
    assert seen.unwatched["lifetimes"] == [sys.version_info >= (3, 11)] * 2


def test_a_stage_counts_its_passes(seen):
    assert seen.jobs["funasr"].child("run").child("asr")["gpuspan.step.count"] == 3
    assert seen.jobs["two_tasks"].child("run").child("text-classification.model")["gpuspan.step.count"] == 3
    # The subclass's method calls its base's.
    assert "gpuspan.step.count" not in seen.jobs["own_pipeline"].child("run").child(TEXT[2])


@pytest.mark.parametrize("gpu", [None, REAL])
def test_funasr_behind_fastapi_with_the_users_own_options(rig, gpu):
    options = [
        "--timing=kernels",
        "--stage=vad=funasr.models.fsmn_vad_streaming.model:FsmnVADStreaming.inference",
        "--stage=commas=funasr.models.ct_transformer.model:CTTransformer.inference",
        "--stage=wrong_class=funasr.models.seaco_paraformer.model:SeacoParaformer.inference",
    ]
    python, environment = (sys.executable, gpu_environment(rig, None, gpu)) if gpu else (PYTHON, ONE_THREAD)
    app = serve(
        rig, lambda port: app_command("libraries/funasr_app.py", port, python=python), options, **environment
    )

    def transcribe(seconds):
        answer = httpx.get(f"{app.url}/transcribe", params={"seconds": seconds}, timeout=120)
        assert answer.json()
        return answer.headers["x-trace-id"]

    for seconds in (3, 7):
        job = app.sink.take(trace=transcribe(seconds))
        assert stages(job) == ["vad", "asr", "commas"]
    if gpu:
        each = [job.child(name) for name in stages(job)]
        assert job["gpu.time.method"] == "kernels"
        for stage in each:
            assert stage["gpu.kernel.count"] > 0 and stage["gpu.kernel.top"]
            assert 0 < stage["gpu.kernel.time_ms"] <= stage["gpu.time.events_ms"]
        assert sum(stage["gpu.kernel.count"] for stage in each) == job["gpu.kernel.count"]
    app.stop()
    assert re.findall(r"stage (\w+) never ran", app.output) == ["wrong_class"]


@pytest.mark.parametrize("gpu", [None, REAL])
def test_faster_whisper_gets_no_figure_from_the_fragment_that_bears_its_tag(rig, gpu):
    python, environment = (sys.executable, gpu_environment(rig, None, gpu)) if gpu else (PYTHON, ONE_THREAD)
    command = functools.partial(app_command, "libraries/whisper_app.py", python=python)
    app = serve(rig, command, ["--timing=kernels"], **environment)
    for seconds in (3, 40, 7):
        answer = httpx.get(f"{app.url}/transcribe", params={"seconds": seconds}, timeout=120)
        assert answer.json() == ("cuda" if gpu else "cpu")
        job = app.sink.take(trace=answer.headers["x-trace-id"])
        assert stages(job) == ["features", "encode", "decode"]
        assert "gpu.memory.peak_bytes" not in job and "gpu.kernel.count" not in job
        if gpu:
            print(job.ms, {key: value for key, value in job.attributes.items() if key.startswith("gpu.")})
            assert job["gpu.time.method"] == "batch_share"
            assert 0 < job["gpu.time_ms"] < job.ms
