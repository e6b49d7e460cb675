"""Whether a tool call is one that its client could have carried out."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

# Each completes "replies ...", and none quotes the call, which belongs to the owner.
NOT_OFFERED = "call a tool that was not offered"
NOT_JSON = "call a tool with arguments that are no JSON object"
OFF_SCHEMA = "call a tool with arguments that do not fit its schema"


def call_fault(tools: Sequence[Mapping[str, Any]] | None, name: str, arguments: str) -> str | None:
    """Return what is wrong with a whole call, given the `tools` of its Chat Completions request."""
    functions = [tool.get("function") or tool.get("custom") or {} for tool in tools or ()]
    function = next((function for function in functions if function.get("name") == name), None)
    if function is None:
        return NOT_OFFERED
    try:
        values = json.loads(arguments or "{}")
    except (ValueError, RecursionError):
        return NOT_JSON
    if not isinstance(values, dict):
        return NOT_JSON
    return None if _fits(values, function.get("parameters") or {}) else OFF_SCHEMA


def _fits(values: Mapping[str, Any], schema: Any) -> bool:
    """Return whether the values fit the schema. One that cannot be applied is not held against the server."""
    import jsonschema  # slow to import, and most workloads offer no tools
    import referencing.exceptions

    dialect = jsonschema.validators.validator_for(schema, default=jsonschema.Draft202012Validator)
    try:
        dialect.check_schema(schema)
        validator = dialect(schema, registry=referencing.Registry())  # an empty registry fetches no $ref
        return bool(validator.is_valid(values))
    except (jsonschema.SchemaError, referencing.exceptions.Unresolvable, re.error, RecursionError):
        return True
