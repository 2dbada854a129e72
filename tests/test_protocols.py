"""Each protocol of the plugin contract, through a small plugin."""

import hashlib
import random
import threading
import time
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from corellm import SamplingParams
from corellm.errors import EngineDeadError
from corellm.layers import projections
from corellm.plugins import (
    AttentionBackend,
    LogitsProcessor,
    ModelExtension,
    Prepared,
    Proposer,
    RequestHandler,
    hookimpl,
)
from corellm.testing import assert_matches, metric, reference_model, tiny_checkpoint

GREEDY = {"temperature": 0, "logprobs": 1, "ignore_eos": True}


def plugin(**factories):
    """`plugin(proposer=make)` implements `corellm_proposer` as `make(context)`."""

    def hook(factory):
        return hookimpl(lambda context: factory(context))

    return SimpleNamespace(name="probe", **{f"corellm_{k}": hook(f) for k, f in factories.items()})


def tagged(tag, **settings):
    return SamplingParams(extra_args={"tag": tag}, **GREEDY | settings)


class Diary(RequestHandler):
    def __init__(self):
        self.events = {}

    def prepare(self, request):
        if request.params.extra_args is None:
            return None
        tag = request.params.extra_args["tag"]
        if tag == "refused":
            raise ValueError("not this one")
        request.result_fields["tag"] = tag
        return Prepared(self.events.setdefault(tag, []))

    def can_admit(self, request, state):
        if request.result_fields["tag"] == "lost":
            raise OSError("its file has gone")
        return True

    def on_admit(self, request, state):
        state.append("admit" if request.slot >= 0 else "no slot")

    def on_release(self, request, state):
        state.append("release" if request.slot >= 0 else "no slot")

    def on_close(self, request, state):
        state.append("close")

    def on_finish(self, params, completion):
        if completion.tag == "rejected":
            raise ValueError("it is no good")
        completion.plugin_fields["length"] = len(completion.token_ids)


def test_a_handler_follows_its_requests(cpu_llm):
    diary = Diary()
    tight = {"block_size": 4, "num_gpu_blocks_override": 6, "async_scheduling": True}
    llm = cpu_llm(plugins=[plugin(request_handler=lambda _: diary)], **tight)
    tags = ["first", "preempted", "lost", "rejected"]
    results = llm.generate(["a", "b", "c", "d", "e"], [*map(tagged, tags), None])
    first, _, lost, rejected, unclaimed = (result.outputs[0] for result in results)
    assert (first.tag, first.length, unclaimed.plugin_fields) == ("first", 16, {})
    assert (lost.finish_reason, rejected.finish_reason) == ("error", "error")
    assert "its file has gone" in lost.error
    assert "'probe' rejected the output: it is no good" in rejected.error
    assert diary.events["first"] == ["admit", "release", "close"]
    assert diary.events["preempted"] == ["admit", "release", "admit", "release", "close"]
    assert diary.events["lost"] == ["close"]

    with pytest.raises(ValueError, match="Request 1: not this one"):
        llm.generate(["a", "b"], [tagged("innocent"), tagged("refused")])
    assert diary.events["innocent"] == ["close"]


class Slow(Diary):
    def prepare(self, request):
        self.threads.add(threading.get_ident())
        time.sleep(0.05 if request.params.extra_args["tag"] == "refused" else 0.01)
        return super().prepare(request)


def test_a_batch_that_is_slow_to_prepare_gets_threads_and_is_still_all_or_none(cpu_llm):
    slow = Slow()
    slow.threads, prompts = set(), [[1 + n] for n in range(20)]
    llm = cpu_llm(plugins=[plugin(request_handler=lambda _: slow)])
    results = llm.generate(prompts, [tagged(n, max_tokens=1) for n in range(20)])
    assert [result.outputs[0].tag for result in results] == list(range(20))
    assert len(slow.threads) > 1

    slow.events.clear()
    tags = ["refused" if n in (7, 9) else n for n in range(20)]
    with pytest.raises(ValueError, match=r"Request 7: .*not this one"):
        llm.generate(prompts, [tagged(tag) for tag in tags])
    assert slow.events.keys() > set(range(7))
    assert all(events == ["close"] for events in slow.events.values())


class Lengthy(Diary):
    """Notes each call's thread. From the seventh on, requests take long."""

    def prepare(self, request):
        self.calls.append((tag := request.params.extra_args["tag"], threading.current_thread()))
        time.sleep(0.4 if tag > 5 else 0.01)
        assert not request.is_abandoned
        return super().prepare(request)


