"""The device's side of the proposer contract. scheduling/drafts.py has the host's."""

from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from corellm._checkpoint import load_tokenizer
from corellm.core.execution.inputs import Rows
from corellm.core.execution.model_runner import Forward, ModelRunner
from corellm.core.execution.slots import Slots
from corellm.core.readout.sampler import Sampler
from corellm.core.scheduling.request import Plan
from corellm.plugins import DraftStep, Proposer
from corellm.plugins.discovery import blame


class LoadedDraftModel:
    """What a proposer sees as a DraftModel."""

    def __init__(self, config: Any, folder: Any, runner: ModelRunner) -> None:
        self.config, self._folder, self._runner = config, folder, runner

    @cached_property
    def tokenizer(self) -> Any:
        return load_tokenizer(self._folder, self.config)

    def forward(
        self, slots: np.ndarray, starts: np.ndarray, counts: np.ndarray, shift: int = 0
    ) -> Tensor:
        return self._runner.forward(Rows(slots, starts, counts, shift)).hidden

    def logits(self, hidden: Tensor) -> Tensor:
        return self._runner.logits(hidden, hidden.new_empty(0))  # No row belongs to a slot.


class CheckedProposer:
    """Calls a proposer, and lets nothing that it returns reach the model unchecked.

    The proposer sees this object as its DraftRuntime.
    """

    def __init__(
        self,
        plugin: str,
        proposer: Proposer,
        slots: Slots,
        sampler: Sampler,
        loader: Any,
    ) -> None:
        self._plugin, self._proposer, self._vocab_size = plugin, proposer, sampler.vocab_size
        self.tokens, self.lengths = slots.tokens, slots.lengths
        self.sample, self.target = sampler.draw, loader.target
        self.load_model, self.whole_weight = loader.load_model, loader.whole_weight
        with blame(plugin, ValueError):
            proposer.attach(self)

    def propose(self, plan: Plan, forward: Forward) -> Tensor | None:
        """Return int64 [rows that sample, `next_drafts`], with -1 where there is no draft."""
        step, device = plan.step, self.lengths.device
        sampled, outputs = step.samples > 0, {"hidden": forward.hidden, **forward.outputs}
        rows = plan.requests, step.slots, step.starts, step.counts, sampled
        shape = int(sampled.sum()), step.next_drafts
        with blame(self._plugin):
            about = DraftStep(*rows, shape[1], [*step.forced], outputs, forward.positions)
            drafts = self._proposer.propose(about)
            if drafts is None or step.next_drafts == 0:
                return self.lengths.new_full(shape, -1) if step.next_drafts else None
            if drafts.shape != shape or drafts.device != device:
                raise ValueError(
                    f"it proposed {list(drafts.shape)} drafts on {drafts.device}, and "
                    f"{list(shape)} on {device} were planned"
                )
        valid = (drafts >= 0) & (drafts < self._vocab_size)
        return torch.where(valid, drafts.long(), -1).contiguous()
