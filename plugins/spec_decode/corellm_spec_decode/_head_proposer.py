"""Drafts with a head that reads the target's hidden states."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from corellm.layers import upload
from corellm.plugins import DraftRuntime, DraftStep, ModelExtension
from corellm_spec_decode._eagle import Eagle, Eagle3
from corellm_spec_decode._head import Head
from corellm_spec_decode._mtp import Mtp
from corellm_spec_decode._pacing import FROM_DEVICE, PacedProposer, weights_read

_HEADS = {"eagle": Eagle, "eagle3": Eagle3, "mtp": Mtp}
_PASS_OVERHEAD = 0.03


class _Resting(ModelExtension):
    """It is on in the steps that draft nothing."""

    head: Head
    is_on = False

    def wants(self, slots: Sequence[int]) -> bool:
        return self.is_on

    def bind(self, slots: Tensor | None) -> None:
        self.head.only_caches = slots is not None


class HeadProposer(PacedProposer):
    """The head stores KV for every token that the target runs, even while nothing is drafted.

    So that KV always comes from the target's true states, and is ready for a prefix hit.
    """

    reads_next_token = True
    memory, worthwhile = 0.98, 1.05  # A head is right at a steady rate, which can be known well.
    _head: Head

    def attach(self, runtime: DraftRuntime) -> None:
        def build(*about: Any) -> Head:
            self._head = _HEADS[self.config.method](self.engine, runtime, *about)
            self._resting.head = self._head
            return self._head

        self._runtime, self._resting, config = runtime, _Resting(), self.engine.config
        source = self.config.model or None, self.config.revision
        self._model = runtime.load_model(*source, build, self._resting)
        share = weights_read(config, 1, self._head.choices) / weights_read(config)
        self.pass_cost = _PASS_OVERHEAD + share

    def propose(self, step: DraftStep) -> Tensor | None:
        lengths, firsts = self._runtime.lengths, np.cumsum(step.counts) - step.counts
        slots, firsts_there = upload(np.stack([step.slots, firsts]), lengths.device)
        starts, true_lengths = step.positions[firsts_there], lengths[slots]
        self._head.states[: len(step.positions)] = self._head.read(step.outputs)
        lengths[slots] = starts + 1  # as before the step, so that the same positions run
        self._resting.is_on = not step.num_drafts
        states = self._model.forward(step.slots, step.starts, step.counts)
        lengths[slots] = true_lengths
        if not step.num_drafts:
            return None
        # Drafts go on from the position that gave a request its newest token.
        rows = upload(np.flatnonzero(step.sampled), lengths.device)
        newest = (firsts_there + true_lengths - 2 - starts)[rows].clamp_(0, len(states) - 1)
        self.note_asked(len(rows))
        return self._draft(step.slots[step.sampled], slots[rows], states[newest], step.num_drafts)

    def _draft(self, slots: np.ndarray, index: Tensor, states: Tensor, count: int) -> Tensor:
        runtime, model = self._runtime, self._model
        starts, ones = np.full_like(slots, FROM_DEVICE), np.ones_like(slots)
        positions, drafts = runtime.lengths[index] - 1, list[Tensor]()
        for done in range(count):
            if done:
                positions = positions + 1
                runtime.tokens[index, positions] = drafts[-1].int()
                self._head.states[: len(slots)] = states
                states = model.forward(slots, starts, ones, shift=done - 1)
            drafts.append(runtime.sample(model.logits(states), slots, positions))
        return torch.stack(drafts, dim=1)
