from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.worker.text.scripts import matcher_for
from tokenspool_shared.errors import Refusal
from tokenspool_shared.grammars import check_grammar
from tokenspool_shared.requests import Grammar


def chain(links, nesting):
    definitions = {str(links): {"type": "null"}}
    for link in range(links):
        schema = {"$ref": f"#/$defs/{link + 1}"}
        for _ in range(nesting):
            schema = {"additionalProperties": schema}
        definitions[str(link)] = schema
    return {"$defs": definitions, "$ref": "#/$defs/0"}


@pytest.mark.parametrize(("links", "nesting"), [(499, 0), (374, 1), (24, 58)])
def test_the_deepest_schemas_that_pass_compile_on_a_threads_stack(links, nesting):
    with ThreadPoolExecutor(1) as pool:
        assert not pool.submit(matcher_for, Grammar(json_schema=chain(links, nesting))).result().is_error()


def accepts(grammar, text):
    matcher = matcher_for(grammar)
    return matcher.consume_tokens(list(text.encode())) and matcher.is_accepting()


@pytest.mark.parametrize(
    ("fields", "allowed", "barred"),
    [
        ({"json_schema": {}}, ['{"a": [1, null]}', '"x"', "3"], ["{", " 3", "{ }", '{"a":  1}', "{}\n"]),
        ({"json_schema": {"type": "object"}}, ["{}", '{"a": {"b": 1, "c": 2}}'], ["[]", "{\n}"]),
        ({"json_schema": {"type": "array", "x-guidance": {"whitespace_flexible": True}}}, ["[]"], ["[ ]"]),
        ({"regex": r"^\d{2}/[a-c]+$"}, ["12/ab"], ["12/", "12/abd"]),
        ({"choice": ["a", "ab", '."\\\n\x7f😀']}, ["a", "ab", '."\\\n\x7f😀'], ["", "b", "aab"]),
    ],
)
def test_a_grammar_admits_just_its_texts_and_no_padding(fields, allowed, barred):
    assert [text for text in allowed + barred if accepts(Grammar(**fields), text)] == allowed


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"json_schema": {"type": "text"}}, "`type` at #: "),
        ({"json_schema": {"properties": {"a": {"uniqueItems": True}}}}, "`uniqueItems` at #/properties/a: unsupported"),
        ({"json_schema": {"items": {"pattern": "("}}}, "`pattern` at #/items: invalid regex: unclosed group"),
        ({"json_schema": {"anyOf": [{}, {"type": "string", "format": "zip"}]}}, "format"),
        ({"json_schema": {"properties": {"a": "string"}}}, "`properties` at #: "),
        ({"json_schema": {"items": 3}}, "`items` at #: "),
        ({"json_schema": {"$ref": "#/$defs/missing"}}, "`$ref` at #: "),
        ({"json_schema": {"enum": []}}, "`enum` at #: "),
        ({"json_schema": {"type": "integer", "minimum": 5, "maximum": 1}}, "minimum (5)"),
        ({"json_schema": {"oneOf": [{"type": "object"}, {"required": ["a"]}]}}, "Use `anyOf`"),
        ({"json_schema": chain(5000 - 3, nesting=0)}, "`$ref` names"),
        ({"json_schema": chain(80, nesting=58)}, "`$ref` names"),
        ({"json_schema": {"properties": {str(name): {} for name in range(5000)}}}, "5000 subschemas"),
        ({"regex": "(?=a)b"}, "look-around"),
        ({"choice": []}, "empty"),
        ({}, "exactly one"),
        ({"regex": "a", "choice": ["a"]}, "exactly one"),
    ],
)
def test_a_bad_grammar_is_refused_naming_the_keyword(fields, words):
    with pytest.raises(Refusal) as caught:
        check_grammar(Grammar(**fields), "response_format")
    problem = caught.value.problem
    assert (problem.status, problem.param) == (400, "response_format")
    assert words in problem.message
    assert "\n" not in problem.message
