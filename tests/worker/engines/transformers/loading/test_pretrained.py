import json
import shutil
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, Gemma3TextConfig, GPT2Config, T5Config

from tests.worker.checkpoints.tiny_gguf import write_gguf
from tokenspool_shared.errors import StartError
from tokenspool_shared.settings.model import ModelSettings
from tokenspool_worker.checkpoints.sources import fetch_model
from tokenspool_worker.engines.support.devices import resolve_device
from tokenspool_worker.engines.transformers.loading.description import weights_bytes
from tokenspool_worker.engines.transformers.loading.options import plan_load
from tokenspool_worker.engines.transformers.loading.pretrained import check_model, load_causal_lm
from tokenspool_worker.engines.transformers.runners.runner import check_context

PROMPT = torch.arange(10, 60)[None]


def load(path, **settings):
    settings = ModelSettings(**{"device": "cpu"} | settings)
    return load_causal_lm(fetch_model(str(path), settings), settings)


def check(path, **settings):
    settings = ModelSettings(**settings)
    return check_model(fetch_model(str(path), settings, weights=False), settings)


def edited(tiny, folder, **changes):
    shutil.copytree(tiny, folder, dirs_exist_ok=True)
    (folder / "config.json").write_text(json.dumps(json.loads((tiny / "config.json").read_text()) | changes))
    return folder


@torch.no_grad()
def logits(model):
    return model(PROMPT).logits.float()


def test_auto_keeps_the_checkpoints_precision(tiny, tmp_path):
    load(tiny, dtype="bfloat16").save_pretrained(tmp_path)
    half, full = load(tmp_path), load(tiny)
    assert (half.dtype, full.dtype, half.training) == (torch.bfloat16, torch.float32, False)
    assert weights_bytes(full) == pytest.approx(4 * full.num_parameters(), rel=1e-3)
    assert weights_bytes(half) == pytest.approx(2 * full.num_parameters(), rel=1e-3)


def test_tied_weights_count_once(tiny):
    model = load(tiny)
    untied = weights_bytes(model)
    model.lm_head.weight = model.model.embed_tokens.weight
    assert weights_bytes(model) == untied - model.lm_head.weight.nbytes


def test_options_reach_the_model(tiny):
    options = [
        "attn_implementation=eager",
        'config_overrides={"rms_norm_eps":0.5}',
        "page_size=16",
        "kv_cache_dtype=int8",
    ]
    model = load(tiny, engine_option=options)
    assert model.config._attn_implementation == "eager"
    assert model.model.norm.variance_epsilon == 0.5


def test_a_device_map_places_each_module(tiny, tmp_path):
    places = {"model": "cpu", "lm_head": "disk"}
    split = load(tiny, device="auto", engine_option={"device_map": places, "offload_folder": str(tmp_path)})
    assert split.hf_device_map == places
    assert torch.allclose(logits(split), logits(load(tiny)), atol=1e-4)
    budget = {"device_map": "auto", "max_memory": {"cpu": "1MB"}, "offload_folder": str(tmp_path)}
    assert "disk" in load(tiny, device="auto", engine_option=budget).hf_device_map.values()


@pytest.mark.parametrize(
    ("given", "rope", "context"),
    [
        ({"rope_scaling": 2}, {"rope_type": "linear", "factor": 2.0}, 2048),
        ({"rope_theta": 9000}, {"rope_type": "default", "rope_theta": 9000.0}, 1024),
        (
            {"rope_scaling": {"type": "yarn", "factor": 4}},
            {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024},
            4096,
        ),
    ],
)
def test_rope_scaling_keeps_the_base_and_widens_the_context(tiny, given, rope, context):
    model = load(tiny, engine_option=given)
    stock = AutoModelForCausalLM.from_pretrained(
        tiny, rope_parameters={"rope_theta": 500.0} | rope, max_position_embeddings=context
    )
    assert model.config.max_position_embeddings == context
    assert torch.allclose(logits(model), logits(stock), atol=1e-4)
    assert not torch.allclose(logits(model), logits(load(tiny)), atol=0.1)


@pytest.mark.parametrize("kind", ["linear", "dynamic", "yarn"])
def test_rope_scaling_allows_a_context_of_the_trained_length_times_the_factor(tiny, kind):
    config = check(tiny, engine_option={"rope_scaling": {"rope_type": kind, "factor": 2}})
    check_context(config, 2048)
    with pytest.raises(StartError, match="the model's is 2048"):
        check_context(config, 2049)


def test_rope_scaling_leaves_sliding_layers_alone(tmp_path):
    Gemma3TextConfig().save_pretrained(tmp_path)
    rope = check(tmp_path, engine_option={"rope_scaling": 2}).rope_parameters
    assert (rope["full_attention"]["rope_type"], rope["sliding_attention"]["rope_type"]) == ("linear", "default")


