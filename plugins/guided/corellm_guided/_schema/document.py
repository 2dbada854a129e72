"""A user's schema: checked, put into one dialect, and able to judge a finished document."""

import json
from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple, NoReturn

import jsonschema
import referencing.jsonschema
from jsonschema_specifications import REGISTRY  # type: ignore[import-untyped]
from referencing.exceptions import Unresolvable

from corellm_guided._allowance import NODE_BYTES, spend
from corellm_guided._regex.reading import read
from corellm_guided._schema import validation
from corellm_guided._schema.formats import CHECKED_ONLY, FORMATS

MAX_DEPTH = 128
MAX_NODES = 20_000
TYPES = ("null", "boolean", "integer", "number", "string", "array", "object")
AT = "$at"
"""The key under which a node keeps its place in the user's schema."""
AS_GIVEN = "$asGiven"
"""The key under which a narrowed node keeps the branches of its `oneOf` as the user wrote them."""
SPARE = "$spare"
"""Marks a number in an `anyOf` whose values another branch can also write."""
Node = Any
"""A schema of draft 2020-12, without annotations, whose references all point into one `$defs`."""

_IN_PLACE = ("allOf", "anyOf", "oneOf", "not", "if", "then", "else", "dependentSchemas")
_ONE = (
    *("not", "if", "then", "else", "items", "additionalItems", "unevaluatedItems", "contains"),
    *("additionalProperties", "unevaluatedProperties", "propertyNames"),
)
_LISTS = ("allOf", "anyOf", "oneOf", "prefixItems")
_MAPS = ("properties", "patternProperties", "dependentSchemas")
_COUNTS = [end + what for end in ("min", "max") for what in ("Length", "Items", "Properties")]
_BOUNDS = {"exclusiveMinimum": "minimum", "exclusiveMaximum": "maximum"}
_RIDERS = {"then": "if", "else": "if", "additionalItems": "items"}
_RIDERS |= dict.fromkeys(("minContains", "maxContains"), "contains")


class Gap(NamedTuple):
    """A keyword that masks do not enforce."""

    keyword: str
    path: str

    def __str__(self) -> str:
        return f"{self.keyword!r} at {self.path:.500}"


def load_json(text: str, name: str) -> Any:
    def refuse(constant: str) -> NoReturn:
        raise ValueError(f"{constant} is not a JSON value")

    try:
        return json.loads(text, parse_constant=refuse)
    except ValueError as error:
        raise ValueError(f"{name} is not valid JSON: {error}.") from None
    except RecursionError:
        raise ValueError(f"{name} is nested too deeply.") from None


class Schema:
    """`narrowing.read_schema` makes one, and then narrows the nodes that masks follow."""

    def __init__(self, given: Any, path: str = "#") -> None:
        self.path = path
        standard = _standard_of(given)
        self._dialect = validation.dialect_for(standard)
        reader = _Reader(given, standard, path)
        self.root: Node = reader.root
        self.defs: dict[str, Node] = reader.defs
        self.old_spellings = reader.old_spellings
        self.check_narrowed = False
        """Whether narrowing has added a rule that masks may miss, for `check` to cover too."""
        self._sources, self._is_dynamic = reader.sources, reader.is_dynamic
        _refuse_loops(self)
        if isinstance(given, dict):  # or a $ref to the root would switch to the standard class
            given = {key: value for key, value in given.items() if key != "$schema"}
        self._given = given

    @cached_property
    def _validator(self) -> Any:
        return validation.validator(self._dialect, self._given)

    @cached_property
    def _for_nodes(self) -> Any:
        return validation.validator(validation.dialect_for(None), {"$defs": self.defs})

    def follow(self, reference: str) -> Node:
        return self.defs[reference.removeprefix("#/$defs/")]

    def source(self, node: Node) -> dict[str, Any]:
        """What the user wrote for a node, with its annotations."""
        return self._sources.get(node[AT], {}) if isinstance(node, dict) and AT in node else {}

    def admits(self, node: Node, value: Any) -> bool:
        return self._fault(self._for_nodes.evolve(schema=node), value) is None

    def _fault(self, validator: Any, value: Any) -> jsonschema.ValidationError | None:
        # Where a dynamic reference leads depends on the way to it, so its verdicts can't be kept.
        try:
            return validation.best_error(validator, value, remember=not self._is_dynamic)
        except (Unresolvable, AttributeError, LookupError, TypeError) as error:
            # Only the validator enters a dynamic reference's target, or reads a part in its draft.
            _refuse(self.path, f"a part of it cannot be applied to the document ({error!s:.200})")

    def check(self, value: Any) -> None:
        """Raise a ValueError unless `value` satisfies the schema."""
        try:
            error = self._fault(self._validator, value)
            if error is None and self.check_narrowed and not self._is_dynamic:
                error = self._fault(self._for_nodes.evolve(schema=self.root), value)
        except RecursionError:
            raise ValueError("The document is nested too deeply to be checked.") from None
        if error is not None:
            raise ValueError(
                f"The document breaks {error.validator!r} at {error.json_path}: "
                f"{error.message:.300}."
            )
        try:  # Python's parser lets this through, but pydantic's does not, and UTF-8 cannot hold it
            json.dumps(value, ensure_ascii=False).encode()
        except UnicodeEncodeError:
            raise ValueError("The document escapes half of a surrogate pair.") from None


