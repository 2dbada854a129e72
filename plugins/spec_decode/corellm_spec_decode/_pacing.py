"""Chooses how many tokens to draft, so that speculation never costs much."""

from collections.abc import Sequence
from typing import Any

from corellm.plugins import PluginContext, Proposer, RequestView
from corellm_spec_decode._config import Config

# A step costs 1 + tokens / this, in units of reading the weights once.
_TOKENS_PER_WEIGHT_READ = {"cuda": 300, "cpu": 8}
_MEMORY = 0.9  # how much of the evidence survives a step that brings more
_LEAST_EVIDENCE = 1e-3  # Aging stops here, since trials that are never verified add no evidence.
_PROBE_GAPS = 4, 64  # steps between trials while drafting is off: the first gap, and a long one
_PROBE_SHARE = 0.0025  # Gaps go on growing until the trials' drafts cost this share of the steps.
_BACKLOG_SHARE = 0.05  # of the steps' cost, which is the most that catching up for trials may add
FROM_DEVICE = 2**31  # a start for a draft model's pass that the slot's true length always corrects


def weights_read(config: Any, layers: int = 0, vocab_size: int = 0) -> float:
    """About how many weights a pass reads: the model's, or with other `layers` and `vocab_size`."""
    config = config.get_text_config()
    hidden = getattr(config, "hidden_size", 1)
    layers = layers or getattr(config, "num_hidden_layers", 1)
    inner = getattr(config, "intermediate_size", None) or 4 * hidden
    return hidden * (layers * 3 * (hidden + inner) + (vocab_size or config.vocab_size))


class PacedProposer(Proposer):
    """Plans the draft length with the most tokens for its cost, at the recent acceptance rate.

    The costs are a model, not timings, so that a run is repeatable.
    """

    pass_cost = 0.0
    """What drafting one more token costs, as a share of a step of the target."""
    memory = _MEMORY
    """How much of the acceptance rate's evidence survives each verification."""
    worthwhile = 1.15
    """A predicted gain below this is within the error of the estimates."""

    def __init__(self, context: PluginContext, config: Config) -> None:
        self.max_drafts, self.config, self.engine = (
            config.num_speculative_tokens,
            config,
            context.engine,
        )
        self.probing = False
        self._per_token = 1 / _TOKENS_PER_WEIGHT_READ[self.engine.device.type]
        self._accepted, self._rejected = 1.5, 0.5  # a hopeful start
        self._asked, self._answered = 1.0, 1.0  # requests that could have had drafts, and had some
        self._faded, self._savings = 1.0, 0.0
        self._gap = self._until_probe = _PROBE_GAPS[0]

    def observe(self, request: RequestView, drafted: int, accepted: int) -> None:
        if self._faded > _MEMORY:  # A large batch counts as one step's evidence.
            self._accepted *= self.memory
            self._rejected *= self.memory
            self._faded *= self.memory
        self._accepted += accepted
        self._rejected += accepted < drafted
        self._answered += 1

    def plan(self, requests: Sequence[RequestView]) -> int:
        batch, self.probing, self._faded = len(requests), False, 1.0
        if batch > (self.config.disable_by_batch_size or batch):
            return 0
        if not self.config.adaptive:
            return self.max_drafts
        rate = self._accepted / (self._accepted + self._rejected)
        count = self._best_count(batch, rate, min(1, self._answered / self._asked))
        if count:
            self._gap = self._until_probe = max(_PROBE_GAPS[0], self._gap - 1)
        elif self._time_to_probe(requests):
            count, self.probing = 1, True
        return count

    def note_asked(self, requests: int) -> None:
        """Subclasses say how many requests they tried to draft for, in a step where they did."""
        self._asked = self._asked * _MEMORY + requests
        self._answered *= _MEMORY

    def backlog(self, requests: Sequence[RequestView]) -> float:
        """What a trial would first have to compute, in tokens of the target."""
        return 0

    def _time_to_probe(self, requests: Sequence[RequestView]) -> bool:
        batch = len(requests)
        plain, trial = (fixed + batch * self._per_token for fixed in (1, self.pass_cost))
        longest = max(_PROBE_GAPS[1], round(trial / plain / _PROBE_SHARE))
        self._until_probe = min(self._until_probe, longest) - 1
        self._savings += _BACKLOG_SHARE * plain
        if self._until_probe > 0 or not self._best_count(batch, 0.9, 1):
            return False  # not yet, or the batch fills the device however good the drafts are
        if (cost := self.backlog(requests) * self._per_token) > self._savings:
            return False
        self._savings -= cost
        self._gap = self._until_probe = min(2 * self._gap, longest)
        if self._accepted + self._rejected > _LEAST_EVIDENCE:  # What is known has aged.
            self._accepted *= 0.5
            self._rejected *= 0.5
        return True

    def _best_count(self, batch: int, rate: float, coverage: float) -> int:
        """`rate` is a draft token's chance, and `coverage` the share of requests that get any."""
        # A GPU schedules rows before it knows whether they hold drafts, and pays for all of them.
        rows = batch * (1 if self.engine.device.type == "cuda" else coverage)
        plain = 1 + batch * self._per_token
        best, best_gain, tokens = 0, self.worthwhile**coverage, 1.0
        room = self.engine.max_num_batched_tokens // batch - 1
        for count in range(1, min(self.max_drafts, room) + 1):
            tokens += coverage * rate**count
            gain = tokens / (1 + count * (rows * self._per_token / plain + self.pass_cost))
            if gain > best_gain:
                best, best_gain = count, gain
        return best
