"""Completions and chat through the official client, held against the offline engine."""

import json

import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families

from corellm import AsyncLLM, EngineArgs, SamplingParams, __version__
from corellm.cli import main
from corellm.core.scheduling.scheduler import Scheduler

HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture(scope="module")
def tiny_engine(tiny):
    with AsyncLLM(EngineArgs(tiny, device="cpu", max_model_len=128, block_size=4)) as llm:
        yield llm


@pytest.fixture
def server(serve, tiny_engine):
    return serve(tiny_engine)


@pytest.mark.parametrize(
    ("settings", "extra"),
    [
        ({"n": 2, "temperature": 0.9, "top_p": 0.9, "stop": ["a", "e"]}, {}),
        ({"presence_penalty": 1, "frequency_penalty": 1, "logit_bias": {"65": 5}}, {}),
        ({}, {"top_k": 4, "min_p": 0.1, "repetition_penalty": 1.4, "bad_words": ["D"]}),
        ({}, {"min_tokens": 5, "stop_token_ids": list(range(128)), "ignore_eos": True}),
    ],
)
def test_both_routes_give_the_offline_results(server, shared_llm, settings, extra):
    settings = settings | {"seed": 1, "max_tokens": 20}
    params = SamplingParams(**settings, **extra)
    request = settings | {"model": "m", "extra_body": extra}
    for create, given, expected, whole_text, chunk_text in [
        (
            server.client.completions.create,
            {"prompt": ["Hello", "Hi"]},
            shared_llm.generate(["Hello", "Hi"], params),
            lambda choice: choice.text,
            lambda choice: choice.text,
        ),
        (
            server.client.chat.completions.create,
            {"messages": HELLO},
            shared_llm.chat(HELLO, params),
            lambda choice: choice.message.content,
            lambda choice: choice.delta.content or "",
        ),
    ]:
        outputs = [output for result in expected for output in result.outputs]
        wanted = [(output.text, output.finish_reason) for output in outputs]
        whole = create(**given, **request)
        assert [(whole_text(c), c.finish_reason) for c in whole.choices] == wanted
        assert whole.usage.completion_tokens == sum(len(output.token_ids) for output in outputs)
        assert whole.usage.prompt_tokens == sum(len(r.prompt_token_ids) for r in expected)

        *chunks, last = create(
            **given, **request, stream=True, stream_options={"include_usage": True}
        )
        for index, (text, reason) in enumerate(wanted):
            own = [c for chunk in chunks for c in chunk.choices if c.index == index]
            assert "".join(map(chunk_text, own)) == text
            assert [c.finish_reason for c in own] == [None] * (len(own) - 1) + [reason]
        assert (last.choices, last.usage.total_tokens) == ([], whole.usage.total_tokens)
        assert last.usage.prompt_tokens_details.cached_tokens >= 4


def test_unset_max_tokens(server):
    forever = {"model": "m", "extra_body": {"ignore_eos": True}}
    assert server.client.completions.create(prompt="a", **forever).usage.completion_tokens == 16
    chat = server.client.chat.completions.create
    assert chat(messages=HELLO, **forever).usage.total_tokens == 128
    parts = [{"role": "user", "content": [{"type": "text", "text": "Hello"}]}]
    assert chat(messages=parts, max_completion_tokens=3, **forever).usage.completion_tokens == 3


@pytest.mark.parametrize(("max_tokens", "stream"), [(0, False), (0, True), (2, False), (2, True)])
def test_echo_scores_the_prompt(server, shared_llm, max_tokens, stream):
    params = SamplingParams(temperature=0, max_tokens=2, prompt_logprobs=1, logprobs=1)
    (expected,) = shared_llm.generate("Hé!", params)
    ids = expected.prompt_token_ids + expected["token_ids"][:max_tokens]
    ranked = expected.prompt_logprobs + expected.outputs[0].logprobs
    answer = server.client.completions.create(
        model="m",
        prompt=[expected.prompt_token_ids],
        echo=True,
        logprobs=1,
        temperature=0,
        max_tokens=max_tokens,
        stream=stream,
    )
    choices = [chunk.choices[0] for chunk in (answer if stream else [answer])]
    assert "".join(c.text for c in choices) == "Hé!" + (expected["text"] if max_tokens else "")
    found = [value for c in choices for value in c.logprobs.token_logprobs]
    wanted = [entries[t].logprob for t, entries in zip(ids[1:], ranked[1:], strict=False)]
    assert (found[0], found[1:]) == (None, pytest.approx(wanted, abs=1e-4))
    assert choices[0].logprobs.tokens[:4] == ["H", "bytes:\\xc3", "bytes:\\xa9", "!"]
    assert choices[0].logprobs.text_offset[:4] == [0, 1, 1, 2]
    assert stream or answer.usage.completion_tokens == max_tokens