def test_long_requests_stop_competing_and_each_is_prepared_once(cpu_llm):
    lengthy = Lengthy()
    lengthy.calls, llm = [], cpu_llm(plugins=[plugin(request_handler=lambda _: lengthy)])
    results = llm.generate([[1]] * 16, [tagged(n, max_tokens=1) for n in range(16)])
    assert [result.outputs[0].tag for result in results] == list(range(16))
    assert sorted(tag for tag, _ in lengthy.calls) == list(range(16))
    assert lengthy.calls[-1] == (15, threading.current_thread())
    assert all(events.count("close") == 1 for events in lengthy.events.values())


def test_settings_that_only_look_alike_are_each_checked(cpu_llm):
    params = [SamplingParams(max_tokens=3, ignore_eos=True) for _ in range(4)]
    params[2].max_tokens = 5
    results = cpu_llm().generate([[1]] * 4, params)
    assert [len(result["token_ids"]) for result in results] == [3, 3, 5, 3]
    params[1].max_tokens = 3.0
    with pytest.raises(ValueError, match="Request 1: max_tokens must be an integer"):
        cpu_llm().generate([[1]] * 4, params)


class Seer(RequestHandler):
    """Knows each request's tokens from its tag, but for every ninth."""

    def prepare(self, request):
        return Prepared(request.params.extra_args["tag"])

    def foresee(self, request, known):
        done = len(request.token_ids) - request.num_prompt_tokens
        return [[5, 10**6][at % 2] if at % 9 == 8 else t for at, t in enumerate(known)][done:]


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("drafted", [False, True])
def test_foreseen_tokens_change_nothing_but_the_steps(
    cpu_llm, tiny, random_prompts, overlap, drafted
):
    prompts, sampling = random_prompts(3, 20, 9), {"temperature": 1, "seed": 4, "max_tokens": 40}
    expected = [r["token_ids"] for r in cpu_llm().generate(prompts, tagged(0, **sampling))]
    options = {"async_scheduling": overlap, "num_gpu_blocks_override": 7, "max_model_len": 64}
    if drafted:
        options["speculative_config"] = {"model": str(tiny), "num_speculative_tokens": 2}
    llm = cpu_llm(plugins=[plugin(request_handler=lambda _: Seer())], **options)
    params = [tagged(known, **sampling) for known in [*expected, None]]
    *results, broken = llm.generate([*prompts, [1]], params)
    assert [result["token_ids"] for result in results] == expected
    assert "'probe' failed: TypeError" in broken.outputs[0].error
    assert metric(llm, "foreseen_tokens") > metric(llm, "foreseen_tokens_accepted") > 20
    assert metric(llm, "num_preemptions") > 0


def test_foreseen_tokens_are_kept_from_other_plugins(cpu_llm):
    counts = []

    class Watcher(LogitsProcessor):
        def wants(self, request):
            return request.params.seed == 1

        def apply_one(self, logits, rows):
            counts.append(rows.count)

    watching = plugin(logits_processor=lambda _: Watcher())
    watching.name = "watcher"
    plugins = [plugin(request_handler=lambda _: Seer()), watching]
    tight = {"block_size": 2, "num_gpu_blocks_override": 9, "async_scheduling": True}
    params = [tagged([5] * 12, temperature=1, seed=seed, max_tokens=12) for seed in range(8)]
    crowded = cpu_llm(plugins=plugins, max_num_seqs=3, **tight)
    found, expected = (llm.generate([[9]] * 8, params) for llm in (crowded, cpu_llm()))
    assert [r["token_ids"] for r in found] == [r["token_ids"] for r in expected]
    assert set(counts) == {1}
    assert metric(crowded, "foreseen_tokens") > 0


def test_foreseen_tokens_never_preempt_a_request_as_it_is_admitted(cpu_llm, random_prompts):
    tight = {"block_size": 4, "num_gpu_blocks_override": 8, "max_num_seqs": 3}
    llm = cpu_llm(
        plugins=[plugin(request_handler=lambda _: Seer())], async_scheduling=True, **tight
    )
    engine, admitted = llm._engine.core, []
    engine.on_admit = lambda ids: admitted.extend(engine.scheduler.running.get(id) for id in ids)
    for seed in range(12):
        draw = random.Random(seed)
        prompts = random_prompts(*draw.choices([1, 1, 5, 9], k=6), seed=seed)
        llm.generate(prompts, [tagged([5] * 30, max_tokens=draw.randrange(5, 18)) for _ in prompts])
    assert None not in admitted
    assert metric(llm, "foreseen_tokens") > 0
    assert metric(llm, "num_preemptions") > 0


