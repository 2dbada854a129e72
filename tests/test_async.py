import asyncio
import threading
import time

import pytest

from corellm import AsyncEngineArgs, AsyncLLM, SamplingParams
from corellm.errors import EngineDeadError
from corellm.sampling_params import RequestOutputKind as Kind
from corellm.testing import ScriptedModel, metric

ENDLESS = SamplingParams(max_tokens=None, ignore_eos=True, n=2)


@pytest.fixture(scope="module", params=["thread", "process"])
def engine(tiny, request):
    args = AsyncEngineArgs(model=tiny, device="cpu", async_scheduling=True)
    with AsyncLLM(args, separate_process=request.param == "process") as engine:
        yield engine


async def collect(stream):
    return [output async for output in stream]


async def assert_drains(engine):
    async with asyncio.timeout(30):
        while metric(engine, "kv_cache_usage_perc") or metric(engine, "num_requests_waiting"):
            await asyncio.sleep(0.01)


def test_every_output_kind_agrees_with_llm(engine, shared_llm):
    settings = {"n": 3, "seed": 4, "max_tokens": 30, "logprobs": 1, "prompt_logprobs": 0}
    settings["stop_token_ids"] = range(20)
    expected = shared_llm.generate("Hello", SamplingParams(**settings))[0].outputs
    assert len({len(output.token_ids) for output in expected}) > 1

    async def run():
        params = [SamplingParams(output_kind=kind, **settings) for kind in Kind]
        return await asyncio.gather(*(collect(engine.generate("Hello", p)) for p in params))

    cumulative, deltas, final = asyncio.run(run())
    assert len(final) == 1
    for outputs in (cumulative, deltas, final):
        assert [output.finished for output in outputs] == [False] * (len(outputs) - 1) + [True]
    assert sum(output.prompt_logprobs is not None for output in deltas) == 1
    for choice in expected:
        for whole in (cumulative[-1], final[0]):
            found = whole.outputs[choice.index]
            assert (found.text, found.token_ids) == (choice.text, choice.token_ids)
        assert all(choice.text.startswith(o.outputs[choice.index].text) for o in cumulative)
        chunks = [c for output in deltas for c in output.outputs if c.index == choice.index]
        assert "".join(chunk.text for chunk in chunks) == choice.text
        assert sum(len(chunk.logprobs) for chunk in chunks) == len(choice.token_ids)
        assert [c.finish_reason for c in chunks if c.finished()] == [choice.finish_reason]


def test_abort_ends_the_stream_and_frees_its_blocks(engine):
    async def run():
        stream = engine.generate("a", ENDLESS, "mine")
        await anext(stream)
        with pytest.raises(ValueError, match="'mine' is running already"):
            await anext(engine.generate("a", SamplingParams(), "mine"))
        await engine.abort(["mine", "unknown"])
        await collect(engine.generate("a", SamplingParams(max_tokens=1), "mine"))  # the id is free
        outputs = await collect(stream)
        await assert_drains(engine)
        return outputs[-1]

    last = asyncio.run(run())
    assert last.finished
    assert [output.finish_reason for output in last.outputs] == ["abort", "abort"]


@pytest.mark.parametrize("is_queued", [False, True])
def test_a_request_that_is_cancelled_while_a_thread_submits_it(engine, monkeypatch, is_queued):
    inner, submit, futures = engine._streams.engine, engine._streams.engine.submit, []
    reached, cancelled, aborted = threading.Event(), threading.Event(), []

    def slow_submit(*arguments):
        futures.extend([submit(*arguments)] if is_queued else [])
        reached.set()
        cancelled.wait(30)
        futures.extend([] if is_queued else [submit(*arguments)])
        return futures[0]

    async def run():
        task = asyncio.create_task(collect(engine.generate("a", ENDLESS)))
        await asyncio.to_thread(reached.wait, 30)
        task.cancel()
        await asyncio.wait([task])
        cancelled.set()

    abort = inner.abort
    monkeypatch.setattr(inner, "submit", slow_submit)
    monkeypatch.setattr(inner, "abort", lambda ids: (aborted.extend(ids), abort(ids)))
    asyncio.run(run())  # This also waits for the thread.
    assert len(set(aborted)) == ENDLESS.n
    assert not engine._streams.routes
    futures[0].exception(30)
    asyncio.run(assert_drains(engine))


def test_cancelling_or_leaving_aborts(engine):
    async def run():
        before = metric(engine, "generation_tokens")
        stream = engine.generate("a", ENDLESS)
        await anext(stream)
        await stream.aclose()
        for delay in (0, 0.02):  # while it is being prepared, and while it runs
            task = asyncio.create_task(collect(engine.generate("a", ENDLESS)))
            await asyncio.sleep(delay)
            task.cancel()
            await asyncio.wait([task])
        await assert_drains(engine)
        return metric(engine, "generation_tokens") - before

    assert asyncio.run(run()) < 1000


def test_a_bad_request_fails_alone(engine):
    async def run():
        streams = [engine.generate(prompt, SamplingParams()) for prompt in ("a", "", "b")]
        return await asyncio.gather(*map(collect, streams), return_exceptions=True)

    first, bad, last = asyncio.run(run())
    assert isinstance(bad, ValueError)
    assert first[-1].finished
    assert last[-1].finished


@pytest.mark.parametrize("cause", ["shut down", "ZeroDivisionError"])
def test_an_engine_that_stops_wakes_every_waiter(scripted_folder, cause):
    model, threads = ScriptedModel(), set(threading.enumerate())
    engine = AsyncLLM.from_engine_args(
        AsyncEngineArgs(scripted_folder, plugins=[model], device="cpu")
    )

    async def run():
        streams = [engine.generate("a", ENDLESS) for _ in range(3)]
        await asyncio.gather(*map(anext, streams))
        if cause == "shut down":
            engine.shutdown()
        else:
            model.script = lambda token, position: 1 / 0
        streams.append(engine.generate("a", ENDLESS))
        return await asyncio.gather(*map(collect, streams), return_exceptions=True)

    for error in asyncio.run(run()):
        assert isinstance(error, EngineDeadError)
        assert cause in str(error)
    assert engine.errored
    engine.shutdown()
    assert set(threading.enumerate()) <= threads


def test_a_request_that_is_being_prepared_learns_of_the_engines_death(scripted_folder, monkeypatch):
    model, entered = ScriptedModel(lambda token, position: 1 / 0), threading.Event()
    with AsyncLLM(AsyncEngineArgs(scripted_folder, plugins=[model], device="cpu")) as engine:
        inner = engine._streams.engine._engine
        prepare = (core := inner.core).prepare

        def late(request):
            if not entered.is_set():
                entered.set()
                while vars(core):  # until the engine has died
                    time.sleep(0.01)
            return prepare(request)

        core.prepare = late
        monkeypatch.setattr(engine._streams.poller, "_on_death", lambda death: None)

        async def run():
            first = asyncio.ensure_future(collect(engine.generate("a", ENDLESS)))
            await asyncio.to_thread(entered.wait)
            second = collect(engine.generate("b", ENDLESS))
            return await asyncio.gather(first, second, return_exceptions=True)

        for error in asyncio.run(run()):
            assert isinstance(error, EngineDeadError)
            assert "ZeroDivisionError" in str(error)
        assert engine.errored


def test_settings_that_change_between_calls_are_sent_again(engine):
    params = SamplingParams(temperature=0, max_tokens=1, logit_bias={})
    for token in 7, 8:
        params.logit_bias.clear()
        params.logit_bias[token] = 100
        [output] = asyncio.run(collect(engine.generate("a", params)))
        assert output.outputs[0].token_ids == [token]
