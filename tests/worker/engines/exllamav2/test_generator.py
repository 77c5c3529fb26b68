import json
import shutil

import pytest

from tests.worker.engines.conformance.setups import model_for, started
from tests.worker.engines.conformance.stepper import PROMPT, sequence
from tests.worker.engines.conformance.tiny_model import CONTEXT, ROPE_BASE
from tokenspool_shared.errors import StartError

pytestmark = pytest.mark.engines


def generator_of(engine):
    return engine.engine._generator


@pytest.mark.parametrize(("bits", "cache"), [(16, "Cache"), (8, "Cache_Q8"), (6, "Cache_Q6"), (4, "Cache_Q4")])
def test_each_cache_width_serves_within_its_budget(tiny, stock, bits, cache):
    with started("exllamav2", tiny, kv_cache_mb=1, engine_option={"cache_bits": bits}) as engine:
        made = generator_of(engine).cache
        assert type(made).__name__ == f"ExLlamaV2{cache}"
        assert sum(tensor.nbytes for tensor in made.all_tensors()) == engine.info.cache_bytes
        assert 0.85 * 2**20 < engine.info.cache_bytes <= 2**20
        stock.assert_greedy(PROMPT, engine.one().token_ids)


@pytest.mark.parametrize("choice", [{"engine_option": {"gpu_split": "0,1"}}, {"device": "cuda:1"}], ids=str)
def test_a_manual_split_places_the_layers(tiny, choice):
    with started("exllamav2", tiny, **choice) as engine:
        assert {module.device_idx for module in generator_of(engine).model.modules[1:]} == {1}


def test_a_split_that_is_too_small_says_so(tiny):
    refused = pytest.raises(StartError, match=r"Insufficient space.*gpu_split")
    with refused, started("exllamav2", tiny, engine_option={"gpu_split": 0.0001}):
        pass


def test_a_longer_context_stretches_the_rope_of_target_and_draft(tiny):
    changes = {"speculation": "draft", "draft_model": model_for("exllamav2", tiny), "context": 2 * CONTEXT}
    with started("exllamav2", tiny, engine_option={"draft_rope_scale": 2}, **changes) as engine:
        target, draft = generator_of(engine).model.config, generator_of(engine).draft_model.config
        assert (target.scale_pos_emb, target.scale_alpha_value) == pytest.approx((1, 2.63), abs=0.01)
        assert (draft.scale_pos_emb, draft.scale_alpha_value) == (2, 1)
        assert target.rotary_embedding_base == draft.rotary_embedding_base == ROPE_BASE
        assert len(engine.one([70] * (2 * CONTEXT - 3), 9).token_ids) == 3


def test_sequences_that_could_fill_the_context_share_a_small_cache(tiny):
    # Eight pages. Reserved to the context's end, one sequence would take them all.
    with started("exllamav2", tiny, kv_cache_mb=1, context=2 * CONTEXT) as engine:
        answers = [engine.add(sequence([300 + index], 2000)) for index in range(2)]
        engine.step_until(lambda: all(answer.token_ids for answer in answers))
        assert not engine.engine.load().full
        engine.add(sequence([400] * 900, 2000))
        engine.step_until(lambda: engine.engine.load().full)


def test_a_long_answer_crosses_from_one_job_to_the_next(tiny, stock):
    with started("exllamav2", tiny, speculation="ngram", prefix_cache=False) as engine:
        answer = engine.one(max_tokens=520)
        assert (len(answer.token_ids), answer.cached_tokens) == (520, 0)
        stock.assert_greedy(PROMPT, answer.token_ids)
        assert engine.one([*PROMPT, *answer.token_ids], 1).cached_tokens == 0


def test_without_flash_attention_it_runs_one_job_at_a_time(tiny, stock):
    options = {"no_flash_attn": True}
    with pytest.raises(StartError, match="--slots 1"), started("exllamav2", tiny, engine_option=options):
        pass
    with started("exllamav2", tiny, engine_option=options, slots=1) as engine:
        requests = [sequence(), sequence([*PROMPT, 90, 91]), sequence([300])]
        for request, answer in zip(requests, engine.run(*requests), strict=True):
            stock.assert_greedy(request.prompt_ids, answer.token_ids)


def test_an_unknown_architecture_is_not_run_as_a_llama(tiny, tmp_path):
    folder = shutil.copytree(tiny, tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    config = json.loads((folder / "config.json").read_text()) | {"architectures": ["NovelForCausalLM"]}
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(StartError, match="cannot run NovelForCausalLM"), started("exllamav2", folder):
        pass
