"""Small chat templates with the marks and the demands of each family's real one."""

TOOLS = [
    {
        "name": "weather",
        "description": "Today's weather.",
        "parameters": {"type": "object", "properties": {"city": {"enum": ["Oslo", "Lima"]}}, "required": ["city"]},
    },
    {"name": "time"},
]
_TURNS = (
    "{% if tools %}tools={{ tools | map(attribute='function.name') | join(',') }};{% endif %}"
    "{% for m in messages %}{{ m.role }}:{{ m.content }}CHECK"
    "{% for call in m.tool_calls or [] %}MARK{{ call.function | tojson }}{% endfor %};{% endfor %}"
)
TEMPLATES = {
    "hermes": _TURNS.replace("MARK", "<tool_call>").replace("CHECK", ""),
    "llama3": _TURNS.replace("MARK", "{# <|start_header_id|>ipython #}").replace(
        "CHECK", "{% if m.tool_calls and m.tool_calls | length > 1 %}{{ raise_exception('One call') }}{% endif %}"
    ),
    "mistral": _TURNS.replace("MARK", "[TOOL_CALLS]").replace(
        "CHECK", "{% if m.role == 'tool' and m.tool_call_id | length != 9 %}{{ raise_exception('Bad id') }}{% endif %}"
    ),
}
