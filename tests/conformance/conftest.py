from tests.conformance.fixtures import stock, tiny  # noqa: F401
