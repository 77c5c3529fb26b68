from tests.cli.isolation import alone  # noqa: F401
