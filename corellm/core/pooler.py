"""From hidden states to one row for each text, which may come in chunks."""

import numpy as np
import torch
from torch import Tensor

from corellm.core.executor import Pass
from corellm.core.plan import Work
from corellm.core.settings import Settings
from corellm.kernels.batch import upload


class Pooler:
    def __init__(self, settings: Settings, method: str) -> None:
        self._device, self._num_slots, self._method = settings.device, settings.max_num_seqs, method
        self._so_far: Tensor | None = None  # float32 [slots, hidden]

    def pool(self, work: Work, result: Pass) -> tuple[Tensor, Tensor]:
        """Return float32 rows, and their slots.

        First comes one for each text that ends in this step, then those of all `per_token` chunks.
        """
        per_token = np.array(work.per_token)
        last = upload(np.cumsum(work.counts)[(work.samples > 0) & ~per_token] - 1, self._device)
        tokens = upload(np.flatnonzero(np.repeat(per_token, work.counts)), self._device)
        if self._method == "lasttoken":
            pooled = result.hidden[last].float()
        else:
            pooled = self._accumulate(work, result)[result.slots[last]]
            length = result.positions[last, None] + 1
            if self._method == "mean":
                pooled /= length
            elif self._method == "mean_sqrt_len_tokens":
                pooled /= length.sqrt()
            elif self._method == "weightedmean":
                pooled /= length * (length + 1) / 2
        rows = torch.cat([pooled, result.hidden[tokens].float()])
        return rows, result.slots[torch.cat([last, tokens])]

    def _accumulate(self, work: Work, result: Pass) -> Tensor:
        hidden = result.hidden.float()
        if self._so_far is None:
            self._so_far = hidden.new_zeros(self._num_slots, hidden.shape[1])
        firsts = upload((np.cumsum(work.counts) - work.counts)[work.starts == 0], self._device)
        fresh = result.slots[firsts]
        if self._method in ("cls", "max"):
            self._so_far[fresh] = hidden[firsts]
            if self._method == "max":
                index = result.slots[:, None].expand_as(hidden)
                self._so_far.scatter_reduce_(0, index, hidden, "amax")
            return self._so_far
        if self._method == "weightedmean":
            hidden = hidden * (result.positions[:, None] + 1)
        return self._so_far.index_fill_(0, fresh, 0).index_add_(0, result.slots, hidden)
