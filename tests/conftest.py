import pytest
from support.doubles import Doubles
from support.jaeger import Jaeger
from support.processes import Rig


@pytest.fixture
def rig():
    with Rig() as rig:
        yield rig


@pytest.fixture(scope="session")
def jaeger():
    with Rig() as rig:
        yield Jaeger(rig)


@pytest.fixture(scope="session")
def doubles(tmp_path_factory):
    return Doubles(tmp_path_factory.mktemp("doubles"))
