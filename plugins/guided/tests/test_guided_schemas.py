"""What masks allow of a JSON schema, held against jsonschema."""

import json
import random
from fractions import Fraction

import jsonschema
import pytest

from corellm import StructuredOutputsParams
from corellm_guided import UnenforcedKeywordWarning
from corellm_guided._schema.formats import FORMATS

INTEGER, STRING = {"type": "integer"}, {"type": "string"}
AB = {"type": "object", "properties": {"a": INTEGER, "b": INTEGER}}
CLOSED_AB = AB | {"additionalProperties": False}
INTEGERS = {"type": "array", "items": INTEGER}
DRAFT4 = {"$schema": "http://json-schema.org/draft-04/schema#"}

# keyword, schema, a valid value, one that breaks the keyword
ENFORCED = [
    ("minimum", INTEGER | {"minimum": 10}, 10, 9),
    ("exclusiveMinimum", DRAFT4 | INTEGER | {"minimum": 1, "exclusiveMinimum": True}, 2, 1),
    ("multipleOf", INTEGER | {"multipleOf": 7}, 14, 15),
    (
        "uniqueItems",
        {"type": "array", "items": {"enum": [1, 2]}, "uniqueItems": True},
        [2, 1],
        [1, 1],
    ),
    ("minProperties", CLOSED_AB | {"minProperties": 1}, {"b": 1}, {}),
    ("maxProperties", CLOSED_AB | {"maxProperties": 1}, {"b": 1}, {"a": 1, "b": 2}),
    ("maxProperties", {"type": "object", "maxProperties": 1}, {"x": 1}, {"x": 1, "y": 2}),
    ("dependentRequired", AB | {"dependentRequired": {"a": ["b"]}}, {"a": 1, "b": 2}, {"a": 1}),
    (
        "dependencies",
        DRAFT4 | AB | {"dependencies": {"a": {"required": ["b"]}}},
        {"b": 2},
        {"a": 1},
    ),
    ("not", {"not": {"const": "no"}}, "nor", "no"),
    ("not", AB | {"not": {"required": ["a"]}}, {"b": 1}, {"a": 1}),
    ("patternProperties", {"patternProperties": {"^x": INTEGER}}, {"x1": 1}, {"x1": "a"}),
    ("patternProperties", AB | {"patternProperties": {"^x": INTEGER}}, {"x1": 1}, {"x1": "a"}),
    ("propertyNames", {"type": "object", "propertyNames": {"maxLength": 2}}, {"ab": 1}, {"abc": 1}),
    (
        "oneOf",
        AB | {"oneOf": [{"required": ["a"]}, {"required": ["b"]}]},
        {"b": 1},
        {"a": 1, "b": 2},
    ),
    (
        "if",
        AB | {"if": {"properties": {"a": {"const": 1}}}, "then": {"required": ["b"]}},
        {"a": 2},
        {"a": 1},
    ),
    ("allOf", {"allOf": [STRING | {"minLength": 2}, {"maxLength": 3}]}, "abc", "abcd"),
    ("maxLength", STRING | {"pattern": "^[0-9]+$", "maxLength": 4}, "1234", "123456"),
    ("maxLength", STRING | {"format": "email", "maxLength": 6}, "a@b.co", "abc@de.com"),
    ("required", {"type": "object", "required": ["z"]}, {"z": 1}, {}),
    (
        "prefixItems",
        DRAFT4 | {"type": "array", "items": [STRING], "additionalItems": False},
        ["a"],
        [1],
    ),
    ("unevaluatedProperties", AB | {"unevaluatedProperties": False}, {"a": 1}, {"c": 1}),
]
UNENFORCED = [
    ("uniqueItems", INTEGERS | {"uniqueItems": True}, [1, 2], [1, 1]),
    ("contains", INTEGERS | {"contains": {"const": 5}}, [1, 5], [1, 2]),
    ("not", STRING | {"not": {"pattern": "x"}}, "ab", "ax"),
    ("pattern", STRING | {"pattern": "^(?!no)[a-z]+$"}, "yes", "nope"),
    ("format", STRING | {"format": "regex"}, "a+", "(a"),
    ("oneOf", {"oneOf": [INTEGER | {"multipleOf": 2}, INTEGER | {"multipleOf": 3}]}, 4, 6),
    ("multipleOf", INTEGER | {"multipleOf": 123456789}, 246913578, 5),
]


