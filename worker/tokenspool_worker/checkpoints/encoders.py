"""Tells embedding models and rerankers from their files, and reads their sentence-transformers layout without torch."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from tokenspool_shared.errors import StartError
from tokenspool_worker.checkpoints.files import read_json, read_json_object
from tokenspool_worker.checkpoints.sources import Source

_TASKS = {"embed": "feature-extraction", "rerank": "sequence-classification"}
_HARMLESS = {
    "max_seq_length",
    "do_lower_case",
    "transformer_task",
    "modality_config",
    "module_output_name",
    "unpad_inputs",
}


@dataclass(frozen=True, slots=True)
class Stage:
    """One module after the transformer, such as `Pooling`."""

    kind: str
    folder: Path
    config: dict[str, Any]


@dataclass(frozen=True, slots=True)
class Layout:
    transformer_folder: Path
    stages: tuple[Stage, ...]
    max_tokens: int | None
    lower_case: bool
    # Text that the model wants before every input.
    prompt: str
    dimensions: int | None


def encoder_kind(source: Source) -> Literal["embed", "rerank"] | None:
    """None for a model that generates text, and for any GGUF file."""
    if source.gguf_file:
        return None
    config = read_json_object(source.folder / "config.json")
    architecture = str((config.get("architectures") or [""])[0])
    if _model_config(source).get("model_type") == "CrossEncoder":
        return "rerank"
    if (source.folder / "modules.json").exists():
        return "embed"
    if architecture.endswith("ForSequenceClassification"):
        return "rerank"
    if architecture.endswith("LMHeadModel") or "AutoModelForCausalLM" in config.get("auto_map", {}):
        return None
    return "embed" if architecture.endswith(("Model", "ForMaskedLM")) else None


def read_layout(source: Source, kind: Literal["embed", "rerank"]) -> Layout:
    first, *stages = _stages(source) or [Stage("Transformer", source.folder, {})]
    if first.kind != "Transformer":
        raise unsupported(source, f"starts with the module {first.kind}")
    text_config = read_json_object(next(iter(sorted(first.folder.glob("sentence_*_config.json"))), first.folder / "-"))
    if (task := text_config.get("transformer_task", _TASKS[kind])) != _TASKS[kind]:
        raise unsupported(source, f"runs its transformer for {task}")
    if "message" in text_config.get("modality_config", {}):
        raise unsupported(source, "puts its inputs through a chat template")
    if other := sorted(key for key, value in text_config.items() if value and key not in _HARMLESS):
        raise unsupported(source, f"sets {other[0]}")
    model_config = _model_config(source)
    prompt = (model_config.get("prompts") or {}).get(model_config.get("default_prompt_name")) or ""
    if prompt and not all(stage.config.get("include_prompt", True) for stage in stages):
        raise unsupported(source, "leaves its default prompt out of the pooling")
    return Layout(
        transformer_folder=first.folder,
        stages=tuple(stages),
        max_tokens=text_config.get("max_seq_length"),
        lower_case=bool(text_config.get("do_lower_case")),
        prompt=prompt,
        dimensions=model_config.get("truncate_dim"),
    )


def unsupported(source: Source, what: str) -> StartError:
    return StartError(f"The model {source.name!r} {what}, which Tokenspool cannot reproduce. Choose another model.")


def _model_config(source: Source) -> dict[str, Any]:
    return read_json_object(source.folder / "config_sentence_transformers.json")


def _stages(source: Source) -> list[Stage]:
    listing = source.folder / "modules.json"
    stages = []
    for module in read_json(listing) if listing.exists() else ():
        path, kind = Path(module["path"]), module["type"]
        if not kind.startswith("sentence_transformers."):
            raise unsupported(source, f"has the module {kind}")
        if path.is_absolute() or ".." in path.parts:
            raise unsupported(source, f"keeps a module outside its folder, at {path}")
        folder = source.folder / path
        stages.append(Stage(kind.rpartition(".")[2], folder, read_json_object(folder / "config.json")))
    return stages
