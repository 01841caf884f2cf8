# shellcheck shell=bash
# Sourced by the other scripts. What they install goes in one cache folder, outside the checkout.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
cache=${XDG_CACHE_HOME:-$HOME/.cache}/gpuspan-dev

fail() {
    echo "error: $*" >&2
    exit 1
}

need() {
    command -v "$1" >/dev/null || fail "$1 is missing. $2"
}

# make_venv NAME REQUIREMENTS: builds $cache/NAME, unless it already has these requirements.
make_venv() {
    local venv=$cache/$1
    cmp -s "$2" "$venv/requirements.txt" && return
    need python3 "Install Python 3.10 or later, with its venv module."
    echo "Installing $2 into $venv" >&2
    python3 -m venv --clear "$venv"
    "$venv/bin/python" -m pip install --quiet --disable-pip-version-check --requirement "$2"
    cp "$2" "$venv/requirements.txt"
}

# Builds the release binary, or the targets that the arguments name, and sets $gpuspan to it.
build_gpuspan() {
    need cargo "Install Rust from https://rustup.rs."
    cargo build --release --locked "$@" --manifest-path "$root/Cargo.toml"
    # shellcheck disable=SC2034
    gpuspan=${CARGO_TARGET_DIR:-$root/target}/release/gpuspan
}
