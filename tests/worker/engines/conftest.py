from tests.worker.engines.conformance.fixtures import stock, tiny  # noqa: F401
