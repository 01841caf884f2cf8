"""The example, started as the README says, transcribes real speech."""

import subprocess

from support import GPUSPAN, ROOT, clean_environment, free_port

RUN = ROOT / "examples/gradio-proxy/run"


def test_several_users_get_transcripts_and_traces(rig):
    speech = rig.folder / "speech.wav"
    subprocess.run(["espeak-ng", "-s", "130", "-w", speech, "Hello world. This is a test."], check=True)
    sink, port = rig.sink(), free_port()
    command = [RUN, "--listen", "0", "--admin", "0", "--upstream", port]
    app = rig.start(command, APP_PORT=port, TEST_GPUSPAN=GPUSPAN, **sink.environment)
    app.wait_for("To create a public link", seconds=500)
    users = [RUN, "users", app.wait_for(r"listening on (http://[\d.:]+)")[1], "--users", "2", "--rounds", "1"]
    said = subprocess.check_output([*users, "--audio", speech], env=clean_environment(), text=True)
    assert said.lower().count("this is a test") == 2
    jobs = [sink.take("gradio transcribe") for _ in range(2)]
    for job in jobs:
        assert {child.name for child in job.children} >= {
            "upload",
            "queue",
            "preprocess",
            "run",
            "postprocess",
        }
    assert jobs[0]["session.id"] != jobs[1]["session.id"]
    assert sink.resource["service.name"] == "speech-to-text"
