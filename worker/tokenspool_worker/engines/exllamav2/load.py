"""Loading a model on ExLlamaV2, after every check that can be made without its weights."""

from contextlib import ExitStack

from tokenspool_shared.errors import StartError
from tokenspool_shared.settings.model import ModelSettings
from tokenspool_worker.checkpoints.sources import fetch_model
from tokenspool_worker.engines.checks import choose_speculation
from tokenspool_worker.engines.devices import require_gpu
from tokenspool_worker.engines.exllamav2.checkpoint import check_checkpoint, in_older_spelling
from tokenspool_worker.engines.exllamav2.options import read_options
from tokenspool_worker.engines.interface import LoadedGenerator
from tokenspool_worker.engines.transformers.grammar import GrammarCompiler
from tokenspool_worker.text.hub_tokenizer import load_tokenizer


def load(settings: ModelSettings) -> LoadedGenerator:
    options = read_options(settings)
    require_gpu(len(options.gpu_split or [0]) - 1, "The exllamav2 engine")
    draft_name = settings.draft_model if choose_speculation(settings) == "draft" else None
    outline = fetch_model(settings.model, settings, weights=False)
    quantization = check_checkpoint(outline)
    tokenizer = load_tokenizer(outline, settings)
    if draft_name:
        draft_outline = fetch_model(draft_name, settings, weights=False)
        check_checkpoint(draft_outline)
        if load_tokenizer(draft_outline, settings).backend.get_vocab() != tokenizer.backend.get_vocab():
            raise StartError(f"{draft_name} cannot draft for {settings.model}: their vocabularies differ.")
    try:
        from tokenspool_worker.engines.exllamav2.assembly import assemble, check_support
        from tokenspool_worker.engines.exllamav2.engine import ExLlamaV2Engine
    except (ImportError, OSError, RuntimeError) as error:
        raise StartError(
            f"ExLlamaV2's CUDA extension could not be built or loaded: {str(error)[-600:]} "
            "Install the CUDA toolkit that matches torch, or a prebuilt exllamav2 wheel."
        ) from error
    check_support(settings, options, outline.folder)

    source = fetch_model(settings.model, settings)
    with ExitStack() as views:
        folder = views.enter_context(in_older_spelling(source.folder))
        draft = views.enter_context(in_older_spelling(fetch_model(draft_name, settings).folder)) if draft_name else None
        try:
            generator, info = assemble(settings, options, folder, draft)
        except (AssertionError, ValueError, TypeError) as error:
            raise StartError(f"ExLlamaV2 cannot run {settings.model}: {error}. Try --engine transformers.") from error
    fingerprint = f"{source.fingerprint}:{tokenizer.fingerprint}"
    info = info.model_copy(update={"fingerprint": fingerprint, "quantization": quantization})
    grammars = GrammarCompiler(tokenizer.backend, info.vocab_size)
    return LoadedGenerator(
        info, tokenizer, ExLlamaV2Engine(generator, info, grammars, prefix_cache=settings.prefix_cache)
    )
