import json
import subprocess
import sys

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.support.tiny_models import request, run, stock_greedy
from tokenspool_shared.errors import StartError
from tokenspool_shared.requests import Grammar
from tokenspool_shared.settings.model import ModelSettings
from tokenspool_worker.engines.transformers.load import load

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(scope="module")
def loaded():
    model = load(ModelSettings(model=MODEL, device="cpu"))
    yield model
    model.engine.close()


def test_a_real_model_describes_itself(loaded):
    info = loaded.info
    assert (info.kernels, info.speculation, info.dtype, info.device) == ("native", "ngram", "bfloat16", "cpu")
    assert (info.context, info.vocab_size, info.layers, info.parameters) == (8192, 49152, 30, 134_515_008)
    assert info.weights_bytes == pytest.approx(2 * info.parameters, rel=0.001)
    assert {"json_schema", "resume_grammar", "prompt_logprobs"} <= info.capabilities


def test_attention_that_is_planned_anew_for_each_shape_is_turned_off(loaded):
    assert not torch.backends.cuda.cudnn_sdp_enabled()


def test_a_real_model_on_the_default_path_says_what_generate_says_in_float32(loaded):
    chat = loaded.tokenizer.render_chat([{"role": "user", "content": "Count from one to ten in words."}], {})
    ids = loaded.tokenizer.encode(chat, add_special_tokens=False)
    [output] = run(loaded.engine, request("a", ids, 20, end_ids=loaded.tokenizer.end_ids))
    assert output.tokens == stock_greedy(AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32), ids, 20)


def test_the_weights_are_in_memory_once():
    script = f"""
import psutil
from tokenspool_shared.settings.model import ModelSettings
from tokenspool_worker.engines.transformers.load import load
before = psutil.Process().memory_info().rss
model = load(ModelSettings(model={MODEL!r}, device="cpu"))
print((psutil.Process().memory_info().rss - before) / model.info.weights_bytes)
"""
    assert float(subprocess.run([sys.executable, "-c", script], capture_output=True, check=True).stdout) < 1.75


def test_a_draft_model_with_another_vocabulary_is_refused_before_any_weights_load(loaded, tmp_path):
    loaded.tokenizer.backend.save_pretrained(tmp_path)
    stored = json.loads((tmp_path / "tokenizer.json").read_text())
    vocab = stored["model"]["vocab"]
    vocab["a"], vocab["b"] = vocab["b"], vocab["a"]
    (tmp_path / "tokenizer.json").write_text(json.dumps(stored))
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    (tmp_path / "model.safetensors").touch()
    with pytest.raises(StartError, match="another vocabulary"):
        load(ModelSettings(model=MODEL, draft_model=str(tmp_path)))


def test_draft_speculation_needs_a_draft_model():
    with pytest.raises(StartError, match="no `draft_model`"):
        load(ModelSettings(model=MODEL, speculation="draft"))


def test_a_context_past_the_models_is_refused():
    with pytest.raises(StartError, match="is 9000, and the model's is 8192"):
        load(ModelSettings(model=MODEL, context=9000))


def test_a_real_tokenizer_follows_a_schema(loaded):
    schema = {"properties": {"ok": {"type": "boolean"}}, "required": ["ok"], "additionalProperties": False}
    grammar = Grammar(json_schema=schema | {"type": "object"})
    [output] = run(loaded.engine, request("a", [1], 30, grammar=grammar, end_ids=loaded.tokenizer.end_ids))
    assert loaded.tokenizer.decode(output.tokens[:-1]) in ('{"ok": true}', '{"ok": false}')
