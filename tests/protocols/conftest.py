import pytest

from tests.protocols.clients import openai_client


@pytest.fixture
def client(scripted):
    with openai_client(scripted) as client:
        yield client
