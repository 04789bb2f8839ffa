"""What a workflow takes and gives back: `inputs:` and `returns:`."""

from collections.abc import Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal, Self

from pydantic import Field, model_validator

from keelson_mcp.contract.json import Json
from keelson_mcp.contract.refusal import Refusal, nearest
from keelson_mcp.features.workflows.format.conversion import as_text, convert
from keelson_mcp.features.workflows.format.node_options import Part, Schema, Text, check_schema
from keelson_mcp.features.workflows.format.substitution import TemplateValues, substitute, substitute_value

if TYPE_CHECKING:
    from keelson_mcp.tools.validation import ArgumentValidator


class Typed(Part):
    """The part of JSON Schema that describes one value."""

    type: Literal["string", "integer", "number", "boolean", "array", "object"] | None = None
    description: str | None = None
    enum: list[Any] | None = Field(default=None, min_length=1)
    items: Schema | None = None
    properties: Mapping[str, Schema] | None = None
    minimum: int | float | None = None
    maximum: int | float | None = None
    pattern: str | None = None

    def json_schema(self) -> Json:
        return self.model_dump(include=set(Typed.model_fields), exclude_none=True)

    def faults(self, value: Any) -> str:
        """What is wrong with the value, if anything."""
        return self._check.faults(value)

    @cached_property
    def _check(self) -> "ArgumentValidator":
        from keelson_mcp.tools.validation import ArgumentValidator

        return ArgumentValidator(self.json_schema())

    @model_validator(mode="after")
    def _check_pattern(self) -> Self:
        if self.pattern is not None:
            check_schema(self.json_schema())
        return self


class Input(Typed):
    type: Literal["string", "integer", "number", "boolean", "array", "object"] = "string"
    default: Any = None
    required: bool | None = Field(
        default=None, description="By default, an input is required if it has no default."
    )

    @property
    def needed(self) -> bool:
        return self.default is None and self.required is not False

    @model_validator(mode="after")
    def _check_default_and_enum(self) -> Self:
        for value in (*(self.enum or ()), *(() if self.default is None else (self.default,))):
            if fault := self.faults(value):
                raise ValueError(f"its default or enum does not fit it: {fault}")
        return self


class Return(Typed):
    value: Text = Field(description="A template, such as `$count.output`.")


def input_schema(inputs: Mapping[str, Input], takes_arguments: bool) -> Json:
    properties = {
        name: spec.json_schema() | ({} if spec.default is None else {"default": spec.default})
        for name, spec in inputs.items()
    }
    if takes_arguments:
        properties.setdefault("ARGUMENTS", {"type": "string", "description": "The request, in free text."})
    schema: Json = {"type": "object", "properties": properties, "additionalProperties": not inputs}
    required = [name for name, spec in inputs.items() if spec.needed]
    return schema | {"required": required} if required else schema


def bind(workflow: str, inputs: Mapping[str, Input], given: Mapping[str, Any]) -> dict[str, Any]:
    """A workflow that declares no inputs takes any. An optional one that is not given is None."""
    bound = dict(given)
    faults = [
        f"{name} is not one of them. {nearest(name, inputs)}".strip()
        for name in given
        if inputs and name not in inputs and name != "ARGUMENTS"
    ]
    for name, spec in inputs.items():
        if given.get(name) is not None:
            bound[name] = convert(given[name], spec.json_schema())
            if fault := spec.faults(bound[name]):
                faults.append(f"{name}: {fault}.")
        elif spec.needed:
            faults.append(f"{name} is required.")
        else:
            bound[name] = spec.default
    if faults:
        takes = ", ".join(f"{name} ({spec.type})" for name, spec in inputs.items())
        raise Refusal("bad_arguments", f"The inputs of {workflow}: {' '.join(faults)}", f"It takes {takes}.")
    return bound


def _entries(returns: Mapping[str, str | Return]) -> dict[str, Return]:
    return {name: Return(value=entry) if isinstance(entry, str) else entry for name, entry in returns.items()}


def output_schema(returns: Mapping[str, str | Return]) -> Json:
    """No key is required, since the node behind it may have been skipped."""
    properties = {name: entry.json_schema() for name, entry in _entries(returns).items()}
    return {"type": "object", "properties": properties}


def result(returns: str | Mapping[str, str | Return], values: TemplateValues) -> str | Json:
    if isinstance(returns, str):
        return substitute(returns, values)
    entries = _entries(returns)
    filled: Json = substitute_value(
        {k: entry.value for k, entry in entries.items()}, values, output_schema(returns)
    )
    for name in list(filled):
        filled[name] = convert(filled[name], entries[name].json_schema())
        if fault := entries[name].faults(filled[name]):
            if filled[name] is not None and as_text(filled[name]):
                remedy = f"Make {entries[name].value} give that, or change the entry's type."
                raise Refusal("bad_return", f"`returns.{name}` does not fit its type: {fault}.", remedy)
            del filled[name]
    return filled
