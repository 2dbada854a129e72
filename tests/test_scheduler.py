"""The scheduler and the KV cache, against a device that records the prefix at each position."""

import itertools
import random
from collections import Counter, deque

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    rule,
    run_state_machine_as_test,
)

from corellm import SamplingParams
from corellm.core.messages import NewRequest
from corellm.core.scheduling import budget as budgets
from corellm.core.scheduling import states
from corellm.core.scheduling.drafts import Drafts
from corellm.core.scheduling.geometry import CacheGeometry
from corellm.core.scheduling.handlers import Handlers
from corellm.core.scheduling.kv_cache import KVCacheManager
from corellm.core.scheduling.request import Request
from corellm.core.scheduling.scheduler import Scheduler, SchedulerConfig
from corellm.core.step import StepResults
from corellm.plugins import Prepared, Proposer, RequestHandler
from corellm.testing import assert_matches, metric

BLOCK, STATE, STOP, VOCABULARY = 2, 3, 4, 5
KINDS = ["plain", "draft model", "head", "window", "mixed", "states"]
SEEN = Counter()  # the paths that the state machine has taken


def next_token(prefix):
    return hash(tuple(prefix)) % VOCABULARY


class Device:
    """Runs steps as a rank does, and checks every key and state that the model would read."""

    def __init__(self, geometry, peeks):
        self.geometry, self.peeks, self.random = geometry, peeks, random.Random(0)
        self.peeked = {}
        self.tokens, self.lengths, self.tables, self.salts = {}, {}, {}, {}
        self.kv, self.states, self.last_lengths = {}, {}, {}

    def run(self, plan, versions):
        step, results = plan.step, StepResults()
        latest = [] if step.latest is None else step.latest.tolist()
        for (slot, tokens, _), request in zip(step.admitted, plan.admitted, strict=True):
            self.tokens[slot], self.lengths[slot] = tokens.tolist(), len(tokens)
            self.last_lengths[slot] = len(tokens)
            self.tables[slot], self.salts[slot] = {}, (request.cache_key, versions)
        places = [
            (u.slot, u.group, u.first + i) for u in step.cache.blocks for i in range(len(u.blocks))
        ]
        assert len(set(places)) == len(places)  # the real device writes them in no order
        for group, slot, first, blocks in step.cache.blocks:
            self.tables[slot] |= {(group, i): block for i, block in enumerate(blocks, first)}
        for target, source in step.cache.new_states:
            self.write_state(target, self.states[source] if source else (None, []))
            SEEN["restored states"] += bool(source)
        for slot, (length, *known) in zip(step.slots, latest, strict=False):
            assert (length, known[0]) == (self.lengths[slot], self.tokens[slot][length - 1])
            assert known[1 : 1 + len(drafts := self.tokens[slot][length:])] == drafts
        for row, forced in step.forced.items():
            self.tokens[step.slots[row]][self.lengths[step.slots[row]] :] = forced
        for row, about in enumerate(
            zip(step.slots, step.starts, step.counts, step.samples, strict=True)
        ):
            start = min(about[1], self.lengths[about[0]] - 1)
            sampled, drafts = self.run_row(*about, step.next_drafts)
            results.tokens += sampled
            if self.peeks:
                self.run_head(about[0], start, about[2])
            if sampled and step.next_drafts:
                results.drafts[row] = drafts
        for target, source in step.cache.snapshots:
            self.write_state(target, self.states[source])
        return results

    def run_head(self, slot, start, count):
        """A head's KV at a position holds the token after it."""
        for position in range(start + count):
            place = self.tables[slot][0, position // BLOCK], position % BLOCK
            following = self.tokens[slot][position + 1 : position + 2]
            if position >= start:
                self.peeked[place] = following
            assert self.peeked[place] == following

    def write_state(self, row, content):
        """A state overwrites the blocks that it lies in, and a key overwrites its block's state."""
        self.states[row] = content
        self.kv = {at: kv for at, kv in self.kv.items() if -(-at[0] // STATE) != row}

    def run_state(self, slot, start, count):
        row, tokens = self.tables[slot][len(self.geometry.windows), 0], self.tokens[slot]
        absorbed = min(self.last_lengths[slot], start)
        self.last_lengths[slot] = known = self.lengths[slot]
        assert self.states[row] == (self.salts[slot] if start else None, tokens[:absorbed])
        assert start - absorbed <= 7
        SEEN["replayed drafts"] += start > absorbed
        self.write_state(row, (self.salts[slot], tokens[: min(known, start + count)]))

    def run_row(self, slot, bound, count, samples, next_drafts):
        tokens, start = self.tokens[slot], min(bound, self.lengths[slot] - 1)
        has_ended = start < self.lengths[slot] - 1 and samples == count  # in the step before
        for group, window in enumerate(self.geometry.windows):
            first = max(0, start + 1 - window) if window else 0
            for position in range(first, start + count):
                place = self.tables[slot][group, position // BLOCK], position % BLOCK
                content = group, self.salts[slot], tokens[: position + 1]
                if position >= start:
                    assert place[0] != self.geometry.zero_block
                    self.kv[place] = content
                    self.states.pop(-(-place[0] // STATE), None)
                assert self.kv[place] == content
        if self.geometry.blocks_per_state and not has_ended:
            self.run_state(slot, start, count)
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


class Plugin(RequestHandler, Proposer):
    """Forces tokens, most of them right, holds requests back, and plans the proposer's drafts."""

    max_drafts = 3

    def __init__(self):
        self.random, self.planned, self.late = random.Random(1), 0, set()

    def prepare(self, request):
        return Prepared() if request.params.extra_args else None

    def ready(self, request, state):
        SEEN["sat out"] += request.id in self.late and request.slot >= 0
        return request.id not in self.late

    def foresee(self, request, state):
        tokens = list(request.token_ids)
        for _ in range(self.random.randrange(6)):
            tokens.append(next_token(tokens) if self.random.random() < 0.8 else 0)
        return tokens[len(request.token_ids) :] if self.random.random() < 0.8 else None

    def plan(self, requests):
        return self.planned


class Counting(Scheduler):
    def _add_row(self, request, builder):
        SEEN["general rows"] += 1
        super()._add_row(request, builder)

    def _commit_row(self, *arguments):
        SEEN["general commits"] += 1
        return super()._commit_row(*arguments)


class Machine(RuleBasedStateMachine):
    @initialize(
        blocks=st.integers(6, 14),
        slots=st.integers(1, 4),
        budget=st.integers(1, 12),
        overlap=st.booleans(),
        caching=st.booleans(),
        kind=st.sampled_from(KINDS),
        stages=st.sampled_from([1, 1, 2, 3]),
    )
    def start(self, blocks, slots, budget, overlap, caching, kind, stages):
        stages = 1 if kind in ("window", "mixed") else stages
        overlap, self.ahead = overlap and stages == 1, deque()
        windows = {"window": (3,), "mixed": (None, 2, 5)}.get(kind, (None,))
        state = STATE * (kind == "states")
        blocks = (blocks + 2) * len(windows) + state * (1 + blocks % 3)
        self.geometry = CacheGeometry(BLOCK, windows, blocks, state)
        manager = states.StateCacheManager if state else KVCacheManager
        self.cache, self.plugin = manager(self.geometry, caching, kind == "head"), Plugin()
        self.handlers = Handlers({"plugin": self.plugin})
        self.config = SchedulerConfig(
            slots, budget, True, 3 * (kind in ("draft model", "head")), 8, stages
        )
        drafts = Drafts(self.handlers, VOCABULARY, "plugin", self.plugin)
        self.scheduler = Counting(self.config, self.cache, self.handlers, drafts)
        self.device, self.overlap, self.in_flight = (
            Device(self.geometry, kind == "head"),
            overlap,
            None,
        )
        self.requests, self.read, self.resets = [], {}, 0

    @rule(
        prompt=st.lists(st.integers(0, 1), min_size=1, max_size=12),
        max_tokens=st.integers(1, 24),
        salt=st.sampled_from([b"", b"", b"other"]),
        stops=st.booleans(),
        claimed=st.booleans(),
        scored=st.sampled_from([False, False, True]),
        priority=st.sampled_from([0, 0, 0, -1, 1]),
    )
    def add(self, prompt, max_tokens, salt, stops, claimed, scored, priority):
        room = self.geometry.longest_sequence(40) + 1 - len(prompt)
        params = SamplingParams(
            max_tokens=min(max_tokens, room),
            extra_args={1: 1} if claimed else None,
            priority=priority,
        )
        new = NewRequest(len(self.requests), np.array(prompt, np.int32), params, cache_salt=salt)
        new.stop_token_ids, new.read_positions = (
            frozenset([STOP] * stops),
            scored * (len(prompt) - 1),
        )
        self.requests.append(request := Request(new))
        self.handlers.prepare(request)
        request.may_force = self.scheduler.drafts.may_force(request)
        self.scheduler.add(request)

    @rule(drafts=st.sampled_from([0, 0, 1, 3]), times=st.integers(1, 6))
    def step(self, drafts, times):
        self.plugin.planned = drafts
        for _ in range(times):
            while len(self.ahead) < self.config.stages and (plan := self.scheduler.schedule()):
                self.check(plan)
                self.ahead.append(plan)
            SEEN["full pipelines"] += len(self.ahead) > 1
            self.run_oldest()

    def run_oldest(self):
        if plan := self.ahead and self.ahead.popleft():
            self.scheduler.drafts.plan(plan)
        results = plan and self.device.run(plan, self.resets)
        self.commit()
        self.in_flight = (plan, results) if plan else None
        if not self.overlap:
            self.commit()

    def check(self, plan):
        step = plan.step
        assert self.plugin.late.isdisjoint(each.id for each in plan.requests if each.states)
        assert step.counts.sum() <= self.config.max_num_batched_tokens
        assert all(request.slot >= 0 for request in plan.requests)
        assert all(request in plan.requests for request in plan.admitted)
        for row, offset, tokens, _ in step.spans:
            first = step.starts[row] + offset
            self.read.setdefault(plan.requests[row].id, []).extend(range(first, first + tokens))
        SEEN.update(rows=len(step.slots), forced=len(step.forced), spans=len(step.spans))
        SEEN["hits"] += any(request.num_computed for request in plan.admitted)
        SEEN["window hits"] += bool(self.cache.windows) and any(
            self.geometry.zero_block in request.blocks[-1] for request in plan.admitted
        )

    def commit(self):
        flight, self.in_flight = self.in_flight, None
        if flight:
            SEEN["commits"] += sum(not request.finish_reason for request in flight[0].requests)
            self.scheduler.commit(*flight)

    @rule(which=st.integers(0, 20))
    def abort(self, which):
        self.scheduler.abort(which)

    @rule(late=st.sets(st.integers(0, 6), max_size=3))
    def hold_back(self, late):
        self.plugin.late = late

    @rule()
    def preempt(self):
        if self.scheduler.running:
            self.scheduler._preempt_last()
            self.commit()  # as the step that preempts does, before it can be admitted again

    @rule()
    def reset_prefix_cache(self):
        """The device treats KV from before a reset as that of other weights."""
        while self.ahead:
            self.run_oldest()
        self.cache.reset(self.scheduler.running.values())
        self.resets += 1

    @invariant()
    def every_block_is_held_or_free(self):
        running, pool = self.scheduler.running.values(), self.cache.pool
        held = {block for request in running for table in request.blocks for block in table}
        blocks = [*held - {self.geometry.zero_block}, *pool._empty, *pool._idle]
        if self.geometry.blocks_per_state:
            rows = [row for row in pool._unused if row not in pool._holds]
            assert pool.num_free == len(pool._empty) + len(pool._idle) + STATE * len(rows)
            assert {*pool.snapshots.values()} <= {*rows}
            for own in self.cache._held.values():
                rows += own.row, *own.taken.values()
            blocks += [block for row in rows for block in pool._blocks_in(row)]
        blocks.sort()
        assert blocks == list(range(1, pool.num_blocks + 1))
        assert len({request.slot for request in running}) == len(running)
        assert not any(request.blocks for request in self.scheduler.waiting.values())

    @invariant()
    def requests_are_in_order(self):
        def in_order(requests):
            return sorted(requests.values(), key=lambda request: (request.priority, request.id))

        assert list(self.scheduler.running.values()) == in_order(self.scheduler.running)
        assert self.scheduler._queue == in_order(self.scheduler.waiting)
        begun = {each for each in self.scheduler._queue if each.num_cached_tokens is not None}
        assert self.scheduler._preempted.keys() == begun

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
            self.plugin.late = set()
            self.step(2, 120 * len(self.requests) + 1)
            self.outputs_are_the_models()
            for request in self.requests:
                assert request.finish_reason
                if request.finish_reason != "abort":
                    assert self.read.get(request.id, []) == [*range(request.new.read_positions)]
            assert self.cache.pool.num_free == self.cache.pool.num_blocks
            assert not self.cache._in_progress
            assert not getattr(self.cache.pool, "wanted", None)
            SEEN["preemptions"] += self.scheduler.totals["num_preemptions"]
            SEEN.update(
                {
                    m.name: m.value
                    for m in self.scheduler.drafts.metrics()
                    if "accepted_tokens_per" not in m.name
                }
            )


@pytest.fixture
def small_thresholds(monkeypatch):
    for name, value in {"INTERVALS": (2, 6), "UNSTABLE_END": 2, "LEAST_SAVING": 2}.items():
        monkeypatch.setattr(states, name, value)
    for name in (
        "_WHEN_FULL",
        "_BESIDE_DECODING",
        "_MULTIPLE",
    ):  # so that small engines spread their prompts too
        monkeypatch.setattr(budgets, name, 1)


@pytest.mark.usefixtures("small_thresholds")
def test_the_scheduler_and_the_cache_in_any_order():
    how = {"derandomize": True, "deadline": None, "database": None}
    run_state_machine_as_test(
        Machine, settings=settings(max_examples=100, stateful_step_count=40, **how)
    )


@pytest.mark.usefixtures("small_thresholds")
def test_the_scheduler_and_the_cache_on_every_path():
    """Hypothesis prefers small cases, so plain random runs make sure that each path is taken."""
    SEEN.clear()
    for seed in range(360):
        draw, machine = random.Random(seed), Machine()
        sizes = draw.randint(6, 14), draw.randint(1, 4), draw.randint(1, 12)
        how = draw.random() < 0.5, draw.random() < 0.8, KINDS[seed % len(KINDS)]
        machine.start(*sizes, *how, draw.choice([1, 1, 2, 3]))
        for _ in range(8):
            prompt = draw.choices([0, 1], [9, 1], k=draw.randint(1, 12))
            flags = [draw.random() < 0.3 for _ in range(3)]
            machine.add(prompt, draw.randint(1, 24), b"", *flags, draw.choice([0, 0, -1, 1]))
            machine.hold_back(set(draw.sample(range(8), 2)))
            machine.step(draw.choice([0, 0, 1, 3]), draw.randint(1, 6))
            machine.every_block_is_held_or_free()
            machine.requests_are_in_order()
        machine.teardown()
    SEEN["quick rows"] = SEEN["rows"] - SEEN["general rows"]
    SEEN["quick commits"] = SEEN["commits"] - SEEN["general commits"]
    assert min(SEEN.values()) > 10, SEEN
    assert {
        "corellm:foreseen_tokens_accepted",
        "sat out",
        "window hits",
        "restored states",
    } <= SEEN.keys()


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


class Bare(Scheduler):
    """A scheduler with a GPU's sizes, whose steps are committed with no model."""

    def __init__(self, slots, blocks):
        handlers, cache = Handlers({}), KVCacheManager(CacheGeometry(16, (None,), blocks), False)
        drafts = Drafts(handlers, 9, "", None)
        super().__init__(SchedulerConfig(slots, 8192), cache, handlers, drafts)

    def submit(self, count, length, priority=0):
        params = SamplingParams(max_tokens=500, priority=priority)
        for _ in range(count):
            self.add(
                request := Request(NewRequest(self._arrivals, np.ones(length, np.int32), params))
            )
        return request

    def step(self):
        self.commit(plan := self.schedule(), StepResults([1] * plan.step.samples.sum()))
        return plan


@pytest.mark.parametrize(("slots", "is_spread"), [(8, True), (64, False)])
def test_a_full_engine_spreads_its_prompts_over_steps(slots, is_spread):
    scheduler, sizes = Bare(slots, 20000), []
    for number in range(30):
        params = SamplingParams(max_tokens=200 + 37 * (number % 8))
        scheduler.add(Request(NewRequest(number, np.ones(5000, np.int32), params)))
    while plan := scheduler.schedule():
        if scheduler.waiting and plan.admitted and plan.admitted[0].id > 15:
            sizes.append(plan.step.counts.sum())
        scheduler.commit(plan, StepResults([1] * plan.step.samples.sum()))
    assert (np.median(sizes) < 5000) == is_spread
    assert not scheduler.waiting and not scheduler.running


@pytest.mark.parametrize(
    ("decoding", "arriving", "size"), [(0, 1, 5000), (1, 1, 2048), (1, 9, 8192)]
)
def test_a_few_prompts_do_not_stall_those_that_decode(decoding, arriving, size):
    scheduler = Bare(64, 20000)
    numbers = itertools.count()
    for count, length in (decoding, 3), (arriving, 5000):
        for _ in range(count):
            prompt, params = np.ones(length, np.int32), SamplingParams(max_tokens=9)
            scheduler.add(Request(NewRequest(next(numbers), prompt, params)))
        if plan := scheduler.schedule():
            scheduler.commit(plan, StepResults([1] * plan.step.samples.sum()))
    assert plan.step.counts.sum() == size


def test_a_long_prompts_last_chunks_do_not_stall_a_later_request():
    scheduler = Bare(8, 4000)
    long, short = scheduler.submit(1, 30000), scheduler.submit(1, 10)
    while not long.num_output_tokens:
        assert short in scheduler.step().requests


@pytest.mark.parametrize(
    ("blocks", "bulk", "urgent", "preempted"),
    [
        (99, (64, 10), (40, 10), 40),
        (420, (60, 100), (1, 3000), 27),
        (27000, (14, 30000), (1, 10), 0),
    ],
    ids=["slots", "blocks", "tokens"],
)
def test_urgent_requests_start_in_the_next_step(blocks, bulk, urgent, preempted):
    scheduler = Bare(64, blocks)
    scheduler.submit(*bulk, priority=1)
    scheduler.step()
    scheduler.submit(*urgent)
    assert [request.priority for request in scheduler.step().admitted].count(0) == urgent[0]
    assert scheduler.totals["num_preemptions"] == preempted


def test_long_replies_leave_rows_for_the_states_of_later_requests():
    handlers, draw = Handlers({}), np.random.default_rng(0)
    cache = states.StateCacheManager(CacheGeometry(2, (None,), 40 * 60, 60), prefix_caching=True)
    scheduler = Scheduler(SchedulerConfig(64, 512), cache, handlers, Drafts(handlers, 9, "", None))
    numbers, fewest = itertools.count(), 12
    for _ in range(700):
        while len(scheduler.running) + len(scheduler.waiting) < 12:
            params = SamplingParams(max_tokens=1000 if (number := next(numbers)) < 1 else 10)
            prompt = draw.integers(9, size=40, dtype=np.int32)
            scheduler.add(Request(NewRequest(number, prompt, params)))
        plan = scheduler.schedule()
        fewest = min(fewest, len(plan.requests))
        scheduler.commit(plan, StepResults([1] * plan.step.samples.sum()))
    assert fewest >= 10


def test_with_stages_a_higher_priority_does_not_wait_for_a_long_prompt():
    handlers, cache = Handlers({}), KVCacheManager(CacheGeometry(2, (None,), 600), False)
    config, ahead = SchedulerConfig(1, 8, stages=2), deque()
    scheduler = Scheduler(config, cache, handlers, Drafts(handlers, 9, "", None))
    low, high = (
        Request(NewRequest(n, np.ones(size, np.int32), SamplingParams(max_tokens=1, priority=-n)))
        for n, size in enumerate([1000, 2])
    )
    scheduler.add(low)
    for step in range(10):
        if step == 3:
            scheduler.add(high)
        while len(ahead) < 2 and (plan := scheduler.schedule()):
            ahead.append(plan)
        if plan := ahead and ahead.popleft():
            scheduler.commit(plan, StepResults([1] * plan.step.samples.sum()))
    assert (high.finish_reason, low.finish_reason) == ("length", None)
