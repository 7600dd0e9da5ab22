"""Makes the JSON Schemas for editors, in which the docstring under a field describes it.

pydantic can do that itself, but it would then parse the source of every table whenever envbuild starts.
"""

from __future__ import annotations

import ast
import inspect
import itertools
from typing import Any

from pydantic import BaseModel
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue
from pydantic_core import core_schema


def json_schema_of(model: type[BaseModel], title: str) -> dict[str, Any]:
    """Return the JSON Schema of the file that a model describes."""
    schema = model.model_json_schema(schema_generator=_WithDocstrings)
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **schema, "title": title}


class _WithDocstrings(GenerateJsonSchema):
    def model_schema(self, schema: core_schema.ModelSchema) -> JsonSchemaValue:
        described = super().model_schema(schema)
        model = schema["cls"]
        for name, text in _field_docstrings(model).items():
            if text and (field := model.model_fields.get(name)):
                described["properties"][field.alias or name]["description"] = text
        return described


def _field_docstrings(model: type[BaseModel]) -> dict[str, str]:
    """Return the docstring of each field, or "" if it has none, from the last class that declares the field."""
    docstrings = {}
    for ancestor in reversed(model.__mro__):
        if not ancestor.__module__.startswith("envbuild."):
            continue
        (definition,) = ast.parse(inspect.getsource(ancestor)).body
        statements = list(ast.iter_child_nodes(definition))
        for statement, following in itertools.zip_longest(statements, statements[1:]):
            if isinstance(statement, ast.AnnAssign):
                text = ast.literal_eval(following.value) if isinstance(following, ast.Expr) else ""
                docstrings[ast.unparse(statement.target)] = inspect.cleandoc(text)
    return docstrings
