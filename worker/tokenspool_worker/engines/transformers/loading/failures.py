"""A library's failure to load a model, as a cause and a mend."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from tokenspool_shared.errors import StartError
from tokenspool_worker.checkpoints.sources import Source

log = logging.getLogger(__name__)


@contextmanager
def explained(source: Source) -> Iterator[None]:
    try:
        yield
    except StartError:
        raise
    except (torch.OutOfMemoryError, MemoryError) as error:
        raise StartError(
            f"The model {source.name!r} does not fit in memory. Use --quantize, a smaller model, "
            "or several GPUs with --engine-option device_map=auto."
        ) from error
    except Exception as error:
        log.debug("The model failed to load", exc_info=True)
        cause = " ".join(str(error).split())[:500].rstrip(".")
        raise StartError(
            f"Cannot load the model {source.name!r}: {type(error).__name__}: {cause}. "
            "Check its files and the engine options; --log-level debug shows the traceback."
        ) from error
