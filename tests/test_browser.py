"""Gradio 6 in headless Chromium."""

import pytest
from playwright.sync_api import expect
from support import app_command


def press(page, button, text, answer):
    page.get_by_label("text", exact=True).fill(text)
    page.get_by_role("button", name=button, exact=True).click()
    expect(page.get_by_label("answer")).to_have_value(answer, timeout=30_000)


@pytest.mark.parametrize("mode", ["run", "proxy"])
def test_jobs_from_a_browser_and_no_trace_of_its_plumbing(rig, page, mode):
    app = rig.serve(lambda port: app_command("gradio_app.py", port), mode)
    page.goto(app.url)
    press(page, "nap", "0.2", "slept")
    assert app.sink.take("gradio nap").outcome == "ok"
    press(page, "count", "3", "2")
    assert app.sink.take("gradio count").outcome == "ok"
    press(page, "unqueued", "0", "slept")
    assert app.sink.take("gradio unqueued")["gradio.via"] == "run"

    (rig.folder / "speech.bin").write_bytes(bytes(500_000))
    page.locator("input[type=file]").first.set_input_files(rig.folder / "speech.bin")
    page.get_by_role("link", name="KB").wait_for()
    press(page, "measure", "", "500000")
    assert app.sink.take("gradio measure").child("upload")["gpuspan.upload.bytes"] > 500_000

    page.get_by_role("button", name="Record", exact=True).click()
    for _ in range(3):
        page.wait_for_event("response", lambda response: "/stream/" in response.url)
    page.get_by_role("button", name="Stop").click()
    stream = app.sink.take("gradio listen")
    assert stream.outcome == "ok"
    assert stream.child("upload")["gpuspan.step.count"] >= 3
    assert [span for span in app.sink.untaken() if span.name != "gradio listen"] == []


def test_the_browsers_job_is_found_in_jaeger_by_its_trace_id(rig, page, jaeger):
    app = rig.serve(lambda port: app_command("gradio_app.py", port), **jaeger.environment)
    page.goto(app.url)
    with page.expect_response(lambda response: "/queue/join" in response.url) as joined:
        press(page, "nap", "0.1", "slept")
    job = jaeger.job(joined.value.headers["x-trace-id"])
    assert sorted(job["names"]) == ["gradio nap", "postprocess", "preprocess", "queue", "run"]
