# shellcheck shell=bash
# Sourced by the other scripts. What they install goes in one cache folder, outside the checkout.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
cache=${XDG_CACHE_HOME:-$HOME/.cache}/gpuspan-dev
# uv compiles no Python, so without this every start of an app would compile Gradio again.
unset PYTHONDONTWRITEBYTECODE

fail() {
    echo "error: $*" >&2
    exit 1
}

need() {
    command -v "$1" >/dev/null || fail "$1 is missing. $2"
}

# Installs uv and py-rattler, which install all else from PyPI and conda-forge.
make_installers() {
    local venv=$cache/installers requirements=$root/tests/requirements/installers.txt
    cmp -s "$requirements" "$venv/requirements.txt" && return
    need python3 "Install Python 3.10 to 3.12, with its venv module."
    python3 -m venv --clear "$venv"
    "$venv/bin/python" -m pip install --quiet --disable-pip-version-check --requirement "$requirements"
    cp "$requirements" "$venv/requirements.txt"
}

# Prints a Python's version, such as 3.11.
version_of() {
    "$1" -c 'import sys; print(*sys.version_info[:2], sep=".")'
}

# make_venv NAME REQUIREMENTS [PYTHON]: builds $cache/NAME, unless it already has these requirements and that Python.
make_venv() {
    local venv=$cache/$1
    if cmp -s "$2" "$venv/requirements.txt"; then
        [ "$venv/bin/python" -ef "${3:-$venv/bin/python}" ] && return
        # The packages suit any build of the same version.
        if [ $# = 3 ] && [ -d "$venv/lib/python$(version_of "$3")" ]; then
            rm -f "$venv"/bin/python{,3,3.*}
            "$3" -m venv --without-pip "$venv"
            return
        fi
    fi
    make_installers
    echo "Installing $2 into $venv" >&2
    rm -rf "$venv"
    "${3:-python3}" -m venv --without-pip "$venv"
    # uv does not read pip's settings, where a machine names its mirror.
    local mirror=${PIP_INDEX_URL:-$("$cache/installers/bin/python" -m pip config get global.index-url 2>/dev/null)}
    # With its cache on the same disk, uv links each file in place of copying it.
    UV_HTTP_TIMEOUT=${UV_HTTP_TIMEOUT:-300} "$cache/installers/bin/uv" pip install --quiet --no-config \
        ${mirror:+--default-index "$mirror"} --cache-dir "$cache/uv" --python "$venv/bin/python" --requirements "$2"
    # This compiles what an app imports, so that no test has to wait for it.
    if grep --quiet ^gradio "$2"; then GRADIO_ANALYTICS_ENABLED=False "$venv/bin/python" -W ignore -c "import gradio"; fi
    cp "$2" "$venv/requirements.txt"
}

# Runs cargo with its intermediate files in the cache, where a fresh clone finds the dependencies compiled.
cached_cargo() {
    need cargo "Install Rust from https://rustup.rs."
    local folder=$cache/cargo
    # Cargo goes by the times of files, and would take another checkout's later build for this one's.
    if ! cmp -s <(echo "$root") "$folder/checkout"; then
        mkdir -p "$folder"
        touch "$root/build.rs"
        echo "$root" >"$folder/checkout"
    fi
    (cd "$root" && CARGO_BUILD_BUILD_DIR=$folder cargo "$@")
}

# Builds the release binary, or the targets that the arguments name, and sets $gpuspan to it.
build_gpuspan() {
    cached_cargo build --release --locked --config profile.release.package.gpuspan.incremental=true "$@"
    # shellcheck disable=SC2034
    gpuspan=${CARGO_TARGET_DIR:-$root/target}/release/gpuspan
}

# The example is built apart, since its dependencies would turn on features that no user's build has.
build_for_tests() {
    build_gpuspan
    build_gpuspan --example axum-cudarc
}

# timed NAME COMMAND...: runs the command, and says how long it took, also in the file $timings.
timed() {
    local TIMEFORMAT="%0R %0U %0S" times status wall user system
    # In a list or a condition, bash would ignore errors inside the command.
    set +e
    { times=$({ time { (set -e; "${@:2}") >&3 2>&4 3>&- 4>&-; }; } 2>&1); } 3>&1 4>&2
    status=$?
    set -e
    read -r wall user system <<<"${times##*$'\n'}"
    printf '%5d s, %4d s of CPU  %s%s\n' "$wall" $((user + system)) "$1" "$([ $status = 0 ] || echo ": FAILED")" |
        tee -a "${timings:-/dev/null}"
    return $status
}

started=()

# Runs a command in the background, where Ctrl-C still ends it.
start() {
    { trap - INT; "$@"; } &
    started+=($!)
}

# Waits for all that was started, and fails if any of it failed.
finish() {
    local pid status=0
    for pid in "${started[@]}"; do wait "$pid" || status=1; done
    started=()
    return $status
}
