"""Building ExLlamaV2's models, caches and generator. Importing this compiles its CUDA extension, the first time."""

import io
import logging
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import exllamav2
import exllamav2.attn
import torch
from exllamav2.architecture import ExLlamaV2ArchParams

from tokenspool_shared.errors import StartError
from tokenspool_shared.models import ModelInfo
from tokenspool_shared.settings.model import ModelSettings
from tokenspool_worker.checkpoints.files import read_json_object
from tokenspool_worker.engines.exllamav2.engine import Generator, UnsaltingModel
from tokenspool_worker.engines.exllamav2.options import PAGE_SIZE, Options, stretch
from tokenspool_worker.engines.support.checks import choose_speculation

log = logging.getLogger(__name__)

_DRAFT_TOKENS = 4
_USUAL_CACHE_TOKENS = 32768
# `ExLlamaV2Cache_8bit` is another thing, which the dynamic generator refuses.
_CACHES = {16: "ExLlamaV2Cache", 8: "ExLlamaV2Cache_Q8", 6: "ExLlamaV2Cache_Q6", 4: "ExLlamaV2Cache_Q4"}
_CAPABILITIES = frozenset(
    {"logprobs", "logit_bias", "min_p", "min_tokens", "json_schema", "regex", "choice", "lark"}
    | {"resume_grammar", "resume_penalties"}
)


def check_support(settings: ModelSettings, options: Options, folder: Path) -> None:
    """Check what depends on the library, but not on the weights."""
    config = read_json_object(folder / "config.json")
    architecture = (config.get("architectures") or ["a model with no `architectures`"])[0]
    # ExLlamaV2 runs an architecture that it does not know as a Llama, and says so only by printing.
    with redirect_stdout(io.StringIO()) as printed:
        ExLlamaV2ArchParams(architecture, config)
    if "unknown architecture" in printed.getvalue():
        raise StartError(f"ExLlamaV2 cannot run {architecture}. Use --engine vllm or transformers.")
    if settings.slots > 1 and (options.no_flash_attn or not exllamav2.attn.has_flash_attn_with_paged):
        raise StartError(
            f"ExLlamaV2 needs flash-attn 2.5.7 or newer to run {settings.slots} jobs at once. "
            "Run `pip install flash-attn`, or use --slots 1."
        )


def assemble(
    settings: ModelSettings, options: Options, folder: Path, draft_folder: Path | None
) -> tuple[Generator, ModelInfo]:
    """The info's fingerprint and quantisation are left to the caller."""
    speculation = choose_speculation(settings)
    drafted = 0 if speculation == "off" else settings.draft_tokens or _DRAFT_TOKENS
    config = _read_config(settings, options, folder)
    draft_config = _read_config(settings, options, draft_folder) if draft_folder else None
    if draft_config and draft_config.vocab_size > config.vocab_size:
        raise StartError(
            f"The draft model has {draft_config.vocab_size} tokens, and {settings.model} only {config.vocab_size}. "
            "Choose a draft model with the same vocabulary."
        )
    configs = [config, draft_config] if draft_config else [config]
    context, cache_tokens, token_bytes = _plan_cache(settings, options, configs, drafted)
    _fit(config, settings, context, drafted, options.rope_scale, options.rope_alpha)
    if draft_config:
        _fit(draft_config, settings, context, drafted, options.draft_rope_scale, options.draft_rope_alpha)
    tokenizer = exllamav2.ExLlamaV2Tokenizer(config)

    # A manual split is the target's. The draft goes first, on the first GPU in use.
    draft_split = options.gpu_split and [size and 1e6 for size in options.gpu_split]
    draft, draft_cache = _load(draft_config, options, cache_tokens, draft_split) if draft_config else (None, None)
    model, cache = _load(config, options, cache_tokens, options.gpu_split)
    generator = Generator(
        model,
        cache,
        tokenizer,
        max_batch_size=settings.slots,
        max_q_size=drafted + 1,
        draft_model=draft,
        draft_cache=draft_cache,
        num_draft_tokens=drafted,
        use_ngram_draft=speculation == "ngram",
        paged=exllamav2.attn.has_flash_attn_with_paged and not any(each.no_flash_attn for each in configs),
        filter_background_eval=False,
    )
    info = ModelInfo(
        kind="generate",
        engine="exllamav2",
        fingerprint="",
        context=context,
        vocab_size=min(config.vocab_size, tokenizer.get_vocab_size()),
        capabilities=_CAPABILITIES,
        architecture=config.architecture,
        layers=config.num_hidden_layers,
        hidden_size=config.hidden_size,
        dtype="float16",
        device="cuda" if settings.device == "auto" else settings.device,
        weights_bytes=sum(path.stat().st_size for path in folder.glob("*.safetensors")),
        cache_bytes=cache_tokens * token_bytes,
        speculation=speculation,
    )
    return generator, info


