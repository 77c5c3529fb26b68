"""Running the text layer over scripted token ids, with no engine."""

import re
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import get_args

import pytest
from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper

from tests.support.byte_tokenizer import END_ID, VOCAB_SIZE, ByteTokenizer
from tokenspool_shared.errors import Refusal
from tokenspool_shared.grammars import check_grammar, llguidance_grammar
from tokenspool_shared.models import Capability, ModelInfo
from tokenspool_shared.requests import GenerateRequest, Sampling
from tokenspool_worker.engines.interface import Logprob, Update
from tokenspool_worker.text.generation import Generation
from tokenspool_worker.text.learning import learn_chat_format
from tokenspool_worker.text.plan import Plan
from tokenspool_worker.text.planning import plan_job
from tokenspool_worker.text.prompt.templates import ChatTemplate

HELLO = [{"role": "user", "content": "Hello"}]
INFO = ModelInfo(
    kind="generate",
    engine="scripted",
    fingerprint="one",
    context=4096,
    vocab_size=60_000,
    capabilities=frozenset(get_args(Capability)),
)


class PieceTokenizer(ByteTokenizer):
    """Bytes, special tokens, and any further piece that a test asks for."""

    def __init__(self, special=(), template=None):
        self._pieces = [token.encode() for token in special]
        self._special = {token: VOCAB_SIZE + place for place, token in enumerate(special)}
        self._added = {}
        self._template = template and ChatTemplate(template)
        self.chat_template = template or self.chat_template

    @cached_property
    def chat(self):
        return learn_chat_format(self).escaping(INFO.vocab_size)

    @cached_property
    def vocabulary(self):
        """The bytes and the special tokens, for llguidance."""
        return LLTokenizer(TokenizerWrapper(_Vocabulary(self, VOCAB_SIZE + len(self._special))))

    def split(self, text):
        """The special tokens in a text, and what stands between them."""
        return [part for part in re.split(f"({'|'.join(map(re.escape, self._special)) or '(?!)'})", text) if part]

    def encode(self, text, *, add_special_tokens=False):
        return self.byte_ids(*self.split(text))

    def ids(self, *pieces):
        """One token for each piece."""
        return [self._special.get(piece) or self._add(piece) for piece in pieces]

    def byte_ids(self, *pieces):
        """One token for each byte, or for each piece that is special."""
        return [each for piece in pieces for each in (self.ids(piece) if piece in self._special else piece.encode())]

    def token_bytes(self, token_id):
        return super().token_bytes(token_id) if token_id < VOCAB_SIZE else self._pieces[token_id - VOCAB_SIZE]

    def is_special(self, token_id):
        return END_ID <= token_id < VOCAB_SIZE + len(self._special)

    def token_id(self, token):
        return self._special.get(token) or super().token_id(token)

    def render_chat(self, messages, variables):
        variables = {"bos_token": "<s>", "eos_token": "</s>", **variables}
        return self._template.render(messages, variables) if self._template else super().render_chat(messages, {})

    def _add(self, piece):
        if piece not in self._added:
            self._added[piece] = VOCAB_SIZE + len(self._pieces)
            self._pieces.append(piece if isinstance(piece, bytes) else piece.encode())
        return self._added[piece]


class _Vocabulary:
    eos_token_id, bos_token_id = END_ID, None

    def __init__(self, tokenizer, size):
        self.tokens = list(map(tokenizer.token_bytes, range(size)))
        self.special_token_ids = list(range(END_ID, size))

    def __call__(self, text):
        return list(text if isinstance(text, bytes) else text.encode())


def matcher_for(grammar, tokenizer=None):
    check_grammar(grammar, "format")
    return LLMatcher((tokenizer or PieceTokenizer()).vocabulary, llguidance_grammar(grammar), log_level=0)


@dataclass
class Job:
    request: GenerateRequest
    plan: Plan
    tokenizer: ByteTokenizer

    @property
    def prompt(self):
        return self.tokenizer.decode(self.plan.prompts[0].token_ids)

    def start(self, logged=()):
        return Generation("job_1", self.request, self.plan, self.tokenizer, logged)

    def run(self, token_ids, *, step=1, logged=()):
        """Feed the only choice what it lacks of `token_ids` and an end token. Gives the whole log and the choice."""
        generation, log = self.start(logged), list(logged)
        for sequence in generation.sequences(1, ""):
            rest = [*token_ids, END_ID][len(sequence.output_ids) :]
            for start in range(0, len(rest), step):
                block = rest[start : start + step]
                logprobs = None if sequence.logprobs is None else [Logprob(-1.0)] * len(block)
                log += filter(None, [generation.feed(Update(sequence.id, block, logprobs))])
        assert generation.done
        return log, generation.output().choices[0]


