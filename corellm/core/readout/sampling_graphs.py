"""Logits, sampling and the append to the slots as one CUDA graph, for decoding steps.

Launched one by one, these kernels take the host longer than they take the GPU.
"""

from functools import partial
from itertools import product

import numpy as np
import torch
from torch import Tensor

from corellm.core.execution.graphs import Graphs, graph_sizes, padded_size
from corellm.core.execution.model_runner import ModelRunner
from corellm.core.execution.slots import Slots
from corellm.core.readout.sampler import Sampler
from corellm.core.step import Needs, Step
from corellm.layers import Group

_MOST_ROWS = 512


class SamplingGraphs:
    """Every rank has these, since they hold collectives. Only rank 0 has a sampler."""

    def __init__(
        self, runner: ModelRunner, slots: Slots, sampler: Sampler | None, group: Group
    ) -> None:
        self._runner, self._slots, self._sampler, self._group = runner, slots, sampler, group
        self._results: list[Tensor] = []  # the tokens, and on rank 0 the three parts of the scores

    def capture(self, graphs: Graphs, max_rows: int) -> None:
        most = min(_MOST_ROWS, max_rows)
        # These include the forward graphs' sizes, so the padding that they read is always fresh.
        self._sizes = sorted({*graph_sizes(most, 1), *range(64, most, 16)})
        self._runner.fill_with_padding(most)
        sizes = self._sizes[::-1] if self._runner.capture_at_start else self._sizes[-1:]
        kinds = product(sizes, self._runner.variants, [Needs.EXTRAS, Needs.DRAW])
        work = {kind: partial(self._sample, *kind) for kind in kinds}
        for compile_kernels in work.values():
            compile_kernels()
        self._graphs = graphs.new_set()
        self._graphs.capture(work)

    def _sample(self, size: int, extensions: tuple[bool, ...], needs: Needs) -> None:
        self._runner.extensions_on, rows = extensions, self._runner.replayed(size)
        logits = self._runner.logits(rows.hidden, rows.slots)
        if self._sampler is None:
            results = [torch.empty_like(rows.positions)]
        else:
            results = self._sampler.sample_on_device(logits, rows, needs == Needs.EXTRAS)
        tokens = self._group.broadcast(results[0])
        self._slots.accept(rows.slots, rows.positions, tokens, np.ones(size, np.int64))
        self._results = self._results or results  # The first call is the largest, and is eager.
        for buffer, values in zip(self._results, results, strict=False):
            buffer[:size] = values

    def covers(self, step: Step) -> bool:
        """Whether the latest pass was a graph's, and no row needs the host."""
        fits = len(step.slots) <= self._sizes[-1] and step.needs != Needs.HOST
        return fits and self._runner.was_graph and step.is_plain_decode

    def sample(self, step: Step) -> list[Tensor]:
        """Sample from the latest forward pass. The next call overwrites the results."""
        rows = len(step.slots)
        size = padded_size(self._sizes, rows) or 0
        if (kind := (size, self._runner.extensions_on, step.needs)) in self._graphs:
            self._graphs[kind].replay()
        else:  # A capture runs nothing, so this step samples once.
            self._sample(*kind)
            self._graphs.capture({kind: partial(self._sample, *kind)})
        return [each[:rows] for each in self._results[: None if step.needs else 1]]
