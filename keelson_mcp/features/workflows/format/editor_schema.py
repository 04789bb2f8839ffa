"""The JSON Schema that editors check workflow files with.

`python -m keelson_mcp.features.workflows.format.editor_schema > config/workflow.schema.json` writes it again.
"""

import ast
import inspect
import json
from itertools import pairwise
from typing import Any

from pydantic.json_schema import GenerateJsonSchema

from keelson_mcp.contract.json import Json
from keelson_mcp.features.workflows.format.definition import Workflow
from keelson_mcp.features.workflows.format.node_options import Part


class _ForEditors(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def model_schema(self, schema: Any) -> Json:
        """Fields' docstrings become descriptions here, since pydantic would read them on every import."""
        described = super().model_schema(schema)
        for model in schema["cls"].__mro__[: -len(Part.__mro__)]:
            [definition] = ast.parse(inspect.getsource(model)).body
            for pair in pairwise(ast.iter_child_nodes(definition)):
                match pair:
                    case ast.AnnAssign(ast.Name(name)), ast.Expr(ast.Constant(str(text))):
                        described["properties"].get(name, {})["description"] = text
        return described


def editor_schema() -> Json:
    generated = Workflow.model_json_schema(schema_generator=_ForEditors)
    return {"$schema": _ForEditors.schema_dialect, **generated}


if __name__ == "__main__":
    print(json.dumps(editor_schema(), indent=2))
