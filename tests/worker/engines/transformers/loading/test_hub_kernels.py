import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support.tiny_models import tiny_model
from tests.worker.engines.transformers.loading.test_pretrained import check, edited, load, logits
from tokenspool_shared.errors import StartError


@pytest.mark.parametrize("method", ["mxfp4", "fp8"])
def test_weights_stay_packed_for_a_hub_kernel_only_with_trust(tiny, tmp_path, method, caplog):
    folder = edited(tiny, tmp_path, quantization_config={"quant_method": method})
    assert "dequantize" not in check(folder, trust_remote_code=True).quantization_config
    assert "unpacked" not in caplog.text
    assert check(folder).quantization_config["dequantize"]
    assert "--trust-remote-code keeps them packed" in caplog.text


def test_an_mxfp4_checkpoint_is_unpacked_and_runs(tmp_path):
    tiny_model("gpt_oss", intermediate_size=64, dtype=torch.bfloat16).save_pretrained(tmp_path)
    weights = load_file(tmp_path / "model.safetensors")
    for name in [name for name in weights if name.endswith(("gate_up_proj", "down_proj"))]:
        experts, inputs, outputs = weights.pop(name).shape
        # Each byte holds the code for 1.0 twice, and each block of 32 is scaled by 2 ** (124 - 127).
        weights[f"{name}_blocks"] = torch.full((experts, outputs, inputs // 32, 16), 0x22, dtype=torch.uint8)
        weights[f"{name}_scales"] = torch.full((experts, outputs, inputs // 32), 124, dtype=torch.uint8)
    save_file(weights, tmp_path / "model.safetensors")
    config = json.loads((tmp_path / "config.json").read_text()) | {"quantization_config": {"quant_method": "mxfp4"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    model = load(tmp_path)
    assert model.model.layers[0].mlp.experts.down_proj.unique().tolist() == [0.125]
    assert logits(model).isfinite().all()


def test_weights_that_only_a_hub_kernel_reads_need_trust(tiny, tmp_path):
    folder = edited(tiny, tmp_path, quantization_config={"quant_method": "fbgemm_fp8"})
    with pytest.raises(StartError, match=r"fbgemm_fp8 weights .* Hub.*--trust-remote-code"):
        check(folder)
    assert check(folder, trust_remote_code=True).model_type == "llama"


@pytest.mark.parametrize("attention", ["someone/attention", "flash_attention_2"])
def test_a_config_cannot_name_a_hub_kernel(tiny, tmp_path, attention):
    folder = edited(tiny, tmp_path, attn_implementation=attention, experts_implementation="sonicmoe")
    trusted, config = check(folder, trust_remote_code=True), check(folder)
    assert (trusted._attn_implementation, trusted._experts_implementation) == (attention, "sonicmoe")
    assert (config._attn_implementation, config._experts_implementation) == (None, None)
    assert load(folder).config._attn_implementation == "sdpa"


def test_experts_from_the_hub_need_trust(tiny):
    with pytest.raises(StartError, match=r"experts_implementation=sonicmoe .*--trust-remote-code"):
        check(tiny, engine_option={"experts_implementation": "sonicmoe"})
