"""An engine written outside the project, against the release 5fb507a. Never update it: if it breaks, so do users'.

Its tokens are bytes. It answers with the TEXT of the prompt's last `[say:TEXT]`, or else with `letters`.

The option `interrupted` sets up unfinished work. With it, a prompt with `[hold:N]` gets N tokens and no more, and one
with `[fail]` fails. Without it, a `[hold:N]` prompt must come with output to continue, so starting over is an error.
"""

import re
import struct
import time
import zlib

from tokenspool_shared.errors import Problem, Refusal, StartError
from tokenspool_shared.models import EngineLoad, ModelInfo
from tokenspool_shared.settings.model import ModelSettings
from tokenspool_worker.engines.interface import (
    Encoding,
    Engine,
    LoadedEmbedder,
    LoadedGenerator,
    LoadedModel,
    LoadedReranker,
    SequenceRequest,
    Update,
)
from tokenspool_worker.text.tokenizer import Tokenizer

END = 256


def letters(seed, count, choice=0):
    return "".join(chr(ord("a") + zlib.crc32(b"%d %d %d" % (n, seed, choice)) % 26) for n in range(count))


class Bytes(Tokenizer):
    fingerprint = "outside-bytes"
    end_ids = frozenset({END})
    chat_template = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant: "
    turn_ends = ()

    def encode(self, text, *, add_special_tokens):
        return list(text.encode())

    def decode(self, token_ids):
        return b"".join(map(self.token_bytes, token_ids)).decode(errors="replace")

    def token_bytes(self, token_id):
        return bytes([token_id]) if token_id < END else b"<end>" if token_id == END else b""

    def is_special(self, token_id):
        return token_id == END

    def token_id(self, token):
        return END if token == "<end>" else None

    def render_chat(self, messages, variables):
        return "".join(f"{message['role']}: {message['content']}\n" for message in messages) + "assistant: "


class Sequence:
    def __init__(self, request: SequenceRequest, interrupted):
        prompt = bytes(token for token in request.prompt_ids if token < END)
        if b"[refuse]" in prompt:
            raise Refusal("unsupported_parameter", "The outside engine refuses this.", param="prompt")
        said, hold = re.findall(rb"\[say:(.*?)\]", prompt), re.search(rb"\[hold:(\d+)\]", prompt)
        seeded = None if said else letters(request.sampling.seed, request.max_tokens, request.choice).encode()
        self.request = request
        self.answer = [*(said[-1] if said else seeded), END]
        self.count = len(request.output_ids)
        self.hold = int(hold[1]) if hold and interrupted else None
        self.fault = None
        if interrupted and b"[fail]" in prompt:
            self.fault = "The prompt asked for a failure."
        elif hold and not interrupted and not self.count:
            self.fault = "A half-done sequence was started over."
        elif list(request.output_ids) != self.answer[: self.count]:
            self.fault = "The output so far is not what this engine wrote."

    def advance(self):
        if self.fault:
            return Update(self.request.id, error=Problem(code="engine_error", message=self.fault, status=500))
        token = self.answer[min(self.count, len(self.answer) - 1)]
        self.count += 1
        finish = "stop" if token == END else "length" if self.count >= self.request.max_tokens else None
        return Update(self.request.id, [token], finish=finish)


class Generator(Engine[Sequence]):
    def __init__(self, interrupted):
        self.interrupted = interrupted
        self.sequences = {}

    def prepare(self, request):
        return Sequence(request, self.interrupted)

    def add(self, prepared):
        self.sequences[prepared.request.id] = prepared

    def abort(self, sequence_id):
        self.sequences.pop(sequence_id, None)

    def step(self):
        time.sleep(0.002)
        updates = [sequence.advance() for sequence in self.sequences.values() if sequence.count != sequence.hold]
        for update in updates:
            if update.finish or update.error:
                del self.sequences[update.id]
        return updates or None

    def load(self):
        return EngineLoad(tokens_in_flight=len(self.sequences))

    def close(self):
        self.sequences.clear()


class Embedder:
    """A text's vector is its length and its first byte."""

    def encode(self, inputs, *, truncate, dimensions):
        return [Encoding(list(each.encode()) if isinstance(each, str) else each) for each in inputs]

    def embed(self, batch):
        return [struct.pack("<2f", len(each.token_ids), each.token_ids[0]) for each in batch]

    def shorten(self, vector, dimensions):
        return vector[: 4 * dimensions]

    def close(self):
        pass


class Reranker:
    """A document's score is its length over 16."""

    def encode(self, query, documents):
        return [Encoding(list(document.encode())) for document in documents]

    def score(self, batch):
        return [len(each.token_ids) / 16 for each in batch]

    def close(self):
        pass


def load(settings: ModelSettings) -> LoadedModel:
    kind = settings.engine_option.get("kind", "generate")
    if kind not in ("generate", "embed", "rerank"):
        raise StartError(f"The outside engine has no kind {kind!r}.")
    info = ModelInfo(
        kind=kind,
        engine="outside",
        fingerprint=f"outside-{kind}",
        context=settings.context or 4096,
        vocab_size=END + 1,
        capabilities=frozenset({"json_schema", "resume_grammar", "resume_penalties"}),
    )
    if kind == "embed":
        return LoadedEmbedder(info, Embedder())
    if kind == "rerank":
        return LoadedReranker(info, Reranker())
    return LoadedGenerator(info, Bytes(), Generator(settings.engine_option.get("interrupted", False)))
