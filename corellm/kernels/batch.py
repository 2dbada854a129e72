"""A step's tokens as the layers see them, and the way from the host to the device."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from corellm.kernels.tiles import Tiles

NULL_BLOCK = 0
"""No request owns this block. Padding tokens write their KV to it, and nothing reads it."""


def upload(array: np.ndarray | Tensor, device: torch.device) -> Tensor:
    """Copy an array to `device` without waiting for it. The caller may reuse the array at once."""
    tensor = array if isinstance(array, Tensor) else torch.from_numpy(array)
    if device.type == "cpu":
        return tensor.clone()
    return pinned(tensor).to(device, non_blocking=True)


def pinned(tensor: Tensor) -> Tensor:
    """A copy that a GPU can fetch. `pin_memory` is slower, since it asks the driver first.

    torch lends a pinned buffer again only once it has been fetched, so steps cannot race on one.
    """
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=True).copy_(
        tensor
    )


class Sequences(NamedTuple):
    """A step by request, all int32. It ends with as many empty requests as its size requires."""

    bounds: Tensor
    """[requests + 1]: where each request's tokens begin, and where the last's end."""
    lengths: Tensor
    """[requests]: each request's keys, this step's included."""
    block_table: Tensor
    """[requests, blocks]"""


@dataclass
class Batch:
    """The tokens of one forward pass: request after request, then any padding."""

    positions: Tensor
    """int64 [tokens]"""
    slots: Tensor
    """int64 [tokens]"""
    cache_index: Tensor
    """int64 [tokens]: each token's `block * block_size + offset`, or its request's state's row."""
    block_table: Tensor
    """int32 [slots, blocks]. For a layer with a state, column 0 holds the state's row."""
    block_size: int
    counts: np.ndarray
    """Tokens of each request. A CUDA graph cannot depend on it, and reads `tiles` instead."""
    tiles: Tiles | None = None
    inputs: Mapping[str, Tensor] = field(default_factory=dict)
    """[tokens, ...] values that prompts bring beside their ids. Other tokens have zeros."""
    outputs: dict[str, Tensor] = field(default_factory=dict)
    """A model may put [tokens, ...] results here, beside the hidden states that it returns."""
    num_known: Tensor | None = None
    """int64 [tokens], for a model with states: its request's length. Later tokens are drafts."""
    num_absorbed: Tensor | None = None
    """Likewise, the tokens that a state has taken in. Any up to this step's are accepted drafts."""
    _position_shifts: Tensor | None = None
    """int64 [slots]"""
    _rotations: dict[object, tuple[Tensor, Tensor]] = field(default_factory=dict)
    _views: Mapping[object, "Batch"] = field(default_factory=dict)

    def for_layer(self, layer: object) -> "Batch":
        """The same tokens, with the `block_table` and `cache_index` of that layer's cache.

        Call this on the batch that the model was given, and hand that one on to other layers.
        """
        return self._views.get(layer, self)

    @cached_property
    def token_types(self) -> Tensor:
        """int64 [tokens]: 1 in the second text of a pair, and 0 elsewhere."""
        given = self.inputs.get("token_types")
        return torch.zeros_like(self.positions) if given is None else given

    @cached_property
    def bounds(self) -> Tensor:
        """int64 [requests + 1]: where each request's tokens begin, and where the last's end."""
        return upload(np.append(0, np.cumsum(self.counts)), self.slots.device)

    @cached_property
    def sequences(self) -> Sequences:
        """Found on the device, so that a CUDA graph may use it."""
        slots, padding = self.slots, len(self.block_table) - 1
        most = min(len(slots), padding)
        is_first = slots.diff(prepend=slots[:1] - 1) != 0
        owners = (is_first.cumsum(0) - 1).masked_fill_(slots == padding, most)
        counts = slots.new_zeros(most + 1).scatter_add_(0, owners, torch.ones_like(slots))[:most]
        bounds = torch.nn.functional.pad(counts.cumsum(0), (1, 0))
        firsts = bounds[:-1].clamp(max=len(slots) - 1)
        lengths = (self.positions[firsts] + counts) * (counts > 0)
        return Sequences(bounds.int(), lengths.int(), self.block_table[slots[firsts]])

    @cached_property
    def _num_tokens(self) -> int:
        """Without the padding."""
        return int(self.counts.sum())

    @cached_property
    def _longest(self) -> int:
        """The length of the longest sequence. Waits for the device."""
        return int(self.positions.max()) + 1

    @cached_property
    def _packed(self) -> list[Tensor]:
        """`cache_index`, `positions` and `slots`, sure to be contiguous and int64."""
        return [x.long().contiguous() for x in (self.cache_index, self.positions, self.slots)]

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
