"""The 1.7B model, alone and with the 135M model as its draft, against Ollama and our own speculation off."""

from bench.ollama import ollama
from bench.servers import LARGE, SMALL, default_stack
from bench.small_model import compare


def figures():
    with default_stack() as stack, ollama(LARGE) as peer_port:
        api = stack.api()
        stack.worker(LARGE, engine="auto", served_name="off", speculation="off")
        alone = stack.worker(LARGE, engine="auto", served_name="auto")
        yield from compare("1.7B", ("chat", 16, 16, 1.1), api.port, "auto", peer_port)
        alone.terminate()
        stack.worker(LARGE, engine="auto", served_name="draft", draft_model=SMALL)
        yield from compare("1.7B with a draft", ("edit", 1, 2, 1.3), api.port, "draft", peer_port, over_off=1.5)
        yield from compare("1.7B with a draft", ("chat", 1, 2, None), api.port, "draft", peer_port, over_off=1.1)
