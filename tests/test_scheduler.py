"""The scheduler and the KV cache, against a device that records the prefix at each position."""

import random

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

from corellm import SamplingParams
from corellm.core.handlers import Handlers
from corellm.core.kv_cache import KVCache
from corellm.core.request import NewRequest, Request
from corellm.core.scheduler import Limits, Scheduler
from corellm.testing import assert_matches, metric

BLOCK, STOP = 2, 4


def next_token(prefix):
    return hash(tuple(prefix)) % 5


class Device:
    """Runs plans as the runner does, and checks every key that attention would read."""

    def __init__(self):
        self.tokens, self.lengths, self.tables, self.salts, self.kv = {}, {}, {}, {}, {}
        self.random = random.Random(0)

    def run(self, plan):
        work = plan.work
        for (slot, tokens), request in zip(work.admitted, plan.admitted, strict=True):
            self.tokens[slot], self.lengths[slot] = tokens.tolist(), len(tokens)
            self.tables[slot], self.salts[slot] = {}, request.cache_key
        new = [(s, i, b) for s, first, run in work.new_blocks for i, b in enumerate(run, first)]
        for slot, index, block in new:
            self.tables[slot][index] = block
        rows = zip(work.slots, work.starts, work.counts, work.samples, strict=True)
        return [self.run_row(*row, work.next_drafts) for row in rows]

    def run_row(self, slot, bound, count, samples, next_drafts):
        tokens, start = self.tokens[slot], min(bound, self.lengths[slot] - 1)
        for position in range(start + count):
            place = self.tables[slot][position // BLOCK], position % BLOCK
            content = self.salts[slot], tokens[: position + 1]
            if position >= start:
                self.kv[place] = content
            assert self.kv[place] == content
        if not samples:
            return [], []
        first = start + count - samples + 1
        sampled = [next_token(tokens[: first + j]) for j in range(samples)]
        kept = 1
        while kept < samples and tokens[first + kept - 1] == sampled[kept - 1]:
            kept += 1
        tokens[first:] = sampled[:kept]
        self.lengths[slot] = len(tokens)
        for _ in range(next_drafts):
            tokens.append(next_token(tokens) if self.random.random() < 0.7 else 0)
        return sampled, tokens[self.lengths[slot] :]


class Machine(RuleBasedStateMachine):
    @initialize(
        blocks=st.integers(6, 14),
        seats=st.integers(1, 4),
        budget=st.integers(1, 12),
        overlap=st.booleans(),
        caching=st.booleans(),
        lookahead=st.sampled_from([0, 3]),
    )
    def start(self, blocks, seats, budget, overlap, caching, lookahead):
        self.cache = KVCache(blocks, BLOCK, caching)
        limits = Limits(seats, budget, lookahead=lookahead)
        self.scheduler, self.limits = Scheduler(limits, self.cache, Handlers({})), limits
        self.device, self.overlap, self.in_flight, self.requests = Device(), overlap, None, []

    @rule(
        prompt=st.lists(st.integers(0, 1), min_size=1, max_size=8),
        max_tokens=st.integers(1, 12),
        salt=st.sampled_from([b"", b"", b"other"]),
        stops=st.booleans(),
    )
    def add(self, prompt, max_tokens, salt, stops):
        room = self.cache.num_blocks * BLOCK + 1 - len(prompt)
        params = SamplingParams(max_tokens=min(max_tokens, room))
        ends = frozenset([STOP] * stops)
        self.requests.append(
            Request(NewRequest(len(self.requests), prompt, params, (0, 0), ends, cache_salt=salt))
        )
        self.scheduler.add(self.requests[-1])

    @rule(drafts=st.integers(0, 3), times=st.integers(1, 4))
    def step(self, drafts, times):
        for _ in range(times):
            plan = self.scheduler.schedule()
            if plan is not None:
                assert plan.work.counts.sum() <= self.limits.max_num_batched_tokens
                self.scheduler.expect_drafts(plan, drafts)
            results = plan and self.device.run(plan)
            self.commit()
            self.in_flight = plan and (plan, results)
            if not self.overlap:
                self.commit()

    def commit(self):
        flight, self.in_flight = self.in_flight, None
        if flight:
            plan, results = flight
            for request, count, result in zip(
                plan.requests, plan.work.counts, results, strict=True
            ):
                if not request.finish_reason:
                    self.scheduler.commit(request, int(count), *result)

    @rule(which=st.integers(0, 20))
    def abort(self, which):
        self.scheduler.abort(which)

    @rule()
    def preempt(self):
        if self.scheduler.running:
            self.scheduler._preempt(next(reversed(self.scheduler.running.values())))
            self.commit()  # as the step that preempts does, before it can be admitted again

    @rule()
    def reset_prefix_cache(self):
        self.cache.forget()

    @invariant()
    def every_block_is_held_or_free(self):
        running = self.scheduler.running.values()
        held = {block for request in running for block in request.blocks}
        free = [*self.cache._empty, *self.cache._idle]
        assert sorted([*held, *free]) == list(range(1, self.cache.num_blocks + 1))
        assert len({request.slot for request in running}) == len(running)
        assert not any(request.blocks for request in self.scheduler.waiting.values())

    @invariant()
    def outputs_are_the_models(self):
        for request in self.requests:
            tokens = request.token_ids
            assert len(tokens) <= request.max_length
            for position in range(request.num_prompt_tokens, len(tokens)):
                assert tokens[position] == next_token(tokens[:position])
            assert not request.stop_token_ids & set(tokens[:-1])

    def teardown(self):
        if hasattr(self, "requests"):
            self.step(2, 60 * len(self.requests) + 1)
            self.outputs_are_the_models()
            assert all(request.finish_reason for request in self.requests)
            assert self.cache.num_free == self.cache.num_blocks
            assert not self.cache._promised


TestSchedulerAndCache = Machine.TestCase
TestSchedulerAndCache.settings = settings(
    max_examples=150, stateful_step_count=40, derandomize=True, deadline=None, database=None
)

GREEDY = SamplingParams(temperature=0, max_tokens=5, logprobs=0, ignore_eos=True)


@pytest.mark.parametrize(("length", "cached"), [(7, 4), (8, 4), (9, 8)])
def test_a_cached_prompt_recomputes_its_last_token(
    cpu_llm, tiny_reference, random_prompts, length, cached
):
    llm, prompt = cpu_llm(block_size=4), random_prompts(length)
    results = llm.generate(prompt * 2, GREEDY) + llm.generate(prompt, GREEDY)
    assert [result.num_cached_tokens for result in results] == [0, cached, cached]
    assert_matches(tiny_reference, results, tolerance=1e-4, greedy_among=258)


def test_salts_and_resets_keep_prefixes_apart(cpu_llm):
    llm = cpu_llm(block_size=4)

    def cached(salt):
        return llm.generate({"prompt": "123456789", "cache_salt": salt})[0].num_cached_tokens

    assert [cached(salt) for salt in ("a", "b", None, "a")] == [0, 0, 0, 8]
    assert llm.reset_prefix_cache()
    assert cached("a") == 0


@pytest.mark.parametrize("overlap", [False, True])
def test_a_request_cannot_outgrow_the_pool(cpu_llm, overlap):
    llm = cpu_llm(block_size=4, num_gpu_blocks_override=2, async_scheduling=overlap)
    with pytest.raises(ValueError, match="9 tokens, and the whole KV pool holds 8"):
        llm.generate([1] * 9, GREEDY)
    full, short = llm.generate([[1] * 8, [2]], GREEDY)
    assert (len(full["token_ids"]), full.outputs[0].finish_reason) == (1, "length")
    assert len(short["token_ids"]) == 5


@pytest.mark.parametrize("overlap", [False, True])
def test_a_preempted_request_resumes_with_the_same_samples(cpu_llm, random_prompts, overlap):
    prompts = random_prompts(6, 7)
    params = SamplingParams(seed=3, max_tokens=14, ignore_eos=True, frequency_penalty=1)
    tight = cpu_llm(block_size=4, num_gpu_blocks_override=6, async_scheduling=overlap)
    found, expected = (llm.generate(prompts, params) for llm in (tight, cpu_llm()))
    assert [r["token_ids"] for r in found] == [r["token_ids"] for r in expected]
    assert metric(tight, "num_preemptions") > 0
    assert metric(tight, "kv_cache_usage_perc") == 0


def test_a_long_prompt_shares_its_steps(scripted):
    llm, model = scripted(max_num_batched_tokens=16)
    positions = []
    model.script = lambda token, position: positions.append(position) or {}
    llm.generate([[1] * 200, [1]], SamplingParams(max_tokens=3, ignore_eos=True))
    assert positions == [0, 1, 2, 199, 200, 201]
