"""A request's grammar in llguidance's terms, and whether it can be enforced."""

import json

from llguidance import LLMatcher

from tokenspool_shared.errors import Refusal
from tokenspool_shared.requests import Grammar

# With free white space, a small model can pad for ever instead of closing its object. These separators leave it none.
_JSON_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_LONGEST_CAUSE = 400


def llguidance_grammar(grammar: Grammar) -> str:
    if grammar.json_schema is not None:
        # `x-guidance` could switch enforcement off, so a request's own is replaced.
        return json.dumps({"grammars": [{"json_schema": grammar.json_schema | {"x-guidance": _JSON_LAYOUT}}]})
    if grammar.regex is not None:
        return LLMatcher.grammar_from_regex(grammar.regex)
    choices = " | ".join(json.dumps(choice, ensure_ascii=False) for choice in grammar.choice or ())
    return LLMatcher.grammar_from_lark(f"start: CHOICE\nCHOICE: {choices}")


def check_grammar(grammar: Grammar, param: str) -> None:
    """Raise a `Refusal` that names `param` and the keyword at fault, unless the grammar can be enforced."""
    if sum(field is not None for field in (grammar.json_schema, grammar.regex, grammar.choice)) != 1:
        raise _refusal(param, "it must be exactly one of a JSON schema, a regex and a list of choices")
    if grammar.choice == []:
        raise _refusal(param, "the list of choices is empty")
    failed, messages = LLMatcher.validate_grammar_with_warnings(llguidance_grammar(grammar))
    if failed:
        raise _refusal(param, messages[0])


def _refusal(param: str, cause: str) -> Refusal:
    return Refusal("invalid_grammar", f"`{param}` cannot be enforced: {cause[:_LONGEST_CAUSE]}", param=param)
