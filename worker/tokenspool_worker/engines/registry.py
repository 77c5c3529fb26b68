"""Which engine serves a model, and loading it. Importing this imports no engine's library."""

import importlib
import importlib.util
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from tokenspool_shared.errors import StartError
from tokenspool_shared.installation import install_command
from tokenspool_shared.settings.model import ModelSettings
from tokenspool_worker.engines.interface import LoadedGenerator, LoadedModel
from tokenspool_worker.text.sampling import with_usable_defaults


@dataclass(frozen=True, slots=True)
class _BuiltIn:
    package: str
    libraries: tuple[str, ...]
    extra: str


_BUILT_IN = {
    "transformers": _BuiltIn("transformers", ("torch", "transformers"), "worker"),
    "vllm": _BuiltIn("vllm", ("vllm",), "vllm"),
    "exllamav2": _BuiltIn("exllamav2", ("exllamav2",), "exllamav2"),
    "llama-server": _BuiltIn("llama_server", ("transformers", "gguf"), "gguf"),
}


def load_model(settings: ModelSettings) -> LoadedModel:
    """Load the model on the engine that the settings choose, or raise `StartError`."""
    engine = choose_engine(settings)
    if engine in _BUILT_IN:
        _require_libraries(engine)
        engine = f"tokenspool_worker.engines.{_BUILT_IN[engine].package}.load:load"
    loaded = _loader(engine)(settings)
    if not isinstance(loaded, LoadedModel):
        raise StartError(
            f"The engine {engine!r} returned a {type(loaded).__name__}. "
            "It must return a LoadedGenerator, a LoadedEmbedder or a LoadedReranker."
        )
    return with_usable_defaults(loaded, settings) if isinstance(loaded, LoadedGenerator) else loaded


def choose_engine(settings: ModelSettings) -> str:
    """A built-in engine's name, or `module:function`. Resolving `auto` may fetch the model's config."""
    if settings.engine in _BUILT_IN or ":" in settings.engine:
        return settings.engine
    if settings.engine != "auto":
        raise StartError(
            f"There is no engine {settings.engine!r}. Use auto, {', '.join(_BUILT_IN)}, "
            "or module:function for one of your own."
        )
    if settings.model.lower().endswith(".gguf"):
        return "llama-server"

    _require_libraries("transformers")
    from tokenspool_worker.checkpoints.encoders import encoder_kind
    from tokenspool_worker.checkpoints.sources import fetch_model

    source = fetch_model(settings.model, settings, weights=False)
    if source.gguf_file:
        return "llama-server"
    if _installed("vllm") and _has_gpu(settings) and encoder_kind(source) is None:
        return "vllm"
    return "transformers"


def save_quantized(settings: ModelSettings, output: Path) -> None:
    """Save a copy of the model in a new folder, quantised by the transformers engine as the settings say."""
    from tokenspool_worker.engines.transformers.loading import saving

    saving.save_quantized(settings, output)


def _installed(library: str) -> bool:
    return library in sys.modules or importlib.util.find_spec(library) is not None


def _has_gpu(settings: ModelSettings) -> bool:
    if settings.device == "cpu":
        return False
    import torch

    # Unlike `is_available`, this leaves CUDA uninitialised.
    return torch.cuda.device_count() > 0


def _require_libraries(engine: str) -> None:
    built_in = _BUILT_IN[engine]
    for library in built_in.libraries:
        if not _installed(library):
            raise StartError(
                f"The {engine} engine needs the package {library}, which is not installed. "
                f"Run: {install_command(built_in.extra)}"
            )


def _loader(engine: str) -> Callable[[ModelSettings], object]:
    module_name, _, function = engine.partition(":")
    if not function.isidentifier() or not all(part.isidentifier() for part in module_name.split(".")):
        raise StartError(f"The engine {engine!r} is not of the form module:function.")
    try:
        module = importlib.import_module(module_name)
    except ImportError as error:
        raise StartError(
            f"The engine {engine!r} cannot be imported: {error}. Install what is missing, or put it on PYTHONPATH."
        ) from error
    loader: Callable[[ModelSettings], object] | None = getattr(module, function, None)
    if not callable(loader):
        raise StartError(f"The module {module_name} has no function {function!r}. Check the engine's name.")
    return loader
