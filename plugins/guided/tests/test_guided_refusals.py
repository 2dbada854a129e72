"""Bad constraints: each is refused with its cause, and fails alone."""

import asyncio
import http.server
import subprocess
import sys
import threading

import pytest

from corellm import LLM, AsyncEngineArgs, AsyncLLM, GuidedDecodingParams, SamplingParams
from corellm.testing import metric
from corellm_guided import _compiler
from corellm_guided._constraint import Constraint


def required(schema):
    return {"type": "object", "properties": {"a": schema}, "required": ["a"]}


def nested(depth):
    return {"type": "array", "items": nested(depth - 1)} if depth else {}


def tags(begin="<f>", triggers=("<f",)):
    return {"structures": [{"begin": begin, "schema": {}, "end": ""}], "triggers": list(triggers)}


ANY_JSON = {"type": "json_schema", "json_schema": {}}
BAD = [
    ({}, "exactly one constraint"),
    ({"json_object": False}, "Got none"),
    ({"regex": "a", "choice": ["a"]}, "regex and choice"),
    ({"choice": []}, "choice is empty"),
    ({"choice": "ab"}, "list of strings"),
    ({"choice": ["a", 1]}, r"choice\[1\]"),
    ({"regex": "(a"}, "position 0"),
    ({"regex": "a(?=b)"}, "lookaround"),
    ({"regex": r"(a)\1"}, "backreference"),
    ({"regex": r"[^\s\S]"}, "matches no text"),
    ({"regex": "\ud800"}, "not valid Unicode"),
    ({"regex": 5}, "regex must be a string"),
    ({"grammar": ""}, "first rule"),
    ({"grammar": 'root ::= "a" missing'}, "missing"),
    ({"grammar": 'start: "a"\nother: ("b"'}, "line 2, column 12"),
    ({"grammar": "start: start"}, "no text"),
    ({"grammar": "start: a\na[max_tokens=2]: /.*/"}, "max_tokens="),
    ({"json": ""}, "not valid JSON"),
    ({"json": '{"type": '}, "column 10"),
    ({"json": "[]"}, "object or a boolean"),
    ({"json": int}, "pydantic class"),
    ({"json": {"const": {1, 2}}}, "holds a set"),
    ({"json": False}, "unsatisfiable at #"),
    ({"json": required({"type": "text"})}, "#/properties/a: type must be"),
    ({"json": required({"maxLength": -1})}, "#/properties/a: maxLength"),
    ({"json": required({"pattern": "["})}, "#/properties/a: in pattern"),
    ({"json": required({"enum": []})}, "#/properties/a: enum"),
    ({"json": required({"$ref": "#/$defs/gone"})}, "#/properties/a: .*gone"),
    ({"json": {"$ref": "#"}}, "lead back"),
    ({"json": required({"$ref": "#"})}, "unsatisfiable at #.*hold another"),
    (
        {"json": required({"type": "integer", "minimum": 5, "maximum": 1})},
        "unsatisfiable at #/properties/a",
    ),
    (
        {"json": required({"type": "string", "enum": [1]}), "backend": "xgrammar"},
        "unsatisfiable at #/properties/a",
    ),
    ({"json": nested(200)}, "128 levels"),
    ({"json": {"description": "x" * 2**20}}, "limit is 1048576"),
    ({"json": {"anyOf": [{}] * 20_001}}, "20000 subschemas"),
    ({"json": {}, "whitespace_pattern": "[ x]*"}, "more than whitespace"),
    ({"json": {}, "whitespace_pattern": " ?", "backend": "xgrammar"}, "only in the form"),
    ({"json": {}, "backend": "lm-format-enforcer"}, "Unknown guided decoding backend"),
    ({"regex": "a", "close_on_length": True}, "not with regex"),
    ({"regex": "a", "whitespace_pattern": ""}, "whitespace_pattern applies to JSON"),
    ({"choice": ["a"], "disable_any_whitespace": True}, "no effect on a choice"),
    ({"grammar": 'root ::= "a"', "disable_additional_properties": True}, "no effect on a grammar"),
    ({"json": {}, "disable_additional_properties": False, "backend": "outlines"}, "cannot honour"),
    ({"regex": "a", "thinking_budget": -1}, "thinking_budget"),
    ({"regexp": "a"}, "Did you mean 'regex'"),
    ({"structural_tag": tags(triggers=["<g"])}, "no tag begins"),
    ({"structural_tag": tags(begin="<f</s>")}, "special token"),
    ({"structural_tag": {"format": {"type": "or", "element": []}}}, "Did you mean 'elements'"),
    ({"structural_tag": {"format": {"type": "nonsense"}}}, "nonsense"),
    ({"structural_tag": tags() | {"type": "json"}}, "must be 'structural_tag'"),
    ({"structural_tag": {"format": ANY_JSON | {"max_whitespace_cnt": 0}}}, "at least 1"),
    ({"structural_tag": {"format": {"type": "star", "content": ANY_JSON, "max": 2}}}, "'max'"),
    (
        {
            "structural_tag": {"format": ANY_JSON | {"max_whitespace_cnt": 2}},
            "disable_any_whitespace": True,
        },
        "cannot ban whitespace",
    ),
]


