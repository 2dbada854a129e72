"""One rank's model and device state. Every rank makes the same calls in the same order."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from corellm.core import determinism, logprobs
from corellm.core.executor import Executor, Pass
from corellm.core.memory import MemoryBudget
from corellm.core.plan import Work
from corellm.core.pooler import Pooler
from corellm.core.settings import Pooling, Settings
from corellm.core.slots import Slots
from corellm.errors import PluginError
from corellm.kernels.batch import upload
from corellm.kernels.tiles import offsets_within
from corellm.layers import Attention, CausalLM, Encoder, Group, LayerContext
from corellm.layers.loading import load_weights
from corellm.plugins import AttentionBackend, ModelExtension
from corellm.plugins.discovery import blame


@dataclass
class Logits:
    """A forward pass's rows to sample, request after request."""

    values: Tensor
    slots: Tensor
    positions: Tensor


class Runner:
    def __init__(self, settings: Settings, group: Group, budget: MemoryBudget) -> None:
        self.settings, self.group, self._budget = settings, group, budget
        self._extensions: dict[str, ModelExtension] = {}
        self._executors: list[Executor] = []  # the target's, then any of a proposer
        self._attention: AttentionBackend | None = None
        self._pooler = Pooler(settings, settings.pooling.method) if settings.pooling else None

    def load(
        self, model_class: type, files: Sequence[Path], extensions: dict[str, ModelExtension]
    ) -> None:
        self._extensions = extensions
        if self.settings.attention_backend:
            name, backend = self.settings.attention_backend
            with blame(name, ValueError):
                self._attention = backend(self.settings)
        if self.settings.deterministic:
            determinism.check_settings(self.settings, extensions)
        with self._fitting("The weights and the plugins' buffers"):
            model = self._build(model_class, self.settings.config, files, self.group)
            for name, extension in extensions.items():
                with blame(name, ValueError, torch.OutOfMemoryError):
                    extension.attach(model)
            self.slots = Slots(self.settings)
            vocab_size = self.settings.vocab_size
            self.target = Executor(model, vocab_size, self.slots, self.settings, extensions)
        self._executors.append(self.target)

    def load_beside(self, model_class: type, config: Any, files: Sequence[Path]) -> Executor:
        """Load a second, unsharded model on this rank, whose KV uses the same block ids."""
        with self._fitting("The weights of both models"):
            model = self._build(model_class, config, files, Group())
        self._executors.append(Executor(model, config.vocab_size, self.slots, self.settings, {}))
        return self._executors[-1]

    def _build(self, model_class: type, config: Any, files: Sequence[Path], group: Group) -> Any:
        settings = self.settings
        where = settings.device, settings.dtype, settings.max_model_len, group
        context = LayerContext(*where, settings.deterministic, self._attention)
        with torch.random.fork_rng(devices=[]):  # torch's own layers draw initial weights
            model = model_class(context, config)
            if not isinstance(model, CausalLM | Encoder):
                raise PluginError(
                    f"{model_class.__name__} must subclass corellm.layers.CausalLM or Encoder."
                )
            sees_ahead = any(isinstance(m, Attention) and not m.causal for m in model.modules())
            if sees_ahead and not isinstance(model, Encoder):
                raise PluginError(
                    f"{model_class.__name__} has attention that is not causal, so it must subclass "
                    "corellm.layers.Encoder, whose texts run whole."
                )
            spare = _fit_head(model, config, settings.pooling) if settings.pooling else []
        self._budget.take_weights(
            settings.dtype.itemsize * sum(map(torch.numel, model.parameters()))
        )
        for parameter in model.requires_grad_(False).parameters():
            parameter.data = parameter.data.to(settings.device, settings.dtype)
        load_weights(model.to(settings.device).eval(), files, spare)
        return model

    @contextmanager
    def _fitting(self, what: str) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            # torch has an error type for this on a GPU, and only a message on the CPU.
            if not isinstance(error, torch.OutOfMemoryError) and "allocate memory" not in str(
                error
            ):
                raise
            raise self._budget.error(f"{what} need more memory than there is") from error

    def measure(self) -> int:
        """Return the number of KV blocks that fit beside all else."""
        bytes_per_block = sum(executor.bytes_per_block for executor in self._executors)
        if self.settings.device.type != "cuda":
            return self._budget.pool_blocks(bytes_per_block, 0)
        torch.cuda.empty_cache()
        at_rest = self._budget.used()
        with self._fitting("The largest steps"):
            self._rehearse_largest_pass()
        # The allocator now holds the largest pass's memory. The graphs take up to as much again.
        # Sampling holds the logits, a copy for logprobs, the temporaries of both, and a graph's.
        rows = 5 * self.settings.max_sampled_rows + 6 * logprobs.ROWS_AT_ONCE
        headroom = self._budget.used() - at_rest + rows * self.settings.vocab_size * 4
        return self._budget.pool_blocks(bytes_per_block, headroom)

    def _rehearse_largest_pass(self) -> None:
        for executor in self._executors:
            executor.rehearse(self.settings.max_num_batched_tokens)

    def start(self, num_blocks: int) -> None:
        """Allocate the KV pool. On a GPU, also compile the kernels and capture the graphs."""
        with self._fitting("The KV pool and the CUDA graphs"):
            for executor in self._executors:
                executor.allocate_cache(num_blocks)
            if self.settings.deterministic:
                determinism.check_model(self.target)
            if self.settings.device.type == "cuda":
                for executor in self._executors:
                    executor.prepare()
                    if self._pooler is not None:
                        continue
                    idle = executor.rehearse(self.settings.max_sampled_rows, mixed=False)
                    # Largest first, so that the allocator can cut every later size from these.
                    for rows in (len(idle.slots), 128, 64, 32, 16, 1):
                        executor.logits(idle.hidden[:rows], idle.slots[:rows])

    def run(self, work: Work) -> Pass:
        """Enqueue a step's forward pass."""
        for name, command in work.commands:
            with blame(name):
                self._extensions[name].execute(command)
        self.slots.update(work)
        return self.target.forward(work.slots, work.starts, work.counts)

    def pool(self, work: Work) -> Tensor:
        """Enqueue a pooling engine's step. Return float32 rows in the order of `Pooler.pool`."""
        assert self._pooler is not None and self.settings.pooling is not None
        rows, slots = self._pooler.pool(work, self.run(work))
        if self.settings.pooling.classifies and len(rows):
            return self.target.classify(rows, slots).float()
        return rows

    def read_out(
        self, work: Work, result: Pass
    ) -> tuple[Logits | None, list[list[logprobs.PendingScores]]]:
        """Return a pass's logits, and the prompt logprobs for each of `work.scoring`."""
        ends = np.cumsum(work.counts)
        scores = []
        for row, offset, tokens, alternatives in work.scoring:
            first = ends[row] - work.counts[row] + offset
            scores.append(self._score_prompt(result, range(first, first + tokens), alternatives))
        sampled = work.samples.sum()
        if sampled == 0:
            return None, scores
        if sampled < ends[-1]:
            rows = np.repeat(ends - work.samples, work.samples) + offsets_within(work.samples)
            index = upload(rows, self.settings.device)
            result = Pass(*(tensor[index] for tensor in result))
        values = self.target.logits(result.hidden, result.slots)
        return Logits(values, result.slots, result.positions), scores

    def _score_prompt(
        self, result: Pass, tokens: range, alternatives: int
    ) -> list[logprobs.PendingScores]:
        scores = []
        for first in tokens[:: logprobs.ROWS_AT_ONCE]:
            rows = slice(first, min(first + logprobs.ROWS_AT_ONCE, tokens.stop))
            hidden, slots, positions = (tensor[rows] for tensor in result)
            logits = self.target.logits(hidden, slots)  # every rank has a part in this
            if self.group.rank == 0:
                following = self.slots.tokens[slots, positions + 1]
                scores += logprobs.score(logits, following, alternatives)
        return scores

    def accept(self, work: Work, logits: Logits, sampled: Tensor | None) -> None:
        """Append rank 0's samples to the slots. The other ranks pass None."""
        sampled = torch.empty_like(logits.positions) if sampled is None else sampled
        self.slots.accept(
            logits.slots, logits.positions, self.group.broadcast(sampled), work.samples
        )

    def store_drafts(self, work: Work, drafts: Tensor | None) -> None:
        """Put rank 0's drafts in the slots. The other ranks pass None."""
        slots = upload(work.slots[work.samples > 0], self.settings.device)
        drafts = slots.new_empty(len(slots), work.next_drafts) if drafts is None else drafts
        self.slots.store_drafts(slots, self.group.broadcast(drafts))


def _fit_head(model: CausalLM | Encoder, config: Any, pooling: Pooling) -> list[str]:
    """Swap a generator's head for a classifier's or none. Return patterns for what goes unused."""
    if isinstance(model, Encoder):
        return []
    head = getattr(model, "lm_head", None)
    if head is not None:
        del model.lm_head
    if not pooling.classifies:
        return [r"(lm_head|score)\..*"]
    width = config.hidden_size if head is None else head.weight.shape[1]
    per_token = config.architectures[0].endswith("ForTokenClassification")
    model.score = nn.Linear(width, config.num_labels, bias=per_token)
    return [r"lm_head\..*"]