class Plain(AttentionBackend):
    def attend(self, query, keys, values, batch, scale, window):
        out, (bounds, lengths, table) = torch.zeros_like(query), batch.sequences
        for first, end, length, blocks in zip(bounds, bounds[1:], lengths, table, strict=False):
            k, v = (x[blocks].flatten(0, 1)[:length].transpose(0, 1) for x in (keys, values))
            distance = torch.arange(length - (end - first), length)[:, None] - torch.arange(length)
            visible = (distance >= 0) & (distance < (window or length))
            out[first:end] = torch.nn.functional.scaled_dot_product_attention(
                query[first:end].transpose(0, 1), k, v, visible, scale=scale, enable_gqa=True
            ).transpose(0, 1)
        Plain.calls += 1
        return out

    calls = 0


def test_an_attention_backend_is_chosen_by_name(cpu_llm, tmp_path, random_prompts):
    hook = hookimpl(lambda register: register("my-own", Plain))
    options = {"plugins": [SimpleNamespace(corellm_register_attention_backends=hook)]}
    model = tiny_checkpoint(tmp_path, "mistral", sliding_window=20)
    llm = cpu_llm(model, attention_backend="MY_OWN", max_num_batched_tokens=32, **options)
    results = llm.generate(random_prompts(50, 1, 17), SamplingParams(**GREEDY))
    assert_matches(reference_model(model), results)
    assert Plain.calls > 0
    with pytest.raises(ValueError, match="my-onw.*my-own"):
        cpu_llm(attention_backend="my-onw", **options)
    with pytest.raises(ValueError, match="deterministic=True cannot"):
        cpu_llm(attention_backend="my-own", deterministic=True, **options)


class OneTagAtATime(RequestHandler):
    def __init__(self):
        self.running, self.order = [], []

    def prepare(self, request):
        return Prepared(request.params.extra_args["tag"])

    def can_admit(self, request, tag):
        return set(self.running) <= {tag}

    def on_admit(self, request, tag):
        self.running.append(tag)
        self.order.append(tag)

    def on_release(self, request, tag):
        self.running.remove(tag)


def test_a_vetoed_request_is_passed_but_does_not_starve(scripted):
    handler = OneTagAtATime()
    llm, _ = scripted(plugins=[plugin(request_handler=lambda _: handler)], max_num_seqs=3)
    params = [tagged("rare" if i == 1 else "common", max_tokens=3 + i % 5) for i in range(80)]
    llm.generate([[1]] * 80, params)
    assert 2 < handler.order.index("rare") < 40


class OneTagUntilItEnds(OneTagAtATime):
    """As an adapter does, a tag keeps its place while its request is preempted."""

    def on_admit(self, request, tag):
        self.running = [tag]
        self.begun.add(request.id)

    def on_release(self, request, tag):
        pass

    def on_close(self, request, tag):
        self.begun.discard(request.id)
        self.running = self.running if self.begun else []


def test_a_vetoed_request_lets_the_preempted_ones_pass_that_it_waits_for(cpu_llm):
    handler = OneTagUntilItEnds()
    handler.begun, plugins = set(), [plugin(request_handler=lambda _: handler)]
    llm = cpu_llm(plugins=plugins, num_gpu_blocks_override=8)
    params = [tagged(tag, max_tokens=100, ignore_eos=True) for tag in "aba"]
    assert [len(each["token_ids"]) for each in llm.generate([[1], [2], [3]], params)] == [100] * 3
    assert metric(llm, "num_preemptions") > 0


class Doubler(ModelExtension):
    """Doubles the output of every MLP, and the logits, for the slots that it is told of."""

    def __init__(self, context):
        engine = context.engine
        self.factors = torch.ones(engine.max_num_seqs + 1, 1, device=engine.device)
        self.doubled, self.active, self.rows = set(), False, None

    def attach(self, model):
        for layer, part in projections(model):
            if part.name.endswith(("down_proj", "lm_head")):
                layer.hooks.append(self)

    def execute(self, command):
        slot, on = command
        self.factors[slot] = 1 + on
        (self.doubled.add if on else self.doubled.discard)(slot)

    def wants(self, slots):
        return not self.doubled.isdisjoint(slots)

    def bind(self, slots):
        self.active = slots is not None
        self.rows = self.factors[slots] if self.active else None

    def __call__(self, x, y):
        return y.mul_(self.rows)


