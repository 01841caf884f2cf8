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

# Unpacked, since installing the package would start a service. Its own package lists need no root.
unpack_prometheus() (
    folder=$(mktemp -d)
    trap 'rm -rf "$folder"' EXIT
    cd "$folder" || exit
    mkdir -p lists/partial "$cache/bin"
    apt=(apt-get -qq -o "Dir::State::Lists=$folder/lists" -o "Dir::Cache=$folder" -o "APT::Sandbox::User=$(id -un)")
    "${apt[@]}" update
    "${apt[@]}" download prometheus
    # Later releases have it in a package of its own.
    dpkg-deb --contents prometheus_*.deb | grep bin/promtool >/dev/null || "${apt[@]}" download promtool
    for package in *.deb; do dpkg-deb --extract "$package" .; done
    cp usr/bin/prometheus usr/bin/promtool "$cache/bin"
)

# Builds the release binary, or the targets that the arguments name, and sets $gpuspan to it.
build_gpuspan() {
    need cargo "Install Rust from https://rustup.rs."
    cargo build --release --locked "$@" --manifest-path "$root/Cargo.toml"
    # shellcheck disable=SC2034
    gpuspan=${CARGO_TARGET_DIR:-$root/target}/release/gpuspan
}
