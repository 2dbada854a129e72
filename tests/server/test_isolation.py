"""A costly request, a frozen engine or a hurried shutdown harms no other client.

benchmarks/isolation.py times the same requests. These tests check what work is done, and where.
"""

import itertools
import json
import pickle
import queue
import random
import signal
import threading
from types import SimpleNamespace

import psutil
import pytest

from corellm import SamplingParams, _spare_core
from corellm.core.ranks.pickling import RequestPickler
from corellm.server import completions, dialects, encoding
from corellm.text.tokenizer import Tokenizer
from corellm_guided._allowance import LimitError, spend

TEXT, CHAT = "/v1/completions", "/v1/chat/completions"
HELLO = [{"role": "user", "content": "Hello"}]
ENDLESS = {"prompt": "a", "max_tokens": 8000, "ignore_eos": True}


@pytest.fixture
def encoded(monkeypatch):
    """Lists each text that is tokenized. "text 0" waits for `encoded.gate`."""

    class Texts(list):
        gate = threading.Event()

    texts, encode = Texts(), Tokenizer.encode

    def watched(self, text, *more, **options):
        texts.append(text)
        if text == "text 0":
            texts.gate.wait()
        return encode(self, text, *more, **options)

    monkeypatch.setattr(Tokenizer, "encode", watched)
    yield texts
    texts.gate.set()


@pytest.mark.parametrize(
    ("path", "body", "message"),
    [
        (TEXT, {"prompt": [9] * 1000, "n": 128, "prompt_logprobs": 20}, "logprobs, over the limit"),
        (TEXT, {"prompt": [9] * 1000, "n": 128, "logprobs": 20, "echo": True}, "logprobs, over"),
        (CHAT, {"messages": HELLO, "n": 128, "logprobs": True, "top_logprobs": 20}, "logprobs, o"),
        (TEXT, {"prompt": ["a"] * 500_000}, "512"),
        (TEXT, {"prompt": [[1]] * 500_000}, "512"),
        (TEXT, {"prompt": "a", "logit_bias": dict.fromkeys(map(str, range(99_999)), 1)}, "1024"),
        (TEXT, {"prompt": "a", "stop_token_ids": ["a"] * 500_000}, "stop_token_ids"),
        (CHAT, {"messages": HELLO * 20_000}, "16384"),
        ("/detokenize", {"tokens": [1] * (2**20 + 1)}, "1048576"),
    ],
    ids=lambda value: value if isinstance(value, str) else "+".join(value),
)
def test_a_request_past_a_limit_is_refused_before_it_runs(serve, encoded, path, body, message):
    server = serve()
    before = server.metric("prompt_tokens")
    response = server.send(path, body)
    assert response.status == 400
    assert message in response.data["error"]["message"]
    assert len(response.text) < 1000
    assert server.metric("prompt_tokens") == before
    assert "a" not in encoded


def test_bad_words_are_tokenized_once_for_all_prompts(serve, encoded):
    server = serve()
    server.model.script = lambda token, position: {65: 40, 66: 30}
    body = {"prompt": ["x"] * 20, "bad_words": ["A", "never"], "max_tokens": 2}
    assert [choice["text"] for choice in server.send(TEXT, body).data["choices"]] == ["BB"] * 20
    assert encoded.count("never") == 1


def test_a_client_that_leaves_stops_the_tokenizing_of_its_prompts(serve, encoded):
    server = serve(max_queued_sequences=512)
    before = server.metric("prompt_tokens")
    client = server.open(TEXT, {"prompt": [f"text {number}" for number in range(512)]})
    server.wait_for(lambda: encoded)
    client.close()
    server.wait_for(lambda: server.send(TEXT, {"prompt": "a"}).status == 200)  # It has room again.
    encoded.gate.set()
    assert server.send(TEXT, {"prompt": "b"}).status == 200
    assert {"text 0", "a", "b"} <= set(encoded) <= {"text 0", "text 1", "a", "b"}
    assert server.metric("prompt_tokens") == before + 2


@pytest.mark.parametrize("stream", [False, True])
def test_a_large_reply_is_built_off_the_loop_and_equals_a_small_ones(serve, monkeypatch, stream):
    server, threads, choices = serve(), set(), completions._Writer.choices

    def watched(*arguments):
        threads.add(threading.current_thread().name.startswith("corellm-large-replies"))
        return choices(*arguments)

    def ask(n):
        threads.clear()
        body = {"prompt": [65] * 150, "n": n, "max_tokens": 1, "logprobs": 20, "seed": 1}
        response = server.send(TEXT, body | {"echo": True, "stream": stream})
        replies = response.text.split("data: ")[1:-1] if stream else [response.text]
        return {each["index"]: each for reply in replies for each in json.loads(reply)["choices"]}

    monkeypatch.setattr(completions._Writer, "choices", watched)
    monkeypatch.setattr("corellm.server.choice_answers.LARGE", 10**9)
    on_the_loop = ask(3)
    assert threads == {False}
    monkeypatch.setattr("corellm.server.choice_answers.LARGE", 1000)
    assert ask(3) == on_the_loop
    assert threads == {True}


@pytest.mark.parametrize("padding", [0, 2**17])
def test_only_a_large_requests_events_wait_for_the_writer(serve, monkeypatch, padding):
    server, threads, begin = serve(), [], dialects._DialectAnswer._begin

    def watched(answer):
        threads.append(threading.current_thread().name.startswith("corellm-large-replies"))
        yield from begin(answer)

    monkeypatch.setattr(dialects._DialectAnswer, "_begin", watched)
    body = {"model": "m", "messages": HELLO, "max_tokens": 1}
    assert (
        server.send("/v1/messages", body | {"metadata": {"user_id": "u" * padding}}).status == 200
    )
    assert threads == [padding > 0]


