"""Keys, limits, clients that misbehave, and plugins' routes."""

import asyncio
import dataclasses
import gc
import json
import random
import re
import subprocess
import sys
from pathlib import Path

import aiohttp
import openai
import psutil
import pytest

from corellm import AsyncLLM, EngineArgs
from corellm.plugins import LogitsProcessor, hookimpl, request_field

TEXT = "/v1/completions"
ENDLESS = {"prompt": "a", "max_tokens": 8000, "ignore_eos": True}


class Shout(LogitsProcessor):
    """A third party's plugin, with a route and a field."""

    @hookimpl
    def corellm_routes(self, router):
        router.get("/shout")(lambda: {"hello": "there"})

    @hookimpl
    def corellm_request_fields(self):
        return dataclasses.make_dataclass(
            "Fields", [("shout", int | None, request_field("An id."))]
        )

    @hookimpl
    def corellm_logits_processor(self):
        return self

    def wants(self, request):
        return request.params.shout is not None

    def apply_one(self, logits, rows):
        logits[:, rows.request.params.shout] += 1000


@pytest.fixture(scope="module")
def shouting(tiny):
    with AsyncLLM(EngineArgs(tiny, device="cpu", plugins=[Shout], max_model_len=64)) as llm:
        yield llm


def test_a_plugin_adds_a_route_and_a_field(serve, shouting):
    server = serve(shouting)
    assert server.send("/shout").data == {"hello": "there"}
    assert server.send(TEXT, {"prompt": "a", "shout": 65}).data["choices"][0]["text"] == "A" * 16
    assert server.send(TEXT, {"prompt": "a", "shout": "x"}).data["error"]["param"] == "shout"


def test_every_route_but_the_probes_needs_the_key(serve, shouting):
    server = serve(shouting, api_key=["secret", "other"])
    routes = {(m, r.path) for r in server.app.routes for m in getattr(r, "methods", None) or ()}
    documented = server.app.openapi()["paths"]
    routes |= {(method.upper(), path) for path in documented for method in documented[path]}
    assert {("GET", "/shout"), ("GET", "/metrics"), ("GET", "/openapi.json")} < routes
    for method, path in routes | {("GET", "/health/../metrics"), ("POST", "/health")}:
        url = re.sub(r"{.*}", "m", path)
        for header in ("", "Bearer secre", "Bearer secrets", "Basic secret"):
            status = server.send(url, method=method, headers={"Authorization": header}).status
            assert status == (200 if path in ("/health", "/ready") and method != "POST" else 401)
        assert (
            server.send(url, method=method, headers={"Authorization": "Bearer other"}).status != 401
        )
    with pytest.raises(openai.AuthenticationError):
        server.client.with_options(api_key="wrong").models.list()


def test_cors_is_off_unless_origins_are_named(serve):
    asks = {"Origin": "https://a.example", "Access-Control-Request-Method": "POST"}
    asks["Authorization"] = ""
    for origins, expected in [
        (None, None),
        (["https://b.example"], None),
        ([asks["Origin"]], asks["Origin"]),
    ]:
        server = serve(allowed_origins=origins, api_key=["secret"])
        response = server.send(TEXT, method="OPTIONS", headers=asks)
        assert response.getheader("Access-Control-Allow-Origin") == expected


def test_a_large_body_is_refused_however_it_is_sent(serve):
    server, body = serve(max_body_bytes=1000), json.dumps({"prompt": "a" * 2000}).encode()
    assert server.send(TEXT, body).status == server.send(TEXT, iter([body])).status == 413


def test_a_full_queue_answers_429_until_there_is_room(serve):
    server = serve(max_queued_sequences=2)
    holder = server.open(TEXT, ENDLESS | {"n": 2})
    server.wait_for(lambda: server.metric("num_requests_running") == 2)
    refused = server.send(TEXT, {"prompt": "a"})
    assert (refused.status, refused.getheader("Retry-After")) == (429, "1")
    holder.close()
    server.drain()
    assert server.send(TEXT, {"prompt": "a"}).status == 200


async def pass_through(request, call_next):
    return await call_next(request)


