import pytest

from tokenspool_shared.errors import StartError
from tokenspool_shared.models import ModelConfig
from tokenspool_shared.settings.worker import WorkerSettings
from tokenspool_worker.runtime.load_options import for_model, with_config


def configured(flags, **load):
    return with_config(flags, lambda _: ModelConfig(load=load))


def test_the_stored_config_overrides_flags_which_override_the_profile():
    flags = WorkerSettings(model="p", slots=2, context=64, profiles={"p": {"model": "m", "context": 32, "threads": 3}})
    settings = configured(flags, slots=5)
    assert (settings.model, settings.public_name, settings.slots, settings.context, settings.threads) == (
        "m",
        "p",
        5,
        64,
        3,
    )


def test_a_worker_ignores_stored_options_that_name_code():
    settings = configured(WorkerSettings(model="m"), trust_remote_code=True, engine="a:b", llama_server="program")
    assert (settings.trust_remote_code, settings.engine, settings.llama_server) == (False, "auto", None)


@pytest.mark.parametrize("name", ["revision", "draft_model"])
def test_trust_does_not_reach_code_that_was_chosen_over_http(name):
    flags = WorkerSettings(model="m", trust_remote_code=True)
    with pytest.raises(StartError, match=name):
        configured(flags, **{name: "other"})
    assert not for_model(flags, "other", None).trust_remote_code


def test_a_switch_keeps_the_machines_flags_and_drops_the_models():
    flags = WorkerSettings(model="m", served_name="chat", revision="v1", slots=2, device="cpu")
    other = for_model(flags, "other", None)
    assert (other.public_name, other.revision, other.slots, other.device) == ("other", None, 2, "cpu")
    assert for_model(flags, "chat", None) == flags