def is_valid(schema, value):
    dialect = jsonschema.validators.validator_for(schema)
    checker = jsonschema.Draft202012Validator.FORMAT_CHECKER
    return dialect(schema, format_checker=checker).is_valid(value)


@pytest.mark.parametrize(("keyword", "schema", "good", "bad"), ENFORCED)
def test_masks_enforce_the_keyword(masks, keyword, schema, good, bad):
    assert is_valid(schema, good) and not is_valid(schema, bad)
    compiled = masks(json=schema)
    assert compiled.gaps == []
    assert compiled.allow(json.dumps(good)) and not compiled.allow(json.dumps(bad))


@pytest.mark.parametrize("backend", ["xgrammar", "outlines"])
@pytest.mark.parametrize(("keyword", "schema", "good", "bad"), ENFORCED + UNENFORCED)
def test_no_backend_drops_a_keyword_silently(masks, backend, keyword, schema, good, bad):
    compiled = masks(json=schema, backend=backend)
    assert keyword in dict(compiled.gaps) or not compiled.allow(json.dumps(bad))


@pytest.mark.parametrize(("keyword", "schema", "good", "bad"), UNENFORCED)
def test_an_unenforced_keyword_is_named_and_checked(speaker, record, keyword, schema, good, bad):
    schema, place = record(x=schema), f"'{keyword}' at #/properties/x"
    with pytest.warns(UnenforcedKeywordWarning, match=f"'{keyword}' while decoding") as warned:
        kept = speaker.wants(json.dumps({"x": good}), json=schema)
        broken = speaker.wants(json.dumps({"x": bad}), json=schema)
    assert "properties/x" not in str(warned[0].message)  # A server logs it.
    assert (kept.finish_reason, kept.parsed, kept.unenforced) == ("stop", {"x": good}, [place])
    assert (broken.finish_reason, broken.parsed) == ("error", None)
    assert "$.x" in broken.error
    with pytest.raises(ValueError, match=place):
        speaker.run(json=schema, strict=True)


def test_the_rest_is_enforced_beside_an_unenforced_keyword(masks):
    compiled = masks(json=INTEGERS | {"uniqueItems": True, "maxItems": 2})
    assert compiled.allow("[1,2]")
    assert not compiled.allow('["a"]') and not compiled.allow("[1,2,3]")


def test_a_length_bound_allows_escapes_and_bans_a_raw_tab(masks, backend):
    compiled = masks(json=STRING | {"maxLength": 4}, backend=backend)
    assert compiled.gaps == []
    assert compiled.allow(r'"\"\né\\"')
    assert not compiled.allow(r'"\"\né\\x"')
    assert not compiled.allow('"a\tb"')


def test_a_pattern_matches_anywhere_and_keeps_the_json_valid(masks, backend):
    compiled = masks(json=STRING | {"pattern": r"\d.$"}, backend=backend)
    assert compiled.allow('"ab1c"') and compiled.allow(r'"1\""')
    assert not compiled.allow('"1""') and not compiled.allow('"1ab"')


@pytest.mark.parametrize("name", FORMATS)
def test_a_format_allows_only_what_its_checker_accepts(masks, name):
    schema = STRING | {"format": name}
    assert [t for t in masks(json=schema).samples(15) if not is_valid(schema, json.loads(t))] == []


def test_a_date_knows_leap_years(masks):
    dates = masks(json=STRING | {"format": "date"})
    years = (1900, 2000, 2023, 2024)
    assert [dates.allow(f'"{year}-02-29"') for year in years] == [False, True, False, True]


