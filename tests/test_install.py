"""Each way to install, from a copy outside the checkout, gives the whole product."""

import os
import shutil
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest
from support import CACHE, ROOT, app_command
from support.gpu import assert_exact, gpu_environment, run, serve
from support.shortages import job

# Unoptimized and with one set of dependencies, or each of the four builds would take ten minutes.
QUICKLY = {
    "CARGO_PROFILE_RELEASE_OPT_LEVEL": "0",
    "CARGO_PROFILE_RELEASE_LTO": "false",
    "CARGO_PROFILE_RELEASE_CODEGEN_UNITS": "16",
    "CARGO_TARGET_DIR": str(CACHE / "install-target"),
}

pytestmark = pytest.mark.timeout(1800)


def call(*command, cwd):
    done = subprocess.run(
        list(map(str, command)),
        cwd=cwd,
        env=os.environ | QUICKLY,
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """What the next commit would hold."""
    folder = tmp_path_factory.mktemp("repository")
    for name in call("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT).splitlines():
        if (ROOT / name).exists():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in (["init"], ["add", "--all"], [*identity, "commit", "--message", "All"]):
        call("git", *command, cwd=folder)
    return folder


def cargo_from_git(repository, folder):
    call(
        "cargo", "install", "--locked", "--git", repository.as_uri(), "--root", folder, "gpuspan", cwd=folder
    )


def cargo_from_crate(repository, folder):
    call("cargo", "package", "--locked", "--no-verify", "--target-dir", folder, cwd=repository)
    (crate,) = folder.glob("package/*.crate")
    with tarfile.open(crate) as archive:
        archive.extractall(folder, filter="data")
    assert {"LICENSE-MIT", "LICENSE-APACHE"} <= set(os.listdir(folder / crate.stem))
    call("cargo", "install", "--locked", "--path", folder / crate.stem, "--root", folder, cwd=folder)


def pip_install(folder, what):
    call(sys.executable, "-m", "venv", folder, cwd=folder)
    call(folder / "bin/pip", "install", "--no-cache-dir", what, cwd=folder)
    code = "import gpuspan\nwith gpuspan.stage('alone'): print(gpuspan.__file__)"
    assert Path(call(folder / "bin/python", "-c", code, cwd=folder).strip()).is_relative_to(folder)


def pip_from_git(repository, folder):
    pip_install(folder, f"git+{repository.as_uri()}")


def pip_from_wheel(repository, folder):
    call(
        Path(sys.executable).with_name("maturin"),
        "build",
        "--release",
        "--locked",
        "--out",
        folder,
        cwd=repository,
    )
    (wheel,) = folder.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        assert {"LICENSE-MIT", "LICENSE-APACHE", "py.typed"} <= {
            Path(name).name for name in archive.namelist()
        }
    pip_install(folder, wheel)


@pytest.mark.parametrize("install", [cargo_from_git, cargo_from_crate, pip_from_git, pip_from_wheel])
def test_the_probe_the_hook_and_the_dashboard_come_along(rig, doubles, repository, tmp_path, install):
    install(repository, tmp_path)
    rig.binary = tmp_path / "bin/gpuspan"
    assert_exact(run(serve(rig, doubles, "13"), "staged", 3, 10), 9, 10)
    rig.start([rig.binary, "replay", "--admin", 0]).wait_for(r"http://127\.0\.0\.1:\d+")


def test_the_hook_in_a_python_3_9_that_has_nothing_of_ours(rig, doubles):
    python = CACHE / "python39/bin/python"
    check = "import importlib.util, sys; print(sys.version_info[:2], importlib.util.find_spec('gpuspan'))"
    assert call(python, "-c", check, cwd=rig.folder) == "(3, 9) None\n"
    environment = gpu_environment(rig, doubles, "13")
    app = rig.serve(lambda port: app_command("failing_app.py", port, python=python), **environment)
    assert job(app, "allocate", "2 0")["gpu.memory.peak_bytes"] == 2 << 30
    assert job(app, "fail", "oom")["error.type"] == "gpu_out_of_memory"
    assert "gpuspan: warning" not in app.output
