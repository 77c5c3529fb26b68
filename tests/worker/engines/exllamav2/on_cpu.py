"""ExLlamaV2 without a GPU: `--engine tests.worker.engines.exllamav2.on_cpu:load`.

Its config, tokenizer, device map, caches, page table, generator and jobs are real. Its CUDA extension, the copying of
weights to a GPU and the forward pass are replaced. The forward pass keeps token ids where the keys would be, and runs
transformers on the ids that it reads back, so a fault in paging or cache sharing changes the output.
"""

import sys
from types import ModuleType
from unittest import mock

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from tokenspool_worker.engines.exllamav2 import load as loading


def _count_match(cached, wanted, most):
    length = min(most, wanted.shape[-1])
    return int((cached[0, :length] == wanted[0, :length]).long().cumprod(0).sum())


def _cache_rotate(pages, order, spare):
    pages[order.long()] = pages[order.long().roll(-1)]


extension = ModuleType("exllamav2_ext")
extension.count_match = _count_match
extension.cache_rotate = _cache_rotate
sys.modules["exllamav2_ext"] = extension

import exllamav2.attn  # noqa: E402 - it would compile the extension if there were none
from exllamav2 import ExLlamaV2  # noqa: E402


def _load(model, gpu_split=None):
    config = model.config
    if gpu_split:
        with mock.patch("exllamav2.model.ExLlamaV2DeviceContext"):
            model.set_device_map(gpu_split)
    model.cache_map = dict.fromkeys(range(config.num_hidden_layers), "cpu")
    # RoPE comes from what ExLlamaV2 understood, not from the checkpoint.
    stock = AutoConfig.from_pretrained(config.model_dir)
    base = config.rotary_embedding_base * config.scale_alpha_value ** (config.head_dim / (config.head_dim - 2))
    stock.rope_parameters = {"rope_type": "linear", "rope_theta": base, "factor": float(config.scale_pos_emb)}
    model.stock = AutoModelForCausalLM.from_pretrained(config.model_dir, config=stock, dtype=torch.float32)


def _load_autosplit(model, cache):
    _load(model)
    for tensors in (cache.key_states, cache.value_states, cache.key_scales, cache.value_scales):
        tensors.clear()
    cache.create_state_tensors(None)


def _forward_chunk(model, input_ids, cache, attn_params, preprocess_only=False, **unused):
    assert input_ids.numel() <= model.config.max_input_len
    # [cached tokens, 3]: each id as three bytes, which every kind of cache can hold.
    store, place = cache.key_states[0][0, :, 0, :3], torch.tensor([1, 256, 65536])
    logits = []
    for row, new_ids in enumerate(input_ids):
        assert new_ids.max() < model.config.vocab_size
        paged = hasattr(attn_params, "block_index")
        past = int(attn_params.cache_seqlens[row]) if paged else attn_params.past_len
        assert past + len(new_ids) <= model.config.max_seq_len, "past the RoPE table"
        slots = torch.arange(past + len(new_ids))
        if paged:
            size = attn_params.page_size
            slots = attn_params.block_index[row][slots // size] * size + slots % size
        store[slots[past:]] = (new_ids[:, None] // place % 256).to(store.dtype)
        if not preprocess_only:
            ids = (store[slots].long() * place).sum(-1)
            logits.append(model.stock(ids[None], use_cache=False, logits_to_keep=len(new_ids)).logits[0])
    return {"logits": torch.stack(logits)} if logits else {}


ExLlamaV2.load = _load
ExLlamaV2.load_autosplit = _load_autosplit
ExLlamaV2.forward_chunk = _forward_chunk
exllamav2.attn.has_flash_attn_with_paged = True


def load(settings):
    with mock.patch.object(loading, "require_gpu"):
        return loading.load(settings)
