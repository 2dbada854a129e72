"""A step's tokens as the layers see them, and the way from the host to the device."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from corellm.kernels.tiles import Tiles

NULL_BLOCK = 0
"""No request owns this block. Padding tokens write their KV to it, and nothing reads it."""


def upload(array: np.ndarray, device: torch.device) -> Tensor:
    """Copy an array to `device` without waiting for it. The caller may reuse the array at once."""
    tensor = torch.from_numpy(array)
    if device.type == "cpu":
        return tensor.clone()
    # torch lends a pinned buffer again only once its copy has run, so steps cannot race on one.
    return tensor.pin_memory().to(device, non_blocking=True)


@dataclass
class Batch:
    """The tokens of one forward pass: request after request, then any padding."""

    positions: Tensor
    """int64 [tokens]"""
    slots: Tensor
    """int64 [tokens]"""
    cache_index: Tensor
    """int64 [tokens]: where in a layer's cache each token's key and value go."""
    block_table: Tensor
    """int32 [slots, blocks]"""
    block_size: int
    counts: np.ndarray
    """Tokens of each request. A CUDA graph cannot depend on it, and reads `tiles` instead."""
    tiles: Tiles | None = None

    @cached_property
    def spans(self) -> list[tuple[slice, Tensor]]:
        """Each request's tokens, and the cache index of all its keys. Waits for the device."""
        spans, first = [], 0
        positions, slots = self.positions.tolist(), self.slots.tolist()
        within = torch.arange(self.block_size, device=self.slots.device)
        for count in self.counts.tolist():
            length = positions[first] + count
            blocks = self.block_table[slots[first], : -(-length // self.block_size)]
            index = (blocks[:, None].long() * self.block_size + within).flatten()[:length]
            spans.append((slice(first, first + count), index))
            first += count
        return spans
