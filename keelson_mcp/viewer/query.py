"""Converts a query string to a block's arguments, using its schema. The executor validates them."""

from collections.abc import Iterable
from typing import Any

from keelson_mcp.contract.json import Json, decode
from keelson_mcp.contract.refusal import Refusal

_MAX_ALTERNATIVES = 100


def properties(schema: Json) -> Json:
    found = schema.get("properties")
    return found if isinstance(found, dict) else {}


def alternatives(part: object, root: Json) -> list[Json]:
    """The schemas that a value may fit, through unions and references, which may make a cycle."""
    parts, definitions = [part], root.get("$defs")
    for each in parts:
        if isinstance(each, dict) and len(parts) < _MAX_ALTERNATIVES:
            if isinstance(definitions, dict) and "$ref" in each:
                parts.append(definitions.get(str(each["$ref"]).removeprefix("#/$defs/")))
            for union in (each.get("anyOf"), each.get("oneOf")):
                parts += union if isinstance(union, list) else ()
    return [each for each in parts if isinstance(each, dict)]


def types(choices: list[Json]) -> set[str]:
    named = (choice["type"] for choice in choices if "type" in choice)
    return {str(name) for names in named for name in (names if isinstance(names, list) else [names])}


def arguments(pairs: Iterable[tuple[str, str]], schema: Json) -> Json:
    """A list is a repeated parameter. Whatever cannot be a string is written as JSON."""
    given: dict[str, list[str]] = {}
    for name, text in pairs:
        given.setdefault(name, []).append(text)
    return {name: _argument(name, texts, schema) for name, texts in given.items()}


def _argument(name: str, texts: list[str], root: Json) -> Any:
    choices = alternatives(properties(root).get(name), root)
    if "array" in types(choices):
        items = [item for choice in choices for item in alternatives(choice.get("items"), root)]
        return [_value(text, items) for text in texts]
    if len(texts) > 1:
        raise Refusal("bad_arguments", f"The parameter {name[:100]!r} is given twice.", "Give it once.")
    return _value(texts[0], choices)


def _value(text: str, choices: list[Json]) -> Any:
    if not (kinds := types(choices)) or "string" in kinds:
        return text
    try:
        return decode(text)
    except (ValueError, RecursionError):
        return text  # Validation reports what the value should have been.
