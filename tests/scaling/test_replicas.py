"""Data parallelism, with real processes."""

import asyncio
import os
import shutil
import signal
import time
from importlib import import_module
from itertools import islice

import peft
import psutil
import pytest
import torch

from corellm import LLM, AsyncLLM, EngineArgs, LoRARequest, SamplingParams, StructuredOutputsParams
from corellm.errors import EngineDeadError
from corellm.frontend.engines.calls import PluginMethod
from corellm.frontend.replicas.restarts import Restarts
from corellm.server.errors import failure
from corellm.testing import metric, reference_model

OPTIONS = {"device": "cpu", "max_num_seqs": 2, "enable_lora": True, "seed": 1}


def by_engine(llm, name):
    return [m.value for m in llm.get_metrics() if m.name == f"corellm:{name}"]


def tokens(results):
    return [[output.token_ids for output in result.outputs] for result in results]


@pytest.fixture(scope="module")
def adapter(tiny, tmp_path_factory):
    torch.manual_seed(0)
    config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
    folder = tmp_path_factory.mktemp("adapter")
    peft.get_peft_model(reference_model(tiny), config).save_pretrained(folder)
    return LoRARequest("a", 1, str(folder))


@pytest.fixture(scope="module")
def llm(tiny):
    """The last test that takes it leaves it dead."""
    others = psutil.Process().children()
    with LLM(tiny, data_parallel_size=2, hf_overrides=(later := {}), **OPTIONS) as made:
        later["rope_theta"] = 2.0  # A replica that is restarted must not see this.
        yield made
    assert psutil.Process().children() == others


def test_results_are_a_single_engines_in_order(llm, cpu_llm, adapter, random_prompts):
    prompts = random_prompts(*range(5, 65, 5))
    choice = StructuredOutputsParams(choice=["yes", "no"])
    params = [
        SamplingParams(n=2, max_tokens=9),
        SamplingParams(temperature=0, stop=["a", "b", "c", "d"]),
        SamplingParams(structured_outputs=choice),
    ] * 4
    adapters = [None, adapter] * 6
    expected = cpu_llm(**OPTIONS).generate(prompts, params, False, lora_request=adapters)
    results = llm.generate(prompts, params, False, lora_request=adapters)
    assert tokens(results) == tokens(expected)
    assert [r.outputs[0].text for r in results] == [r.outputs[0].text for r in expected]
    assert all(by_engine(llm, "generation_tokens"))
    assert llm.list_loras() == {1}
    assert llm.remove_lora(1) and llm.list_loras() == set()


def test_a_conversation_returns_to_its_cache(llm, random_prompts):
    documents, params = random_prompts(*[200] * 3, seed=5), SamplingParams(max_tokens=1)
    llm.generate(documents, params, False)
    results = llm.generate([document + [7] for document in documents], params, False)
    assert [result.num_cached_tokens for result in results] == [192] * 3
    llm.reset_prefix_cache()
    assert not any(r.num_cached_tokens for r in llm.generate(documents, params, False))


def test_a_request_that_a_replica_refuses_is_named(llm):
    adapters = [None, None, None, LoRARequest("gone", 2, "/no/such/adapter")]
    params = SamplingParams(max_tokens=400, ignore_eos=True)
    with pytest.raises(ValueError, match="Request 3: LoRA adapter 'gone'"):
        llm.generate(["a", "b", "c", "d"], params, False, lora_request=adapters)
    assert len(llm.generate(["a", "b"], use_tqdm=False)) == 2
    assert metric(llm, "num_requests_running") + metric(llm, "num_requests_waiting") == 0


