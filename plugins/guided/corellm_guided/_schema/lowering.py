"""Reduces a schema to what a backend truly enforces, and lists the keywords that are left over."""

from collections.abc import Callable
from dataclasses import dataclass
from decimal import Decimal
from functools import cached_property
from typing import Any

from corellm_guided._allowance import NODE_BYTES, cached, spend
from corellm_guided._regex import tree
from corellm_guided._regex.completion import Follower
from corellm_guided._regex.reading import read
from corellm_guided._schema import ranges, rewrites
from corellm_guided._schema.document import AT, SPARE, TYPES, Gap, Node, Schema
from corellm_guided._schema.formats import FORMATS, MAX_LENGTHS
from corellm_guided._schema.logic import any_of, conjuncts, members, types_of, values_of

BOUNDS = ("minimum", "exclusiveMinimum", "maximum", "exclusiveMaximum")
COUNTS = ("minProperties", "maxProperties")
_BY_TYPE = {
    "string": ("pattern", "format", "minLength", "maxLength"),
    "number": (*BOUNDS, "multipleOf"),
    "array": ("items", "prefixItems", "minItems", "maxItems", "uniqueItems", "contains"),
    "object": (
        *("properties", "required", "additionalProperties", "patternProperties", "propertyNames"),
        *COUNTS,
    ),
}
_APPLICATORS = ("$ref", "allOf", "anyOf", "oneOf")
_CONDITIONS = ("not", "then", "else", "dependentRequired", "dependentSchemas")
_UNEVALUATED = {"unevaluatedProperties": "additionalProperties", "unevaluatedItems": "items"}
_LARGEST = 2**63 - 1024  # the last float below what backends hold in an int64
_MAX_COPIES = 512  # each case of a rewrite has its own copy of the node's properties
_LONGEST = 2**31 - 1
_MAX_FACTOR = 10_000  # llguidance's time to compile grows with the digits of multipleOf
_TEXT_COPIES = 4  # A lowered schema is written out as JSON, and read back in by a library.
_NUMBER_OR_NULL = {"number", "integer", "null"}


@dataclass(frozen=True)
class Abilities:
    keywords: frozenset[str]
    """Of those that only some backends have: bounds, counts, tuples and the like."""
    combines: bool = False
    """Whether several rules on one value all hold, such as `allOf`, or a length and a pattern."""
    rewrites: bool = False
    """Whether to spell conditions out as cases."""
    spell: Callable[[tree.Tree], str] = tree.spell
    compiles: Callable[[Any], bool] = lambda schema: True
    """Tries a small schema, where the backend's limits are hard to foresee."""


@dataclass(frozen=True)
class Lowered:
    schema: dict[str, Any]
    gaps: list[Gap]
    paths: dict[int, str]
    """Where in the user's schema each node came from, by the node's id."""


def lower(schema: Schema, abilities: Abilities) -> Lowered:
    lowering = _Lowering(schema, abilities)
    root = lowering.node(schema.root, schema.path)
    defs = {}
    while lowering.pending:
        reference = lowering.pending.pop()
        name = reference.removeprefix("#/$defs/")
        defs[name] = lowering.node(schema.follow(reference), schema.path)
    root = root if isinstance(root, dict) else {} if root else {"anyOf": []}
    root |= {"$defs": defs} if defs else {}
    return Lowered(root, list(lowering.gaps), lowering.paths)


class Spelt(str):
    """A pattern of a lowered schema, in its backend's syntax."""

    source: str
    language: tree.Tree

    @cached_property
    def automaton(self) -> Follower:
        made = Follower(self.language)
        return vars(self).setdefault("_first", made)  # threads that race must get the same one


@cached(lambda spelt: len(spelt) + tree.size(spelt.language))
def _spelt(pattern: str, spell: Callable[[tree.Tree], str]) -> str:
    language = read(pattern, search=True).tree
    spelt = Spelt(f"^{spell(language)}$")
    spelt.source, spelt.language = pattern, language
    return spelt