def test_an_unknown_format_is_an_annotation(speaker, backend):
    output = speaker.wants('"x"', json=STRING | {"format": "isbn"}, strict=True, backend=backend)
    assert (output.finish_reason, output.parsed) == ("stop", "x")


@pytest.mark.parametrize(
    "bounds",
    [
        {"exclusiveMinimum": 0},
        {"exclusiveMinimum": 1, "multipleOf": 0.01},
        {"exclusiveMinimum": -1, "exclusiveMaximum": 1},
        {"minimum": -90, "maximum": 90},
        {"exclusiveMaximum": 0},
        {"minimum": 0, "maximum": 99.99},
    ],
)
def test_a_number_within_its_bounds_may_end(masks, bounds):
    schema = {"type": "number"} | bounds
    compiled = masks(json=schema)
    for text in ["0.50", "-0.50", "1.50", "-1.50", "0", "0.0", "1", "1.0", "-1", "0.99", "99.9"]:
        assert compiled.allow(text) == is_valid(schema, json.loads(text)), text


@pytest.mark.parametrize("bounds", [{}, {"minimum": -1, "maximum": 9.99}, {"exclusiveMinimum": 0}])
@pytest.mark.parametrize(
    "factor", ["0.25", "0.125", "0.025", "0.75", "2.54", "0.02", "0.04", "0.05", "0.15", "0.03"]
)
def test_a_multiple_needs_no_zeros_at_its_end(masks, factor, bounds):
    compiled = masks(json={"type": "number", "multipleOf": float(factor)} | bounds, strict=True)
    for places in range(len(factor) - 1):
        for text in (f"{count / 10**places:.{places}f}" for count in range(-30, 260)):
            is_multiple = Fraction(text) % Fraction(factor) == 0
            assert compiled.allow(text) == (is_multiple and is_valid(bounds, float(text))), text


def test_a_decimal_factor_is_exact(speaker):
    assert speaker.wants("0.07", json={"type": "number", "multipleOf": 0.01}).parsed == 0.07


@pytest.mark.parametrize(
    ("bounds", "allowed"),
    [
        ({"minimum": 0.07, "maximum": 0.07}, ["0.07"]),
        ({"minimum": 0.28, "maximum": 0.29}, ["0.28", "0.29"]),
        ({"exclusiveMinimum": -0.29, "exclusiveMaximum": -0.27}, ["-0.28"]),
    ],
)
def test_a_narrow_range_keeps_its_multiples(masks, speaker, bounds, allowed):
    schema = {"type": "number", "multipleOf": 0.01} | bounds
    texts = [str(count / 200) for count in range(-70, 70)]
    assert [*filter(masks(json=schema, strict=True).allow, texts)] == allowed
    closed = speaker.favours({"0": 9}, {"max_tokens": 5}, json=schema, close_on_length=True)
    assert str(closed.parsed) in allowed
    with pytest.raises(ValueError, match="unsatisfiable"):
        masks(json=schema | {"multipleOf": 0.3})


@pytest.mark.parametrize("low", [0, 1])
def test_a_whole_multiple_may_end_in_a_zero(speaker, low):
    schema = {"type": "number", "multipleOf": 0.5, "minimum": low, "maximum": low + 0.5}
    assert speaker.wants(f"{low}.0", json=schema).parsed == low


def test_references_may_recurse_and_use_ids_and_anchors(masks, record):
    schema = record(name={"$ref": "#name"}, kids={"type": "array", "items": {"$ref": "tree.json"}})
    schema |= {"$id": "https://example.com/tree.json", "$defs": {"n": STRING | {"$anchor": "name"}}}
    tree = masks(json=schema)
    assert tree.allow('{"name":"a","kids":[{"name":"b","kids":[]}]}')
    assert not tree.allow('{"name":"a","kids":[{"name":1,"kids":[]}]}')


