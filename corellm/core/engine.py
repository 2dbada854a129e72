"""The step loop."""

import time
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from corellm.core import logprobs
from corellm.core.drafting import Drafting
from corellm.core.handlers import Handlers
from corellm.core.plan import Plan, Work
from corellm.core.request import NewRequest, Request, Scores, Update
from corellm.core.runner import Logits, Runner
from corellm.core.sampler import Sampler, Samples
from corellm.core.sampling_graphs import SamplingGraphs
from corellm.core.scheduler import Scheduler
from corellm.core.workers import Workers
from corellm.metrics import Histogram, _latency_histogram


@dataclass
class _InFlight:
    """A step that is enqueued. Its host tensors hold their values once `done` has passed."""

    plan: Plan
    prompt_scores: list[list[logprobs.PendingScores]]
    samples: Samples | None = None
    drafts: Tensor | None = None
    pooled: Tensor | None = None
    done: torch.cuda.Event | None = None


@dataclass
class Engine:
    """Only `prepare` and `discard` may be called while another thread is in a method."""

    scheduler: Scheduler
    runner: Runner
    sampler: Sampler
    handlers: Handlers
    drafting: Drafting | None
    workers: Workers
    commands: deque[tuple[str, Any]]
    sampling_graphs: SamplingGraphs | None = None
    between_tokens: Histogram = field(
        default_factory=lambda: _latency_histogram("inter_token_latency")
    )
    on_admit: Callable[[list[int]], None] | None = None
    """Gets the ids of the requests that are about to start."""
    _in_flight: _InFlight | None = None

    def prepare(self, new: NewRequest) -> Request:
        """Let the plugins check a request and get ready for it. Then `add` or `discard` it."""
        request = Request(new)
        try:
            self.handlers.prepare(request)
            self.sampler.prepare(request)
            foreign = self.sampler.foreign_processors(request)
            request.foreseeable = self.handlers.may_foresee(request, foreign)
        except BaseException:
            self.discard(request)
            raise
        return request

    def discard(self, request: Request) -> None:
        self.handlers.on_close(request)

    @property
    def busy(self) -> bool:
        return bool(self.scheduler.running or self.scheduler.waiting or self._in_flight)

    def step(self) -> list[Update]:
        """Enqueue one step, and return the results of the latest one that has finished.

        With overlap, the device runs this step's forward pass while the host commits the step
        before. Sampling comes after both, so logits processors always see the true history.
        """
        plan = self.scheduler.schedule()
        updates, self.scheduler.failed = self.scheduler.failed, []
        if plan is None:
            if self._in_flight is None and not updates:
                time.sleep(0.001)  # plugins are holding back all that waits
            return updates + self._commit()
        if self.on_admit is not None and plan.admitted:
            self.on_admit([request.id for request in plan.admitted])
        updates += self._run(plan)
        if not self.runner.settings.overlap:
            updates += self._commit()
        return updates

    def _run(self, plan: Plan) -> list[Update]:
        for request in plan.admitted:
            self.sampler.admit(request)
        if self.drafting is not None:
            self.scheduler.expect_drafts(plan, self.drafting.plan(plan))
        work, graphs = plan.work, self.sampling_graphs
        result, step, logits = self.runner.run(self._announce(work)), _InFlight(plan, []), None
        if graphs is not None and graphs.fits(work) and not self.runner.target.is_extended:
            step.samples = Samples(logprobs.download(graphs.sample(len(work.slots))))
        else:
            logits, step.prompt_scores = self.runner.read_out(work, result)
        updates = self._commit()
        self._sample(step, logits)
        return updates

    def _announce(self, work: Work) -> Work:
        while self.commands:
            work.commands.append(self.commands.popleft())
        self.workers.send(work)
        return work

    def _leave_in_flight(self, step: _InFlight) -> None:
        if self.runner.settings.device.type == "cuda":
            step.done = torch.cuda.Event()
            step.done.record()
        self._in_flight = step

    def _sample(self, step: _InFlight, logits: Logits | None) -> None:
        work = step.plan.work
        for row, foreseen in work.foreseen.items():
            step.plan.requests[row].drafts = foreseen
        if logits is not None:
            step.samples = self.sampler.sample(step.plan, logits)
            self.runner.accept(work, logits, step.samples.tokens)
            step.samples.tokens = logprobs.download(step.samples.tokens)
        if self.drafting is not None and (drafts := self.drafting.propose(step.plan)) is not None:
            self.runner.store_drafts(work, drafts)
            step.drafts = logprobs.download(drafts)
        self._leave_in_flight(step)
        if step.samples is not None and step.samples.interrupt is not None:
            raise StepInterrupted from step.samples.interrupt

    def _commit(self) -> list[Update]:
        step, self._in_flight = self._in_flight, None
        if step is None:
            return []
        if step.done is not None:
            step.done.synchronize()
        requests = step.plan.requests
        lengths = [len(request.token_ids) for request in requests]
        updates = self._read(step)
        self._count_tokens(requests, lengths)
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
                self.between_tokens.observe(now - then, count)

    def _read(self, step: _InFlight) -> list[Update]:
        work = step.plan.work
        tokens: list[int] = []
        scores: dict[int, Scores] = {}
        if step.samples is not None:
            tokens = step.samples.tokens.tolist()
            if work.is_one_token_each and not work.next_drafts and not step.samples.scores:
                return self.scheduler.commit_each(step.plan.requests, tokens)
            read = logprobs.read_all(step.samples.scores)
            scores = dict(zip(step.samples.scored_rows, read, strict=True))
        prompts = {s.row: p for s, p in zip(work.scoring, step.prompt_scores, strict=True)}
        proposed = iter(() if step.drafts is None else step.drafts.tolist())

        updates, end = [], 0
        rows = zip(step.plan.requests, work.counts.tolist(), work.samples.tolist(), strict=True)
        for row, (request, count, samples) in enumerate(rows):
            first, end = end, end + samples
            drafts = _until_none(next(proposed)) if samples and work.next_drafts else []
            if request.finish_reason:  # it ended after this step was scheduled
                continue
            verified = request.drafts[: samples - 1] if samples > 1 else None
            update = self.scheduler.commit(request, count, tokens[first:end], drafts)
            kept = update.token_ids
            if verified:
                self._count_drafts(request, verified, kept, row in work.foreseen)
            if first in scores and request.new.logprobs is not None:
                update.logprobs = [scores[first + j] for j in range(len(kept))]
            if row in prompts:
                update.prompt_logprobs = logprobs.read_all(prompts[row])
            if kept or update.finish_reason or update.prompt_logprobs:
                updates.append(update)
        return updates

    def _count_drafts(
        self, request: Request, drafts: list[int], kept: list[int], were_foreseen: bool
    ) -> None:
        accepted = sum(a == b for a, b in zip(drafts, kept, strict=False))
        if were_foreseen:
            self.scheduler.totals["foreseen_tokens"] += len(drafts)
            self.scheduler.totals["foreseen_tokens_accepted"] += accepted
        elif self.drafting is not None:
            self.drafting.observe(request, len(drafts), accepted)


