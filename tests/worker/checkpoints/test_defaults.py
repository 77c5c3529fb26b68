import json
from contextlib import closing
from dataclasses import replace

import gguf
import pytest

from tests.support import scripted_engine
from tests.worker.engines.conformance.setups import settings_for
from tests.worker.engines.conformance.tiny_model import write_tiny_model
from tokenspool_shared.errors import Refusal
from tokenspool_shared.requests import Sampling
from tokenspool_shared.settings.model import ModelSettings
from tokenspool_worker.checkpoints.defaults import read_defaults
from tokenspool_worker.checkpoints.sources import Source
from tokenspool_worker.engines.registry import load_model
from tokenspool_worker.text.sampling import job_defaults, with_usable_defaults


def defaults_of(folder, **config):
    (folder / "generation_config.json").write_text(json.dumps(config))
    return read_defaults(Source("model", folder, None, ""))


def test_the_keys_are_those_that_vllm_reads(tmp_path):
    assert read_defaults(Source("model", tmp_path, None, "")) == Sampling()
    cuts = {"temperature": 0.6, "top_k": 20, "top_p": 0.9, "min_p": 0.1}
    penalties = {"repetition_penalty": 1.1, "presence_penalty": 1, "frequency_penalty": 0.5}
    others = {"do_sample": False, "max_length": 20, "typical_p": 0.5, "ignore_eos": True, "max_tokens": 5}
    found = defaults_of(tmp_path, max_new_tokens=64, **cuts, **penalties, **others)
    assert found == Sampling(max_tokens=64, **cuts, **penalties)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        *(("temperature", value) for value in (-1, 3, "hot", "0.5", True, [1], float("nan"), float("inf"))),
        *(("top_k", value) for value in (0.5, -7, 2**40)),
        ("min_p", 2),
        ("repetition_penalty", 0),
        ("max_new_tokens", 0),
    ],
)
def test_a_nonsensical_value_is_left_out_with_a_warning(tmp_path, caplog, key, value):
    assert defaults_of(tmp_path, top_p=0.9, **{key: value}) == Sampling(top_p=0.9)
    assert key in caplog.text


def test_a_value_that_transformers_refuses_does_not_stop_the_start(tmp_path):
    defaults_of(write_tiny_model(tmp_path), max_new_tokens=0, temperature=0.5)
    loaded = load_model(settings_for("transformers", tmp_path))
    with closing(loaded.engine):
        assert loaded.info.sampling_defaults == Sampling(temperature=0.5)


def test_a_gguf_file_has_its_own_values_and_not_its_neighbours(tmp_path):
    defaults_of(tmp_path, top_p=0.5)
    writer = gguf.GGUFWriter(tmp_path / "m.gguf", "llama")
    writer.add_sampling_temp(0.6)
    writer.add_sampling_top_k(20)
    writer.add_sampling_penalty_repeat(1.05)
    writer.add_sampling_min_p(7)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    found = read_defaults(Source("model", tmp_path, tmp_path / "m.gguf", ""))
    assert found == Sampling(temperature=0.6, top_k=20, repetition_penalty=1.05)


class EngineWithoutTopK(scripted_engine.ScriptedEngine):
    def prepare(self, request):
        if request.sampling.top_k:
            raise Refusal("invalid_value", "It has no top_k.")
        return super().prepare(request)


def test_a_default_that_the_engine_cannot_honour_or_restore_is_left_out(caplog):
    model = scripted_engine.load(ModelSettings())
    offered = Sampling(temperature=0.6, top_k=20, min_p=0.1, presence_penalty=1)
    info = model.info.model_copy(update={"capabilities": frozenset(), "sampling_defaults": offered})
    usable = with_usable_defaults(replace(model, info=info, engine=EngineWithoutTopK({})), ModelSettings())

    assert usable.info.sampling_defaults == Sampling(temperature=0.6)
    assert all(name in caplog.text for name in ("top_k", "min_p", "presence_penalty"))
    assert job_defaults(usable.info, Sampling(), first=Sampling(top_p=0.5, min_p=0.1)) == Sampling(top_p=0.5)
