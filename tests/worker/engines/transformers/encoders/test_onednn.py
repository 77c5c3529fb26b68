"""The oneDNN layers against the plain ones."""

import pytest
import torch
from transformers import BertConfig
from transformers.models.bert.modeling_bert import BertIntermediate

from tokenspool_worker.engines.transformers.encoders import onednn
from tokenspool_worker.engines.transformers.encoders.onednn import use_onednn


@pytest.mark.parametrize("room_to_pack", [0, 2**20])
@torch.inference_mode()
def test_moved_layers_give_the_plain_result_also_on_strided_rows(monkeypatch, room_to_pack):
    monkeypatch.setattr(onednn, "_MOST_PACKED_BYTES", room_to_pack)
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(24, 40), torch.nn.Linear(40, 1, bias=False))
    inputs = [torch.randn(3, 7, 24), torch.randn(3, 7, 24)[:, 0], torch.randn(7, 3, 24).transpose(0, 1)]
    expected = [model(rows) for rows in inputs]
    assert use_onednn(model) == torch.backends.mkldnn.is_available()
    for rows, plain in zip(inputs, expected, strict=True):
        torch.testing.assert_close(model(rows), plain)


@pytest.mark.parametrize("activation", ["gelu", "gelu_new", "relu", "silu"])
@torch.inference_mode()
def test_only_the_exact_gelu_is_fused_with_its_layer(activation):
    torch.manual_seed(0)
    block = BertIntermediate(BertConfig(hidden_size=24, intermediate_size=40, hidden_act=activation))
    rows = torch.randn(3, 7, 24)
    expected = block(rows)
    moved = use_onednn(block)
    assert ("forward" in vars(block)) == (moved and activation == "gelu")
    torch.testing.assert_close(block(rows), expected)


def test_layers_of_other_types_stay_plain():
    assert not use_onednn(torch.nn.Linear(4, 4, dtype=torch.bfloat16))