def _standard_of(schema: Any) -> Any:
    uri = schema.get("$schema") if isinstance(schema, dict) else None
    if not isinstance(uri, str):
        return None
    if "draft-03" in uri:
        raise ValueError("The schema is of draft 3. Drafts 4 to 2020-12 are supported.")
    names = {"draft-04": "4", "draft-06": "6", "draft-07": "7", "2019-09": "201909"}
    number = next((number for name, number in names.items() if name in uri), None)
    return number and getattr(jsonschema, f"Draft{number}Validator")


class _Reader:
    """Checks every keyword that can apply to a document, and builds the nodes."""

    def __init__(self, given: Any, standard: Any, path: str) -> None:
        self._keywords = validation.dialect_for(standard).VALIDATORS
        self._ref_stands_alone = standard not in (None, jsonschema.Draft201909Validator)
        self._paths: dict[int, str] = {}
        self._index(given, path, 0)
        self._names: dict[int, str] = {}
        self._pending: list[tuple[str, Any, Any, str]] = []
        self._count = 0
        self.defs: dict[str, Node] = {}
        self.old_spellings: set[str] = set()
        """The paths of the nodes that use `dependencies`."""
        self.sources: dict[str, dict[str, Any]] = {}
        """Each subschema as it was given, by its path."""
        self.is_dynamic = False
        """Whether it has a reference that only the schema as it was given can resolve."""

        uri = (standard or jsonschema.Draft202012Validator).META_SCHEMA["$schema"]
        self._specification = referencing.jsonschema.specification_with(uri)
        try:
            resolver = REGISTRY.resolver_with_root(self._specification.create_resource(given))
        except (AttributeError, TypeError):
            _refuse(path, "it must be an object or a boolean, and its id a string")
        self.root = self._node(given, resolver, path)
        while self._pending:  # a queue, since a chain of references may be long
            name, target, resolver, path = self._pending.pop()
            self.defs[name] = self._node(target, resolver, path)

    def _index(self, value: Any, path: str, depth: int) -> None:
        if depth > MAX_DEPTH:
            _refuse(f"{path:.200}", f"it is nested more than {MAX_DEPTH} levels deep")
        if isinstance(value, dict | list):
            spend(NODE_BYTES + len(path))
            self._paths[id(value)] = path
            for key, child in value.items() if isinstance(value, dict) else enumerate(value):
                if isinstance(child, dict | list):
                    step = str(key).replace("~", "~0").replace("/", "~1")
                    self._index(child, f"{path}/{step}", depth + 1)

    def _node(self, given: Any, resolver: Any, path: str) -> Node:
        spend(len(path))
        if isinstance(given, bool):
            return given
        if not isinstance(given, dict):
            _refuse(path, f"a schema must be an object or a boolean, got {given!r:.80}")
        self._count += 1
        if self._count > MAX_NODES:
            _refuse(path, f"there are more than {MAX_NODES} subschemas")
        path = self._paths.get(id(given), path)
        _standard_of(given)  # It refuses draft 3.
        active = self._active(given, path)
        self.sources[path] = given
        self.is_dynamic |= "$dynamicRef" in active or "$recursiveRef" in active

        def child(value: Any, key: str) -> Node:
            inner = resolver
            if isinstance(value, dict) and isinstance(value.get("$id", value.get("id")), str):
                inner = resolver.in_subresource(self._specification.create_resource(value))
            return self._node(value, inner, f"{path}/{key}")

        node = {AT: path}
        for key, value in active.items():
            if key == "$ref":
                node[key] = self._reference(value, resolver, path)
            else:
                node |= self._keyword(key, value, active, path, child)
        for exclusive, inclusive in _BOUNDS.items():
            if given.get(exclusive) is True and inclusive in node:
                node[exclusive] = node.pop(inclusive)
        return node if len(node) > 1 else True

    def _active(self, given: dict[str, Any], path: str) -> dict[str, Any]:
        if "$ref" in given and self._ref_stands_alone:
            return {"$ref": given["$ref"]}
        for key in ("$id", "$anchor"):
            if not isinstance(given.get(key, ""), str):
                _refuse(path, f"{key} must be a string")
        return {
            key: value
            for key, value in given.items()
            if (owner := _RIDERS.get(key, key)) in self._keywords and owner in given
        }

    def _keyword(
        self, key: str, value: Any, given: Any, path: str, child: Callable[[Any, str], Node]
    ) -> dict[str, Any]:
        """One keyword, in the spelling of 2020-12."""
        tuple_items = isinstance(given.get("items"), list)
        if key == "additionalItems":
            return {"items": child(value, key)} if tuple_items else {}
        if key == "items" and tuple_items:
            return {"prefixItems": [child(item, key) for item in value]}
        if problem := _problem(key, value):
            _refuse(path, f"{key} must be {problem}, got {value!r:.80}")
        if key == "dependencies":
            self.old_spellings.add(path)
            lists = {name: rule for name, rule in value.items() if isinstance(rule, list)}
            rest = {name: rule for name, rule in value.items() if name not in lists}
            return self._keyword("dependentRequired", lists, given, path, child) | self._keyword(
                "dependentSchemas", rest, given, path, child
            )
        for pattern in [value] if key == "pattern" else value if key == "patternProperties" else ():
            try:
                read(pattern, search=True)
            except ValueError as error:
                _refuse(path, f"in {key}, {error}")
        if key in _ONE:
            return {key: child(value, key)}
        if key in _LISTS:
            return {key: [child(item, key) for item in value]}
        if key in _MAPS:
            return {key: {name: child(item, key) for name, item in value.items()}} if value else {}
        if key == "const":
            return {"const": value}
        says_nothing = value is False or (value in ({}, []) and key != "enum")
        unknown_format = key == "format" and value not in FORMATS and value not in CHECKED_ONLY
        if says_nothing or unknown_format or (key in _BOUNDS and value is True):
            return {}
        return {key: int(value) if key in _COUNTS else value}

    def _reference(self, reference: Any, resolver: Any, path: str) -> str:
        if not isinstance(reference, str):
            _refuse(path, f"$ref must be a string, got {reference!r:.80}")
        try:
            found = resolver.lookup(reference)
        except (Unresolvable, ValueError, TypeError, AttributeError, LookupError):
            remote = "" if reference.startswith("#") else ". Other documents are never fetched"
            _refuse(path, f"$ref {reference!r:.200} points to nothing in the schema{remote}")
        key = id(found.contents)
        if key not in self._names:
            self._names[key] = name = f"d{len(self._names)}"
            self._pending.append((name, found.contents, found.resolver, reference))
        return f"#/$defs/{self._names[key]}"


