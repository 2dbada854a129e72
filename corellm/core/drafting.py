"""The engine's side of the proposer contract."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from corellm._checkpoint import Checkpoint, Hub, context_length, load_tokenizer
from corellm.core.executor import Executor
from corellm.core.plan import Plan
from corellm.core.request import Request
from corellm.core.runner import Runner
from corellm.core.sampler import Sampler
from corellm.layers import CausalLM
from corellm.plugins import DraftStep, Proposer
from corellm.plugins.discovery import PluginSet, blame


class SecondModel:
    """A DraftModel."""

    def __init__(self, executor: Executor, config: Any, load_tokenizer: Callable[[], Any]) -> None:
        self._executor, self.config, self._load_tokenizer = executor, config, load_tokenizer

    @cached_property
    def tokenizer(self) -> Any:
        return self._load_tokenizer()

    def forward(
        self, slots: np.ndarray, starts: np.ndarray, counts: np.ndarray, shift: int = 0
    ) -> Tensor:
        return self._executor.forward(slots, starts, counts, shift).hidden

    def logits(self, hidden: Tensor) -> Tensor:
        return self._executor.logits(hidden, hidden.new_empty(0))  # it has no extensions to bind


class Runtime:
    """A DraftRuntime."""

    def __init__(self, runner: Runner, sampler: Sampler, plugins: PluginSet, hub: Hub) -> None:
        self._runner, self._plugins, self._hub = runner, plugins, hub
        self.tokens, self.lengths = runner.slots.tokens, runner.slots.lengths
        self.sample = sampler.draw
        self.has_models = False

    def load_model(self, model: str, revision: str | None = None) -> SecondModel:
        checkpoint = Checkpoint(model, self._hub, revision)
        model_class = self._plugins.model_class(checkpoint)
        if not issubclass(model_class, CausalLM):
            raise ValueError(f"{model} does not generate, so it cannot draft.")
        config, needed = checkpoint.config, self._runner.settings.max_model_len
        if (length := context_length(config)) and length < needed:
            raise ValueError(
                f"{model} supports {length} positions, and max_model_len is {needed}. Lower that."
            )
        executor = self._runner.load_beside(model_class, config, checkpoint.weight_files())
        self.has_models = True
        return SecondModel(executor, config, lambda: load_tokenizer(checkpoint.folder, config))


class Drafting:
    """Calls the proposer, and lets nothing that it returns reach the model unchecked."""

    def __init__(self, name: str, proposer: Proposer, runtime: Runtime, vocab_size: int) -> None:
        self._name, self._proposer, self._vocab_size = name, proposer, vocab_size
        self._like = runtime.lengths
        with blame(name, ValueError):
            proposer.attach(runtime)
        self.lookahead = proposer.max_drafts if runtime.has_models else 0
        self.verifications = self.drafted = 0
        self.accepted = [0] * proposer.max_drafts  # by a draft's place in its run

    def plan(self, plan: Plan) -> int:
        with blame(self._name):
            count = self._proposer.plan(plan.requests)
            if not 0 <= count <= self._proposer.max_drafts:
                raise ValueError(f"it planned {count} of {self._proposer.max_drafts} drafts")
        return count if plan.work.samples.any() else 0

    def propose(self, plan: Plan) -> Tensor | None:
        work = plan.work
        sampled = work.samples > 0
        shape = int(sampled.sum()), work.next_drafts
        rows = plan.requests, work.slots, work.starts, work.counts, sampled
        step = DraftStep(*rows, work.next_drafts, list(work.foreseen))
        with blame(self._name):
            drafts = self._proposer.propose(step)
            if work.next_drafts == 0:
                return None
            if drafts is None:
                return self._like.new_full(shape, -1)
            if drafts.shape != shape or drafts.device != self._like.device:
                raise ValueError(
                    f"it proposed {list(drafts.shape)} drafts on {drafts.device}, and "
                    f"{list(shape)} on {self._like.device} were planned"
                )
        valid = (drafts >= 0) & (drafts < self._vocab_size)
        return torch.where(valid, drafts.long(), -1).contiguous()

    def observe(self, request: Request, drafted: int, accepted: int) -> None:
        self.verifications += 1
        self.drafted += drafted
        for place in range(accepted):
            self.accepted[place] += 1
        with blame(self._name):
            self._proposer.observe(request, drafted, accepted)
