"""What an operator relies on: probes, metrics while a request runs, and the deployment recipes."""

import asyncio
import json
import runpy
import socket
import threading
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import kubernetes_validate
import pytest
import yaml

from corellm import SamplingParams
from corellm.cli import main
from corellm.frontend.engines.calls import GetMetrics

ROOT = Path(__file__).parents[2]


def test_a_paused_server_is_alive_and_not_ready(serve):
    server = serve(api_key=["key"])

    def probes():
        no_key = {"Authorization": ""}
        return [server.send(path, headers=no_key).status for path in ("/health", "/ready")]

    assert probes() == [200, 200]
    asyncio.run(server.llm.pause_generation())
    try:
        assert probes() == [200, 503]
    finally:
        asyncio.run(server.llm.resume_generation())
    assert probes() == [200, 200]


def test_the_first_tokens_time_shows_while_the_request_runs(serve):
    server, go_on = serve(), threading.Event()

    def count(name):
        return next(m.count for m in server.llm.get_metrics() if m.name == f"corellm:{name}")

    def counts():
        return count("time_to_first_token_seconds"), count("e2e_request_latency_seconds")

    def script(token, position):
        assert position < 5 or go_on.wait(60)
        return {}

    server.model.script = script
    first, whole = counts()
    connection = server.open(
        "/v1/completions", {"prompt": "a", "max_tokens": 9, "ignore_eos": True}
    )
    try:
        server.wait_for(lambda: counts() == (first + 1, whole))
    finally:
        go_on.set()
    assert connection.getresponse().status == 200
    assert counts() == (first + 1, whole + 1)


def test_every_prompt_of_a_large_request_counts_as_waiting(serve):
    server, body = serve(), {"prompt": [[1]] * 200, "max_tokens": 1}
    asyncio.run(server.llm.pause_generation())
    with ThreadPoolExecutor(1) as pool:
        answer = pool.submit(server.send, "/v1/completions", body)
        try:
            server.wait_for(lambda: server.metric("num_requests_waiting") == 200)
        finally:
            asyncio.run(server.llm.resume_generation())
        assert answer.result().status == 200
    assert server.metric("num_requests_waiting") == 0


def test_metrics_answer_while_the_engine_does_not(serve, monkeypatch):
    server, thaw = serve(), threading.Event()
    monkeypatch.setattr(GetMetrics, "patience", 0)
    monkeypatch.setattr(GetMetrics, "run", lambda *_: thaw.wait(60) and [])
    try:
        names = {metric.name for metric in server.llm.get_metrics()}
        assert not thaw.is_set() and "corellm:request_success" in names
    finally:
        thaw.set()


def test_a_result_has_its_times(shared_llm):
    params = SamplingParams(n=2, max_tokens=4, ignore_eos=True)
    times = shared_llm.generate("a", params, False)[0].metrics
    assert 0 < times.queued_ts < times.scheduled_ts < times.first_token_ts < times.last_token_ts
    assert times.first_token_latency == times.first_token_ts - times.queued_ts
    assert times.num_generation_tokens == 8
    phases = times.durations()
    assert min(phases.values()) > 0
    assert phases["queue"] + phases["prefill"] == pytest.approx(times.first_token_latency)
    assert phases["prefill"] + phases["decode"] == pytest.approx(phases["inference"])


@pytest.fixture(scope="module")
def recipe():
    text = (ROOT / "examples/kubernetes.yaml").read_text()
    return {each["kind"]: each for each in yaml.safe_load_all(text)}


def test_the_kubernetes_recipe_follows_the_schemas(recipe):
    for resource in recipe.values():
        kubernetes_validate.validate(resource, "1.32", strict=True)
    with pytest.raises(kubernetes_validate.ValidationError):
        kubernetes_validate.validate(
            recipe["Service"] | {"spec": {"prots": []}}, "1.32", strict=True
        )


def test_the_kubernetes_recipe_fits_the_image_and_the_server(recipe, serve, monkeypatch):
    pod, seen = recipe["Deployment"]["spec"]["template"]["spec"], []
    (container,) = pod["containers"]
    entry = json.loads((ROOT / "Dockerfile").read_text().partition("ENTRYPOINT")[2])
    monkeypatch.setattr("corellm.server.run.run", lambda *given: seen.extend(given) or 0)
    monkeypatch.setenv(container["env"][0]["name"], "secret")
    assert main(entry[1:] + container["args"]) == 0
    options = seen[1]
    assert (options.api_key, options.port) == (["secret"], container["ports"][0]["containerPort"])
    pause = int(container["lifecycle"]["preStop"]["exec"]["command"][1])
    assert pause + options.shutdown_timeout + 5 < pod["terminationGracePeriodSeconds"]
    server = serve(api_key=["secret"])
    for probe in ("startupProbe", "livenessProbe", "readinessProbe"):
        path = container[probe]["httpGet"]["path"]
        assert server.send(path, headers={"Authorization": ""}).status == 200


def test_the_ray_serve_example(ray_cluster, tiny, shared_llm):
    from ray import serve

    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    build = runpy.run_path(str(ROOT / "examples/ray_serve.py"))["build"]

    def post(**body):
        with urllib.request.urlopen(f"http://127.0.0.1:{port}", json.dumps(body).encode()) as reply:
            return reply.read().decode()

    serve.start(http_options={"host": "127.0.0.1", "port": port})
    try:
        serve.run(build({"model": str(tiny), "device": "cpu"}))
        settings = {"temperature": 0, "max_tokens": 12}
        (expected,) = shared_llm.generate("One", SamplingParams(**settings), False)
        assert post(prompt="One", **settings) == expected["text"]
        with pytest.raises(urllib.error.HTTPError, match="400"):
            post(prompt="x" * 600)
    finally:
        serve.shutdown()