class PoolingEngine(Engine):
    """The same loop for a model that embeds or classifies: a request ends with its prompt."""

    def _run(self, plan: Plan) -> list[Update]:
        texts, work = [request.new for request in plan.requests], plan.work
        work.per_token = [text.per_token for text in texts]
        work.pair_starts = [text.pair_start or len(text.prompt) for text in texts]
        pooled = logprobs.download(self.runner.pool(self._announce(work)))
        updates = self._commit()
        self._leave_in_flight(_InFlight(plan, [], pooled=pooled))
        return updates

    def _read(self, step: _InFlight) -> list[Update]:
        assert step.pooled is not None
        work, pooled, updates = step.plan.work, step.pooled.numpy(), []
        rows = zip(step.plan.requests, work.counts.tolist(), work.samples.tolist(), strict=True)
        end = 0
        for request, count, is_last in sorted(rows, key=lambda row: row[0].new.per_token):
            first, end = end, end + (count if request.new.per_token else is_last)
            if not request.finish_reason:
                update = self.scheduler.commit_pooled(request, count, bool(is_last))
                update.pooled = pooled[first:end].copy()
                updates += [update] if end > first or update.finish_reason else []
        return updates


class StepInterrupted(KeyboardInterrupt):
    """Ctrl-C hit a logits processor. The step was completed first, so the ranks still agree."""


def _until_none(drafts: list[int]) -> list[int]:
    return drafts[: drafts.index(-1)] if -1 in drafts else drafts
