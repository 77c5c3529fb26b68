"""The operators of `torch.ops._C` that vLLM's CPU runner calls, for dense decoder models.

A batch row is served by the request whose state is at `requests[row]`, and owns the tokens `starts[row:row + 2]`.
"""

import torch
from torch.nn.functional import scaled_dot_product_attention

_KERNELS = []


def install():
    for function in _KERNELS:
        setattr(torch.ops._C, function.__name__, function)


def kernel(function):
    _KERNELS.append(function)
    return function


def _rows(requests, starts):
    bounds = starts.tolist()
    return [(row, request, bounds[row], bounds[row + 1]) for row, request in enumerate(requests.tolist())]


@kernel
def init_cpu_memory_env(nodes):
    """Memory is not bound to a NUMA node."""


@kernel
def get_scheduler_metadata(*shape):
    """Attention below needs no plan."""


@kernel
def cpu_attn_reshape_and_cache(key, value, key_cache, value_cache, slots, *quantization):
    # key: [tokens, heads, size]; key_cache: [blocks, heads, block, size]
    tokens = (slots >= 0).nonzero()[:, 0]
    blocks, offsets = slots[tokens] // key_cache.shape[2], slots[tokens] % key_cache.shape[2]
    key_cache[blocks, :, offsets] = key[tokens]
    value_cache[blocks, :, offsets] = value[tokens]


@kernel
def cpu_attention_with_kv_cache(
    query, key_cache, value_cache, output, starts, lengths, scale, causal, alibi, window, block_table, softcap, *rest
):
    assert (causal, alibi, window, softcap) == (True, None, -1, 0), "only plain causal attention is written"
    for row, length, start, end in _rows(lengths, starts):
        if start == end:
            continue
        blocks = block_table[row, : -(-length // key_cache.shape[2])].long()
        keys, values = (cache[blocks].transpose(0, 1).flatten(1, 2)[:, :length] for cache in (key_cache, value_cache))
        visible = torch.ones(end - start, length, dtype=torch.bool).tril(length - (end - start))
        attended = scaled_dot_product_attention(
            query[start:end].transpose(0, 1)[None], keys[None], values[None], visible, scale=scale, enable_gqa=True
        )
        output[start:end] = attended[0].transpose(0, 1)


@kernel
def gather_block_table_cpu(block_table, output, requests, block_counts, padded_rows):
    output[: len(requests)] = block_table[requests.long()]
    output[len(requests) : padded_rows] = 0


@kernel
def compute_slot_mapping_cpu(block_table, slots, requests, starts, positions, block_size, enabled, padding):
    slots.fill_(padding)
    for _, request, start, end in _rows(requests, starts) if enabled else ():
        at = positions[start:end]
        slots[start:end] = block_table[request, at // block_size] * block_size + at % block_size


@kernel
def prepare_prefill_inputs_cpu(input_ids, next_tokens, requests, starts, all_ids, prefill_lengths, computed):
    # `next_tokens` is for drafting, which this runner does not do.
    for _, request, start, end in _rows(requests, starts):
        done = int(computed[request])
        if done < prefill_lengths[request]:
            input_ids[start:end] = all_ids[request, done : done + end - start]


@kernel
def get_prompt_logprobs_token_ids_cpu(token_count, starts, requests, computed, all_ids):
    following = torch.zeros(token_count, dtype=torch.int64)
    for _, request, start, end in _rows(requests, starts):
        ids = all_ids[request, int(computed[request]) + 1 :][: end - start]
        following[start : start + len(ids)] = ids
    return following


@kernel
def prepare_pos_seq_lens_cpu(requests, starts, computed, positions, lengths):
    lengths[len(requests) :] = 0
    for row, request, start, end in _rows(requests, starts):
        done = int(computed[request])
        lengths[row] = done + end - start
        positions[start:end] = torch.arange(done, done + end - start)


@kernel
def combine_sampled_and_draft_tokens_cpu(input_ids, requests, last_sampled, starts, lengths, prefill_lengths, *drafts):
    for row, request, _, end in _rows(requests, starts):
        if lengths[row] > prefill_lengths[request]:
            input_ids[end - 1] = int(last_sampled[request])
    return starts[1 : len(requests) + 1].long() - 1


@kernel
def post_update_cpu(
    requests, computed, last_sampled, output_counts, sampled, sampled_counts, rejected, starts, all_ids, totals
):
    for row, request in enumerate(requests.tolist()):
        for token in sampled[row, : sampled_counts[row]].tolist():
            last_sampled[request] = all_ids[request, totals[request]] = token
            totals[request] += 1
            if output_counts is not None:
                output_counts[request, token] += 1
        computed[request] += (0 if starts is None else starts[row + 1] - starts[row]) - rejected[row]


@kernel
def gumbel_sample_cpu(logits, requests, temperatures, seeds, positions, apply_temperature, *modes):
    """As in vLLM's kernels, the noise is a function of the seed and the position."""
    scores = logits.to(torch.float32, copy=True)
    for row, request in enumerate(requests.tolist()):
        if temperatures[request] > 0:
            if apply_temperature:
                scores[row] /= temperatures[request]
            generator = torch.Generator().manual_seed(hash((int(seeds[request]), int(positions[row]))))
            scores[row] -= torch.empty_like(scores[row]).exponential_(generator=generator).log()
    return scores.argmax(-1)


@kernel
def apply_logit_bias_cpu(logits, requests, positions, allowed_counts, allowed, bias_counts, bias_ids, biases, *minimum):
    assert not allowed_counts.any(), "allowed_token_ids is not written"
    least_lengths, stop_counts, _, stop_ids, _ = minimum
    for row, request in enumerate(requests.tolist()):
        count = bias_counts[request]
        logits[row, bias_ids[request, :count].long()] += biases[request, :count]
        if positions[row] + 1 < least_lengths[request]:
            logits[row, stop_ids[request, : stop_counts[request]].long()] = float("-inf")