def test_chat_logprobs_hold_real_bytes(serve):
    server = serve()
    server.say("你好", messages=HELLO)
    request = {
        "model": "m",
        "messages": HELLO,
        "logprobs": True,
        "top_logprobs": 2,
        "max_tokens": 6,
    }
    (choice,) = server.client.chat.completions.create(**request).choices
    entries = choice.logprobs.content
    assert bytes(b for entry in entries for b in entry.bytes).decode() == choice.message.content
    assert all(len(e.top_logprobs) == 2 and e.top_logprobs[0].bytes == e.bytes for e in entries)
    chunks = server.client.chat.completions.create(**request, stream=True)
    assert [
        e for c in chunks if c.choices[0].logprobs for e in c.choices[0].logprobs.content
    ] == entries


def test_the_other_routes(server, shared_llm):
    assert [(m.id, m.max_model_len) for m in server.client.models.list()] == [("m", 128)]
    assert server.client.models.retrieve("m").id == "m"
    assert server.send("/health").status == 200
    assert server.send("/version").data == {"version": __version__}
    tokens = server.send("/tokenize", {"messages": HELLO}).data["tokens"]
    (offline,) = shared_llm.chat(HELLO, SamplingParams(max_tokens=1))
    assert tokens == offline.prompt_token_ids
    assert server.send("/detokenize", {"tokens": tokens}).data == {"prompt": offline.prompt}
    assert server.send("/tokenize", {"prompt": offline.prompt}).data["tokens"] == tokens


def test_metrics_count_what_happened(server):
    def scrape():
        families = text_string_to_metric_families(server.send("/metrics").text)
        return {s.name.removeprefix("corellm:"): s.value for f in families for s in f.samples}

    before = scrape()
    server.send("/v1/completions", {"prompt": "abc", "max_tokens": 5, "ignore_eos": True})
    grown = {name: value - before[name] for name, value in scrape().items()}
    assert (grown["prompt_tokens_total"], grown["generation_tokens_total"]) == (3, 5)
    assert grown["time_to_first_token_seconds_count"] == 1
    assert grown["inter_token_latency_seconds_count"] == 4
    assert [grown[f"iteration_tokens_total_{part}"] for part in ("count", "sum")] == [5, 3 + 4]
    for name in ("queue_time", "prefill_time", "decode_time", "time_per_output_token"):
        assert grown[f"request_{name}_seconds_count"] == 1
    parts = sum(grown[f"request_{p}_time_seconds_sum"] for p in ("queue", "prefill", "decode"))
    assert parts == pytest.approx(grown["e2e_request_latency_seconds_sum"])
    sizes = [
        grown[f"request_{n}_tokens_sum"] for n in ("prompt", "generation", "max_num_generation")
    ]
    assert sizes == [3, 5, 5]
    samples = [line for line in server.send("/metrics").text.splitlines() if line[0] != "#"]
    assert all('engine="0"' in line for line in samples)
    gauges = {"num_requests_running", "num_requests_waiting", "kv_cache_usage_perc"}
    assert gauges | {"prefix_cache_hits_total", "num_preemptions_total"} < grown.keys()


CHAT, TEXT = "/v1/chat/completions", "/v1/completions"


