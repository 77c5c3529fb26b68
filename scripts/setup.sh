#!/bin/sh
# Sets up whatever is missing: .venv/ with the project and one extra, Redis, and for `dev` the tests' programs.
# Usage: scripts/setup.sh [EXTRA]    (default: worker). PYTHON names the interpreter for a new .venv/.
set -eu
cd "$(dirname "$0")/.."

extra=${1:-worker}
venv=.venv

say() { printf '%s\n' "$*" >&2; }
fail() { say "setup: $*"; exit 1; }
has() { command -v "$1" >/dev/null 2>&1; }
is_new_enough() { "$1" -c 'import sys; sys.exit(sys.version_info < (3, 11))' >/dev/null 2>&1; }

as_root() {
    if [ "$(id -u)" = 0 ]; then "$@"; elif has sudo; then sudo "$@"; else return 1; fi
}

apt_install() {
    has apt-get || return 1
    say "Installing the system package $1 with apt-get. This may ask for your password."
    # One broken source fails the update, though the package is still there to be had.
    as_root apt-get update -qq || true
    as_root env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "$1"
}

find_python() {
    if [ -n "${PYTHON:-}" ]; then
        is_new_enough "$PYTHON" || fail "PYTHON=$PYTHON is not Python 3.11 or newer."
        python=$PYTHON
        return
    fi
    for python in python3 python3.13 python3.12 python3.11 python3.14 python; do
        if is_new_enough "$python"; then return; fi
    done
    fail "Python 3.11 or newer was not found. Install it, or name it: PYTHON=/path/to/python make setup"
}

make_venv() {
    if is_new_enough "$venv/bin/python" && [ -e "$venv/bin/pip" ]; then return; fi
    find_python
    say "Making $venv/ with $("$python" --version)."
    if ! "$python" -c 'import ensurepip' 2>/dev/null; then
        # Debian and Ubuntu ship this part of Python apart.
        package=$("$python" -c 'import sys; print("python3.%d-venv" % sys.version_info[1])')
        apt_install "$package" || fail "$python cannot make a virtual environment. Install $package."
    fi
    "$python" -m venv --clear "$venv"
}

install_project() {
    # An editable install names the checkout's path, so moving the checkout counts as a change.
    wanted=$({ pwd -P; cat pyproject.toml constraints.txt; } | cksum)
    stamp="$venv/.installed-$extra"
    if [ "$(cat "$stamp" 2>/dev/null)" = "$wanted" ]; then return; fi
    say "Installing Tokenspool with its '$extra' extra into $venv/. The first time, this takes a few minutes."
    "$venv/bin/python" -m pip install --disable-pip-version-check -c constraints.txt -e ".[$extra]"
    printf '%s\n' "$wanted" >"$stamp"
}

brew_install() {
    has brew || return 1
    say "Installing $1 with Homebrew."
    brew install "$1"
}

conda_redis() {
    if [ ! -x .tools/redis/bin/redis-server ]; then
        for conda in micromamba mamba conda ""; do
            if has "$conda"; then break; fi
        done
        [ -n "$conda" ] || return 1
        say "Installing conda-forge's redis-server into .tools/redis/ with $conda."
        "$conda" create -y -q -p "$PWD/.tools/redis" --override-channels -c conda-forge redis-server || return 1
    fi
    ln -sf ../../.tools/redis/bin/redis-server "$venv/bin/redis-server"
}

install_redis() {
    if has redis-server || has valkey-server || [ -x "$venv/bin/redis-server" ]; then return; fi
    say "Neither redis-server nor valkey-server is on PATH."
    apt_install redis-server || brew_install redis || conda_redis ||
        fail "Redis could not be installed. Install redis-server or valkey-server, and run this again."
}

# The checks lint the Lua, compile the CPU kernels and open the console. What cannot be had fails its check, by name.
install_test_programs() {
    has luacheck || apt_install lua-check || brew_install luacheck || say "luacheck was not found. Install it to lint."
    has cc || apt_install build-essential || say "No C compiler was found. Install gcc or clang."
    has chromium || has chromium-browser || has google-chrome || [ -d "/Applications/Google Chrome.app" ] ||
        apt_install chromium || say "Chromium was not found. Install it for the console's tests."
}

make_venv
install_redis
if [ "$extra" = dev ]; then install_test_programs; fi
install_project
