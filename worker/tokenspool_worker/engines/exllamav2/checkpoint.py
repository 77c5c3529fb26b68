"""A checkpoint's config as ExLlamaV2 must see it."""

import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tokenspool_shared.errors import StartError
from tokenspool_worker.checkpoints.files import read_json_object
from tokenspool_worker.checkpoints.sources import Source
from tokenspool_worker.engines.encoders.layout import encoder_kind


def check_checkpoint(source: Source) -> str | None:
    """Name its quantisation, or raise `StartError` if ExLlamaV2 cannot run it. This needs no weights."""
    if source.gguf_file:
        raise StartError(f"{source.name} is a GGUF file. Use --engine llama-server.")
    if encoder_kind(source):
        raise StartError(f"{source.name} does not generate text. Use --engine transformers to embed or rerank.")
    if not (source.folder / "tokenizer.json").exists():
        raise StartError(f"{source.name} has no tokenizer.json, which ExLlamaV2 needs. Add one to it.")
    quantization = read_json_object(source.folder / "config.json").get("quantization_config")
    if not quantization:
        return None
    method, bits = quantization.get("quant_method"), quantization.get("bits")
    if method != "exl2" and (method, bits) != ("gptq", 4):
        raise StartError(
            f"ExLlamaV2 reads EXL2, 4-bit GPTQ and 16-bit weights, and {source.name} is stored as {method}"
            f"{f' at {bits} bits' if bits else ''}. Use --engine vllm or transformers."
        )
    return f"{method}:{bits}" if bits else str(method)


@contextmanager
def in_older_spelling(folder: Path) -> Iterator[Path]:
    """A view of the folder. ExLlamaV2 passes over transformers 5's `rope_parameters`, and then writes nonsense."""
    config = read_json_object(folder / "config.json")
    for section in (config, config.get("text_config") or {}):
        section.update(_older_rope_keys(section.get("rope_parameters") or {}))
    with tempfile.TemporaryDirectory(prefix="tokenspool-") as name:
        view = Path(name)
        (view / "config.json").write_text(json.dumps(config))
        for path in folder.iterdir():
            if path.name != "config.json":
                (view / path.name).symlink_to(path.absolute())
        yield view


def _older_rope_keys(parameters: dict[str, Any]) -> dict[str, Any]:
    # Of a model with two kinds of layer, ExLlamaV2 knows the sliding layers' RoPE by heart.
    parameters = parameters.get("full_attention", parameters)
    keys = {key: parameters[key] for key in ("rope_theta", "partial_rotary_factor") if key in parameters}
    if parameters.get("rope_type", "default") != "default":
        keys["rope_scaling"] = {key: value for key, value in parameters.items() if key != "type"}
    return keys
