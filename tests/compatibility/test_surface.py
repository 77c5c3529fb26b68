"""Every released route, command, flag, setting and Python name is still there."""

import json
import os
import subprocess
import sys

import pytest

from tests.compatibility.running import HERE, RELEASES
from tests.compatibility.surface import breaks


@pytest.fixture(scope="module", params=RELEASES, ids=lambda release: release.name)
def surfaces(request, tmp_path_factory):
    """A release's description and today's, which is made where no config file or variable of the developer's is."""
    released = request.param / "surface.json"
    env = {name: value for name, value in os.environ.items() if not name.startswith("TOKENSPOOL_")}
    command = [sys.executable, "-P", HERE / "surface.py", released]
    today = subprocess.check_output(command, cwd=tmp_path_factory.mktemp("surface"), env=env)
    return json.loads(released.read_bytes()), json.loads(today)


def test_the_first_release_is_checked():
    assert "5fb507a" in [release.name for release in RELEASES]


@pytest.mark.parametrize("part", ["routes", "commands", "settings", "names"])
def test_nothing_released_is_lost(surfaces, part):
    released, today = surfaces
    assert released[part]
    assert breaks(released[part], today[part], part) == []


FUNCTION = {"=order": ["a", "b"], "=required": ["a"], "parameters": {"a": {}, "b": {"=default": [1]}}, "choices": ["x"]}


@pytest.mark.parametrize(
    ("change", "found"),
    [
        ({"=order": ["a", "b", "c"], "=required": [], "choices": ["y", "x"], "more": {}}, []),
        ({"=order": ["b", "a"]}, ["f > =order was ['a', 'b'], and is ['b', 'a']"]),
        ({"=required": ["a", "b"]}, ["f > =required has gained b"]),
        ({"choices": ["y"]}, ["f > choices has lost 'x'"]),
        ({"parameters": {"a": {}}}, ["f > parameters > b is gone"]),
        (
            {"parameters": {"a": {}, "b": {"=default": [1, 2]}}},
            ["f > parameters > b > =default was [1], and is [1, 2]"],
        ),
    ],
)
def test_only_growth_passes(change, found):
    assert breaks({"f": FUNCTION}, {"f": FUNCTION | change}) == found