def test_pieces_of_any_value_make_its_json():
    draw = random.Random(0)

    def value(depth):
        size = draw.choice([0, 1, 2, 17])
        kinds = [lambda: draw.choice([None, True, -1.5, 7, 'é"\n', [0] * 9000, "\ud800"])]
        kinds += depth * [lambda: [value(depth - 1) for _ in range(size)]]
        kinds += depth * [
            lambda: {draw.choice([i, f"{i}é"]): value(depth - 1) for i in range(size)}
        ]
        return draw.choice(kinds)()

    for _ in range(100):
        assert b"".join(encoding.pieces(whole := value(2))) == json.dumps(whole).encode()


@pytest.mark.parametrize(
    "stage", ["_compiler.Compiler._build", "_runtime.check_answer"], ids=["compiling", "checking"]
)
def test_a_client_that_leaves_stops_the_work_on_its_constraint(serve, monkeypatch, stage):
    server, began, reasons = serve(), threading.Event(), queue.Queue()

    def endless(*_):
        began.set()
        try:
            while True:
                spend()
        except LimitError as error:
            reasons.put(str(error))
            raise

    body = {"prompt": "a", "guided_regex": f"left(over){{0,{len(stage)}}}", "max_tokens": 200}
    monkeypatch.setattr(f"corellm_guided.{stage}", endless)
    connection = server.open(TEXT, body)
    assert began.wait(60)
    connection.close()
    assert "_timeout" not in reasons.get(timeout=60)  # Its time limit would name the option.
    monkeypatch.undo()
    assert server.send(TEXT, body).data["choices"][0]["text"].startswith("left")


def test_health_fails_while_a_step_is_stuck(serve):
    server, gate = serve(stall_timeout=0.05), threading.Event()
    server.model.script = lambda token, position: gate.wait() and {}
    try:
        client = server.open(TEXT, {"prompt": "a", "max_tokens": 1})
        server.wait_for(lambda: "in one step" in server.send("/health").text)
        assert server.send("/health").status == 503
    finally:
        gate.set()
    assert client.getresponse().status == server.send("/health").status == 200


def test_a_stopped_engine_fails_health_and_a_second_ctrl_c_ends_requests_properly(launch, tiny):
    with launch(tiny, "--device", "cpu", "--shutdown-timeout", "600") as server:
        (engine,) = psutil.Process(server.process.pid).children()
        deep = '{"items":' * 500 + "{}" + "}" * 500
        refusal = server.send(TEXT, f'{{"prompt": "a", "guided_json": {deep}}}')
        assert (refusal.status, "deep" in refusal.text, "pickle" in refusal.text) == (
            400,
            True,
            False,
        )
        engine.suspend()
        try:
            health = server.send("/health")
            assert (health.status, "not answered" in health.text) == (503, True)
            assert server.send("/v1/models").status == 200
        finally:
            engine.resume()
        server.wait_for(lambda: server.send("/health").status == 200)

        body = ENDLESS | {"prompt": ["a"] * 8, "n": 128, "max_tokens": 500}
        whole, stream = server.open(TEXT, body), server.open(TEXT, body | {"stream": True})
        events = stream.getresponse()
        server.process.send_signal(signal.SIGINT)
        server.wait_for(lambda: "Waiting for connections" in server.log.read_text())
        server.process.send_signal(signal.SIGINT)
        assert events.read().endswith(b'"code": 503}}\n\ndata: [DONE]\n\n')
        response = whole.getresponse()
        assert response.status == json.load(response)["error"]["code"] == 503
        server.process.wait(60)
        assert not engine.is_running()
        assert "Traceback" not in server.log.read_text()


def test_a_schema_goes_to_the_engines_process_once():
    pickler, draw = RequestPickler(), random.Random(0)
    schemas = [{"const": f"{number}" * 5000} for number in range(20)]
    for size in 5000, 0:
        assert size < len(data := pickler.dumps(SamplingParams(extra_args=schemas[0]))) < size + 999
        assert pickle.loads(data).extra_args == schemas[0]
    with pytest.raises(TypeError):
        pickler.dumps([SamplingParams(extra_args=schemas[1]), threading.Lock()])
    assert pickle.loads(pickler.dumps(SamplingParams(extra_args=schemas[1]))).extra_args
    for _ in range(300):  # More are in use than either side remembers.
        some = [SamplingParams(extra_args=each) for each in draw.choices(schemas, k=3)]
        assert pickle.loads(pickler.dumps(some)) == some


def test_an_engine_leaves_a_core_while_others_need_one(monkeypatch, tmp_path):
    threads, clock = [4], itertools.count(0, 0.01)
    monkeypatch.setattr(_spare_core, "_LOAD", load := tmp_path / "loadavg")
    monkeypatch.setattr(_spare_core, "time", SimpleNamespace(monotonic=lambda: next(clock)))
    monkeypatch.setattr("os.cpu_count", lambda: 6)
    monkeypatch.setattr("torch.get_num_threads", lambda: threads[-1])
    monkeypatch.setattr("torch.set_num_threads", threads.append)
    spare = _spare_core.SpareCore()
    for others, steps, expected in (2, 30, 4), (9, 1, 4), (3, 30, 3), (50, 30, 3), (2, 30, 4):
        for _ in range(steps):
            load.write_text(f"0.5 0.4 0.3 {others + threads[-1]}/99 1234\n")
            spare.adapt()
        assert threads[-1] == expected
    assert threads == [4, 3, 4]
