"""An engine written against the first release loads and serves."""

import pytest

from tests.compatibility.outside.outside_engine import letters
from tests.compatibility.running import ENGINE, variables
from tests.support.stack import Stack, text_of
from tokenspool_shared.errors import StartError
from tokenspool_shared.settings.model import ModelSettings
from tokenspool_worker.engines.interface import LoadedEmbedder, LoadedGenerator, LoadedReranker
from tokenspool_worker.engines.registry import load_model

AS_A_PACKAGE = "tests.compatibility.outside.outside_engine:load"


def test_a_worker_serves_jobs_with_it(tmp_path):
    with Stack(tmp_path) as stack:
        worker = stack.worker("mine", engine=ENGINE, env=variables(), wait=False)
        api = stack.api(env=variables())
        worker.wait_ready()

        job = api.run(messages=[{"role": "user", "content": "[say:Olá, world]"}])
        assert (job["status"], job["text"], job["usage"]["completion_tokens"]) == ("completed", "Olá, world", 12)
        assert text_of(api.events(api.submit(seed=3, max_tokens=24))) == letters(3, 24)
        refused = api.run("[refuse]")["error"]
        assert (refused["code"], refused["message"]) == ("unsupported_parameter", "The outside engine refuses this.")


@pytest.mark.parametrize(
    ("kind", "loaded_as"), [("generate", LoadedGenerator), ("embed", LoadedEmbedder), ("rerank", LoadedReranker)]
)
def test_the_registry_loads_it(kind, loaded_as):
    loaded = load_model(ModelSettings(model="mine", engine=AS_A_PACKAGE, engine_option={"kind": kind}))
    assert isinstance(loaded, loaded_as)
    assert (loaded.info.engine, loaded.info.kind) == ("outside", kind)


def test_its_start_error_reaches_the_caller():
    with pytest.raises(StartError, match="The outside engine has no kind 'paint'"):
        load_model(ModelSettings(model="mine", engine=AS_A_PACKAGE, engine_option={"kind": "paint"}))
