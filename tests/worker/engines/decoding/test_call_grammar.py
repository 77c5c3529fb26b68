"""A call's grammar over a real vocabulary, in which tags and line ends are tokens of their own."""

import pytest
from transformers import AutoTokenizer

from tests.support.stack import TOOL_MODEL
from tokenspool_shared.requests import Grammar
from tokenspool_worker.engines.decoding.grammar import GrammarCompiler
from tokenspool_worker.text.hub_tokenizer import HubTokenizer
from tokenspool_worker.text.learning import learn_chat_format
from tokenspool_worker.text.tools.grammar import call_grammar

SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "additionalProperties": False}


@pytest.fixture(scope="module")
def tokenizer():
    return HubTokenizer(AutoTokenizer.from_pretrained(TOOL_MODEL))


@pytest.fixture
def constraint(tokenizer):
    output = learn_chat_format(tokenizer).output
    grammar = Grammar(lark=call_grammar(output.calls, {"get_weather": SCHEMA}, output.markers, first=True))
    return GrammarCompiler(tokenizer.backend, len(tokenizer.backend)).compile(grammar, tokenizer.end_ids)


def ids(tokenizer, city):
    text = f'<tool_call>\n{{"name": "get_weather", "arguments": {{"city": "{city}"}}}}\n'
    return tokenizer.encode(text, add_special_tokens=False)


def test_the_grammar_leaves_the_model_each_of_its_own_tokens(tokenizer, constraint):
    token_ids = ids(tokenizer, "Paris")
    assert [tokenizer.decode([token_ids[place]]) for place in (0, -1)] == ["<tool_call>", '"}}\n']
    for token_id in token_ids:
        assert constraint.allowed()[token_id], tokenizer.decode([token_id])
        constraint.record(token_id)


def test_an_added_token_that_a_string_already_holds_is_taken_as_its_letters(tokenizer, constraint):
    token_ids = ids(tokenizer, "a <think> tag")
    assert tokenizer.token_id("<think>") in token_ids
    for token_id in token_ids:
        constraint.record(token_id)
    assert constraint.allowed()[min(tokenizer.end_ids)]
