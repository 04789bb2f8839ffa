"""The OpenAPI 3.1 document, derived from the same declarations as the routes."""

from collections.abc import Iterable
from typing import Any

from keelson_mcp.contract.json import Json
from keelson_mcp.version import VERSION
from keelson_mcp.viewer import query
from keelson_mcp.viewer.visible_ribs import BlockEndpoint

_TEXT = {"type": "string"}
_OPTIONAL_TEXT = {"type": ["string", "null"]}
_PROJECT = {"name": "project", "in": "query", "description": "A registered project.", "schema": _TEXT}


def _object(**members: Json) -> Json:
    return {"type": "object", "properties": members, "required": list(members)}


def _ref(name: str) -> Json:
    return {"$ref": f"#/components/schemas/{name}"}


def _body(schema: Json) -> Json:
    return {"content": {"application/json": {"schema": schema}}}


def _responses(schema: Json) -> Json:
    return {
        "200": {"description": "Done.", **_body(schema)},
        "default": {"description": "Refused.", **_body(_ref("Refusal"))},
    }


def _get(id: str, summary: str, schema: Json, *parameters: Json) -> Json:
    operation = {"operationId": id, "summary": summary, "parameters": [*parameters, _PROJECT]}
    return {"get": operation | {"responses": _responses(schema)}}


_HEADING: Json = {
    "key": _TEXT,
    "version": {"type": "integer"},
    "composedAt": _OPTIONAL_TEXT,
    "stale": {"type": "boolean"},
    "error": _OPTIONAL_TEXT,
}
_SCHEMAS = {
    "Causality": _object(actor=_TEXT, trace=_TEXT, time=_TEXT | {"format": "date-time"}, etag=_TEXT),
    "Refusal": _object(error=_TEXT, code=_TEXT, remedy=_TEXT),
    "Frame": _object(**_HEADING, data={}),
}
_PATHS = {
    "/api/ribs": _get(
        "ribs", "List the ribs", _object(ribs={"type": "array", "items": _object(id=_TEXT, title=_TEXT)})
    ),
    "/api/snapshots": _get(
        "snapshots", "List the keys", _object(snapshots={"type": "array", "items": _object(**_HEADING)})
    ),
    "/api/snapshots/{key}": _get(
        "snapshot",
        "Read the latest frame",
        _ref("Frame"),
        {"name": "key", "in": "path", "required": True, "schema": _TEXT},
    ),
}


def document(endpoints: Iterable[BlockEndpoint]) -> Json:
    paths, schemas = dict(_PATHS), dict(_SCHEMAS)
    for endpoint in endpoints:
        id, definition = endpoint.name.replace("/", "."), endpoint.spec.definition
        schemas[f"{id}-in"] = _relocated(endpoint.schema, f"{id}-in")
        schemas[f"{id}-out"] = _relocated(definition.get("outputSchema", {}), f"{id}-out")
        operation: Json = {
            "operationId": id,
            "tags": [endpoint.rib],
            "summary": str(definition.get("title", "")),
            "description": str(definition.get("description", "")),
            "responses": _responses(_object(data=_ref(f"{id}-out"), meta=_ref("Causality"))),
        }
        if endpoint.action:
            operation |= {"parameters": [_PROJECT], "requestBody": _body(_ref(f"{id}-in"))}
        else:
            operation["parameters"] = _parameters(endpoint.schema, f"{id}-in")
            operation["responses"]["304"] = {"description": "The data still has the etag in If-None-Match."}
        paths[f"/api/b/{endpoint.name}"] = {"post" if endpoint.action else "get": operation}
    return {
        "openapi": "3.1.0",
        "info": {"title": "keelson-mcp", "version": VERSION},
        "security": [{"token": []}],
        "paths": paths,
        "components": {
            "schemas": schemas,
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
        },
    }


def _parameters(schema: Json, component: str) -> list[Json]:
    found = []
    for name, part in query.properties(schema).items():
        is_json = "object" in query.types(query.alternatives(part, schema))
        shape = _body(_relocated(part, component)) if is_json else {"schema": _relocated(part, component)}
        found.append({"name": name, "in": "query", "required": name in schema.get("required", ()), **shape})
    return found if "project" in query.properties(schema) else [*found, _PROJECT]


def _relocated(schema: Any, component: str) -> Any:
    """Rewrite a schema's references to its own `$defs`, so that they hold inside `component`."""
    if isinstance(schema, list):
        return [_relocated(inner, component) for inner in schema]
    if isinstance(schema, dict):
        return {key: _relocated(inner, component) for key, inner in schema.items()}
    # A discriminator's mapping holds references too, under no fixed key.
    if isinstance(schema, str) and schema.startswith("#/$defs/"):
        return f"#/components/schemas/{component}{schema[1:]}"
    return schema
