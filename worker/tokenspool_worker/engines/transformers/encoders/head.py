"""From token vectors to one vector an input: pooling, then dense and normalising layers."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn import functional

from tokenspool_worker.checkpoints.encoders import Stage, unsupported
from tokenspool_worker.checkpoints.sources import Source


def _weighted_mean(tokens: Tensor, weights: Tensor) -> Tensor:
    return (tokens * weights).sum(1) / weights.sum(1)


# tokens: [input, position, hidden]; mask: [input, position, 1], with the padding on the right.
_POOLINGS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "cls": lambda tokens, mask: tokens[:, 0],
    "max": lambda tokens, mask: tokens.masked_fill(mask == 0, -torch.inf).amax(1),
    "mean": _weighted_mean,
    "mean_sqrt_len_tokens": lambda tokens, mask: (tokens * mask).sum(1) / mask.sum(1).sqrt(),
    "weightedmean": lambda tokens, mask: _weighted_mean(tokens, mask.cumsum(1) * mask),
    "lasttoken": lambda tokens, mask: tokens.take_along_dim(mask.sum(1, keepdim=True).long() - 1, 1)[:, 0],
}
# Older files have a flag for each mode. Their vectors are joined in this order.
_FLAGS = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
_ACTIVATIONS = ("Identity", "Tanh", "ReLU", "GELU", "SiLU", "Sigmoid")


class Normalize(nn.Module):
    def forward(self, vectors: Tensor) -> Tensor:
        return functional.normalize(vectors, dim=-1)


class Dense(nn.Module):
    """Its attributes are named as in the stored weights."""

    def __init__(self, config: dict[str, Any], activation: nn.Module) -> None:
        super().__init__()
        shape = config["in_features"], config["out_features"]
        self.linear = nn.Linear(*shape, bias=config.get("bias", True))
        self.activation = activation
        self.residual: nn.Module | None = None
        if config.get("use_residual"):
            self.residual = nn.Identity() if shape[0] == shape[1] else nn.Linear(*shape, bias=False)

    def forward(self, vectors: Tensor) -> Tensor:
        output: Tensor = self.activation(self.linear(vectors))
        return output if self.residual is None else output + self.residual(vectors)


class Head(nn.Module):
    """Building one checks the stages and reads no weights; `load_weights` does that."""

    def __init__(self, source: Source, stages: Sequence[Stage]) -> None:
        super().__init__()
        pooling, *later = stages or [Stage("Pooling", source.folder, {})]
        if pooling.kind != "Pooling":
            raise unsupported(source, f"has the module {pooling.kind} before its pooling")
        modes = pooling.config.get("pooling_mode") or [_FLAGS[flag] for flag in _FLAGS if pooling.config.get(flag)]
        self._modes: list[str] = [modes] if isinstance(modes, str) else modes or ["mean"]
        if unknown := [mode for mode in self._modes if mode not in _POOLINGS]:
            raise unsupported(source, f"pools by {unknown[0]}")
        self._folders = [stage.folder for stage in later]
        self.layers = nn.Sequential(*(_layer(source, stage) for stage in later))
        self.normalizes = bool(later) and later[-1].kind == "Normalize"

    def load_weights(self) -> None:
        for layer, folder in zip(self.layers, self._folders, strict=True):
            if isinstance(layer, Dense):
                safe = folder / "model.safetensors"
                layer.load_state_dict(
                    load_file(safe)
                    if safe.exists()
                    else torch.load(folder / "pytorch_model.bin", "cpu", weights_only=True)
                )

    def forward(self, tokens: Tensor, mask: Tensor) -> Tensor:
        tokens, mask = tokens.float(), mask.unsqueeze(-1).float()
        vectors: Tensor = self.layers(torch.cat([_POOLINGS[mode](tokens, mask) for mode in self._modes], -1))
        return vectors


def _layer(source: Source, stage: Stage) -> nn.Module:
    for key in ("module_input_name", "module_output_name"):
        if (name := stage.config.get(key)) not in (None, "sentence_embedding"):
            raise unsupported(source, f"applies its module {stage.kind} to {name}")
    if stage.kind == "Normalize":
        return Normalize()
    if stage.kind == "Dropout":
        return nn.Identity()
    if stage.kind != "Dense":
        raise unsupported(source, f"has the module {stage.kind}")
    activation = stage.config.get("activation_function", "torch.nn.Tanh")
    name = activation.rpartition(".")[2]
    if not activation.startswith("torch.nn.") or name not in _ACTIVATIONS:
        raise unsupported(source, f"uses the activation {activation}")
    return Dense(stage.config, getattr(nn, name)())
