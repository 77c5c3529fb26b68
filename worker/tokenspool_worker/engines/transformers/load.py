"""Loads a model into the transformers engine."""

from functools import partial

import torch

from tokenspool_shared.errors import StartError
from tokenspool_shared.settings.model import ModelSettings
from tokenspool_worker.checkpoints.sources import fetch_model
from tokenspool_worker.engines.encoders.layout import encoder_kind
from tokenspool_worker.engines.encoders.load import load_encoder
from tokenspool_worker.engines.interface import LoadedGenerator, LoadedModel
from tokenspool_worker.engines.transformers.assembly import LoadModel, assemble
from tokenspool_worker.engines.transformers.cores import usable_cores
from tokenspool_worker.engines.transformers.loading.causal import check_model, check_options, load_causal_lm
from tokenspool_worker.engines.transformers.options import CacheOptions
from tokenspool_worker.engines.transformers.runners.architecture import check_context
from tokenspool_worker.text.hub_tokenizer import HubTokenizer, load_tokenizer


def load(settings: ModelSettings) -> LoadedModel:
    check_options(settings)
    CacheOptions.of(settings)
    if settings.speculation == "draft" and not settings.draft_model:
        raise StartError("`speculation` is draft, but no `draft_model` is set. Name one, or use auto.")
    torch.set_num_threads(settings.threads or usable_cores(torch.get_num_threads()))
    # cuDNN's attention, which torch prefers on recent GPUs, builds a plan for each new shape, and every step has one.
    torch.backends.cuda.enable_cudnn_sdp(False)
    # Everything that can be checked without the weights is checked before they are downloaded.
    outline = fetch_model(settings.model, settings, weights=False)
    if encoder_kind(outline) is not None:
        return load_encoder(outline, settings)
    config = check_model(outline, settings)
    if config and settings.context:
        check_context(config.get_text_config(), settings.context)
    # A GGUF file holds its own tokenizer.
    tokenizer = load_tokenizer(fetch_model(settings.model, settings) if outline.gguf_file else outline, settings)
    load_draft = _draft_loader(settings, tokenizer)
    source = fetch_model(settings.model, settings)
    engine, info = assemble(
        settings,
        partial(load_causal_lm, source, settings),
        tokenizer=tokenizer.backend,
        load_draft=load_draft,
    )
    fingerprint = f"{source.fingerprint}:{tokenizer.fingerprint}"
    return LoadedGenerator(info.model_copy(update={"fingerprint": fingerprint}), tokenizer, engine)


def _draft_loader(settings: ModelSettings, tokenizer: HubTokenizer) -> LoadModel | None:
    if not settings.draft_model or settings.speculation not in ("auto", "draft"):
        return None
    # The target's revision, quantisation, context and options say nothing about the draft.
    own = settings.model_copy(
        update={"model": settings.draft_model, "revision": None, "quantize": None, "context": None, "engine_option": {}}
    )
    source = fetch_model(own.model, own)
    check_model(source, own)
    ours, theirs = tokenizer.backend.get_vocab(), load_tokenizer(source, own).backend.get_vocab()
    if ours != theirs:
        raise StartError(
            f"The draft model {own.model!r} has another vocabulary ({len(theirs)} tokens) than {settings.model!r} "
            f"({len(ours)} tokens). Choose a draft model with the same tokenizer."
        )
    return partial(load_causal_lm, source, own)
