"""Logits, sampling and the append to the slots as one CUDA graph, for plain decoding steps.

Launched one by one, they take the host longer than they take the GPU.
"""

from functools import partial

import numpy as np
import torch
from torch import Tensor

from corellm.core.executor import Executor
from corellm.core.graphs import Graphs, drop_cublas_workspaces, graph_sizes, padded_size
from corellm.core.plan import Work
from corellm.core.sampler import Sampler
from corellm.core.settings import Settings
from corellm.core.slots import Slots

_MOST_ROWS = 512


class SamplingGraphs:
    def __init__(
        self, settings: Settings, executor: Executor, slots: Slots, sampler: Sampler
    ) -> None:
        self._executor, self._slots, self._sampler = executor, slots, sampler
        most = min(_MOST_ROWS, settings.max_sampled_rows)
        # A step's size here is never above its forward pass's, whose padding rows it reads.
        self._sizes = sorted({*graph_sizes(most, 1), *range(64, most, 16)})
        self._tokens = slots.lengths.new_zeros(self._sizes[-1])
        self._graphs = Graphs()
        executor.idle(self._sizes[-1])
        for size in reversed(self._sizes):
            self._sample(size)
        torch.cuda.synchronize()
        drop_cublas_workspaces()
        for size in reversed(self._sizes):
            self._graphs.capture(size, partial(self._sample, size))
        drop_cublas_workspaces()

    def _sample(self, size: int) -> None:
        hidden, slots, positions = self._executor.replayed(size)
        logits = self._executor.logits(hidden, slots)
        self._tokens[:size] = tokens = self._sampler.draw_plain(logits, slots, positions)
        self._slots.accept(slots, positions, tokens, np.ones(size, np.int64))

    def fits(self, work: Work) -> bool:
        """Whether each request runs one token, and samples with no more than top-p."""
        fits = len(work.slots) <= self._sizes[-1] and work.is_one_token_each
        return fits and self._sampler.is_plain(work.slots)

    def sample(self, rows: int) -> Tensor:
        """Finish the executor's latest pass. The result is valid until the next call."""
        self._sampler.update_device()
        self._graphs.replay(padded_size(self._sizes, rows))
        return self._tokens[:rows]