def _problem(key: str, value: Any) -> str:
    """What `value` should have been, if it cannot be the value of `key`."""

    def names(items: Any) -> bool:
        return isinstance(items, list) and all(isinstance(item, str) for item in items)

    number = type(value) is int or (type(value) is float and abs(value) != float("inf"))
    if key in _COUNTS or key in ("minContains", "maxContains"):
        return "" if number and value >= 0 and value == int(value) else "an integer of at least 0"
    if key in ("minimum", "maximum", *_BOUNDS):
        return "" if number or (key in _BOUNDS and isinstance(value, bool)) else "a number"
    if key == "multipleOf":
        return "" if number and value > 0 else "a number above 0"
    if key == "type":
        types = value if isinstance(value, list) and value else [value]
        return "" if all(name in TYPES for name in types) else f"among {', '.join(TYPES)}"
    if key == "required":
        return "" if names(value) else "a list of property names"
    if key == "dependentRequired":
        fine = isinstance(value, dict) and all(map(names, value.values()))
        return "" if fine else "an object of lists of property names"
    if key in (*_MAPS, "dependencies"):
        return "" if isinstance(value, dict) else "an object"
    if key in (*_LISTS, "enum"):
        return (
            ""
            if isinstance(value, list) and (value or key == "prefixItems")
            else "a non-empty list"
        )
    if key in ("pattern", "format"):
        return "" if isinstance(value, str) else "a string"
    return "True or False" if key == "uniqueItems" and not isinstance(value, bool) else ""


def _refuse_loops(schema: Schema) -> None:
    """A schema that refers to itself without entering a value can never be evaluated."""
    cleared: set[int] = set()

    def visit(node: Node, trail: tuple[int, ...]) -> None:
        if isinstance(node, bool) or id(node) in cleared:
            return
        if id(node) in trail:
            _refuse(node[AT], "its references lead back to it without entering a value")
        if len(trail) > MAX_DEPTH:
            _refuse(node[AT], f"its references are chained more than {MAX_DEPTH} deep")
        inner = [schema.follow(node["$ref"])] if "$ref" in node else []
        for key in _IN_PLACE:
            value = node.get(key, True)
            inner += value if key in _LISTS and key in node else [value] if key in _ONE else []
        for other in [*inner, *node.get("dependentSchemas", {}).values()]:
            visit(other, (*trail, id(node)))
        cleared.add(id(node))

    for node in schema.defs.values():
        visit(node, ())


def _refuse(path: str, reason: str) -> NoReturn:
    raise ValueError(f"Bad schema at {path:.500}: {reason}.")
