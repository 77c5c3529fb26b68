#!/bin/sh
# Tests the engines that need more than .venv. Run it from the repository's root, after `make setup`.
#
#   tests/worker/engines/run.sh [setup] [llama_server] [exllamav2] [vllm]
#
# With no engine named it takes all three. `setup` only builds their environments. PYTEST_ADDOPTS reaches pytest.
set -eu

LLAMA_CPP='llama.cpp=9222=cpu*'

# A thin environment that sees .venv's packages, torch among them, and shadows those that it pins.
build_environment() {
    name=$1
    shift
    home=.venvs/$name
    requirements=tests/worker/engines/$name/requirements.txt
    packages='import sysconfig; print(sysconfig.get_path("purelib"))'
    base=$(.venv/bin/python -c "$packages")
    stamp=$(echo "$base" "$@" | cat - "$requirements" | cksum)
    [ "$(cat "$home/stamp" 2>/dev/null)" = "$stamp" ] && return
    echo "Building $home"
    .venv/bin/python -m venv --clear --without-pip "$home"
    echo "import site; site.addsitedir('$base')" > "$("$home/bin/python" -c "$packages")/base.pth"
    "$home/bin/python" -m pip install -qq --no-deps --no-build-isolation -r "$requirements" "$@"
    echo "$stamp" > "$home/stamp"
}

install_llama_cpp() {
    home=$PWD/.tools/llama.cpp
    [ "$(cat "$home/stamp" 2>/dev/null)" = "$LLAMA_CPP" ] && return
    command -v micromamba > /dev/null || { echo "Install micromamba: llama.cpp comes from conda-forge." >&2; exit 1; }
    echo "Installing llama.cpp into $home"
    rm -rf "$home"
    micromamba create -y -q -p "$home" --override-channels -c conda-forge "$LLAMA_CPP"
    echo "$LLAMA_CPP" > "$home/stamp"
}

only_setup=
if [ "${1-}" = setup ]; then
    only_setup=yes
    shift
fi
[ $# -gt 0 ] || set -- llama_server exllamav2 vllm

export MAMBA_ROOT_PREFIX="$PWD/.tools/mamba" OMP_WAIT_POLICY=PASSIVE VLLM_HOST_IP=127.0.0.1
failed=
for engine in "$@"; do
    python=.venvs/$engine/bin/python
    case $engine in
        llama_server) install_llama_cpp; python=.venv/bin/python ;;
        exllamav2) build_environment exllamav2 ;;
        vllm) build_environment vllm -e tests/worker/engines/vllm/cpu_plugin ;;
        *) echo "There is no engine '$engine'. Name llama_server, exllamav2 or vllm." >&2; exit 2 ;;
    esac
    if [ -z "$only_setup" ]; then
        "$python" -m pytest -q -m engines -k "$engine" tests/worker/engines/conformance "tests/worker/engines/$engine" || failed="$failed $engine"
    fi
done
[ -z "$failed" ] || { echo "Failed:$failed" >&2; exit 1; }
