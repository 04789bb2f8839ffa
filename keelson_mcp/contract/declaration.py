"""Turns an async function into a tool, with schemas from its annotations."""

import inspect
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, get_type_hints

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, ValidationError, create_model
from pydantic.json_schema import GenerateJsonSchema

from keelson_mcp.contract.context import RibContext
from keelson_mcp.contract.json import Json, structured_result, text_result
from keelson_mcp.contract.manifest import Function
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.contract.tool import Bounds, Capability, Trait, only_reads


class _Untitled(GenerateJsonSchema):
    """Omits field titles, which only repeat the names and use up a model's context."""

    def field_title_should_be_set(self, schema: object) -> bool:
        return False


@dataclass(frozen=True)
class Declaration:
    """One function declared as a tool. Its schemas are built on first use."""

    function: Callable[..., Awaitable[Any]]
    name: str
    capabilities: frozenset[Capability]
    bounds: Bounds
    operator_only: bool = False
    unrecorded: tuple[str, ...] = ()
    traits: frozenset[Trait] = frozenset()
    title: str | None = None
    consequence: str | None = None

    @cached_property
    def _hints(self) -> dict[str, Any]:
        return get_type_hints(self.function, include_extras=True)

    @cached_property
    def _parameters(self) -> list[inspect.Parameter]:
        return list(inspect.signature(self.function).parameters.values())[1:]

    @cached_property
    def _input(self) -> type[BaseModel]:
        # The fields are aliased, so a parameter may be called `json`, `copy` or `schema`.
        fields: dict[str, Any] = {
            f"field_{p.name}": (
                self._hints.get(p.name, Any),
                Field(... if p.default is p.empty else p.default, alias=p.name),
            )
            for p in self._parameters
        }
        return create_model(self.name, __config__=ConfigDict(extra="forbid"), **fields)

    @cached_property
    def _output(self) -> TypeAdapter[Any]:
        return TypeAdapter(self._hints.get("return", Any))

    @cached_property
    def definition(self) -> Json:
        """The MCP definition."""
        schema = self._input.model_json_schema(schema_generator=_Untitled)
        del schema["title"]
        description = "\n\n".join(filter(None, [inspect.getdoc(self.function), self.consequence]))
        definition = {
            "name": self.name,
            "description": description or self.title or "",
            "inputSchema": schema,
        }
        if self.title:
            definition["title"] = self.title
        # A view's schema is for the viewer, and would only cost a model context.
        returns = self._hints.get("return", Any)
        if returns not in (Any, str, type(None)) and not hasattr(returns, "is_view"):
            definition["outputSchema"] = self._output.json_schema(
                mode="serialization", schema_generator=_Untitled
            )
        # Clients skip the user's approval on this hint, so it is given only where it is true.
        if only_reads(self.capabilities):
            definition["annotations"] = {"readOnlyHint": True}
        return definition

    def describe(self) -> Function:
        # Clients never see commands or hooks, and `invoke` validates arguments, so skip those schemas.
        shown = self.definition if self.title or not self.operator_only else {"name": self.name}
        return Function(
            shown, self.capabilities, self.bounds, self.operator_only, self.unrecorded, self.traits
        )

    async def invoke(self, context: RibContext, arguments: Json) -> Json:
        """Run the function, and convert its return value to an MCP result."""
        try:
            parsed = self._input.model_validate(arguments)
        except ValidationError as error:
            raise Refusal(
                "bad_arguments", _problems(error), "Correct the arguments and call again."
            ) from None
        values = {p.name: getattr(parsed, f"field_{p.name}") for p in self._parameters}
        returned = await self.function(context, **values)
        try:
            returned = self._output.validate_python(returned)
        except ValidationError as error:
            message = f"{self.name} returned something other than it declares: {_problems(error)}"
            raise Refusal("bad_output", message, "This is a fault in the tool.") from None
        value = self._output.dump_python(returned, mode="json", by_alias=True)
        if self._hints.get("return", Any) in (Any, str, type(None)) and isinstance(value, str | None):
            return text_result("Done." if value is None else value)
        return structured_result(value)


def _problems(error: ValidationError) -> str:
    found = (f"{'.'.join(map(str, e['loc'])) or 'value'}: {e['msg']}" for e in error.errors()[:5])
    return "; ".join(found) + "."