def test_a_gguf_gives_the_logits_of_its_original(tiny, tmp_path):
    path = write_gguf(tiny, tmp_path / "tiny.gguf")
    assert torch.cosine_similarity(logits(load(path)), logits(load(tiny)), dim=-1).min() > 0.99
    assert load(path, dtype="bfloat16").lm_head.weight.dtype == torch.bfloat16


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"quantize": "gptq:4"}, "no method.*bitsandbytes, quanto, hqq"),
        ({"quantize": ""}, "no method"),
        ({"quantize": "bitsandbytes:3"}, "bitsandbytes:8, bitsandbytes:4"),
        ({"quantize": "quanto"}, "no level"),
        ({"quantize": "hqq:5"}, "no level"),
        ({"device": "tpu"}, "'tpu' is unknown"),
        ({"device": "cuda:99"}, "needs (a GPU|GPU 99)"),
        ({"engine_option": "devicemap=auto"}, "Did you mean device_map"),
        ({"engine_option": "trust_remote_code=true"}, "only --trust-remote-code"),
        ({"engine_option": "weights_only=false"}, "only --trust-remote-code"),
        ({"engine_option": "attn_implementation=org/kernel"}, "--trust-remote-code"),
        ({"engine_option": "use_kernels=true"}, "--trust-remote-code"),
        ({"engine_option": "attn_implementation=fast"}, "'fast' is unknown"),
        ({"engine_option": "attn_implementation=flash_attention_2", "device": "cpu"}, "needs a GPU"),
        ({"engine_option": "group_size=64"}, "only with --quantize hqq"),
        ({"engine_option": "group_size=60", "quantize": "hqq:4"}, "multiple of 8"),
        ({"engine_option": "quant_type=fp4", "quantize": "bitsandbytes:8"}, "only with --quantize bitsandbytes:4"),
        ({"engine_option": "device_map=auto", "quantize": "hqq:4"}, "one device"),
        ({"engine_option": "device_map=auto", "device": "cpu"}, "overrules --device cpu"),
        ({"engine_option": "device_map=even"}, "'even' is unknown"),
        ({"engine_option": {"device_map": {"": 99}}}, "needs (a GPU|GPU 99)"),
        ({"engine_option": {"device_map": "auto", "max_memory": {"99": "1GB"}}}, "needs (a GPU|GPU 99)"),
        ({"engine_option": {"max_memory": {"cpu": "1GB"}}}, "device_map=auto"),
        ({"engine_option": "rope_scaling=0.5"}, "greater than or equal to 1"),
        ({"engine_option": {"rope_scaling": {"rope_type": "wide", "factor": 2}}}, "'wide' is unknown"),
    ],
)
def test_bad_options_stop_before_any_model_is_read(settings, message):
    with pytest.raises(StartError, match=message):
        plan_load(ModelSettings(**settings))


@pytest.mark.parametrize(("method", "module"), [("bitsandbytes",) * 2, ("quanto", "optimum.quanto"), ("hqq",) * 2])
def test_a_missing_quantiser_names_its_extra(monkeypatch, method, module):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(StartError, match=rf"{module}.*pip install.*\[{method}\]"):
        plan_load(ModelSettings(quantize=f"{method}:4"))


def test_auto_takes_a_gpu_only_where_there_is_one():
    assert resolve_device(ModelSettings()).type == ("cuda" if torch.cuda.is_available() else "cpu")


@pytest.mark.parametrize(
    ("changes", "settings", "message"),
    [
        ({"quantization_config": {"quant_method": "awq"}}, {}, r"gptqmodel.*\[gptq\]"),
        ({"quantization_config": {"quant_method": "exl2"}}, {}, "--engine exllamav2"),
        ({"quantization_config": {"quant_method": "novel"}}, {}, "cannot read the novel weights"),
        ({"tokenspool_quantization": {"format": 2}}, {}, "Upgrade Tokenspool"),
        ({"model_type": "novel"}, {}, "novel"),
        ({}, {"engine_option": {"config_overrides": {"depth": 1}}}, "'depth'"),
    ],
)
def test_a_config_that_cannot_work_stops_before_the_weights(tiny, tmp_path, monkeypatch, changes, settings, message):
    monkeypatch.setitem(sys.modules, "gptqmodel", None)
    (edited(tiny, tmp_path, **changes) / "model.safetensors").unlink()
    with pytest.raises(StartError, match=message):
        check(tmp_path, **settings)


def test_the_wrong_architecture_is_named(tmp_path):
    T5Config().save_pretrained(tmp_path)
    with pytest.raises(StartError, match="t5 model, which cannot continue a text"):
        check(tmp_path)
    GPT2Config().save_pretrained(tmp_path)
    with pytest.raises(StartError, match="no rotary positions"):
        check(tmp_path, engine_option="rope_scaling=2")


def test_a_models_own_code_runs_only_with_the_flag(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.setattr(sys, "path", list(sys.path))
    auto_map = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    folder, marker = edited(tiny, tmp_path / "own", model_type="own", auto_map=auto_map), tmp_path / "ran"
    (folder / "own.py").write_text(
        f"from transformers import LlamaConfig, LlamaForCausalLM\nopen({str(marker)!r}, 'w').close()\n"
        "class OwnConfig(LlamaConfig):\n    model_type = 'own'\n"
        "class OwnModel(LlamaForCausalLM):\n    config_class = OwnConfig\n"
    )
    with pytest.raises(StartError, match="allow it with --trust-remote-code"):
        load(folder)
    assert not marker.exists()
    assert type(load(folder, trust_remote_code=True)).__name__ == "OwnModel"
    assert marker.exists()


def test_damaged_weights_are_an_error_and_never_made_up(tiny, tmp_path):
    weights = edited(tiny, tmp_path) / "model.safetensors"
    save_file({name: w for name, w in load_file(tiny / weights.name).items() if name != "lm_head.weight"}, weights)
    with pytest.raises(StartError, match=r"lacks 1 weights .* lm_head\.weight"):
        load(tmp_path)
    weights.write_bytes((tiny / weights.name).read_bytes()[:5000])
    with pytest.raises(StartError, match=r"Cannot load the model .*SafetensorError"):
        load(tmp_path)
