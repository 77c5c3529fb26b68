"""Selects the fastest runner that gives the stock model's logits."""

import logging
from collections.abc import Callable
from functools import partial
from typing import Any, get_args

import torch

from tokenspool_shared.errors import StartError
from tokenspool_shared.settings.model import ModelSettings
from tokenspool_worker.engines.transformers.cache import CacheOptions
from tokenspool_worker.engines.transformers.native.build import load_library
from tokenspool_worker.engines.transformers.native.runner import NativeRunner
from tokenspool_worker.engines.transformers.native.weights import check_native
from tokenspool_worker.engines.transformers.runners.attention import (
    FLASH_PAGE_SIZE,
    GatherKernel,
    KernelFactory,
    VarlenKernel,
    takes_pages,
)
from tokenspool_worker.engines.transformers.runners.fbgemm import check_fbgemm, use_fbgemm
from tokenspool_worker.engines.transformers.runners.packed import PackedRunner
from tokenspool_worker.engines.transformers.runners.probe import COARSE_TOLERANCE, NARROW_TOLERANCE, Probe
from tokenspool_worker.engines.transformers.runners.runner import Runner, Unsuitable, check_packable, check_windows
from tokenspool_worker.engines.transformers.runners.unbatched import Continues, UnbatchedRunner

log = logging.getLogger(__name__)

_PAGE_SIZE = 16
# The attention implementations that each batched runner uses. Any other, if asked for, runs unbatched.
_ATTENTION = {"native": (), "fbgemm": ("sdpa",), "plain": ("sdpa",), "flash": ("flash_attention_2",)}


class RunnerSelection:
    """The fast CPU runners consume the model as they pack it, so `reload` is called if one of them then fails."""

    def __init__(self, model: Any, reload: Callable[[], Any], settings: ModelSettings, context: int) -> None:
        self._model = model
        self._reload = reload
        self._consumed = False
        self._settings = settings
        self._context = context
        self._cache = CacheOptions.of(settings)
        self._page_size = self._cache.page_size or _PAGE_SIZE
        self._config = model.config.get_text_config()
        self._attention = model.config._attn_implementation
        self._quantised = bool(settings.quantize or getattr(model, "hf_quantizer", None))
        self._probes: dict[bool, Probe] = {}

    def select(self) -> Runner:
        reason = ""
        for name, build in self._candidates().items():
            try:
                check_packable(self._config, self._context)
                self._check_attention(name)
                return build()
            # Model code that was not written for packed batches can fail in any way.
            except Exception as error:
                reason = str(error) if isinstance(error, Unsuitable) else f"{type(error).__name__}: {error}"
            if name == self._settings.kernels != "plain":
                raise StartError(f"The {name} kernels cannot serve this model: {reason}. Set `kernels` to auto.")
            log.info("The %s kernels are not used: %s.", name, reason)
            if self._consumed:
                self._model, self._consumed = self._reload(), False
        return self._unbatched(reason)

    def _candidates(self) -> dict[str, Callable[[], Runner]]:
        plain = partial(self._packed, "plain", GatherKernel, self._page_size)
        cpu: dict[str, Callable[[], Runner]] = {"native": self._native, "fbgemm": self._fbgemm, "plain": plain}
        if self._settings.kernels != "auto":
            return {self._settings.kernels: cpu[self._settings.kernels]}
        return cpu if self._model.device.type == "cpu" else {"flash": self._flash, "plain": plain}

    def _native(self) -> Runner:
        self._check_unquantised_on_cpu()
        if self._cache.int8:
            raise Unsuitable("they have no int8 KV cache")
        library = load_library(str(self._model.dtype).removeprefix("torch."))
        check_native(self._model, library.lanes())
        if self._page_size % library.lanes():
            raise Unsuitable(f"page_size must be a multiple of {library.lanes()}")
        tolerance = 0 if self._model.dtype == torch.float32 else NARROW_TOLERANCE
        probe = self._probe(widen=True)
        self._consumed = True
        runner = NativeRunner(self._model, library, page_size=self._page_size, threads=torch.get_num_threads())
        probe.check(runner, tolerance)
        return runner

    def _fbgemm(self) -> Runner:
        self._check_unquantised_on_cpu()
        if self._model.dtype == torch.float32 and self._settings.kernels == "auto":
            raise Unsuitable("they would round float32 weights")
        check_fbgemm(self._model)
        probe = self._probe(widen=True)
        self._consumed = True
        use_fbgemm(self._model)
        return self._packed("fbgemm", GatherKernel, self._page_size, probe)

    def _flash(self) -> Runner:
        if not takes_pages():
            raise Unsuitable(f"the flash attention of torch {torch.__version__} takes no pages")
        if self._cache.int8 or self._model.dtype == torch.float32:
            raise Unsuitable("they need a 16-bit KV cache")
        runner = self._packed("flash", VarlenKernel, self._cache.page_size or FLASH_PAGE_SIZE)
        if any(layer.unusual for layer in runner.layers):
            raise Unsuitable("the model caps its attention scores or has attention sinks")
        return runner

    def _packed(self, name: str, kernel: KernelFactory, page_size: int, wide: Probe | None = None) -> PackedRunner:
        if not self._model._can_set_attn_implementation():
            raise Unsuitable("the model does not use transformers' attention interface")
        probe = wide or self._probe(widen=False)
        runner = PackedRunner(self._model, name, kernel, page_size=page_size, int8=self._cache.int8)
        check_windows(self._config, self._context, [layer.window for layer in runner.layers])
        coarse = self._cache.int8 or self._quantised
        probe.check(runner, COARSE_TOLERANCE if coarse else NARROW_TOLERANCE if wide else 0)
        return runner

    def _unbatched(self, reason: str) -> Runner:
        if self._cache.int8:
            raise StartError(f"This model cannot have an int8 KV cache: {reason}. Leave kv_cache_dtype out.")
        log.warning(
            "This model runs on the plain path, one sequence at a time and with no prefix cache or speculation: %s.",
            reason,
        )
        if self._model.config._attn_implementation != self._attention:
            self._model.set_attn_implementation(self._attention)
        probe = self._probe(widen=False)
        for continues in get_args(Continues):
            try:
                runner = UnbatchedRunner(self._model, continues, page_size=self._page_size)
                probe.check(runner, COARSE_TOLERANCE if self._quantised or continues == "nothing" else 0)
                return runner
            except Exception as error:
                reason = str(error)
        raise StartError(f"The transformers engine cannot run this model: {reason}. Try another `dtype` or `engine`.")

    def _check_attention(self, name: str) -> None:
        asked = self._settings.engine_option.get("attn_implementation")
        if asked and asked not in _ATTENTION[name]:
            raise Unsuitable(f"the engine option attn_implementation asks for {asked}")

    def _check_unquantised_on_cpu(self) -> None:
        if self._quantised:
            raise Unsuitable("the model is quantised")
        if not all(parameter.is_cpu for parameter in self._model.parameters()):
            raise Unsuitable("the model is not on a CPU")

    def _probe(self, *, widen: bool) -> Probe:
        if widen not in self._probes:
            self._probes[widen] = Probe(self._model, self._context, widen=widen)
        return self._probes[widen]