class _Lowering:
    def __init__(self, schema: Schema, abilities: Abilities) -> None:
        self._schema, self._can = schema, abilities
        self._referred: set[str] = set()
        self.pending: list[str] = []
        self.gaps: dict[Gap, None] = {}
        self.paths: dict[int, str] = {}

    def _gap(self, keyword: str, node: dict[str, Any]) -> None:
        self.gaps[Gap(keyword, node[AT])] = None

    def node(self, node: Node, path: str) -> Any:
        """`path` stands in for the place of a node that a rewrite made."""
        if isinstance(node, bool):
            return node
        node = {AT: path} | node
        lowered = self._finite(node)
        if lowered is None:
            lowered = self._combine(self._simplify(node))
        self.paths[id(lowered)] = node[AT]
        spend(NODE_BYTES * (len(node) + len(node.get("enum", ()))))
        return lowered

    def _finite(self, node: dict[str, Any]) -> Any:
        """Where the values can be listed, the validator applies all other keywords to them."""
        values = values_of(node)
        if values is None and node.get("uniqueItems") and self._can.rewrites:
            values = rewrites.unique_arrays(self._schema, node)
        if values is None:
            return None
        rest = {k: v for k, v in node.items() if k != AT and v is not values}
        if rest.keys() <= {"type"} and all(isinstance(value, str) for value in values):
            return {"enum": values if "string" in types_of(rest) else []}
        return {"enum": [value for value in values if self._schema.admits(rest, value)]}

    def _simplify(self, node: dict[str, Any]) -> dict[str, Any]:
        """Replace keywords by plainer ones that mean the same here."""
        alone = not node.keys() & {*_APPLICATORS, *_CONDITIONS, "if", "contains"}
        for keyword, plain in _UNEVALUATED.items():
            if node.get(keyword, True) is not True and plain not in node:
                if alone:
                    node[plain] = node[keyword]
                else:
                    self._gap(keyword, node)
        if node.get("propertyNames", True) is not True:
            pattern = rewrites.names_as_pattern(self._schema, node)
            value = node.get("additionalProperties", True)
            if pattern is not None and "patternProperties" in self._can.keywords:
                node |= {"patternProperties": {pattern: value}, "additionalProperties": False}
            elif names := rewrites.names_as_list(self._schema, node):
                node |= {"properties": dict.fromkeys(names, value), "additionalProperties": False}
            else:
                self._gap("propertyNames", node)
        for keyword in ("$dynamicRef", "$recursiveRef"):
            if keyword in node:
                self._gap(keyword, node)
        return node

    def _combine(self, node: dict[str, Any]) -> Any:
        """Lower the node's own keywords, and join them with the schemas that apply beside them."""
        cases: list[tuple[str, Node | None]] = list(rewrites.conditions(self._schema, node))
        own, parts = self._own(node, cases)
        applied = {key: node[key] for key in _APPLICATORS if key in node}
        if "oneOf" in node:
            self._one_of(node, applied, cases)
        budget = min(rewrites.MAX_BRANCHES, _MAX_COPIES // (1 + len(node.get("properties", ()))))
        for keyword, case in cases:
            if case is True:
                continue
            if case is None or not self._can.rewrites or rewrites.branches(case) > budget:
                self._gap(keyword, node)
                case = {"anyOf": node["oneOf"]} if keyword == "oneOf" else True
            else:
                budget //= rewrites.branches(case)
            if case is not True:
                parts.append(self.node(case, node[AT]))
        if not self._can.combines:
            return self._one_rule(node, own, applied, parts)
        # The order of keywords decides the order of properties, so it stays as it was written.
        lowered: dict[str, Any] = {}
        for key in node:
            if key in own:
                lowered[key] = own[key]
            elif key in applied:
                part = self._applicator(key, node)
                if key == "oneOf" and "anyOf" in node:
                    parts.append(part)
                else:
                    lowered |= part
        lowered |= own
        return {"allOf": [lowered, *parts]} if parts else lowered

    def _one_of(self, node: dict[str, Any], applied: dict[str, Any], cases: list[Any]) -> None:
        pairs = rewrites.overlaps(self._schema, node)
        if pairs == []:
            return
        del applied["oneOf"]
        exact = pairs and self._can.rewrites
        case = rewrites.exactly_one(self._schema, node, pairs or []) if exact else None
        cases.insert(0, ("oneOf", case))

    def _applicator(self, key: str, node: dict[str, Any]) -> dict[str, Any]:
        if key != "$ref":
            lowered = [self.node(child, node[AT]) for child in node[key] if self._is_useful(child)]
            return {"allOf" if key == "allOf" else "anyOf": lowered}
        if node[key] not in self._referred:
            self._referred.add(node[key])
            self.pending.append(node[key])
        return {key: node[key]}

    def _is_useful(self, branch: Node) -> bool:
        """A spare branch is left out where it would bring a keyword that masks do not enforce."""
        spare = isinstance(branch, dict) and SPARE in branch
        return not spare or branch.keys() & _BY_TYPE["number"] <= self._can.keywords

    def _lists_properties(self, node: Node) -> bool:
        return any(one and "properties" in one for one in conjuncts(self._schema, [node]))

    def _one_rule(
        self, node: dict[str, Any], own: dict[str, Any], applied: dict[str, Any], parts: list[Any]
    ) -> Any:
        """For a backend that follows one rule for each value, and would drop the others."""
        if "properties" in own or not (applied or parts):
            for key in applied:
                self._gap(key, node)
            return self._by_type(own)
        first = next(iter(applied), None)
        for key in [*own, *applied]:
            if key != first:
                self._gap(key, node)
        if first != "allOf":
            return self._applicator(first, node) if first else parts[0]
        rules = [child for child in node[first] if child is not True] or [True]
        if len(rules) > 1:
            self._gap(first, node)
        return self.node(next(filter(self._lists_properties, rules), rules[0]), node[AT])

    def _by_type(self, own: dict[str, Any]) -> Any:
        """One branch for each type. Such backends ignore keywords beside no type, or several."""
        if not own:
            return {}
        named = [name for name, keys in _BY_TYPE.items() if own.keys() & keys]
        types = types_of(own if "type" in own else {"type": named})
        cases = []
        for name in TYPES:
            if name in types and not (name == "integer" and "number" in types):
                keys = _BY_TYPE.get("number" if name == "integer" else name, ())
                cases.append({"type": name} | {key: own[key] for key in keys if key in own})
        return any_of(cases)

    def _own(self, node: dict[str, Any], cases: list[Any]) -> tuple[dict[str, Any], list[Any]]:
        """The keywords for each type that the node allows, and any further rules for them."""
        own = {"type": node["type"]} if "type" in node else {}
        types, further = types_of(node), []
        if "string" in types and node.keys() & _BY_TYPE["string"]:
            further += [{"pattern": pattern} for pattern in self._string(node, own)]
        if "integer" in types and node.keys() & _BY_TYPE["number"]:
            own |= self._number(node)
            if self._can.combines and "number" in types and types <= _NUMBER_OR_NULL:
                further += ranges.respell(own) + ranges.split_factor(own, self._can.compiles)
        if "array" in types and node.keys() & _BY_TYPE["array"]:
            own |= self._array(node)
        if "object" in types and node.keys() & _BY_TYPE["object"]:
            own |= self._object(node, cases)
        return own, further

    def _string(self, node: dict[str, Any], own: dict[str, Any]) -> list[str]:
        limits = {k: min(node[k], _LONGEST) for k in ("minLength", "maxLength") if k in node}
        if (longest := MAX_LENGTHS.get(node.get("format", ""))) and self._can.combines:
            limits["maxLength"] = min(limits.get("maxLength", longest), longest)
        patterns = [node["pattern"]] if "pattern" in node else []
        if patterns and read(patterns[0], search=True).beyond:
            self._gap("pattern", node)
        if "format" in node:
            if node["format"] in FORMATS and (self._can.combines or not patterns):
                patterns.append(FORMATS[node["format"]])
            else:
                self._gap("format", node)
        if not patterns and limits and "maxLength" not in self._can.keywords:
            any_text = tree.repeat(
                tree.ANY_CHAR, limits.get("minLength", 0), limits.get("maxLength")
            )
            own["pattern"] = f"^{self._can.spell(any_text)}$"
            return []
        if patterns and not self._can.combines:
            least, most = tree.lengths(read(patterns[0], search=True).tree)
            if limits.pop("minLength", 0) > least:
                self._gap("minLength", node)
            if limits.pop("maxLength", most) < most:
                self._gap("maxLength", node)
        spelt = [_spelt(pattern, self._can.spell) for pattern in patterns]
        spend(_TEXT_COPIES * sum(map(len, spelt)))
        own |= limits | ({"pattern": spelt[0]} if spelt else {})
        return spelt[1:]

    def _number(self, node: dict[str, Any]) -> dict[str, Any]:
        own = {}
        for key in _BY_TYPE["number"]:
            if key not in node:
                continue
            value = node[key]
            if key == "multipleOf":
                _, digits, exponent = Decimal(str(value)).normalize().as_tuple()
                factor = int("".join(map(str, digits))) * 10 ** max(0, int(exponent))
                fits = factor <= _MAX_FACTOR and int(exponent) > -10
            else:  # a bound may be drawn in, since that allows only fewer numbers
                value = max(value, -_LARGEST) if "inimum" in key else min(value, _LARGEST)
                fits = abs(value) <= _LARGEST
            if fits and key in self._can.keywords:
                own[key] = value
            else:
                self._gap(key, node)
        return own

    def _array(self, node: dict[str, Any]) -> dict[str, Any]:
        own: dict[str, Any] = {
            k: min(node[k], _LONGEST) for k in ("minItems", "maxItems") if k in node
        }
        if node.get("prefixItems") and "prefixItems" not in self._can.keywords:
            self._gap("prefixItems", node)
            options = [*node["prefixItems"], node.get("items", True)]
            node = node | {"items": any_of([o for o in options if o is not False] or [False])}
        elif node.get("prefixItems"):
            firsts = [self.node(child, node[AT]) for child in node["prefixItems"]]
            own["prefixItems"] = [{} if one is True else one for one in firsts]  # for xgrammar
        if "items" in node:
            own["items"] = self.node(node["items"], node[AT])
        if node.get("uniqueItems") and node.get("maxItems", 2) > 1:
            self._gap("uniqueItems", node)
        if "contains" in node:
            self._gap("contains", node)
            own["minItems"] = max(own.get("minItems", 0), int(node.get("minContains", 1)))
        return own

    def _object(self, node: dict[str, Any], cases: list[Any]) -> dict[str, Any]:
        listed, required = node.get("properties", {}), list(dict.fromkeys(node.get("required", ())))
        patterns = self._pattern_properties(node)
        if not self._can.combines:  # such backends overlook a required name that is not listed
            listed = listed | {k: members(node, k)[0] for k in required if k not in listed}
        own: dict[str, Any] = {}
        if listed:
            own["properties"] = {key: self.node(child, node[AT]) for key, child in listed.items()}
        if required:
            own["required"] = required
        if patterns:
            own["patternProperties"] = patterns
        if patterns is not None and "additionalProperties" in node:
            own["additionalProperties"] = self.node(node["additionalProperties"], node[AT])
        for key in COUNTS:
            if key not in node:
                continue
            case = rewrites.property_count(node, key)
            if case is not True and key in self._can.keywords and listed.keys() <= set(required):
                own[key] = min(node[key], _LONGEST)
            else:
                cases.append((key, case))
        return own

    def _pattern_properties(self, node: dict[str, Any]) -> dict[str, Any] | None:
        """None if they cannot be enforced. Which properties are additional is then unknown too."""
        given = node.get("patternProperties", {})
        if not given:
            return {}
        regular = not any(read(pattern, search=True).beyond for pattern in given)
        if not regular or "patternProperties" not in self._can.keywords:
            self._gap("patternProperties", node)
            return None
        spelt = {_spelt(pattern, self._can.spell): child for pattern, child in given.items()}
        spend(_TEXT_COPIES * sum(map(len, spelt)))
        if len(given) > 1 and (
            len(spelt) < len(given)
            or not self._can.compiles({"patternProperties": dict.fromkeys(spelt, True)})
        ):  # some name matches two patterns
            self._gap("patternProperties", node)
            spelt = {"|".join(spelt): any_of(list(given.values()))}
        return {pattern: self.node(child, node[AT]) for pattern, child in spelt.items()}
