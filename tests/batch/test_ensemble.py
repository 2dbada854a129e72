"""Ensemble Launcher's actors, each in a process of its own, on loopback."""

import asyncio
import multiprocessing
import os
import pickle
import socket
from contextlib import asynccontextmanager

import aiohttp
import openai
import psutil
import pytest

pytest.importorskip("ensemble_launcher")

import zmq
from ensemble_launcher.comm import pipe
from ensemble_launcher.ensemble import PrivateActor, PublicActor
from zmq.utils.monitor import recv_monitor_message

from corellm import SamplingParams
from corellm.batch import ensemble
from corellm.batch.ensemble import (
    Inference,
    LoopbackTransport,
    OnlineInference,
    OpenAIInference,
    PrivateInference,
    PrivateOnlineInference,
)
from corellm.errors import EngineDeadError, ModelLoadError

ENGINE = {"device": "cpu", "max_model_len": 128}
GREEDY = {"temperature": 0, "max_tokens": 8}
CHAT = [{"role": "user", "content": "Hi"}]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Where the actors keep their files and their logs."""
    return tmp_path_factory.mktemp("actors")


@pytest.fixture(scope="module")
def start(folder):
    """Starts an actor, and gives an open handle and the process. The slow imports happen once."""
    processes = multiprocessing.get_context("forkserver")
    slow = ["corellm.batch.ensemble", "corellm.llm", "corellm.server.run", "corellm_qwen3.model"]
    slow += ["transformers.models.auto.tokenization_auto"]
    processes.set_forkserver_preload(slow)

    @asynccontextmanager
    async def run(kind, name, model, **options):
        if is_private := kind in (PrivateInference, PrivateOnlineInference):
            ours, theirs = LoopbackTransport().create_child_pipe("test", "key", name, "key")
            actor = kind(name, model, client_conn=theirs, **options)
        else:
            actor = kind(name, model, ckpt_dir=folder, **options)
        process = processes.Process(target=actor)
        process.start()
        try:
            if is_private:
                handle = kind.create_handle(ours, default_target_id=f"{name}:key")
            else:
                handle = actor.create_handle(timeout=200)
            await handle.open()
            yield handle, psutil.Process(process.pid)
            await handle.stop()
            await handle.close()
            process.join()
            assert process.exitcode == 0 and not (folder / f"{name}.ckpt").exists()
        finally:
            process.kill()

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("EL_LOGDIR", str(folder))
        patch.setenv("HF_HUB_OFFLINE", "1")
        yield run


def texts(results):
    return [result.outputs[0].text for result in results]


@pytest.mark.parametrize(("kind", "is_async"), [(Inference, False), (PrivateInference, True)])
def test_offline(start, folder, tiny, shared_llm, tmp_path, kind, is_async):
    repository = tmp_path / "hub" / "models--tests--tiny"  # as a download leaves it
    (repository / "refs").mkdir(parents=True)
    (repository / "refs" / "main").write_text("0" * 40)
    (repository / "snapshots").mkdir()
    (repository / "snapshots" / ("0" * 40)).symlink_to(tiny)
    long = {"temperature": 0, "max_tokens": 100, "ignore_eos": True}
    one, two = texts(shared_llm.generate(["One", "Two"], SamplingParams(**GREEDY)))
    [slow] = texts(shared_llm.generate("Slow", SamplingParams(**long)))
    [unset] = texts(shared_llm.generate("One", SamplingParams(temperature=0, max_tokens=1024)))
    [reply] = texts(shared_llm.chat(CHAT, SamplingParams(**GREEDY)))
    [pair] = shared_llm.generate("One", SamplingParams(n=2, seed=1))

    async def run():
        options = {"cache_dir": tmp_path, "llm_kwargs": ENGINE, "async_engine": is_async}
        async with start(kind, "offline", "tests/tiny", **options) as (actor, process):
            assert await actor.check_health() is None
            assert await actor.generate("One") == unset
            assert await actor.generate(list(b"One"), GREEDY) == one
            assert await actor.generate([]) == []
            stop = shared_llm.generate("One", SamplingParams(**GREEDY))[0]["token_ids"][2]
            settings = [GREEDY, GREEDY | {"stop_token_ids": [stop]}]
            endings = [
                (t.finish_reason, t.stop_reason)
                for t in await actor.generate(["One"] * 2, settings)
            ]
            assert endings == [("length", None), ("stop", stop)]
            choices = await actor.generate("One", SamplingParams(n=2, seed=1))
            assert choices == [output.text for output in pair.outputs]
            calls = actor.generate("Slow", long), actor.generate(["One", "Two"], GREEDY)
            assert await asyncio.gather(*calls) == [slow, [one, two]]

            no_regex = GREEDY | {"structured_outputs": {"regex": "("}}
            first, *errors, last = await actor.generate(
                ["One", "x" * 200, None, "Hi", "Hi", "Two"],
                [GREEDY, GREEDY, GREEDY, {"top_p": 7}, no_regex, GREEDY],
            )
            assert (first, last) == (one, two)
            causes = ["max_model_len is 128", "got None", "top_p must be", "regex"]
            for error, cause in zip(errors, causes, strict=True):
                assert isinstance(error, ValueError) and cause in str(error)
            good, bad = await actor.chat([CHAT, [{"role": "user"}]], GREEDY)
            assert good == reply == await actor.chat(CHAT, GREEDY) and "'content'" in str(bad)
            assert isinstance(await actor.generate(), TypeError)
            for unusable in ({"logprobs": 0}, {"prompt_logprobs": 1}, {"detokenize": False}):
                assert "returns only text" in str(await actor.generate("One", unusable))
            assert "private words" in str(await actor.chat(["private words"]))
            assert "Unknown argument 'colour'" in str(await actor.generate("One", colour=1))
            assert {c.laddr.ip for c in process.net_connections()} == {"127.0.0.1"}

    asyncio.run(run())
    logs = "".join(file.read_text() for file in folder.rglob("*.log"))
    assert "ValueError" in logs and "private words" not in logs and slow not in logs


class Canary:
    """Makes a folder wherever it is unpickled."""

    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def offer(canary, address, *, listen=False):
    """Send a pickle without the secret. Return whether ZeroMQ let the two ends talk."""
    ended = zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED
    with zmq.Context() as context, context.socket(zmq.DEALER) as stranger:
        stranger.linger, stranger.sndtimeo, stranger.identity = 1000, 0, b"private:key"
        with stranger.get_monitor_socket(ended) as events:
            (stranger.bind if listen else stranger.connect)(f"tcp://{address}")
            admitted = recv_monitor_message(events)["event"] == zmq.EVENT_HANDSHAKE_SUCCEEDED
            stranger.disable_monitor()
        if admitted:
            stranger.send_multipart([b"test:key"] * listen + [pickle.dumps(Canary(canary))])
    return admitted


def test_a_public_actor_admits_only_handles_with_its_secret(start, folder, tmp_path, monkeypatch):
    def find():
        return Inference("public", "/no/model", ckpt_dir=folder).create_handle()

    async def run():
        async with start(Inference, "public", "/no/model") as (actor, _):
            assert not offer(tmp_path / "unpickled", actor.remote_address)
            await (second := find()).open()
            assert await second.model() is not None
            await second.close()
            monkeypatch.setenv("CORELLM_CLUSTER_SECRET", "as on another machine")
            with pytest.raises(ValueError, match="Set CORELLM_CLUSTER_SECRET"):
                find()

    asyncio.run(run())
    assert not (tmp_path / "unpickled").exists()


@pytest.fixture
def pooled(start, request):
    """A running actor's far end, made as an ActorPool makes it, with the launcher's transport."""
    transport = pipe.AsyncZMQTransport()
    transport._hostname = "127.0.0.1"
    ours, theirs = transport.create_child_pipe("test", "key", "private", "key", request.param)
    actor = PrivateInference("private", "/no/model", client_conn=theirs)
    process = multiprocessing.get_context("forkserver").Process(target=actor)
    process.start()
    yield ours
    process.kill()


@pytest.mark.parametrize("written", ["", '{"transport_type": "zm'])
def test_a_handle_waits_for_the_rest_of_the_actors_file(tmp_path, written):
    (tmp_path / "slow.ckpt").write_text(written)
    assert Inference("slow", "/no/model", ckpt_dir=tmp_path).create_handle(timeout=0.2) is None


@pytest.mark.parametrize("pooled", [False, True], ids=["plain", "acknowledged"], indirect=True)
def test_a_private_handle_admits_its_actor_and_no_stranger(pooled, tmp_path):
    async def run():
        handle = PrivateInference.create_handle(pooled, default_target_id="private:key")
        await handle.open()
        try:
            assert not offer(tmp_path / "unpickled", pooled.address)
            await handle.wait_for_ready(expected=1, timeout=200)
            assert isinstance(await handle.generate("One"), ModelLoadError)
        finally:
            await handle.close()

    asyncio.run(run())
    assert not (tmp_path / "unpickled").exists()


@pytest.mark.parametrize("pooled", [False], indirect=True)
def test_a_private_actor_shuns_a_stranger_who_took_its_owners_port(pooled, tmp_path):
    assert not offer(tmp_path / "unpickled", pooled.address, listen=True)
    assert not (tmp_path / "unpickled").exists()


@pytest.mark.parametrize(
    ("kind", "apart"), [(OnlineInference, True), (PrivateOnlineInference, False)]
)
def test_online(start, tiny, shared_llm, kind, apart):
    [expected] = texts(shared_llm.chat(CHAT, SamplingParams(**GREEDY)))
    args = ENGINE | {"api-key": "sesame", "served_model_name": "small"}

    async def run():
        options = {"server_args": args, "separate_process": apart}
        async with start(kind, "online", tiny, **options) as (actor, process):
            host, _ = (address := await actor.get_address()).split(":")
            assert (host, await actor.model()) == ("127.0.0.1", str(tiny))
            url, body = f"http://{address}/v1/chat/completions", {"messages": CHAT} | GREEDY
            async with aiohttp.ClientSession() as client:
                assert (await client.post(url, json=body)).status == 401
                key = {"Authorization": "Bearer sesame"}
                answer = await (await client.post(url, json=body, headers=key)).json()
            assert answer["model"] == "small"
            assert answer["choices"][0]["message"]["content"] == expected
            assert {c.laddr.ip for c in process.net_connections()} == {"127.0.0.1"}
            assert await actor.check_health() is None
            if apart:
                [engine] = process.children()
                engine.kill()
                while (death := await actor.check_health()) is None:
                    await asyncio.sleep(0.05)
                assert isinstance(death, EngineDeadError)

    asyncio.run(run())


def test_the_openai_actor_asks_a_server(start, tiny, shared_llm):
    [expected] = texts(shared_llm.chat(CHAT, SamplingParams(**GREEDY)))
    server = {"server_args": ENGINE | {"api_key": "sesame"}, "separate_process": False}

    async def run(deaf_port):
        async with start(PrivateOnlineInference, "server", tiny, **server) as (online, _):
            where = {"base_url": f"http://{await online.get_address()}/v1", "transport": "loopback"}
            async with start(OpenAIInference, "a", tiny, api_key="sesame", **where) as (actor, _):
                assert await actor.check_health() is None
                good, long, bad = await actor.generate(["Hi", "x" * 200, None], max_tokens=8)
                assert (good, good.finish_reason) == (expected, "length")
                assert "max_model_len is 128" in str(long) and "got None" in str(bad)
                stopped = await actor.generate("Hi", 0, 8, stop=expected[-1])
                assert (stopped.finish_reason, stopped.stop_reason) == ("stop", expected[-1])
                assert "takes no n" in str(await actor.generate("Hi", n=2))

            # Nothing listens at this URL, so an answer shows that the proxy was used.
            proxies = {"http_proxy": where["base_url"].removesuffix("/v1"), "no_proxy": ""}
            where |= {"base_url": f"http://127.0.0.1:{deaf_port}/v1", "http_proxy_env": proxies}
            async with start(OpenAIInference, "b", tiny, api_key="wrong", **where) as (actor, _):
                assert "Error code: 401" in str(await actor.generate("Hi"))

    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        asyncio.run(run(deaf.getsockname()[1]))


def test_the_calls_of_the_launchers_guide(start, tiny, shared_llm, tmp_path, monkeypatch):
    """Only the model and the addresses differ. test_multi_node.py runs the multi-node actors."""
    [expected] = texts(shared_llm.chat(CHAT, SamplingParams(**GREEDY)))
    here = {"cache_dir": str(tmp_path), "transport": "loopback"}
    engine = {"max_model_len": 512, "tensor_parallel_size": 1}

    async def run():
        options = {"llm_kwargs": engine, "async_engine": False}
        async with start(ensemble.VLLMInference, "a", str(tiny), **here, **options) as (actor, _):
            assert await actor.chat(CHAT, GREEDY) == expected
        options = {"server_args": {"host": "127.0.0.1", "port": 0}, "separate_process": False}
        async with start(ensemble.OnlineVLLMInference, "b", str(tiny), **here, **options) as (b, _):
            url = f"http://{await b.get_address()}/v1"
            async with openai.AsyncOpenAI(base_url=url, api_key="not-needed") as client:
                reply = await client.chat.completions.create(
                    model=str(tiny), messages=CHAT, **GREEDY
                )
            assert reply.choices[0].message.content == expected

    asyncio.run(run())
    monkeypatch.chdir(tmp_path)
    twelve = {"llm_kwargs": {"tensor_parallel_size": 12}}
    actor = ensemble.MultiNodeVLLMInference(name="c", model="a/b", cache_dir="cache", **twelve)
    assert actor.create_task("c", nnodes=3, ppn=4).executable is actor
    config = ensemble.default_inference_launcher_config(nnodes=4, checkpoint_dir="checkpoints")
    assert config.cluster and config.task_executor_name == ["async_processpool", "async_mpi"]

    for nodes in ("", "MultiNode"):
        for mode in ("", "Online"):
            public = getattr(ensemble, f"{nodes}{mode}VLLMInference")
            assert issubclass(public, PublicActor) and public._default_transport == "zmq"
            assert issubclass(getattr(ensemble, f"Private{nodes}{mode}VLLMInference"), PrivateActor)


def test_the_launchers_tuning_is_accepted_with_one_warning(folder, caplog):
    Inference("a", "model", ckpt_dir=folder, use_cached_modelinfo=True, model_info_cache="cache")
    [warning] = caplog.messages
    assert "no effect in corellm: use_cached_modelinfo, model_info_cache" in warning


def test_an_online_actor_refuses_web_pages_and_keeps_its_shutdown_timeout(start, tiny):
    options = {"server_args": {"device": "cpu", "shutdown_timeout": 0}, "separate_process": False}
    long = {"prompt": "a", "n": 128, "max_tokens": 500, "ignore_eos": True, "stream": True}

    async def run():
        async with aiohttp.ClientSession() as client:
            async with start(PrivateOnlineInference, "keyless", tiny, **options) as (actor, _):
                url = f"http://{await actor.get_address()}/v1/completions"
                for page in ({"Host": "a.example"}, {"Origin": "https://a.example"}):
                    assert (await client.post(url, json=long, headers=page)).status == 403
                reading = asyncio.create_task((await client.post(url, json=long)).read())
            assert (await reading).endswith(b'"code": 503}}\n\ndata: [DONE]\n\n')

    asyncio.run(run())


def test_a_failed_start_is_the_answer_to_every_call(start, tiny):
    async def run(port):
        async with start(PrivateInference, "lost", "/no/model") as (actor, _):
            error = await actor.generate("One")
            assert isinstance(error, ModelLoadError) and "/no/model" in str(error)
        options = {"server_args": {"port": port}}
        async with start(PrivateOnlineInference, "late", tiny, **options) as (actor, _):
            assert f"Cannot listen on 127.0.0.1 port {port}" in str(await actor.get_address())

    with socket.create_server(("127.0.0.1", 0)) as taken:
        asyncio.run(run(taken.getsockname()[1]))


@pytest.mark.parametrize(
    ("kind", "options", "cause"),
    [
        (Inference, {"llm_kwargs": {"dtype": "int3"}}, "dtype must be"),
        (Inference, {"llm_kwargs": {"model": "other"}}, "argument of the actor"),
        (Inference, {"cache_dir": "a", "llm_kwargs": {"download_dir": "b"}}, "not both"),
        (Inference, {"transport": "pigeon"}, "Unknown transport 'pigeon'"),
        (Inference, {"transport": "mp"}, "Unknown transport 'mp'"),
        (OpenAIInference, {"base_url": "host:8000", "api_key": "a"}, "base_url must look like"),
        (OpenAIInference, {"base_url": "http://127.0.0.1", "api_key": ""}, "api_key is empty"),
        (PrivateInference, {}, "client_conn must be"),
        (OnlineInference, {"server_args": {"api_key": []}}, "api_key is empty"),
        (OnlineInference, {"server_args": {"port": 70000}}, "port must be at most"),
    ],
)
def test_bad_arguments_are_refused_before_the_actor_is_sent_off(kind, options, cause):
    with pytest.raises(ValueError, match=cause):
        kind("actor", "model", **options)
