"""Chooses each step's tokens, and commits its results.

There are no prefill and decode phases: a request runs some tokens, of which the last may be drafts.
A step may be scheduled while the one before it still runs. Positions are then upper bounds, and a
request that turns out to have ended leaves a row that nobody reads.

With pipeline stages, each stage has a step in flight. A request then waits for its sample before it
runs again, so every step takes only a share of the requests.
"""

import math
import time
from bisect import bisect_left, insort
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice, takewhile
from operator import attrgetter

from corellm.core.messages import Update
from corellm.core.scheduling.budget import TokenBudget
from corellm.core.scheduling.drafts import Drafts
from corellm.core.scheduling.handlers import Handlers
from corellm.core.scheduling.kv_cache import KVCacheManager
from corellm.core.scheduling.plan_builder import PlanBuilder, latest_tokens
from corellm.core.scheduling.request import Plan, Request
from corellm.core.step import CacheChanges, StepResults

VETO_PATIENCE = 32  # steps for which later requests may pass one that a plugin will not admit
NO_TOKEN = (
    "No token can be sampled: every one is masked, or the logits hold a NaN. If float16 "
    "overflowed, set dtype to bfloat16 or float32."
)
_order = attrgetter("priority", "arrival")  # The lowest runs first, and is preempted last.


@dataclass(frozen=True)
class SchedulerConfig:
    max_num_seqs: int
    max_num_batched_tokens: int
    chunked_prefill: bool = True
    lookahead: int = 0
    """Positions past a request's last token that a draft model writes KV to."""
    max_sampled_rows: int = 0
    """Forced drafts may fill a step's logits up to this many rows."""
    stages: int = 1


