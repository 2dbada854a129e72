"""Compares a matrix that an adapter saved with the base model's checkpoint.

The model itself would not do, since a rank may hold only a rounded shard of it.
"""

from collections.abc import Callable, Collection, Sequence
from pathlib import Path

import torch
from torch import Tensor

from corellm.layers import tensor_readers

_ROWS_AT_ONCE = 4096


def stored(
    files: Sequence[Path], names: Collection[str], rename: Callable[[str], str]
) -> Tensor | None:
    """A tensor that the model knows by one of `names`, if the checkpoint has any."""
    readers = tensor_readers(files).items()
    return next((read() for key, read in readers if rename(key) in names), None)


def changed_rows(base: Tensor | None, saved: Tensor) -> Tensor:
    """The rows of `saved` that are not the base's. Training may have rounded all of those."""
    fewest = torch.arange(len(saved))
    if base is None or base.shape[1:] != saved.shape[1:] or len(base) < len(saved):
        return fewest
    parts = base[: len(saved)].split(_ROWS_AT_ONCE), saved.split(_ROWS_AT_ONCE)
    for dtype in dict.fromkeys([base.dtype, torch.bfloat16, torch.float16]):
        differs = [
            (ours.to(dtype).to(saved.dtype) != theirs).any(dim=1)
            for ours, theirs in zip(*parts, strict=True)
        ]
        fewest = min(fewest, torch.cat(differs).nonzero()[:, 0], key=len)
        if not len(fewest):
            break
    return fewest