def test_replicas_see_the_callers_folder_and_imports(llm, adapter, tmp_path, monkeypatch):
    (tmp_path / "late_module.py").write_text("def ban(ids, logits):\n    return logits * 0\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.chdir(adapter.lora_path)
    params = SamplingParams(temperature=0, logits_processors=[import_module("late_module").ban])
    (result,) = llm.generate("a", params, False, lora_request=LoRARequest("here", 7, "."))
    assert result["token_ids"] == [0] * 16
    assert llm.pin_lora(7) and llm.remove_lora(7)

    class Unreadable:
        def __call__(self, ids, logits):
            return logits

        def __reduce__(self):
            return int, ("no number",)

    with pytest.raises(ValueError, match="cannot unpickle .*no number"):
        llm.generate("a", SamplingParams(logits_processors=[Unreadable()]), False)
    assert metric(llm, "replicas_alive") == 2


def test_an_idle_replica_takes_over_a_queue(llm, tmp_path):
    def wait_for_the_rest(ids, logits):
        while len(os.listdir(tmp_path)) < 10:  # more than the other replica was given
            time.sleep(0.01)
        return logits

    def slowly(name):
        def note(ids, logits):
            time.sleep(0.1)
            (tmp_path / name).write_text(str(os.getpid()))
            return logits

        return SamplingParams(max_tokens=1, logits_processors=[note])

    stuck = SamplingParams(max_tokens=1, logits_processors=[wait_for_the_rest])
    params = [stuck] + [slowly(str(n)) for n in range(15)]
    assert not any(result.error for result in llm.generate(["a"] * 16, params, False))
    assert len(os.listdir(tmp_path)) == 15


def killer(after, mark=None):
    """A logits processor that ends its process: always, or only until the file `mark` exists."""

    def kill(ids, logits):
        if len(ids) == after and not (mark and mark.exists()):
            if mark:
                mark.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return logits

    return kill


def wait_for_both(llm):
    while metric(llm, "replicas_alive") < 2:  # pytest's timeout ends this if none comes back
        time.sleep(0.1)


def test_a_dead_replicas_requests_run_again_and_it_comes_back(
    llm, cpu_llm, adapter, random_prompts, tmp_path
):
    llm.add_lora(adapter)
    prompts, settings = random_prompts(*[9] * 12), {"temperature": 0, "max_tokens": 7}
    plain = SamplingParams(logprobs=1, prompt_logprobs=1, stop="never", **settings)
    deadly = SamplingParams(logits_processors=[killer(3, tmp_path / "mark")], **settings)
    results = llm.generate(prompts, [deadly] + [plain] * 11, False)
    expected = cpu_llm().generate(prompts, plain, False)
    assert (tmp_path / "mark").exists() and tokens(results) == tokens(expected)
    for result, other in zip(results[1:], expected[1:], strict=True):
        assert (result["text"], len(result.prompt_logprobs)) == (other["text"], 9)
        found, wanted = (each.outputs[0].cumulative_logprob for each in (result, other))
        assert found == pytest.approx(wanted, abs=1e-4)
    wait_for_both(llm)
    assert by_engine(llm, "lora_adapters_on_host") == [1, 1]
    assert {m.labels.get("engine") for m in llm.get_metrics()} == {"0", "1", None}


def test_a_request_that_kills_two_replicas_fails_and_later_ones_wait(llm, cpu_llm):
    (result,) = llm.generate("a", SamplingParams(logits_processors=[killer(0)]), False)
    assert "died" in result.error and "signal 9" in result.error
    assert failure(result.error).status_code == 503
    greedy = SamplingParams(temperature=0)
    assert tokens(llm.generate("a", greedy, False)) == tokens(cpu_llm().generate("a", greedy))


def test_no_replica_comes_back_with_weights_that_may_be_stale(llm):
    wait_for_both(llm)
    llm.apply_model(lambda model: None)
    with pytest.raises(EngineDeadError, match="signal 9"):
        llm.generate("a", SamplingParams(logits_processors=[killer(0)]), False)
    with pytest.raises(EngineDeadError, match="signal 9"):
        llm.generate("a", use_tqdm=False)


def test_a_stream_fails_clearly_and_changed_files_are_not_served(tiny, tmp_path):
    folder = shutil.copytree(tiny, tmp_path / "model")
    others = psutil.Process().children()

    async def stream(engine):
        params = SamplingParams(logits_processors=[killer(2)], ignore_eos=True)
        return [output async for output in engine.generate("a", params)][-1]

    async def run(engine):
        assert await engine.is_ready()
        (folder / "model.safetensors").touch()
        for _ in range(2):
            last = await stream(engine)
            assert len(last["token_ids"]) == 2 and "signal 9" in last.error
        await engine.check_progress()
        assert not await engine.is_ready() and metric(engine, "replicas_alive") == 0
        with pytest.raises(EngineDeadError, match="none starts. The model's files have changed"):
            await stream(engine)

    with AsyncLLM(EngineArgs(folder, device="cpu", data_parallel_size=2)) as engine:
        asyncio.run(run(engine))
    assert psutil.Process().children() == others


def test_calls_are_repeated_in_their_order(monkeypatch):
    def repeated(names):
        restarts = Restarts()
        for name in names.split():
            restarts.note(PluginMethod(name, (), {}))
        return restarts.obstacle or " ".join(call.name for _, call in restarts.calls_after(0))

    monkeypatch.setattr("corellm.frontend.replicas.restarts._MOST_CALLS", 4)
    assert repeated("add pin add add") == "add pin add"
    assert repeated("add list add pin list") == "add pin list"
    assert "more than 4 different calls" in repeated("a b c d e")


def test_a_restart_keeps_to_the_commit_that_the_engine_started_with(tiny, tmp_path, monkeypatch):
    repository = tmp_path / "models--some--model"
    for commit in "ab":
        shutil.copytree(tiny, repository / "snapshots" / (commit * 40))
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text("a" * 40)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with LLM("some/model", download_dir=tmp_path, device="cpu", data_parallel_size=2) as llm:
        (repository / "refs/main").write_text("b" * 40)
        (result,) = llm.generate("a", SamplingParams(logits_processors=[killer(0)]), False)
        assert "died" in result.error
        assert llm.generate("a", use_tqdm=False)[0].error is None


def test_the_delays_double_up_to_a_minute():
    restarts = Restarts()
    assert list(islice(restarts.delays(0), 3)) == [1, 2, 4]
    assert list(islice(restarts.delays(0), 5)) == [8, 16, 32, 60, 60]
    assert next(restarts.delays(1)) == 1


def test_refusals(tiny):
    with pytest.raises(ValueError, match="on this machine"):
        EngineArgs(tiny, data_parallel_size=2, distributed_executor_backend="ray")
    with pytest.raises(ValueError, match="data_parallel_size=64 with .* needs 128 GPUs"):
        LLM(tiny, device="cuda", data_parallel_size=64, tensor_parallel_size=2)
    with pytest.raises(ValueError, match="RANK and WORLD_SIZE are not set"):
        LLM(tiny, distributed_executor_backend="external_launcher")