@pytest.mark.parametrize(("settings", "cause"), BAD, ids=[cause for _, cause in BAD])
def test_a_bad_constraint_is_refused_with_its_cause(speaker, settings, cause):
    with pytest.raises(ValueError, match=cause):
        speaker.llm.generate([[63]], SamplingParams(guided_decoding=settings), use_tqdm=False)


def test_both_spellings_at_once_are_refused(speaker):
    one = GuidedDecodingParams(regex="a")
    with pytest.raises(ValueError, match="not both"):
        speaker.llm.generate([[63]], SamplingParams(guided_decoding=one, structured_outputs=one))


def test_a_remote_reference_is_never_fetched(speaker):
    asked = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            self.send_error(404)

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            with pytest.raises(ValueError, match="never fetched"):
                speaker.run(json={"$ref": f"http://127.0.0.1:{server.server_port}/a.json"})
        finally:
            server.shutdown()
    assert asked == []


def test_bad_constraints_leave_a_running_request_alone(tiny, random_llm):
    plain = SamplingParams(temperature=0, max_tokens=60, ignore_eos=True)
    engine = AsyncLLM.from_engine_args(AsyncEngineArgs(model=str(tiny), device="cpu"))

    async def last(params, name):
        return [result async for result in engine.generate("x", params, name)][-1]

    async def scenario():
        running = asyncio.create_task(last(plain, "plain"))
        for bad in (
            {"json": ""},
            {"json_object": False},
            {"regex": "(a"},
            {"json": {"$ref": "#/a"}},
        ):
            with pytest.raises(ValueError):
                await last(SamplingParams(guided_decoding=bad), "bad")
        return await running, await last(SamplingParams(guided_decoding={"choice": ["ok"]}), "next")

    try:
        first, successor = asyncio.run(scenario())
    finally:
        engine.shutdown()
    alone = random_llm.generate("x", plain, use_tqdm=False)[0]
    assert first.outputs[0].token_ids == alone.outputs[0].token_ids
    assert successor.outputs[0].text == "ok"


def test_a_compilation_that_takes_too_long_is_refused(byte_vocabulary, monkeypatch):
    release, parse = threading.Event(), _compiler.parse
    monkeypatch.setattr(_compiler, "parse", lambda *args: release.wait() and parse(*args))
    compiler = _compiler.Compiler(byte_vocabulary, timeout=0.01)
    try:
        for number in range(_compiler.MAX_OVERDUE):
            with pytest.raises(ValueError, match="did not compile within"):
                compiler.compile(Constraint("regex", str(number)))
        with pytest.raises(ValueError, match="still compiling"):
            compiler.compile(Constraint("regex", "more"))
    finally:
        release.set()


def test_the_cache_is_shared_and_bounded(make_speaker, monkeypatch):
    monkeypatch.setattr(_compiler, "MAX_ENTRIES", 3)
    speaker = make_speaker()
    assert speaker.wants("a", {"n": 4, "temperature": 1}, choice=["a"]).text == "a"
    assert metric(speaker.llm, "guided_cache_misses") == 1
    assert [speaker.run(choice=[text]).text for text in "bcdefa"] == list("bcdefa")
    assert metric(speaker.llm, "guided_cache_entries") == 3


def test_a_batch_that_outgrows_the_cache_compiles_each_constraint_once(tiny, monkeypatch):
    monkeypatch.setattr(_compiler, "MAX_ENTRIES", 3)
    llm, texts = LLM(tiny, device="cpu", max_num_seqs=2), list("abcdefgh")
    params = [SamplingParams(structured_outputs={"choice": [text]}) for text in texts]
    assert [result["text"] for result in llm.generate([[1]] * 8, params)] == texts
    assert metric(llm, "guided_cache_misses") == 8


def test_engine_options_set_defaults(make_speaker, record):
    config = {"disable_any_whitespace": True}
    speaker = make_speaker(guided_decoding_backend="outlines", structured_outputs_config=config)
    assert speaker.favours({" ": 9}, json=record(a={"type": "null"})).text == '{"a":null}'
    with pytest.raises(ValueError, match="outlines backend"):
        speaker.run(grammar='root ::= "a"')
    assert speaker.run(grammar='root ::= "a"', backend="auto").text == "a"


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"guided_decoding_backend": "best"}, "Unknown guided decoding backend"),
        ({"reasoning_parser": "granite"}, "not supported"),
        ({"structured_outputs_config": {"backnd": "auto"}}, "Did you mean 'backend'"),
        ({"structured_outputs_config": {"compile_timeout": 0}}, "compile_timeout"),
    ],
)
def test_a_bad_engine_option_is_refused(make_speaker, options, cause):
    with pytest.raises(ValueError, match=cause):
        make_speaker(**options)


def test_a_constraint_needs_a_tokenizer(make_speaker):
    with pytest.raises(ValueError, match="needs a tokenizer"):
        make_speaker(skip_tokenizer_init=True).run(regex="a")


def test_importing_the_plugin_loads_no_heavy_library():
    heavy = {"torch", "pydantic", "jsonschema", "llguidance", "xgrammar", "outlines_core"}
    code = "import sys, corellm_guided as g; g.GuidedDecodingParams(json={}); print(*sys.modules)"
    loaded = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    )
    assert not heavy & set(loaded.stdout.split())
