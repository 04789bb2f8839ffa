"""Normalizes a tool's definition before clients see it.

Clients are strict: one drops a tool whose schema starts with `anyOf`, another loses the whole
server over a missing schema. Only what they would reject is changed.
"""

from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote

from keelson_mcp.contract.json import Json

COMBINERS = ("anyOf", "oneOf", "allOf")
_FIELD_TYPES = {
    "title": str,
    "description": str,
    "outputSchema": dict,
    "annotations": dict,
    "icons": list,
    "_meta": dict,
}
_HINT_TYPES = {"title": str} | dict.fromkeys(
    ("readOnlyHint", "destructiveHint", "idempotentHint", "openWorldHint"), bool
)
_ICON_TYPES = {"src": str, "mimeType": str, "sizes": list, "theme": str}
_JSON_TYPES = ("object", "array", "string", "number", "integer", "boolean", "null")


def normalize_definition(definition: Json, *, flatten: bool = True) -> Json:
    """With `flatten`, branches such as `anyOf` at the top of the input schema become one object."""
    shown = _well_typed(definition, _FIELD_TYPES)
    shown.pop("execution", None)  # The host runs a server's tasks, so no caller has to.
    if "annotations" in shown:
        shown["annotations"] = _well_typed(shown["annotations"], _HINT_TYPES)
    if "icons" in shown:
        icons = (_well_typed(icon, _ICON_TYPES) for icon in shown["icons"] if isinstance(icon, dict))
        shown["icons"] = [icon for icon in icons if "src" in icon]
    if "outputSchema" in shown and not _is_compilable(shown["outputSchema"], shown["outputSchema"]):
        del shown["outputSchema"]
    return shown | {"inputSchema": _object_schema(definition.get("inputSchema"), flatten)}


def _well_typed(value: Json, types: Mapping[str, type]) -> Json:
    return {key: inner for key, inner in value.items() if isinstance(inner, types.get(key, object))}


def _is_compilable(schema: object, root: Json) -> bool:
    """Whether a client could compile a schema: its types exist, and its references lead somewhere."""
    if not isinstance(schema, dict):
        return isinstance(schema, bool)
    kinds, reference = schema.get("type", []), schema.get("$ref", "#")
    named = [schema[key] for key in ("properties", "$defs", "definitions") if key in schema]
    listed = [schema[key] for key in (*COMBINERS, "prefixItems") if key in schema]
    single = [schema[key] for key in ("items", "additionalProperties", "not") if key in schema]
    return (
        all(kind in _JSON_TYPES for kind in (kinds if isinstance(kinds, list) else [kinds]))
        and (reference == "#" or follow(reference, root) is not None)
        and isinstance(schema.get("required", []), list)
        and all(
            isinstance(group, dict) and all(_is_compilable(s, root) for s in group.values())
            for group in named
        )
        and all(isinstance(group, list) and all(_is_compilable(s, root) for s in group) for group in listed)
        and all(isinstance(inner, list) or _is_compilable(inner, root) for inner in single)
    )


def _repointed(value: Any) -> Any:
    """Rewrite references into the top-level branches, to point at their copies in `$defs`."""
    if isinstance(value, list):
        return [_repointed(inner) for inner in value]
    if not isinstance(value, dict):
        return value
    moved = {key: _repointed(inner) for key, inner in value.items()}
    if str(value.get("$ref")).startswith(tuple(f"#/{key}/" for key in COMBINERS)):
        moved["$ref"] = "#/$defs/branches" + value["$ref"][1:]
    return moved


def _object_schema(schema: object, flatten: bool) -> Json:
    if not isinstance(schema, dict):
        return {"type": "object", "properties": {}}
    shown = schema | {"type": "object"}
    if flatten and (branching := schema.keys() & {*COMBINERS, "$ref"}):
        shown = {key: value for key, value in shown.items() if key not in branching}
        properties, required = _gather(schema, schema, set())
        shown |= {"properties": properties, "required": required}
        if (moved := _repointed(shown)) != shown:
            branches = _repointed({key: schema[key] for key in branching})
            kept = moved.get("$defs")
            shown = moved | {"$defs": (kept if isinstance(kept, dict) else {}) | {"branches": branches}}
    if "required" in shown:
        listed = shown["required"] if isinstance(shown["required"], list) else []
        shown["required"] = [name for name in listed if isinstance(name, str)]
    if "properties" in shown:
        declared = shown["properties"] if isinstance(shown["properties"], dict) else {}
        shown["properties"] = {name: _as_object(inner) for name, inner in declared.items()}
    return shown


def _as_object(schema: object) -> Json:
    return schema if isinstance(schema, dict) else {"not": {}} if schema is False else {}


def _gather(schema: object, root: Json, seen: set[int]) -> tuple[Json, list[str]]:
    """Every property that any branch of a schema allows, and those that all of its branches require."""
    if not isinstance(schema, dict) or id(schema) in seen or len(seen) > 200:
        return {}, []
    seen.add(id(schema))
    own, listed = schema.get("properties"), schema.get("required")
    variants = {name: [inner] for name, inner in own.items()} if isinstance(own, dict) else {}
    fixed = set(variants)
    required = [name for name in listed if isinstance(name, str)] if isinstance(listed, list) else []
    groups = [(key, schema[key]) for key in COMBINERS if isinstance(schema.get(key), list)]
    for key, branches in [*groups, ("allOf", [follow(schema.get("$ref"), root)])]:
        found = [_gather(branch, root, seen) for branch in branches]
        for properties, needed in found:
            for name, inner in properties.items():
                if name not in fixed and inner not in variants.setdefault(name, []):
                    variants[name].append(inner)
            required += [
                name for name in needed if key == "allOf" or all(name in other for _, other in found)
            ]
    merged = {name: kinds[0] if len(kinds) == 1 else {"anyOf": kinds} for name, kinds in variants.items()}
    return merged, list(dict.fromkeys(required))


def follow(reference: object, root: Json) -> object:
    if not isinstance(reference, str) or not reference.startswith("#/"):
        return None
    target: object = root
    for step in reference[2:].split("/"):
        members = {str(n): inner for n, inner in enumerate(target)} if isinstance(target, list) else target
        key = unquote(step).replace("~1", "/").replace("~0", "~")
        target = members.get(key) if isinstance(members, dict) else None
    return target
