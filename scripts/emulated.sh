# shellcheck shell=bash
# What test-windows and test-arm share. Both install another platform's Python and wheels with
# this platform's tools, since an emulator is slow, and run only Python itself in the emulator.

cd "$(dirname "$0")/.." || exit
export OMP_NUM_THREADS=1
unset PYTHONDONTWRITEBYTECODE

# need_programs DEBIAN_PACKAGES PROGRAM...
need_programs() {
    local packages=$1 program
    shift
    for program in python3.11 "$@"; do
        command -v "$program" > /dev/null && continue
        echo "$program is missing. This needs Python 3.11, and on Debian: $packages" >&2
        exit 1
    done
}

# install_wheels ENVIRONMENT SITE_PACKAGES UV_PLATFORM TORCH_VERSION
# pip would evaluate the wheels' environment markers for this platform. uv can do it for another.
# Ray is left out: it starts servers of its own, which the emulators do not run.
install_wheels() {
    local tools=$1/tools site=$2 platform=$3 torch=$4
    python3.11 -m venv "$tools"
    "$tools/bin/pip" install -q uv
    "$tools/bin/uv" pip install -q --system-certs --python "$tools/bin/python" \
        --python-platform "$platform" --target "$site" --excludes <(echo ray) \
        -r pyproject.toml --extra test --extra nutpie "torch==$torch"
}

# build_core FILE_NAME COMPILER OPTION...
build_core() {
    local folder=src/torchferry/_native sources
    local output=$folder/$1 compiler=$2
    shift 2
    [ -f "$output" ] && [ -z "$(find $folder -name '*.[ch]' -newer "$output")" ] && return
    mapfile -t sources < <(find $folder -name '*.c')
    "$compiler" -shared -O3 -DNDEBUG -fwrapv -Wall "${sources[@]}" "$@" -o "$output"
}

# With no arguments, those of the whole suite.
[ $# -gt 0 ] || set -- -m pytest -q -n 2 --dist loadgroup -m "not slow and not gpu"