def make_job(tokenizer=None, *, defaults=None, info=None, **fields):
    if "prompts" not in fields:
        fields.setdefault("messages", HELLO)
    request = GenerateRequest(seed=7, **fields)
    tokenizer = tokenizer or PieceTokenizer()
    chat = (
        tokenizer.chat
        if isinstance(tokenizer, PieceTokenizer)
        else learn_chat_format(tokenizer).escaping(INFO.vocab_size)
    )
    plan = plan_job(request, Sampling(**defaults or {}), chat, INFO.model_copy(update=info))
    stored = Plan.model_validate_json(plan.to_json())
    assert stored == plan
    return Job(request, stored, tokenizer)


def refusal_of(*args, **fields):
    with pytest.raises(Refusal) as caught:
        make_job(*args, **fields)
    assert caught.value.problem.status == 400
    return caught.value.problem


def assert_stream_is_choice(log, choice):
    """What a client joins from the events is the result."""
    events = [entry.event for entry in log]
    assert "".join(event.text for event in events) == choice.text
    assert "".join(event.reasoning or "" for event in events) == (choice.reasoning or "")
    assert [event.finish_reason for event in events] == [None] * (len(events) - 1) + [choice.finish_reason]
    assert sum(len(entry.token_ids) for entry in log) == choice.tokens
    offsets, said = [], 0
    for event in events:
        begun = sum(bool(delta.id) for delta in event.tool_calls or ())
        offsets += [said + offset for offset in event.call_offsets or [len(event.text)] * begun]
        said += len(event.text)
    assert offsets == (choice.call_offsets or [said] * len(choice.tool_calls))
    calls = []
    for delta in (delta for event in events for delta in event.tool_calls or ()):
        if delta.index == len(calls):
            assert delta.type == "function"
            calls.append({"id": delta.id, "name": delta.function.name, "arguments": ""})
        else:
            assert (delta.id, delta.type, delta.function.name) == (None, None, None)
        calls[delta.index]["arguments"] += delta.function.arguments
    assert calls == [call.model_dump() for call in choice.tool_calls]


def settled(job, token_ids):
    """The choice, shown to be the same in blocks and after a failover at every event."""
    log, choice = job.run(token_ids)
    assert_stream_is_choice(log, choice)
    for cut in range(len(log) + 1):
        resumed_log, resumed = job.run(token_ids, step=1 + cut % 7, logged=log[:cut])
        assert resumed == choice
        assert_stream_is_choice(resumed_log, resumed)
    return choice


class Model:
    """Stands in for a model and its engine. It goes on with the first of `texts` that its context and grammar allow.

    Where none is allowed, `chance` picks any token that the grammar allows.
    """

    def __init__(self, job, *texts, chance=None):
        self.job = job
        self.texts = [[*job.tokenizer.encode(text), END_ID] for text in texts]
        self.chance = chance
        # What each sequence was given: its context, and whether it had a grammar.
        self.sequences = []

    def run(self, *, step=1, logged=()):
        generation, log = self.job.start(logged), list(logged)
        sequence = next(iter(generation.sequences(1, "")), None)
        while sequence:
            self.sequences.append((self.job.tokenizer.decode(sequence.output_ids), bool(sequence.grammar)))
            tokens = self._tokens(sequence)
            while not generation.is_finished(sequence.id):
                block = list(islice(tokens, step))
                logprobs = None if sequence.logprobs is None else [Logprob(-1.0)] * len(block)
                update = Update(sequence.id, block, logprobs, finish="stop" if END_ID in block else None)
                log += filter(None, [generation.feed(update)])
            sequence = generation.follow_up(sequence.id)
        return log, generation.output().choices[0]

    def settled(self, every=1):
        """The choice, shown to be the same in blocks and after a failover at every event, or at every so many."""
        log, choice = self.run()
        sequences = list(self.sequences)
        for cut in range(0, len(log) + 1, every):
            resumed_log, resumed = self.run(step=1 + cut % 7, logged=log[:cut])
            assert resumed == choice
            assert_stream_is_choice(resumed_log, resumed)
        self.sequences = sequences
        return choice

    def _tokens(self, sequence):
        context, matcher = list(sequence.output_ids), None
        if sequence.grammar:
            matcher = matcher_for(sequence.grammar, self.job.tokenizer)
            assert matcher.consume_tokens(context[sequence.grammar_from :]), matcher.get_error()
        for text in self.texts:
            rest = text[len(context) :]
            if text[: len(context)] == context and (not matcher or _may_write(matcher.deep_copy(), rest)):
                yield from rest
                return
        assert self.chance, f"No text goes on from {self.job.tokenizer.decode(context)!r}"
        while matcher and not matcher.is_accepting():
            allowed = [token for token, bias in enumerate(matcher.compute_logit_bias()) if bias]
            # Closers are favoured, so that free text ends.
            closers = [token for token in allowed if token > END_ID or chr(token) in "\"'<]}),"]
            token = self.chance.choice(closers if closers and self.chance.random() < 0.4 else allowed)
            assert matcher.consume_token(token)
            yield token
        yield END_ID


def _may_write(matcher, token_ids):
    """A call's grammar ends in free text, and is lifted before the special tokens that follow."""
    matcher.try_consume_tokens(token_ids[:-1])
    return matcher.is_accepting()
