"""What each feature and the probe depend on. Without `sidecar`, only the library is built."""

import re
import subprocess

from support import CACHE, ROOT

HEAVY = {"aws-lc-sys", "clap", "hyper", "libsqlite3-sys", "ratatui", "tokio", "tonic"}


def crates(*options):
    command = ["cargo", "tree", "--locked", "--edges", "normal,build", "--prefix", "none", *options]
    lines = subprocess.run(command, cwd=ROOT, check=True, stdout=subprocess.PIPE, text=True).stdout
    return {line.split()[0] for line in lines.splitlines()}


def test_the_library_alone_needs_none_of_the_sidecars_heavy_crates():
    library = crates("--no-default-features")
    assert (HEAVY - crates(), HEAVY & library) == (set(), set())
    assert {"cudarc", "tracing-opentelemetry"} <= library


def test_the_library_alone_compiles_with_no_warning_and_no_probe():
    target = CACHE / "library"
    command = ["cargo", "check", "--locked", "--no-default-features", "--lib", "--target-dir", target]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    assert (done.returncode, "warning: `gpuspan`" in done.stderr) == (0, False), done.stderr
    assert list(target.glob("debug/build/gpuspan-*/out/probe")) == []
    assert list(target.glob("debug/build/gpuspan-*/out")) != []


def test_only_its_feature_builds_jemalloc():
    assert crates("--features", "jemalloc") - crates() == {"tikv-jemalloc-sys", "tikv-jemallocator"}


def test_the_probe_is_built_with_the_dependencies_that_lint_and_the_tests_see():
    def dependencies(name):
        table = re.search(r"^\[dependencies\]\n(.*?)^\[", (ROOT / name).read_text(), re.M | re.S)[1]
        return {line.replace(", optional = true", "") for line in table.splitlines() if line}

    of_probe = dependencies("build.rs")
    assert of_probe and of_probe <= dependencies("Cargo.toml")
