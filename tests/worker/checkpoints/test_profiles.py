from pathlib import Path

import pytest

from tokenspool_shared.errors import StartError
from tokenspool_shared.settings.sources import load_settings
from tokenspool_shared.settings.worker import WorkerSettings
from tokenspool_worker.checkpoints.profiles import apply_profile, shipped_profiles


def applied(profile, **given):
    return apply_profile(WorkerSettings(model="mine", profiles={"mine": profile}, **given))


def test_a_profile_in_the_toml_file_fills_what_no_flag_set(tmp_path):
    config = tmp_path / "tokenspool.toml"
    config.write_text(
        '[profiles.mine]\nmodel = "org/m"\nslots = 4\ncontext = 512\nchat-template = "vicuna"\nmodels_dir = "m"\n'
        "engine_option = {rope_scaling = 2, page_size = 16}\n"
    )
    flags = {"model": "mine", "slots": 32, "engine_option": ["page_size=32"], "name": "w1"}
    settings = apply_profile(load_settings(WorkerSettings, flags, config))
    assert (settings.model, settings.public_name, settings.name) == ("org/m", "mine", "w1")
    assert (settings.slots, settings.context, settings.chat_template) == (32, 512, "vicuna")
    assert settings.models_dir == Path("m")
    assert settings.engine_option == {"rope_scaling": 2, "page_size": 32}
    assert apply_profile(settings) == settings


def test_a_served_name_overrules_the_profiles_name():
    assert applied({"model": "org/m", "served_name": "a"}).public_name == "a"
    assert applied({"model": "org/m", "served_name": "a"}, served_name="b").public_name == "b"


def test_a_profile_may_be_named_after_its_model():
    settings = applied({"slots": 2})
    assert (settings.model, settings.slots) == ("mine", 2)
    assert apply_profile(settings) == settings


def test_other_models_are_left_alone():
    settings = WorkerSettings(model="org/m", profiles={"mine": {"slots": 0}})
    assert apply_profile(settings) is settings


@pytest.mark.parametrize("name", shipped_profiles())
def test_every_shipped_profile_is_valid_and_can_be_replaced(name):
    settings = apply_profile(WorkerSettings(model=name))
    assert "/" in settings.model
    assert settings.public_name == name
    assert apply_profile(WorkerSettings(model=name, profiles={name: {"model": "org/m"}})).model == "org/m"


@pytest.mark.parametrize(
    ("profile", "message"),
    [
        ({"slots": 0}, "'mine' sets slots to 0"),
        ({"dtype": "int3"}, "sets dtype to 'int3'"),
        ({"slotz": 1}, "Did you mean slots"),
        ({"profiles": {}}, "no model setting"),
        ({"model": "cpu-tiny"}, "do not nest"),
    ],
)
def test_a_bad_profile_is_named(profile, message):
    with pytest.raises(StartError, match=message):
        applied(profile)
