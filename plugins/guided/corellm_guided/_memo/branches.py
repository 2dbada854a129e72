"""Finds the one subschema that governs a value, once its first byte has shown its type."""

from typing import Any

from corellm_guided._schema.logic import type_of, types_of

_MAX_VISITS = 256
_APPLICATORS = {"$ref", "anyOf", "allOf", "oneOf"}


def only_branch(node: Any, kind: str, defs: dict[str, Any]) -> dict[str, Any] | None:
    """The part of a lowered schema for values of a JSON type, or None if several may apply."""
    kinds = {"number", "integer"} if kind == "number" else {kind}
    waiting = [node]
    found: list[dict[str, Any]] = []
    for _ in range(_MAX_VISITS):
        if not waiting:
            return found[0] if len(found) == 1 else None
        node = waiting.pop()
        if node is False:
            continue
        node = {} if node is True else node
        keywords = node.keys() - {"$defs"}
        if keywords == {"$ref"}:
            waiting.append(defs[node["$ref"].removeprefix("#/$defs/")])
        elif keywords == {"anyOf"}:
            waiting += node["anyOf"]
        elif keywords & _APPLICATORS:
            return None
        elif not kinds.isdisjoint(map(type_of, node["enum"]) if "enum" in node else types_of(node)):
            found.append(node)
    return None
