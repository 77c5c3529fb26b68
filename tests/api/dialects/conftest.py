import pytest

from tests.api.dialects.clients import openai_client


@pytest.fixture
def client(scripted):
    with openai_client(scripted) as client:
        yield client
