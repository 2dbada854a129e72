"""collective_rpc, apply_model and worker_extension_cls reach every rank."""

import asyncio
import gc
import os
import sys
import threading
from importlib import import_module

import pytest
import torch

from corellm import LLM, AsyncLLM, EngineArgs, SamplingParams
from corellm.core.ranks.rank import Rank
from corellm.errors import EngineDeadError
from corellm.plugins import ModelExtension, hookimpl
from corellm.testing import assert_matches

GREEDY = {"temperature": 0, "logprobs": 1, "ignore_eos": True}


class Extension:
    def remember(self, value, times=1):
        self.kept = [*getattr(self, "kept", []), value * times]
        return self.rank, self.kept

    def rows(self):
        return len(self.model_runner.model.lm_head.weight), str(self.device)


@pytest.fixture(scope="module")
def two_ranks(tiny):
    with LLM(tiny, device="cpu", tensor_parallel_size=2, worker_extension_cls=Extension) as llm:
        yield llm


def test_every_rank_answers_in_order(two_ranks):
    two_ranks.collective_rpc("remember", args=("a",))
    kept = two_ranks.collective_rpc("remember", args=("b",), kwargs={"times": 2})
    assert kept == [(0, ["a", "bb"]), (1, ["a", "bb"])]
    assert two_ranks.collective_rpc("rows", timeout=60) == [(136, "cpu")] * 2
    total = two_ranks.collective_rpc(lambda w: w.group.sum(torch.tensor(w.rank + 1.0)).item())
    assert total == [3, 3]


@pytest.mark.parametrize("rank", [0, 1])
def test_a_ranks_error_comes_back_and_the_engine_goes_on(two_ranks, tiny_reference, rank):
    with pytest.raises(ZeroDivisionError) as caught:
        two_ranks.collective_rpc(lambda worker: 1 / (worker.rank - rank))
    assert caught.value.__notes__[0].startswith(f"On rank {rank}:\nTraceback")
    assert_matches(tiny_reference, two_ranks.generate("Hi", SamplingParams(**GREEDY)))


def test_what_cannot_travel_fails_only_its_call(two_ranks):
    class Unreadable:
        def __reduce__(self):
            return int, ("no number",)

    for method, args, message in [
        ("missing", (), "no attribute 'missing'"),
        (lambda worker, lock: 0, (threading.Lock(),), "cannot be pickled"),
        (lambda worker, value: 0, (Unreadable(),), "no number"),
        (lambda worker: threading.Lock(), (), "cannot pickle"),
        (lambda worker: Unreadable(), (), "no number"),
    ]:
        with pytest.raises((AttributeError, TypeError, ValueError), match=message):
            two_ranks.collective_rpc(method, args=args)
    assert two_ranks.collective_rpc(lambda worker: worker.rank) == [0, 1]


def test_an_exit_a_ctrl_c_or_a_bad_timeout_fails_only_its_call(two_ranks):
    def interrupted(worker):
        if worker.rank == 0:
            raise KeyboardInterrupt

    with pytest.raises(RuntimeError, match="tried to exit, with 3"):
        two_ranks.collective_rpc(lambda worker: sys.exit(3))
    two_ranks.generate("x" * 40)
    with pytest.raises(KeyboardInterrupt):
        two_ranks.collective_rpc(interrupted)
    assert two_ranks.generate("x" * 40)[0].num_cached_tokens == 0
    with pytest.raises(ValueError, match="timeout"):
        two_ranks.collective_rpc("remember", ("a",))
    assert two_ranks.collective_rpc(lambda worker: worker.rank) == [0, 1]


def test_a_rank_that_never_answers_stops_the_engine(two_ranks):
    with pytest.raises(EngineDeadError, match="did not answer within 0.1 s"):
        two_ranks.collective_rpc(lambda w: w.rank and threading.Event().wait(1), timeout=0.1)


@pytest.mark.parametrize(
    "given", ["no.such.Class", *(type("Clash", (), {n: 1}) for n in ("get_model", "device"))]
)
def test_a_bad_extension_is_refused(cpu_llm, given):
    with pytest.raises(ValueError, match="worker_extension_cls"):
        cpu_llm(worker_extension_cls=given)


@pytest.mark.parametrize("replicas", [1, 2])
def test_async_calls_run_between_steps(tiny, tiny_reference, tmp_path, monkeypatch, replicas):
    (tmp_path / "early_module.py").write_text("class Named:\n    def name(self): return 'ok'\n")
    monkeypatch.syspath_prepend(tmp_path)
    options = {"data_parallel_size": replicas, "worker_extension_cls": "early_module.Named"}

    async def main(llm):
        def surroundings(worker):
            return os.getcwd(), list(sys.path)

        before = await llm.collective_rpc(surroundings)
        stream = llm.generate("Hello", SamplingParams(max_tokens=200, **GREEDY))
        await anext(stream)
        assert await llm.collective_rpc("name") == ["ok"] * replicas
        assert await llm.apply_model(lambda m: type(m).__name__) == ["Qwen3ForCausalLM"] * replicas
        with pytest.raises(KeyError, match="lost"):
            await llm.apply_model(lambda model: {}["lost"])
        assert_matches(tiny_reference, [output async for output in stream][-1:], greedy_among=258)
        if replicas > 1:
            (late := tmp_path / "late").mkdir()
            (late / "late_call.py").write_text("def seven(worker):\n    return 7\n")
            monkeypatch.syspath_prepend(late)
            monkeypatch.chdir(late)
            assert await llm.collective_rpc(import_module("late_call").seven) == [7, 7]
        assert await llm.collective_rpc(surroundings) == before
        if replicas > 1:
            doomed, _ = await llm.collective_rpc(lambda worker: os.getpid())
            with pytest.raises(RuntimeError, match="Replica 0 died in the call"):
                await llm.collective_rpc(lambda worker: os.getpid() == doomed and os._exit(1))

    with AsyncLLM(EngineArgs(tiny, device="cpu", **options)) as llm:
        asyncio.run(main(llm))
    with pytest.raises(EngineDeadError):
        asyncio.run(llm.collective_rpc("name"))


def test_every_rank_destroys_its_graphs_and_then_leaves_the_group(cpu_llm, tmp_path):
    def watch(worker):
        log = tmp_path / str(worker.rank)

        class Noting:
            def __init__(self, real=None):
                self.real = real

            def __getattr__(self, name):
                log.write_text((log.read_text() if log.exists() else "") + name + " ")
                return getattr(self.real, name, lambda: None)

        worker.group._backend = Noting(worker.group._backend)
        owner = next(
            o for o in gc.get_objects() if type(o) is Rank and vars(o).get("worker") is worker
        )
        owner.graphs._sets.append({"any shape": Noting()})

    llm = cpu_llm(tensor_parallel_size=2)
    llm.collective_rpc(watch)
    llm.close()
    assert [(tmp_path / rank).read_text() for rank in "01"] == ["reset abort "] * 2


def test_a_call_comes_after_the_commands_sent_before_it(cpu_llm):
    class Inbox(ModelExtension):
        def attach(self, model):
            self.commands = model.commands = []

        def execute(self, command):
            self.commands.append(command)

        @hookimpl
        def corellm_model_extension(self, context):
            context.add_method("post", context.send)
            return self

    llm = cpu_llm(plugins=[Inbox])
    llm.post("hello")
    assert llm.apply_model(lambda model: model.commands) == [["hello"]]
