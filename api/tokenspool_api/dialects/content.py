"""A message's content, in any of its spellings."""

from tokenspool_api.dialects.body import Body, Items
from tokenspool_shared.errors import Refusal

_TEXT_TYPES = ("text", "input_text", "output_text", "reasoning_text")


class Part(Body):
    type: str = "text"
    text: str | None = None
    refusal: str | None = None


Content = str | Items[str | Part]


def text_of(content: Content, param: str) -> str:
    """Parts are joined by line breaks."""
    if isinstance(content, str):
        return content
    return "\n".join(_part_text(part, f"{param}[{index}]") for index, part in enumerate(content))


def _part_text(part: str | Part, param: str) -> str:
    if isinstance(part, str):
        return part
    field = "refusal" if part.type == "refusal" else "text"
    if field == "text" and part.type not in _TEXT_TYPES:
        message = f"`{param}` has the type {part.type[:80]!r}, but only text can be served. Leave that part out."
        raise Refusal("unsupported_content", message, param=param)
    return required(part.refusal if field == "refusal" else part.text, f"{param}.{field}")


def required(value: str | None, param: str) -> str:
    if value is None:
        raise missing(param)
    return value


def missing(param: str) -> Refusal:
    return Refusal("missing_parameter", f"{param} is required.", param=param)
