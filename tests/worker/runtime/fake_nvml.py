"""Stands in for `pynvml`: two cards, of which the second reports only its name."""

from types import SimpleNamespace


class NVMLError(Exception):
    pass


def _first_card_only(handle, **figures):
    if handle:
        raise NVMLError("Not Supported")
    return SimpleNamespace(**figures)


def nvmlInit():
    pass


def nvmlDeviceGetCount():
    return 2


def nvmlDeviceGetHandleByIndex(index):
    return index


def nvmlDeviceGetUUID(handle):
    return f"GPU-{handle}abc-def"


def nvmlDeviceGetName(handle):
    return f"Card {handle}"


def nvmlDeviceGetUtilizationRates(handle):
    return _first_card_only(handle, gpu=40)


def nvmlDeviceGetMemoryInfo(handle):
    return _first_card_only(handle, used=2**30, total=2**32)