def _read_config(settings: ModelSettings, options: Options, folder: Path) -> Any:
    config = exllamav2.ExLlamaV2Config(str(folder))
    for switch in ("no_flash_attn", "no_xformers", "no_sdpa", "no_graphs"):
        setattr(config, switch, getattr(config, switch) or getattr(options, switch))
    config.arch_compat_overrides()
    if config.no_flash_attn and settings.slots > 1:
        raise StartError(f"{config.architecture} cannot use this flash-attn, which batching needs. Use --slots 1.")
    return config


def _plan_cache(settings: ModelSettings, options: Options, configs: list[Any], drafted: int) -> tuple[int, int, int]:
    """The context, the tokens that the cache holds, and the bytes of each."""
    # A quantised cache keeps a 16-bit scale for every 32 values.
    bits = options.cache_bits if options.cache_bits == 16 else options.cache_bits + 0.5
    values = sum(2 * each.num_hidden_layers * each.num_key_value_heads * each.head_dim for each in configs)
    token_bytes = int(values * bits / 8)
    context = settings.context or configs[0].max_seq_len
    if settings.kv_cache_mb is None:
        wanted = max(context + drafted, min(settings.slots * context, _USUAL_CACHE_TOKENS))
        return context, _whole_pages(wanted), token_bytes
    tokens = settings.kv_cache_mb * 2**20 // token_bytes // PAGE_SIZE * PAGE_SIZE
    if tokens - drafted < (settings.context or 1):
        raise StartError(
            f"--kv-cache-mb {settings.kv_cache_mb} holds {tokens} tokens, too few for a context of {context}. "
            "Raise it, lower --context, or set --engine-option cache_bits=4."
        )
    return min(context, tokens - drafted), tokens, token_bytes


def _fit(
    config: Any, settings: ModelSettings, context: int, drafted: int, scale: float | None, alpha: float | None
) -> None:
    # A scale that is given replaces the checkpoint's own, which its stated context already includes.
    own_scale = config.scale_pos_emb
    rope = stretch(context, config.max_seq_len, scale=scale and scale / own_scale, alpha=alpha)
    config.scale_pos_emb, config.scale_alpha_value = rope.scale * own_scale, rope.alpha
    if context > config.max_seq_len:
        log.info(
            "RoPE from %d to %d tokens: scale %.2f, alpha %.2f", config.max_seq_len, context, rope.scale, rope.alpha
        )
    # A draft is checked at positions past the last token.
    config.max_seq_len = _whole_pages(context + drafted)
    config.max_output_len = settings.slots * (drafted + 1)
    step = settings.step_tokens or config.max_input_len
    config.max_input_len = max(min(step, config.max_seq_len), _whole_pages(config.max_output_len))
    config.max_seq_len = max(config.max_seq_len, config.max_input_len)


def _load(config: Any, options: Options, cache_tokens: int, split: list[float] | None) -> tuple[Any, Any]:
    model = UnsaltingModel(config)
    make_cache = getattr(exllamav2, _CACHES[options.cache_bits])
    try:
        if split:
            model.load(gpu_split=split)
            return model, make_cache(model, max_seq_len=cache_tokens)
        cache = make_cache(model, max_seq_len=cache_tokens, lazy=True)
        model.load_autosplit(cache)
    except (AssertionError, RuntimeError) as error:
        torch.cuda.empty_cache()
        raise StartError(
            f"ExLlamaV2 could not load the model with a cache of {cache_tokens} tokens: {error} "
            "If memory ran out, lower --context, --kv-cache-mb or cache_bits, or change gpu_split."
        ) from error
    return model, cache


def _whole_pages(tokens: int) -> int:
    return -(-tokens // PAGE_SIZE) * PAGE_SIZE
