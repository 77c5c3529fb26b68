"""AWQ, GPTQ and GGUF checkpoints, packed here by the published formats and judged by their unpacked weights."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.worker.checkpoints.tiny_gguf import write_gguf
from tests.worker.engines.transformers.quantizers.running import (
    assert_generates_like,
    likeness,
    load_engine,
    load_model,
)
from tokenspool_shared.errors import StartError
from tokenspool_worker.engines.transformers.loading.description import weights_bytes

pytestmark = pytest.mark.engines

GROUP = 128
CONFIGS = {
    "awq": {"quant_method": "awq", "bits": 4, "group_size": GROUP, "zero_point": True, "version": "gemm"},
    "gptq": {"quant_method": "gptq", "bits": 4, "group_size": GROUP, "sym": True, "desc_act": False},
}


def pack(values, order=range(8)):
    """Eight 4-bit values of the last axis to an int32."""
    nibbles = values.long().unflatten(-1, (-1, 8))[..., list(order)]
    return (nibbles << torch.arange(0, 32, 4)).sum(-1).int()


def quantize_layer(weight, method):
    """The stored tensors, and the weight that they stand for."""
    groups = weight.T.unflatten(0, (-1, GROUP))  # [group, input, output]
    scales = (groups.abs().amax(1, keepdim=True) / 7).half()
    levels = (groups / scales).round() + 8
    rounded = ((levels - 8) * scales).flatten(0, 1).T
    levels, scales = levels.flatten(0, 1), scales[:, 0]
    if method == "awq":
        order = [0, 2, 4, 6, 1, 3, 5, 7]
        return {"qweight": pack(levels, order), "qzeros": pack(torch.full_like(scales, 8)), "scales": scales}, rounded
    # GPTQ packs along the inputs, and stores each zero point less one.
    stored = {"qweight": pack(levels.T).T, "qzeros": pack(torch.full_like(scales, 7)), "scales": scales}
    return stored | {"g_idx": (torch.arange(len(levels)) // GROUP).int()}, rounded


def write_checkpoints(tiny, folder, method):
    packed, plain = {}, load_file(tiny / "model.safetensors")
    for name, weight in plain.items():
        if name.endswith("_proj.weight"):
            stored, plain[name] = quantize_layer(weight, method)
            packed |= {name.removesuffix("weight") + part: tensor for part, tensor in stored.items()}
        else:
            packed[name] = weight.half()
    for name, tensors in (("packed", packed), ("plain", plain)):
        shutil.copytree(tiny, folder / name)
        save_file({key: value.contiguous() for key, value in tensors.items()}, folder / name / "model.safetensors")
    config = json.loads((tiny / "config.json").read_text()) | {
        "dtype": "float16",
        "quantization_config": CONFIGS[method],
    }
    (folder / "packed/config.json").write_text(json.dumps(config))
    return folder / "packed", folder / "plain"


@pytest.mark.parametrize("method", CONFIGS)
def test_a_packed_checkpoint_generates_as_its_weights_say(tiny, tmp_path, method):
    packed, plain = write_checkpoints(tiny, tmp_path, method)
    model, reference = load_model(packed), load_model(plain)
    assert likeness(model, reference) > 0.999
    assert 0.2 < weights_bytes(model) / weights_bytes(reference) < 0.4
    assert_generates_like(load_engine(packed), reference)
    with pytest.raises(StartError, match=f"stored as {method} already"):
        load_model(packed, quantize="hqq:4")


def test_a_gguf_generates_through_the_engine(tiny, tmp_path):
    path = write_gguf(tiny, tmp_path / "tiny.gguf")
    assert_generates_like(load_engine(path), load_model(path))