class Scheduler:
    def __init__(
        self, config: SchedulerConfig, cache: KVCacheManager, handlers: Handlers, drafts: Drafts
    ) -> None:
        self._config, self.cache, self._handlers, self.drafts = config, cache, handlers, drafts
        self.waiting: dict[int, Request] = {}
        self.running: dict[int, Request] = {}  # in order
        self._queue: list[Request] = []  # the waiting requests, in order
        self._preempted: dict[Request, int] = {}  # the step that preempted each waiting request
        self._victim: Request | None = None  # It is preempted once its rows in flight have run.
        self.ended: list[Update] = []  # of requests that ended between steps
        self.totals: Counter[str] = Counter()
        self._free_slots = list(range(config.max_num_seqs - 1, -1, -1))
        self._budget = TokenBudget(config.max_num_batched_tokens)
        self._steps = self._arrivals = 0
        self.holds_new = False  # whether only requests that have run before are admitted

    def add(self, request: Request) -> None:
        self._arrivals = request.arrival = self._arrivals + 1
        self._enqueue(request)

    def _enqueue(self, request: Request) -> None:
        self.waiting[request.id] = request
        insort(self._queue, request, key=_order)

    def _dequeue(self, request: Request) -> None:
        if self.waiting.pop(request.id, None):
            self._preempted.pop(request, None)
            del self._queue[bisect_left(self._queue, _order(request), key=_order)]

    def abort(self, request_id: int) -> None:
        if request := self.running.get(request_id) or self.waiting.get(request_id):
            self._finish(request, "abort")

    @property
    def num_begun(self) -> int:
        """The requests that are running, or were until they were preempted."""
        return len(self.running) + len(self._preempted)

    def abort_all(self) -> None:
        for request in [*self.running.values(), *self._queue]:
            self._finish(request, "abort")
            self.ended.append(request.update([]))

    def preempt_all(self) -> None:
        """No step may be in flight."""
        for request in list(self.running.values()):
            self._preempt(request)

    def schedule(self) -> Plan | None:
        """Give out tokens by priority. Within one, running requests come before waiting ones."""
        self._steps += 1
        builder = PlanBuilder(budget := self._step_budget())
        has_stages, self._victim = self._config.stages > 1, None
        priority = self._queue[0].priority if self._queue else math.inf
        running = self._share_of_running(builder) if has_stages else list(self.running.values())
        for request in running:
            if request.priority > priority:  # More urgent requests may be waiting.
                priority = request.priority
                self._admit_waiting(builder, ahead_of=priority)
            if builder.budget == 0 or request.slot < 0:  # This and all later ones were preempted.
                break
            if request is self._victim or (request.may_wait and not self._is_ready(request)):
                continue
            start = request.num_computed + request.num_in_flight
            if start < request.decode_until and not request.num_drafts:
                # Decoding one token inside its last block: no allocation needed.
                request.num_in_flight += 1
                builder.budget -= 1
                builder.requests.append(request)
                builder.rows += request.slot, start, 1, 1
            else:
                self._add_row(request, builder)
        if self.waiting:
            self._admit_waiting(builder)
        if not builder.requests:
            return None
        self._budget.record(budget - builder.budget)
        plan, self.cache.changes = builder.build(self.cache.changes), CacheChanges()
        plan.step.latest = latest_tokens(plan.requests) if has_stages else None
        return plan

    def _step_budget(self) -> int:
        if not self._config.chunked_prefill:
            return self._budget.most
        pool, slots = self.cache.pool, self._config.max_num_seqs
        free = min(pool.num_free / pool.num_blocks, len(self._free_slots) / slots)
        return self._budget.for_step(self.running.values(), len(self.waiting), free)

    def _rows_per_step(self) -> int:
        requests = min(len(self.running) + len(self.waiting), self._config.max_num_seqs)
        return -(-requests // self._config.stages)

    def _share_of_running(self, builder: PlanBuilder) -> Iterator[Request]:
        """A prompt's chunks may follow one another through the stages, so they are not counted."""
        most, decoding = self._rows_per_step(), 0
        for request in list(self.running.values()):
            unsent = len(request.token_ids) - request.num_computed - request.num_in_flight
            if unsent > 1 or (unsent == 1 and decoding < most):
                yield request
                decoding += unsent == 1 and request in builder.requests[-1:]

    def _preempt_last(self) -> bool:
        """With stages, a request's rows in flight have yet to be sampled, so they must finish."""
        if self._config.stages > 1 and self._last_running().num_in_flight:
            self._victim = self._last_running()
            return False
        self._preempt(self._last_running())
        return True

    def _last_running(self) -> Request:
        return next(reversed(self.running.values()))

    def _may_preempt_for(self, request: Request, builder: PlanBuilder) -> bool:
        if not self.running or (last := self._last_running()).priority <= request.priority:
            return False
        return last not in builder.requests

    def _decoding_behind(self, request: Request) -> int:
        """The tokens that later requests need in order to go on decoding in this step."""
        later = takewhile(lambda other: other is not request, reversed(self.running.values()))
        return sum(1 + other.num_drafts for other in later if other.num_output_tokens)

    def _add_row(self, request: Request, builder: PlanBuilder) -> None:
        """Add a running request's next tokens to the plan, with blocks to hold them."""
        start, known = request.num_computed + request.num_in_flight, len(request.token_ids)
        last = request.max_length - 2  # the last position that it runs, which yields its end
        if start >= known > last:
            return  # The step in flight yields its final token, so nothing is left to run.
        room = builder.budget
        if self.cache.windows:
            room = max(1, min(room, self.cache.slide_windows(request) - start))
        forced: list[int] | None = [] if request.may_force else None
        if known - start > 1:  # A chunk of its prompt, or of all its tokens after a preemption.
            count = min(known - start, room)
            is_long = known - start > self._config.max_num_batched_tokens
            if is_long and len(self.running) + len(self.waiting) > 1:
                count = -(-count // 2)  # It needs several steps anyway, so others get a share.
            elif self._config.chunked_prefill:
                # Later requests keep decoding, unless they would need over half of the room.
                spare = builder.budget - self._decoding_behind(request)
                count = min(count, max(spare, -(-room // 2)))
            count = self.cache.cut_chunk(request, start, count)
            samples = int(start + count == known)
        else:
            start = min(start, last)
            room = min(last + 1 - start, room)
            # No forced tokens in the step that admits it: their blocks could preempt it at once.
            if request.may_force and request not in builder.admitted[-1:]:
                forced = self._forced_drafts(request, room - 1, builder)
            count = samples = 1 + len(forced) if forced else min(1 + request.num_drafts, room)
        if not self._reserve(request, min(start + count + self._config.lookahead, last + 1)):
            return
        if samples and forced is None:
            reach = self.cache.capacity(request) - self._config.lookahead
            request.decode_until = min(reach, last + 1)
        builder.add(request, start, count, samples, forced or [])

    def _forced_drafts(self, request: Request, room: int, builder: PlanBuilder) -> list[int] | None:
        """Forced tokens use only the rows of the logits that no request needs for its samples."""
        if builder.spare_samples is None:
            needed = sum(1 + other.num_drafts for other in self.running.values())
            needed += builder.num_samples - len(builder.requests)  # drafts in the plan already
            needed += min(len(self.waiting), len(self._free_slots))
            builder.spare_samples = self._config.max_sampled_rows - needed
        forced = self.drafts.forced(request, min(room, request.num_drafts + builder.spare_samples))
        builder.spare_samples -= max(0, len(forced or ()) - request.num_drafts)
        return forced

    def _reserve(self, request: Request, tokens: int) -> bool:
        """Get blocks for `tokens`, from the last running requests if need be, this one included."""
        while tokens > self.cache.capacity(request) and not self.cache.grow(request, tokens):
            if self.cache.windows and request.num_in_flight > 1:
                return False  # Its windows will free blocks once those tokens are committed.
            if not self._preempt_last() or request.slot < 0:
                return False
        return True

    def _is_ready(self, request: Request) -> bool:
        request.sits_out = not self._handlers.ready(request)
        if request.sits_out:
            self._drop_if_failed(request)
        return not request.sits_out

    def _drop_if_failed(self, request: Request) -> None:
        """A plugin that has held a request back may have done so by raising."""
        if request.error:
            self._finish(request, "error")
            self.ended.append(request.update([]))

    def _ready_to_start(self) -> Iterator[Request]:
        """The waiting requests that are ready, in order. Each may leave the queue in its turn."""
        at = 0
        while at < len(self._queue):
            request = self._queue[at]
            is_held = self.holds_new and request.num_cached_tokens is None
            if not is_held and (not request.may_wait or self._is_ready(request)):
                yield request
            at += request.id in self.waiting

    def _candidates(self) -> Iterator[Request]:
        """The waiting requests to try, in order.

        Only the front of the queue is looked at, so that a long one does not slow each step.
        """
        for request in islice(self._ready_to_start(), 2 * self._config.max_num_seqs):
            yield request
            vetoed_for = self._steps - (request.vetoed_since or self._steps)
            if vetoed_for >= VETO_PATIENCE and request.id in self.waiting:
                # Preempted requests may still pass it, since it may wait for something they hold.
                later = sorted(
                    (r for r in self._preempted if _order(r) > _order(request)), key=_order
                )
                yield from (r for r in later if not r.may_wait or self._is_ready(r))
                return

    def _admit_waiting(self, builder: PlanBuilder, ahead_of: float = math.inf) -> None:
        """Admit requests whose priority is below `ahead_of`."""
        most = self._rows_per_step() if self._config.stages > 1 else math.inf
        for request in self._candidates():
            if request.priority >= ahead_of or not builder.budget or len(builder.admitted) >= most:
                return
            if self._preempted.get(request) == self._steps:
                return  # It must not come back before its row in flight is committed.
            if not (self._free_slots or self._may_preempt_for(request, builder)):
                return
            if not self._handlers.can_admit(request):
                self._drop_if_failed(request)
                request.vetoed_since = request.vetoed_since or self._steps
            elif (hit := self.cache.lookup(request)) is None:
                continue  # A running request is computing its prefix.
            elif not self._admit(request, hit, builder):
                return

    def _admit(self, request: Request, hit: int, builder: PlanBuilder) -> bool:
        config, length, cached = self._config, len(request.token_ids), hit * self.cache.block_size
        if not config.chunked_prefill and length - cached > builder.budget:
            return False
        tokens = min(length + config.lookahead, request.max_length - 1)
        slots, most_in_flight = self._free_slots, 2 * config.max_num_batched_tokens
        while not (slots and self.cache.admit(request, slots[-1], hit, tokens, most_in_flight)):
            if not (self._may_preempt_for(request, builder) and self._preempt_last()):
                return False
        slots.pop()
        self._dequeue(request)
        is_last = not self.running or _order(self._last_running()) < _order(request)
        self.running[request.id] = request
        if not is_last:
            self.running = {each.id: each for each in sorted(self.running.values(), key=_order)}
        request.num_computed, request.vetoed_since = cached, None
        if request.num_cached_tokens is None:
            request.num_cached_tokens, request.scheduled_at = cached, time.monotonic()
            self.totals["prompt_tokens"] += length
            if self.cache.prefix_caching:
                self.totals["prefix_cache_queries"] += length
                self.totals["prefix_cache_hits"] += cached
        self._handlers.on_admit(request)
        builder.admitted.append(request)
        self._add_row(request, builder)
        return True

    def commit(self, plan: Plan, results: StepResults) -> list[Update]:
        """Take the results of a step that has finished, and return what is new for each request."""
        step = plan.step
        if step.is_plain_decode and results.tokens and not (results.drafts or results.extras):
            return self._commit_plain_decode(plan, results)
        updates, end = [], 0
        for row, samples in enumerate(step.samples.tolist()):
            first, end = end, end + samples
            if plan.requests[row].finish_reason:  # It ended after this step was scheduled.
                continue
            update = self._commit_row(plan, row, results.tokens[first:end], results)
            for name, value in (extras := results.extras.get(row, {})).items():
                setattr(update, name, value)
            if update.token_ids or update.finish_reason or extras:
                updates.append(update)
        return updates

    def _commit_plain_decode(self, plan: Plan, results: StepResults) -> list[Update]:
        updates, block_size = [], self.cache.block_size
        for row, (request, token) in enumerate(zip(plan.requests, results.tokens, strict=True)):
            if request.finish_reason:
                continue
            ids, computed = request.token_ids, request.num_computed + 1
            goes_on = token not in request.stop_token_ids and len(ids) + 1 < request.max_length
            is_running = token >= 0 and request.slot >= 0 and not request.error
            if goes_on and is_running and computed % block_size:
                # The token neither ends the request nor fills a block: it only has to be added.
                ids.append(token)
                request.num_computed = computed
                request.num_in_flight -= 1
                updates.append(request.update([token]))
            else:
                updates.append(self._commit_row(plan, row, [token], results))
        return updates

    def _commit_row(
        self, plan: Plan, row: int, sampled: Sequence[int], results: StepResults
    ) -> Update:
        request, count = plan.requests[row], int(plan.step.counts[row])
        drafts = plan.drafts(row, len(sampled)) if len(sampled) > 1 else []
        kept, reason = _append(request, sampled, drafts)
        if not sampled and plan.step.samples[row]:
            reason = reason or "stop"  # No read-out samples, so the request ends with its prompt.
        request.drafts = results.drafts.get(row, [])
        if request.slot >= 0 and reason != "error":  # It has no slot if it was preempted meanwhile.
            request.num_in_flight -= count
            request.num_computed += count - len(sampled) + len(kept)
            if request.num_in_flight == 0:
                request.num_drafts = len(request.drafts)
            self.cache.publish(request)
        if reason:
            self._finish(request, reason)
        if drafts:
            self.drafts.record(request, drafts, kept, row in plan.step.forced)
        return request.update(kept)

    def _preempt(self, request: Request) -> None:
        self._release(request)
        self._enqueue(request)
        self._preempted[request] = self._steps
        self.totals["num_preemptions"] += 1

    def _release(self, request: Request) -> None:
        self._handlers.on_release(request)
        self.cache.release(request)
        del self.running[request.id]
        self._free_slots.append(request.slot)
        request.slot = -1
        request.num_computed = request.num_in_flight = request.num_drafts = request.decode_until = 0

    def _finish(self, request: Request, reason: str) -> None:
        if request.slot >= 0:
            self._release(request)
        self._dequeue(request)
        request.finish_reason = reason
        self._handlers.on_close(request)


def _append(
    request: Request, sampled: Sequence[int], drafts: list[int]
) -> tuple[list[int], str | None]:
    """Add a row's samples up to the first that its draft missed. Return them, and any ending."""
    kept: list[int] = []
    if request.error:
        return kept, "error"
    for token, draft in zip(sampled, [*drafts, None], strict=False):
        if token < 0:
            request.fail(NO_TOKEN)
            return kept, "error"
        kept.append(token)
        request.token_ids.append(token)
        if token in request.stop_token_ids:
            return kept, "stop"
        if len(request.token_ids) == request.max_length:
            return kept, "length"
        if token != draft:
            break
    return kept, None
