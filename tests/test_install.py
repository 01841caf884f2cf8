"""Each way to install, from a copy outside the checkout, gives the whole product.

Cargo goes by the times of files, so every copy of the repository gets an early one, and three ways take the
build that `scripts/test` has made. The crate has only the files that are published, and could lack one, so it
is compiled anew, unoptimized.
"""

import os
import re
import shlex
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from support import CACHE, ROOT, app_command
from support.gpu import assert_exact, gpu_environment, run, serve
from support.shortages import job

UNOPTIMIZED = ["--config", "profile.release.package.gpuspan.opt-level=0"]
# As `build_gpuspan` has it.
AS_BUILT = ["--config", "profile.release.package.gpuspan.incremental=true"]
STAMP = ["find", ".", "-exec", "touch", "--date=2020-01-01", "{}", "+"]

pytestmark = pytest.mark.timeout(1800)
compiled = []


def call(*command, cwd, **environment):
    settings = {"CARGO_BUILD_BUILD_DIR": CACHE / "cargo", "CARGO_TARGET_DIR": Path(cwd, "target")}
    done = subprocess.run(
        # The compiler's threads would otherwise crowd out the tests that run beside it.
        ["nice", "-n", "4", *map(str, command)],
        cwd=cwd,
        env=os.environ | settings | environment,
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    compiled.extend(re.findall(r"Compiling (\S+) v", done.stdout + done.stderr))
    return done.stdout


@pytest.fixture(scope="module")
def repository():
    """What the next commit would hold. Cargo keeps a clone of each URL, so the place is always the same."""
    folder = CACHE / "repository"
    shutil.rmtree(folder, ignore_errors=True)
    for name in call("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT).splitlines():
        if (ROOT / name).exists():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    call(*STAMP, cwd=folder)
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in (["init"], ["add", "--all"], [*identity, "commit", "--message", "All"]):
        call("git", *command, cwd=folder)
    return folder


def cargo_install(folder, *options):
    folder.mkdir(exist_ok=True)
    call("cargo", "install", "--locked", "--root", folder, *options, cwd=folder)


def cargo_from_git(repository, folder):
    cargo_install(folder, *AS_BUILT, "--git", repository.as_uri(), "gpuspan")


def cargo_from_crate(repository, folder):
    call("cargo", "package", "--locked", "--no-verify", "--target-dir", folder, cwd=repository)
    (crate,) = folder.glob("package/*.crate")
    call("tar", "--extract", "--file", crate, cwd=folder)
    assert {"LICENSE-MIT", "LICENSE-APACHE"} <= set(os.listdir(folder / crate.stem))
    call("find", ".", "-exec", "touch", "{}", "+", cwd=folder / crate.stem)
    cargo_install(folder, *UNOPTIMIZED, "--path", folder / crate.stem)


def pip_install(folder, what, **environment):
    call(sys.executable, "-m", "venv", folder, cwd=folder)
    call(folder / "bin/pip", "install", "--verbose", "--no-cache-dir", what, cwd=folder, **environment)
    code = "import gpuspan\nwith gpuspan.stage('alone'): print(gpuspan.__file__)"
    assert Path(call(folder / "bin/python", "-c", code, cwd=folder).strip()).is_relative_to(folder)


def pip_from_git(repository, folder):
    # pip makes its own clone.
    hook = folder / "template/hooks/post-checkout"
    hook.parent.mkdir(parents=True)
    hook.write_text(f"#!/bin/sh\n{shlex.join(STAMP)}\n")
    hook.chmod(0o755)
    settings = {"GIT_TEMPLATE_DIR": folder / "template", "MATURIN_PEP517_ARGS": shlex.join(AS_BUILT)}
    pip_install(folder, f"git+{repository.as_uri()}", **settings)


def pip_from_wheel(repository, folder):
    maturin = Path(sys.executable).with_name("maturin")
    call(maturin, "build", *AS_BUILT, "--out", folder, cwd=repository)
    (wheel,) = folder.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        assert {"LICENSE-MIT", "LICENSE-APACHE", "py.typed"} <= {
            Path(name).name for name in archive.namelist()
        }
    pip_install(folder, wheel)


@pytest.mark.parametrize("install", [cargo_from_git, pip_from_git, pip_from_wheel, cargo_from_crate])
def test_the_probe_the_hook_and_the_dashboard_come_along(rig, doubles, repository, tmp_path, install):
    install(repository, tmp_path)
    print("Compiled so far:", compiled)
    assert compiled.count("gpuspan") <= 1
    rig.binary = tmp_path / "bin/gpuspan"
    assert_exact(run(serve(rig, doubles, "13"), "staged", 3, 10), 9, 10)
    rig.start([rig.binary, "replay", "--admin", 0]).wait_for(r"http://127\.0\.0\.1:\d+")


def test_the_hook_in_a_python_3_8_that_has_nothing_of_ours(rig, doubles):
    python = CACHE / "gradio4/bin/python"
    check = "import importlib.util, sys; print(sys.version_info[:2], importlib.util.find_spec('gpuspan'))"
    assert call(python, "-c", check, cwd=rig.folder) == "(3, 8) None\n"
    environment = gpu_environment(rig, doubles, "13")
    app = rig.serve(lambda port: app_command("failing_app.py", port, python=python), **environment)
    assert job(app, "allocate", "2 0")["gpu.memory.peak_bytes"] == 2 << 30
    assert job(app, "fail", "oom")["error.type"] == "gpu_out_of_memory"
    assert "gpuspan: warning" not in app.output
