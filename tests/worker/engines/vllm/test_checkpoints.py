"""Vision checkpoints, and Mistral's own files, for which only this environment has mistral-common."""

import json
import shutil
from importlib.resources import files

import pytest
from safetensors.torch import save_file

from tests.support.tiny_models import stock_greedy, tiny_model
from tests.support.vision_models import write_vision_model
from tests.worker.engines.conformance.setups import settings_for, started
from tests.worker.engines.conformance.stepper import PROMPT, sequence
from tokenspool_shared.settings.model import ModelSettings
from tokenspool_worker.checkpoints.sources import Source, fetch_model
from tokenspool_worker.engines.vllm.load import engine_config
from tokenspool_worker.text.hub_tokenizer import load_tokenizer

pytestmark = pytest.mark.engines

PARAMS = {"dim": 64, "n_layers": 2, "head_dim": 32, "hidden_dim": 88, "n_heads": 2, "n_kv_heads": 2, "norm_eps": 1e-6}
MISTRAL_NAMES = {
    "model.": "",
    "embed_tokens": "tok_embeddings",
    "lm_head": "output",
    "input_layernorm": "attention_norm",
    "post_attention_layernorm": "ffn_norm",
    **{f"self_attn.{letter}_proj": f"attention.w{letter}" for letter in "qkvo"},
    **{f"mlp.{name}_proj": f"feed_forward.w{number}" for number, name in enumerate(("gate", "down", "up"), 1)},
}


def copy_tekken(folder):
    return shutil.copyfile(files("mistral_common") / "data/tekken_240911.json", folder / "tekken.json")


def greedy(folder):
    with started("vllm", folder) as engine:
        answer = engine.add(sequence(end_ids=frozenset()))
        engine.step_until(lambda: answer.ended)
    return answer.token_ids


def test_a_vision_checkpoint_gives_the_stock_models_text(tmp_path):
    stock = write_vision_model(tmp_path, "idefics3")
    (tmp_path / "model.safetensors").unlink()
    stock.save_pretrained(tmp_path, max_shard_size="300KB")
    # As in Mistral's repositories, its own files lie beside those of transformers.
    (tmp_path / "params.json").write_text("{}")
    (tmp_path / "consolidated.safetensors").write_text("unread")
    assert greedy(tmp_path) == stock_greedy(stock, PROMPT, 12, eos_token_id=None)


def test_a_checkpoint_in_mistrals_own_format_gives_the_stock_models_text(tmp_path):
    stock = tiny_model("mistral", vocab_size=2**17, num_attention_heads=2, sliding_window=None)
    limits = {"vocab_size": 2**17, "rope_theta": 10_000.0, "max_position_embeddings": 256}
    (tmp_path / "params.json").write_text(json.dumps(PARAMS | limits))
    copy_tekken(tmp_path)
    # The settings are checked before the weights are downloaded.
    settings = settings_for("vllm", tmp_path)
    assert engine_config(settings, fetch_model(settings.model, settings, weights=False), None)

    weights = {}
    for name, weight in stock.state_dict().items():
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            # Mistral rotates neighbouring rows of a head, and transformers its two halves.
            weight = weight.reshape(2, 2, 16, 64).swapaxes(1, 2).reshape(64, 64)
        for theirs, ours in MISTRAL_NAMES.items():
            name = name.replace(theirs, ours)
        weights[name] = weight
    save_file(weights, tmp_path / "consolidated.safetensors")
    assert greedy(tmp_path) == stock_greedy(stock, PROMPT, 12)


def test_tekken_alone_gives_the_prompt_that_mistral_common_does(tmp_path):
    from mistral_common.protocol.instruct.request import ChatCompletionRequest
    from mistral_common.tokens.tokenizers.mistral import MistralTokenizer

    reference = MistralTokenizer.from_file(copy_tekken(tmp_path))
    tokenizer = load_tokenizer(Source("model", tmp_path, None, ""), ModelSettings())
    turns = [("system", "Be brief."), ("user", "iPhone's 2024 café?"), ("assistant", "漢字 🙂"), ("user", "And?")]
    messages = [{"role": role, "content": content} for role, content in turns]
    expected = reference.encode_chat_completion(ChatCompletionRequest(messages=messages)).tokens
    assert tokenizer.encode(tokenizer.render_chat(messages, {}), add_special_tokens=False) == expected
    assert tokenizer.end_ids == {2}