@pytest.mark.parametrize(
    ("path", "body", "status", "message"),
    [
        (TEXT, {"prompt": "x" * 200}, 400, "max_model_len is 128"),
        (TEXT, {"prompt": ["a", "x" * 200], "stream": True}, 400, "max_model_len is 128"),
        (TEXT, {"prompt": "a", "model": "other"}, 404, "'other' does not exist"),
        (TEXT, '{"prompt": ', 400, "not valid JSON"),
        (TEXT, '{"prompt": "a", "temperature": NaN}', 400, "finite"),
        (TEXT, '{"prompt": "\\ud800"}', 400, "nicode"),
        (TEXT, "[" * 100_000, 400, "parsing"),
        (TEXT, {"prompt": "a", "n": 129}, 400, "128"),
        (TEXT, {"prompt": ["a"] * 513}, 400, "512"),
        (TEXT, {"prompt": ["a"] * 9, "n": 128}, 400, "limit of 1024"),
        (TEXT, {"prompt": "a", "stop": ["a"] * 33}, 400, "32"),
        (TEXT, {"prompt": "a", "logprobs": 21}, 400, "max_logprobs"),
        (TEXT, {"prompt": ["a"] * 8, "n": 128, "logprobs": 20, "max_tokens": 120}, 400, "up to"),
        (TEXT, {"prompt": "a", "max_tokens": 0}, 400, "echo"),
        (TEXT, {"prompt": "a", "lora_request": {"lora_path": "/etc"}}, 400, "Unknown field"),
        (TEXT, {"prompt": "a", "guided_jsn": {}}, 400, "Did you mean 'guided_json'"),
        (TEXT, {"prompt": "a", "guided_json": ""}, 400, ""),
        (TEXT, {"prompt": "a", "guided_regex": "("}, 400, ""),
        (TEXT, {"prompt": "a", "guided_choice": []}, 400, "empty"),
        (TEXT, {"prompt": "a", "structured_outputs": {"json_object": False}}, 400, "constraint"),
        (TEXT, {"prompt": "a", "guided_regex": "a", "guided_choice": ["a"]}, 400, "both set"),
        (TEXT, {"prompt": "a", "allowed_token_ids": [257], "min_tokens": 1}, 422, "masked"),
        (CHAT, {"messages": HELLO, "chat_template": "{{ 1 }}"}, 400, "cannot supply"),
        (CHAT, {"messages": HELLO, "chat_template_kwargs": {"chat_template": "x"}}, 400, "cannot"),
        (CHAT, {"messages": HELLO, "tools": [{"function": {"name": "f"}}]}, 400, "--enable-auto"),
        (CHAT, {"messages": HELLO, "tool_choice": "required"}, 400, "no tools"),
        (CHAT, {}, 400, "messages"),
        ("/detokenize", {"tokens": [999]}, 400, "999"),
        ("/absent", None, 404, "Not Found"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_errors_have_openais_shape_and_come_before_any_stream(server, path, body, status, message):
    response = server.send(path, body)
    assert response.status == status
    assert response.data["error"].keys() == {"message", "type", "param", "code"}
    assert message in response.data["error"]["message"]
    server.drain()


def test_the_client_raises_the_matching_exception(server):
    create = server.client.completions.create
    with pytest.raises(openai.BadRequestError):
        create(model="m", prompt="", stream=True)
    with pytest.raises(openai.NotFoundError):
        create(model="other", prompt="a")
    impossible = {"allowed_token_ids": [257], "min_tokens": 1}
    with pytest.raises(openai.APIError, match="masked"):
        list(create(model="m", prompt="a", stream=True, extra_body=impossible))


@pytest.mark.parametrize("kind", ["throughput", "latency", "serve"])
def test_bench_prints_a_table_and_json(server, tiny, kind, capsys, tmp_path):
    target = ["--base-url", server.url] if kind == "serve" else [str(tiny), "--device", "cpu"]
    sizes = ["--input-len", "8", "--output-len", "4"]
    sizes += ["--num-iters" if kind == "latency" else "--num-prompts", "3"]
    assert main(["bench", kind, *target, *sizes, "--output-json", str(tmp_path / "out")]) == 0
    assert "output tokens/s" in capsys.readouterr().out
    figures = json.loads((tmp_path / "out").read_text())
    assert figures["requests"] == 3
    assert figures["total_tokens_per_s"] == pytest.approx(3 * figures["output_tokens_per_s"], 0.01)
    assert main(["bench", kind, *target, "--input-len", "100", "--output-len", "500"]) == 1


def test_bench_serve_with_random_arrivals_and_mixed_lengths(server, capsys):
    command = ["bench", "serve", "--base-url", server.url, "--json", "--num-prompts", "12"]
    command += ["--input-len", "40", "--output-len", "3"]
    assert main([*command, "--request-rate", "200", "--random-range-ratio", "0.9"]) == 0
    figures = json.loads(capsys.readouterr().out)
    assert (figures["requests"], figures["failed_requests"]) == (12, 0)
    assert figures["total_tokens_per_s"] / figures["output_tokens_per_s"] != pytest.approx(43 / 3)
    for flag, value in [("--request-rate", "0"), ("--random-range-ratio", "1")]:
        assert main([*command, flag, value]) == 1 and flag in capsys.readouterr().err


def test_priority_reaches_the_scheduler_or_is_refused(server, serve, tiny, monkeypatch):
    request = {"model": "m", "max_tokens": 1, "extra_body": {"priority": -2}}
    with pytest.raises(openai.BadRequestError, match="scheduling_policy"):
        server.client.completions.create(prompt="Hi", **request)
    seen, add = [], Scheduler.add
    monkeypatch.setattr(Scheduler, "add", lambda self, r: (seen.append(r.priority), add(self, r)))
    with AsyncLLM(EngineArgs(tiny, device="cpu", scheduling_policy="priority")) as llm:
        client = serve(llm).client
        client.completions.create(prompt="Hi", **request)
        client.chat.completions.create(messages=HELLO, **request)
    assert seen == [-2, -2]