class Doubling(RequestHandler):
    def __init__(self, context):
        self.send = context.send

    def prepare(self, request):
        return request.params.extra_args and Prepared(cache_key=hashlib.sha256(b"2").digest())

    def on_admit(self, request, state):
        self.send((request.slot, True))

    def on_release(self, request, state):
        self.send((request.slot, False))


class Oracle(Proposer):
    """Drafts with a second copy of the model, so all is accepted unless an option intervenes."""

    max_drafts = 3

    def __init__(self, folder, spoil=None):
        self.folder, self.spoil, self.drafted, self.accepted = str(folder), spoil, 0, 0

    def attach(self, runtime):
        self.runtime, self.model = runtime, runtime.load_model(self.folder)

    def propose(self, step):
        runtime, slots = self.runtime, step.slots[step.sampled]
        in_prompt = step.starts < [request.num_prompt_tokens for request in step.requests]
        resumed = step.counts > 1 + self.max_drafts
        if (fill := in_prompt | resumed | ~step.sampled).any():
            self.model.forward(step.slots[fill], step.starts[fill], step.counts[fill])
        drafts, ones = [], np.ones_like(slots)
        index = torch.from_numpy(slots).to(runtime.tokens.device)
        if step.num_drafts:
            self.model.forward(slots, ones * 10**6, ones, -1)  # the last draft has no KV yet
        for shift in range(step.num_drafts):
            hidden = self.model.forward(slots, ones * 10**6, ones, shift)
            positions = runtime.lengths[index] - 1 + shift
            drafts.append(runtime.sample(self.model.logits(hidden), slots, positions))
            runtime.tokens[index, positions + 1] = drafts[-1].int()
        if drafts and self.spoil is not None:
            drafts[1] = torch.full_like(drafts[1], self.spoil)
        return torch.stack(drafts, dim=1) if drafts else None

    def observe(self, request, drafted, accepted):
        self.drafted += drafted
        self.accepted += accepted


@pytest.mark.parametrize(
    "options",
    [
        {"device": "cpu"},
        {"device": "cpu", "tensor_parallel_size": 2, "async_scheduling": True},
        pytest.param({"device": "cuda", "gpu_memory_utilization": 0.05}, marks=pytest.mark.gpu),
    ],
    ids=["one rank", "two ranks", "graphs"],
)
def test_an_extension_and_a_proposer(cpu_llm, tiny, tiny_reference, random_prompts, options):
    oracle = Oracle(tiny)
    extension = plugin(model_extension=Doubler, request_handler=Doubling)
    drafter = plugin(proposer=lambda _: oracle)
    drafter.name = "drafter"
    tight = {"block_size": 4, "num_gpu_blocks_override": 20, "max_num_batched_tokens": 24}
    llm = cpu_llm(plugins=[extension, drafter], **tight, **options)
    params = [tagged("on", prompt_logprobs=1), SamplingParams(**GREEDY), tagged("on")] * 2
    results = llm.generate([p for p in random_prompts(21, 10) for _ in range(3)], params)

    doubled = reference_model(tiny).requires_grad_(False)
    for name, weight in doubled.named_parameters():
        weight *= 2 if "down_proj" in name or "lm_head" in name else 1
    assert_matches(tiny_reference, results[1::3], tolerance=2e-4, greedy_among=258)
    assert_matches(doubled, results[0::3] + results[2::3], tolerance=2e-4, greedy_among=258)
    assert [result.num_cached_tokens for result in results[:3]] == [0, 0, 20]
    assert 0 < oracle.accepted < oracle.drafted
    assert metric(llm, "num_preemptions") > 0