def test_whitespace_is_bounded(speaker, record, backend):
    logits = {" ": 20, "\n": 19, "}": 5, "7": 4}
    output = speaker.favours(logits, json=record(n=INTEGER), backend=backend)
    assert (output.finish_reason, output.parsed) == ("stop", {"n": 7})
    assert len(output.token_ids) <= len('{"n":7}') + 4 * 12 + 1


def test_whitespace_can_be_turned_off(speaker, record, backend):
    schema = record(a={"const": [1, 2]}, b={"type": "null"})
    output = speaker.favours({" ": 9}, json=schema, backend=backend, disable_any_whitespace=True)
    assert output.text == '{"a":[1,2],"b":null}'


@pytest.mark.parametrize("backend", ["llguidance", "outlines"])
def test_whitespace_follows_its_pattern(masks, record, backend):
    compiled = masks(json=record(a=INTEGER), whitespace_pattern=r"\n?", backend=backend)
    assert compiled.allow('{\n"a":1\n}')
    assert not compiled.allow('{ "a":1}') and not compiled.allow('{\n\n"a":1}')


def test_json_object_allows_any_object_and_nothing_else(masks, backend):
    compiled = masks(json_object=True, backend=backend)
    assert compiled.allow('{"a": [1, "b"]}') and not compiled.allow("[1]")


def test_a_schema_may_be_json_text(speaker):
    assert speaker.wants("[1, 2]", json=json.dumps(INTEGERS)).parsed == [1, 2]
    assert StructuredOutputsParams.from_optional(json=None) is None


def random_schema(rng, depth=2):
    def inner():
        return random_schema(rng, depth - 1)

    def some(**options):
        return {key: value for key, value in options.items() if rng.random() < 0.4}

    def condition():
        wanted = rng.choice([{"required": ["a"]}, {"enum": [1, "a"]}, {"minimum": 3}, STRING])
        return wanted if rng.random() < 0.6 else {"properties": {"a": wanted}}

    kind = rng.choice(["string", "number", "enum"] + ["array", "object", "logic"] * 2 * depth)
    if kind == "string":
        return STRING | some(minLength=1, maxLength=3, pattern=rng.choice(["^[ab]*$", "a", r"^\w"]))
    if kind == "number":
        return {"type": rng.choice(["number", "integer"])} | some(minimum=-2, exclusiveMaximum=9)
    if kind == "enum":
        return {"enum": rng.sample([1, 2.5, "a", 'q"', None, True, [1], {"a": 1}], 3)}
    if kind == "array":
        return {"type": "array", "items": inner()} | some(minItems=1, maxItems=rng.randint(1, 3))
    if kind == "object":
        listed = {"type": "object", "properties": {"a": inner(), "b": inner()}}
        closed = {"additionalProperties": rng.choice([False, False, INTEGER])}
        return (
            listed | closed | some(required=["a"], dependentRequired={"b": ["a"]}, minProperties=1)
        )
    name = rng.choice(["anyOf", "oneOf", "not", "if"])
    if name in ("anyOf", "oneOf"):
        return {name: [inner(), inner()]}
    return {"allOf": [inner()], name: condition()} | ({"then": condition()} if name == "if" else {})


@pytest.mark.parametrize(
    ("backend", "count"), [("llguidance", 150), ("xgrammar", 60), ("outlines", 25)]
)
def test_without_gaps_masks_allow_only_valid_documents(masks, backend, count):
    checked = 0
    for seed in range(count):
        schema = random_schema(random.Random(seed))
        try:
            compiled = masks(json=schema, backend=backend, whitespace_pattern=r"\s?")
        except ValueError as error:
            assert "unsatisfiable" in str(error), schema
            continue
        for text in compiled.samples(5):
            value = json.loads(text)
            assert compiled.gaps or is_valid(schema, value), (schema, text)
        checked += not compiled.gaps
    assert checked > count / 6
