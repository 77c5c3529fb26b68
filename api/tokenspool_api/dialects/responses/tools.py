"""What Responses adds to the tool types: namespaces, and the form in which a response repeats its tools."""

from collections.abc import Iterable, Sequence

from tokenspool_api.dialects.tools import Function, Name, ToolChoice, ToolSpec, flat_name
from tokenspool_api.http.bodies import Body, Items, later_field
from tokenspool_api.http.errors import missing
from tokenspool_api.jobs.dialect import Json


class Namespace(Body):
    name: Name
    description: str = ""
    tools: Items[ToolSpec] = []


class ResponseTool(ToolSpec):
    """A function, a custom tool, a namespace of those, or a hosted tool, which is left out."""

    namespace: Namespace | None = later_field(None)

    def functions(self, param: str) -> list[Function]:
        if self.type != "namespace":
            return super().functions(param)
        if self.namespace is None:
            raise missing(f"{param}.name")
        group, tools = self.namespace, list[Function]()
        for index, spec in enumerate(group.tools):
            for tool in spec.functions(f"{param}.tools[{index}]"):
                fields = {"name": flat_name(tool.name, group.name)}
                if group.description and not tools:
                    # Said once, since a namespace may have many tools.
                    about = f"About all tools named {flat_name('*', group.name)}: {group.description}"
                    fields["description"] = f"{tool.description}\n\n{about}" if tool.description else about
                tools.append(tool.model_copy(update=fields))
        return tools


class ResponseToolChoice(ToolChoice):
    """A tool in a namespace is named by its own name, and `allowed_tools` may name a whole namespace."""

    tools: Items[ResponseTool] | None = None  # type: ignore[assignment]

    def flattened(self, tools: Sequence[Json]) -> ToolChoice:
        """This choice, with the names under which the model knows the repeated `tools`."""
        calls = calls_by_name(tools)

        def names(spec: ToolSpec) -> list[str]:
            if isinstance(spec, ResponseTool) and spec.type == "namespace" and spec.namespace:
                group = spec.namespace.name
                return [flat for flat, call in calls.items() if call.get("namespace") == group] or [group]
            name = spec.checked("tool_choice").name
            found = [flat for flat, call in calls.items() if call["name"] == name]
            return found if len(found) == 1 else [name]

        if self.type != "allowed_tools":
            return ToolChoice(function=Function.model_construct(name=names(self)[0]))
        allowed = [name for spec in self.tools or () if not spec.is_hosted for name in names(spec)]
        functions = [ToolSpec(function=Function.model_construct(name=name)) for name in allowed]
        return ToolChoice(type=self.type, mode=self.mode, tools=functions)

    def repeated(self) -> Json:
        def named(tool: Json) -> Json:
            return {"type": tool["type"], "name": tool["name"]}

        if self.type != "allowed_tools":
            return named(repeated([self])[0])
        return {"type": self.type, "mode": self.mode, "tools": [named(tool) for tool in repeated(self.tools or ())]}


def repeated(specs: Iterable[ToolSpec]) -> list[Json]:
    """The tools that the model is offered, as a response lists them."""
    tools = []
    for spec in specs:
        if isinstance(spec, ResponseTool) and spec.type == "namespace" and spec.namespace:
            fields = spec.namespace.model_dump(exclude={"tools"}) | {"tools": repeated(spec.namespace.tools)}
        elif spec.type == "function" and spec.function:
            fields = spec.function.model_dump()
        elif spec.type == "custom" and spec.custom:
            fields = spec.custom.model_dump(exclude_none=True)
        else:
            continue
        tools.append({"type": spec.type} | fields)
    return tools


def calls_by_name(tools: Iterable[Json], namespace: str | None = None) -> dict[str, Json]:
    """The `type`, `name` and `namespace` of a call's item, by the name that the model writes for a repeated tool."""
    calls: dict[str, Json] = {}
    for tool in tools:
        if tool["type"] == "namespace":
            calls |= calls_by_name(tool["tools"], tool["name"])
        else:
            call = {"type": "custom_tool_call" if tool["type"] == "custom" else "function_call", "name": tool["name"]}
            calls[flat_name(tool["name"], namespace)] = call | ({"namespace": namespace} if namespace else {})
    return calls
