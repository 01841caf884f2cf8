import functools
import os
import signal
import ssl

import pytest
from support.doubles import Doubles
from support.jaeger import Jaeger
from support.processes import Rig

# Under nohup or in the background these are ignored, and every process under test would inherit that.
for number in (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT):
    if signal.getsignal(number) == signal.SIG_IGN:
        signal.signal(number, lambda *_: None)

# Each `httpx.get` would load every trusted certificate, which takes far longer than its request.
ssl.create_default_context = functools.cache(ssl.create_default_context)

# Workers take whole files in turn. The long ones start first, so that all workers end together.
# Files that compute alternate with files that wait, which keeps the cores busy and not crowded.
LONGEST = """
    gradio traffic install bad_host llm_servers sampling webhook guard_admission bad_collector link guard
    libraries incidents chat finding memory probe device explain tagging soak metrics tutorial doctor example
    dashboard calls dashboard_use contention workers engines idle audio running profile browser inference
    streamlit collector full_disk output report allocators socket history gradio_routes bulk llama top hook
    http compare comfyui grpc stages whose_gpu
""".split()  # noqa: SIM905
NEEDING_ROOT = pytest.StashKey[list]()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    places = {f"test_{name}.py": place for place, name in enumerate(LONGEST)}
    items.sort(key=lambda item: places.get(item.path.name, len(places)))
    if os.geteuid() != 0:
        left_out = config.stash[NEEDING_ROOT] = [item for item in items if item.get_closest_marker("root")]
        items[:] = [item for item in items if item not in left_out]
        config.hook.pytest_deselected(items=left_out)


def pytest_terminal_summary(terminalreporter, config):
    if left_out := config.stash.get(NEEDING_ROOT, []):
        terminalreporter.section("deselected, since they need root")
        for item in left_out:
            terminalreporter.line(item.nodeid)


@pytest.fixture
def rig():
    with Rig() as rig:
        yield rig


@pytest.fixture(scope="module")
def browser():
    # Only the environments that run browser tests have Playwright.
    from support.browser import open_browser

    with open_browser():
        yield


@pytest.fixture
def page(browser):
    from support.browser import open_page

    with open_page() as page:
        yield page


@pytest.fixture(scope="session")
def jaeger():
    with Rig() as rig:
        yield Jaeger(rig)


@pytest.fixture(scope="session")
def doubles(tmp_path_factory):
    return Doubles(tmp_path_factory.mktemp("doubles"))
