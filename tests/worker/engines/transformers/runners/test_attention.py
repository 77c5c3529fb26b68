"""The flash kernel exists only on CUDA. Here its documented contract stands in for it, to check what it is handed."""

import inspect
from functools import partial

import pytest
import torch
from torch.nn.attention.varlen import varlen_attn

from tests.support.tiny_models import tiny_model
from tokenspool_worker.engines.transformers.runners.attention import VarlenKernel
from tokenspool_worker.engines.transformers.runners.packed import PackedRunner
from tokenspool_worker.engines.transformers.runners.probe import Probe
from tokenspool_worker.engines.transformers.runners.runner import Unsuitable


def documented_flash(*arguments, **options):
    given = inspect.signature(varlen_attn).bind(*arguments, **options).arguments
    query, bounds, (left, right) = given["query"], given["cu_seq_q"], given["window_size"]
    assert {given[name].dtype for name in ("cu_seq_q", "cu_seq_k", "seqused_k", "block_table")} == {torch.int32}
    assert (given["max_q"], given["max_k"]) == (bounds.diff().max(), given["seqused_k"].max())
    outputs = []
    for index, (pages, length) in enumerate(zip(given["block_table"], given["seqused_k"], strict=True)):
        queries = query[bounds[index] : bounds[index + 1]]
        keys, values = (given[name][pages].flatten(0, 1)[:length] for name in ("key", "value"))
        behind = torch.arange(length - len(queries), length)[:, None] - torch.arange(length)
        mask = (behind >= -right) & ((behind <= left) | (left < 0))
        heads_first = (each.transpose(0, 1) for each in (queries, keys, values))
        mixed = torch.nn.functional.scaled_dot_product_attention(
            *heads_first, mask, scale=given["scale"], enable_gqa=given["enable_gqa"]
        )
        outputs.append(mixed.transpose(0, 1))
    return torch.cat(outputs)


def test_the_kernel_is_handed_what_gives_the_stock_logits():
    model = tiny_model("mistral", sliding_window=6)
    probe, other_window = (Probe(each, 256, widen=False) for each in (model, tiny_model("mistral", sliding_window=7)))
    runner = PackedRunner(model, "flash", partial(VarlenKernel, flash=documented_flash), page_size=4, int8=False)
    probe.check(runner)
    with pytest.raises(Unsuitable, match="differ"):
        other_window.check(runner)