@pytest.mark.parametrize("middleware", [None, pass_through])
@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_frees_its_blocks(serve, stream, middleware):
    server = serve(middleware=middleware)
    before = server.metric("generation_tokens")
    clients = [server.open(TEXT, ENDLESS | {"n": n, "stream": stream}) for n in (2, 8, 20, 2)]
    server.wait_for(lambda: server.metric("num_requests_running") == 16)
    server.wait_for(lambda: server.metric("num_requests_waiting") == 16)
    for client in reversed(clients):
        client.close()
    server.drain()
    assert server.metric("generation_tokens") - before < 16 * 1000


def test_a_huge_request_and_a_stalled_reader_hold_up_nobody(serve):
    server = serve()
    huge = server.open(TEXT, ENDLESS | {"prompt": ["a"] * 8, "n": 128, "stream": True})
    server.wait_for(lambda: server.metric("num_requests_running"))
    assert server.send(TEXT, ENDLESS | {"max_tokens": 50}).data["usage"]["completion_tokens"] == 50
    assert server.metric("num_requests_running") == 8
    huge.close()
    server.drain()


def test_soak(serve):
    """2,000 mixed requests from 200 clients. The model counts on from its prompt's last letter."""
    server = serve()
    server.model.script = lambda token, position: {65 + (token - 64) % 26: 40}
    alphabet, draw = "ABCDEFGHIJKLMNOPQRSTUVWXYZ" * 2, random.Random(0)

    async def one(http):
        start, count = draw.randrange(26), draw.randint(1, 6)
        kind = draw.choice(["plain", "stream", "stream", "chat", "stop", "choice", "bad", "leave"])
        body = {"prompt": "x" * draw.randrange(40) + alphabet[start], "max_tokens": count}
        expected, path = alphabet[start + 1 : start + 1 + count], TEXT
        if kind == "chat":  # its prompt ends in a line break, 10, which Y follows
            path, expected = "/v1/chat/completions", alphabet[24 : 24 + count]
            body = {"messages": [{"role": "user", "content": body["prompt"]}], "max_tokens": count}
        elif kind == "stop":
            body |= {"stop": alphabet[start + 1 + count], "max_tokens": 20}
        elif kind == "choice":
            expected = expected[0]  # few enough grammars that the first wave compiles them all
            body |= {"guided_choice": [expected, "other"], "max_tokens": 20}
        body |= {"stream": kind in ("stream", "leave")} | ({"top_p": 7} if kind == "bad" else {})
        async with http.post(path, json=body | (ENDLESS if kind == "leave" else {})) as response:
            assert response.status == (400 if kind == "bad" else 200)
            if kind == "stream":
                events = (await response.text()).split("data: ")[1:-1]
                assert "".join(json.loads(e)["choices"][0]["text"] for e in events) == expected
            elif kind not in ("bad", "leave"):
                (choice,) = (await response.json())["choices"]
                assert (choice.get("text") or choice["message"]["content"]) == expected

    async def wave(requests_each):
        async def client(http):
            for _ in range(requests_each):
                await one(http)

        async with aiohttp.ClientSession(
            server.url, connector=aiohttp.TCPConnector(limit=0)
        ) as http:
            await asyncio.gather(*(client(http) for _ in range(200)))

    levels = []
    for requests_each in (3, 7):
        asyncio.run(wave(requests_each))
        server.drain()
        gc.collect()
        levels.append((len(gc.get_objects()), psutil.Process().memory_info().rss))
    assert not server.llm._streams.routes
    assert levels[1][0] - levels[0][0] < 1400  # less than one object for each later request
    assert levels[1][1] - levels[0][1] < 30 * 2**20


def test_schemathesis_finds_no_server_error(serve, shouting, tmp_path):
    server = serve(shouting, enable_auto_tool_choice=True, tool_call_parser="hermes")
    command = [Path(sys.executable).with_name("schemathesis"), "run", f"{server.url}/openapi.json"]
    command += ["--checks", "not_a_server_error", "--max-examples", "25", "--seed", "0"]
    command += ["--phases", "fuzzing", "--suppress-health-check", "all", "--no-color"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-2000:]