@pytest.mark.parametrize("overlap", [False, True])
def test_a_draft_model_shares_the_targets_noise(cpu_llm, tiny, random_prompts, overlap):
    oracle, prompts = Oracle(tiny), random_prompts(3, 30, 12)
    params = SamplingParams(seed=5, top_p=0.9, top_k=50, max_tokens=23, ignore_eos=True)
    drafter = plugin(proposer=lambda _: oracle)
    llm = cpu_llm(plugins=[drafter], async_scheduling=overlap, max_num_batched_tokens=16)
    assert (
        llm.generate(prompts, params)[1].outputs == cpu_llm().generate(prompts, params)[1].outputs
    )
    assert oracle.accepted == oracle.drafted > 35


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("spoil", [None, -1, 7, 10**6])
def test_drafts_change_nothing_under_any_option(cpu_llm, tiny, random_prompts, overlap, spoil):
    options = [
        {"frequency_penalty": 1.5, "presence_penalty": 1, "repetition_penalty": 1.5},
        {"min_p": 0.2, "logit_bias": {65: 5}, "bad_words": ["AA"]},
        {"min_tokens": 6, "stop_token_ids": range(128)},
        {"logits_processors": [lambda ids, logits: logits.roll(len(ids) % 4 == 0)]},
    ]
    params = [SamplingParams(seed=1, max_tokens=30, logprobs=0, **o) for o in options]
    oracle, prompts = Oracle(tiny, spoil), random_prompts(4, 5, 6, 7)
    llm = cpu_llm(plugins=[plugin(proposer=lambda _: oracle)], async_scheduling=overlap)
    found, expected = (each.generate(prompts, params) for each in (llm, cpu_llm()))
    for one, other in zip(found, expected, strict=True):
        assert one["token_ids"] == other["token_ids"]
        totals = [result.outputs[0].cumulative_logprob for result in (one, other)]
        assert totals[0] == pytest.approx(totals[1], abs=1e-3)
    assert oracle.accepted > 10


class Recite(Proposer):
    """Proposes a fixed text, by position."""

    max_drafts = 4

    def __init__(self, text):
        self.text = torch.tensor(list(text) + [-1] * 20)

    def attach(self, runtime):
        self.lengths = runtime.lengths

    def propose(self, step):
        lengths = self.lengths[step.slots[step.sampled]]
        return self.text[lengths[:, None] + torch.arange(step.num_drafts)]


@pytest.mark.parametrize("stop", [{"stop": "c"}, {"stop_token_ids": [ord("c")]}])
def test_a_stop_inside_an_accepted_run(scripted, stop):
    llm, model = scripted(plugins=[plugin(proposer=lambda _: Recite(b"_abcdefg"))])
    model.say(b"abcdefg", after=1)
    (output,) = llm.generate("_", SamplingParams(max_tokens=5, logprobs=0, **stop))[0].outputs
    assert (output.finish_reason, output.text, output.token_ids) == ("stop", "ab", list(b"abc"))
    assert len(output.logprobs) == 3


@pytest.mark.parametrize("overlap", [False, True])
def test_drafts_are_clipped_at_the_context_limit(cpu_llm, tiny, tiny_reference, overlap):
    drafter = plugin(proposer=lambda _: Oracle(tiny))
    llm = cpu_llm(plugins=[drafter], max_model_len=16, block_size=4, async_scheduling=overlap)
    results = llm.generate([[1] * n for n in range(9, 16)], SamplingParams(**GREEDY))
    assert [len(result["token_ids"]) for result in results] == [7, 6, 5, 4, 3, 2, 1]
    assert_matches(tiny_reference, results, tolerance=1e-4, greedy_among=258)
    with pytest.raises(ValueError, match="16 tokens, and max_model_len is 16"):
        llm.generate([1] * 16)


class BreaksInBatch(LogitsProcessor):
    def wants(self, request):
        return request.params.extra_args is not None

    def apply(self, logits, rows):
        if any(one.output(0) for one in rows):
            raise KeyError("oops")


def test_a_processor_that_raises_fails_only_its_requests(cpu_llm):
    llm = cpu_llm(plugins=[plugin(logits_processor=lambda _: BreaksInBatch())])
    failed, fine = llm.generate(["a", "a"], [tagged("x"), SamplingParams(**GREEDY)])
    assert failed.error == "Plugin 'probe' failed: KeyError: 'oops'"
    assert fine["token_ids"] == llm.generate("a", SamplingParams(**GREEDY))[0]["token_ids"]
    assert metric(llm, "kv_cache_usage_perc") == 0


def test_any_other_failure_stops_the_engine_and_names_the_plugin(cpu_llm):
    llm = cpu_llm(plugins=[plugin(proposer=lambda _: Proposer())])
    for _ in range(2):
        with pytest.raises(EngineDeadError, match="Plugin 'probe' failed: NotImplementedError"):
            llm.generate("a")
