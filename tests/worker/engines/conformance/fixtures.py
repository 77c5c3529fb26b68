"""The tiny model as fixtures, for the conformance suite and each engine's own tests."""

import pytest

from tests.worker.engines.conformance.tiny_model import StockModel, write_tiny_model


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("conformance") / "tiny")


@pytest.fixture(scope="session")
def stock(tiny):
    return StockModel(tiny)
