"""The step loop, which runs on rank 0."""

import copy
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sized
from dataclasses import dataclass, field
from typing import Any

import torch

from corellm.core.execution.sleep import WEIGHTS
from corellm.core.messages import EngineLimits, NewRequest, Update
from corellm.core.ranks.executor import Executor, RankCall
from corellm.core.ranks.rank import Rank
from corellm.core.ranks.rpc import Outcome, read_outcome, run_call
from corellm.core.scheduling.handlers import Handlers
from corellm.core.scheduling.request import Plan, Request
from corellm.core.scheduling.scheduler import Scheduler
from corellm.core.step import StepResults
from corellm.metrics import Counter as CounterMetric
from corellm.metrics import Gauge, Histogram, Metric, _latency_histogram, _token_histogram
from corellm.plugins.context import Services

_TOTALS = "prompt_tokens generation_tokens prefix_cache_queries prefix_cache_hits num_preemptions"
_NOT_ENCODED = "The model failed to encode a part of the prompt. It may have run out of memory."


@dataclass
class _InFlight:
    """A step that is enqueued on the device. Its results are on the host once `done` has passed."""

    plan: Plan
    pending: list[Any]
    done: torch.cuda.Event | None = None


@dataclass
class EngineCore:
    """Other threads may call `prepare`, `discard` and `metrics`. All else needs one at a time."""

    limits: EngineLimits
    scheduler: Scheduler
    handlers: Handlers
    executor: Executor
    rank: Rank
    services: Services
    startup_seconds: dict[str, float]
    on_admit: Callable[[list[int]], None] | None = None
    """Gets the ids of the requests that are about to start."""
    step_began: float | None = None
    """When the step that is running began, which shows other threads an engine that is stuck."""
    held_back: Sized = ()
    """The requests that have been accepted, and that wait outside the scheduler."""
    is_paused: bool = False
    _between_tokens: Histogram = field(
        default_factory=lambda: _latency_histogram("inter_token_latency")
    )
    _step_tokens: Histogram = field(
        default_factory=lambda: _token_histogram("iteration_tokens_total", 20_000)
    )
    _in_flight: _InFlight | None = None
    _num_unloaded: int = 0  # the most weights that any rank lacks

    def prepare(self, new: NewRequest) -> Request:
        """Let the plugins check a request. Then give it to the scheduler, or `discard` it."""
        if reason := self._why_unable():
            raise ValueError(reason)
        request = Request(new)
        try:
            self.handlers.prepare(request)
            for readout in self.rank.readouts:
                readout.prepare(request)
            request.may_force = self.scheduler.drafts.may_force(request)
        except BaseException:
            self.discard(request)
            raise
        return request

    def discard(self, request: Request) -> None:
        self.handlers.on_close(request)

    @property
    def busy(self) -> bool:
        scheduler = self.scheduler
        has_requests = (scheduler.running or scheduler.waiting) and self.may_run()
        return bool(has_requests or scheduler.ended or self._in_flight)

    def may_run(self) -> bool:
        return not (self.is_paused or self._why_unable())

    def _why_unable(self) -> str | None:
        """Why the model cannot run just now."""
        if asleep := self.rank.sleeper.asleep:
            return f"The engine is asleep. Call wake_up for its {' and '.join(asleep)}."
        if unloaded := self._num_unloaded:
            return (
                f"Sleep at level 2 forgot the weights, and {unloaded} have not been loaded "
                "since. Give them to the model's load_weights, or call "
                "collective_rpc('reload_weights')."
            )
        return None

    def pause(self, clear_cache: bool) -> None:
        """Stop between two steps. With `clear_cache`, requests will compute their KV again."""
        self.is_paused = True
        self._finish_step(clear_cache)

    def sleep(self, level: int) -> None:
        self._finish_step(clear_cache=True)
        self.executor.call(Rank.sleep, level)
        self.reset_prefix_cache()

    def _finish_step(self, clear_cache: bool) -> None:
        self.catch_up()
        self.scheduler.ended += self._commit()
        if clear_cache:
            self.scheduler.preempt_all()
            self.reset_prefix_cache()

    def step(self) -> list[Update]:
        """Enqueue one step, and return the results of the latest one that has finished.

        With overlap, the device runs this step's forward pass while the host commits the step
        before. Sampling comes after both, so logits processors always see the true history.
        """
        plan = self._next_plan()
        updates, self.scheduler.ended = self.scheduler.ended, []
        if plan is None and self._in_flight is None and not updates:
            time.sleep(0.001)  # Plugins are holding every request back.
        return updates + (self._commit() if plan is None else self._run(plan))

    def _next_plan(self) -> Plan | None:
        if plan := self.scheduler.schedule() if self.may_run() else None:
            if plan.admitted and self.on_admit is not None:
                self.on_admit([request.id for request in plan.admitted])
            plan.step.commands = self._take_commands()
        return plan

    def catch_up(self) -> None:
        """Run any steps that other ranks have been sent early, so that all stand at one point."""

    def _run(self, plan: Plan) -> list[Update]:
        self.scheduler.drafts.plan(plan)
        for readout in self.rank.readouts:
            readout.announce(plan)
        self.executor.send_step(plan.step)
        pending = self.rank.begin_step(plan.step)
        for row in self.rank.encodings.failed_rows if plan.step.media else ():
            plan.requests[row].fail(_NOT_ENCODED)
        updates = self._commit()
        self._in_flight = in_flight = _InFlight(plan, pending)
        try:
            self.rank.finish_step(plan.step, pending, plan)
        finally:  # After a Ctrl-C in a logits processor, the step is whole and will be committed.
            if self.rank.settings.device.type == "cuda":
                in_flight.done = torch.cuda.Event()
                in_flight.done.record()
        return updates if self.rank.settings.overlap else updates + self._commit()

    def _take_commands(self) -> list[tuple[str, Any]]:
        commands = self.services.commands  # Other threads may add to it meanwhile.
        return [commands.popleft() for _ in range(len(commands))]

    def _commit(self) -> list[Update]:
        """Wait for the step in flight, if there is one, and give the scheduler its results."""
        in_flight, self._in_flight = self._in_flight, None
        if in_flight is None:
            return []
        if in_flight.done is not None:
            in_flight.done.synchronize()
        plan, results = in_flight.plan, StepResults()
        for readout, pending in zip(self.rank.readouts, in_flight.pending, strict=True):
            readout.collect(plan, pending, results)
        lengths = [len(request.token_ids) for request in plan.requests]
        updates = self.scheduler.commit(plan, results)
        self._count_tokens(plan.requests, lengths)
        self._step_tokens.observe(int(plan.step.counts.sum()))
        return updates

    def _count_tokens(self, requests: list[Request], lengths_before: list[int]) -> None:
        now, earlier, generated = time.monotonic(), [], 0
        for request, before in zip(requests, lengths_before, strict=True):
            if new := len(request.token_ids) - before:
                generated += new
                earlier.append(request.last_token_at)
                request.last_token_at = now
        self.scheduler.totals["generation_tokens"] += generated
        for then, count in Counter(earlier).items():
            if then is not None:
                self._between_tokens.observe(now - then, count)

    def reset_prefix_cache(self) -> None:
        """Let go of all that was computed from the weights, which may have changed."""
        self.catch_up()
        self.scheduler.cache.reset(self.scheduler.running.values())
        self._num_unloaded = max(self.executor.call(Rank.refresh))

    def collective_rpc(self, call: tuple[Any, ...], timeout: float | None) -> list[Outcome]:
        """Run the user's (method, args, kwargs) on every rank, behind the steps sent so far."""
        if WEIGHTS in self.rank.sleeper.asleep:
            return [Outcome(error=ValueError("The weights are asleep. Call wake_up first."))]
        try:
            data = self.executor.pickler.dumps(call) if self.rank.settings.num_ranks > 1 else b""
        except Exception as error:
            return [Outcome(error=ValueError(f"The call cannot be pickled for the ranks: {error}"))]
        self.catch_up()
        self.executor.call(Rank.execute, self._take_commands())
        self.executor.send(RankCall(run_call, (data,)))
        own: Any = run_call(self.rank, call)
        others = self.executor.gather(timeout)
        self.reset_prefix_cache()
        return [own, *map(read_outcome, others)]

    def metrics(self) -> Iterator[Metric]:
        scheduler, pool = self.scheduler, self.scheduler.cache.pool
        yield Gauge("corellm:num_requests_running", len(scheduler.running))
        yield Gauge("corellm:num_requests_waiting", len(scheduler.waiting) + len(self.held_back))
        yield Gauge("corellm:kv_cache_usage_perc", 1 - pool.num_free / pool.num_blocks)
        yield Gauge("corellm:kv_cache_blocks", pool.num_blocks // len(pool.cached))
        yield Gauge("corellm:kv_cache_blocks_per_state", scheduler.cache.geometry.blocks_per_state)
        for name in _TOTALS.split():
            yield CounterMetric(f"corellm:{name}", scheduler.totals[name])
        yield from copy.deepcopy([self._between_tokens, self._step_tokens])
        yield from scheduler.drafts.metrics()
        for phase, seconds in self.startup_seconds.items():
            yield Gauge("corellm:startup_seconds", seconds, labels={"phase": phase})
        for collect in self.services.metrics:
            yield from collect()
