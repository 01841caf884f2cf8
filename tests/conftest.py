import signal

import pytest
from support.doubles import Doubles
from support.jaeger import Jaeger
from support.processes import Rig

# Under nohup or in the background these are ignored, and every process under test would inherit that.
for number in (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT):
    if signal.getsignal(number) == signal.SIG_IGN:
        signal.signal(number, lambda *_: None)


@pytest.fixture
def rig():
    with Rig() as rig:
        yield rig


@pytest.fixture
def page():
    # Only the environments that run browser tests have Playwright.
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
