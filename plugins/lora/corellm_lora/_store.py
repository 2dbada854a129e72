"""The device's copy of the adapters.

Each slot is one flat buffer, and a table says where an adapter's matrices lie in it. So addresses
stay fixed for CUDA graphs, a small rank pays for no padding, and a load is three copies.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from corellm_lora import _dora
from corellm_lora._targets import Target, Updates

ALIGNMENT = 16
"""Matrices begin at multiples of this many elements, which is the unit of their offsets."""


class Entry(NamedTuple):
    """A row of the table. The kernels read its fields by position."""

    rank: int = 0
    """0 where the adapter leaves the target alone."""
    a: int = 0
    """The offset of [rank, inputs] in the slot's weights."""
    b: int = 0
    """The offset of [rank, outputs], which is PEFT's B transposed."""
    gains: int = 0
    """Where DoRA's [outputs] begin among the slot's factors, or 0 without DoRA."""


@dataclass(frozen=True)
class Packed:
    """One rank's share of an adapter, laid out as a slot holds it."""

    weights: Tensor
    factors: Tensor
    """float32: each target's scale, and then any gains."""
    table: Tensor
    entries: dict[int, Entry]
    scales: list[float]

    def on_host(self) -> "Packed":
        """Wait for DoRA's gains, if a GPU computed any, so that this holds none of its memory."""
        return replace(self, factors=self.factors.cpu().pin_memory())


def _units(elements: int) -> int:
    return -(-elements // ALIGNMENT)


class Store:
    def __init__(
        self,
        targets: Sequence[Target],
        slots: int,
        max_rank: int,
        device: torch.device,
        dtype: torch.dtype,
    ) -> None:
        self.targets, self.slots, self.max_rank = targets, slots, max_rank
        size = sum(_units(max_rank * t.depth) + _units(max_rank * t.width) for t in targets)
        factors = _units(len(targets) + sum(target.width for target in targets))
        self.weights = torch.empty(slots, size * ALIGNMENT, device=device, dtype=dtype)
        self.factors = torch.zeros(slots, factors * ALIGNMENT, device=device, dtype=torch.float32)
        # One more slot stays empty, for rows that have no adapter.
        shape = slots + 1, len(targets), len(Entry._fields)
        self.table = torch.zeros(shape, device=device, dtype=torch.int32)
        self.entries: list[dict[int, Entry]] = [{} for _ in range(slots + 1)]
        self.scales: list[list[float]] = [[] for _ in range(slots)]

    def pack(self, updates: Updates) -> Packed:
        """Cut out this rank's share. This is the slow part of a load, and changes nothing."""
        entries, scales, gains = {}, [0.0] * len(self.targets), []
        end, next_gain = 0, len(scales)
        for index, update in sorted(updates.items()):  # ranks must meet in the same order
            target, rank, first_gain = self.targets[index], len(update.a), 0
            if update.magnitude is not None:
                gains.append(_dora.gains(target, update))
                first_gain, next_gain = next_gain, next_gain + target.width
            entries[index] = Entry(rank, end, end + _units(rank * target.depth), first_gain)
            end = entries[index].b + _units(rank * target.width)
            scales[index] = update.scale

        weights = self._on_host(end * ALIGNMENT, self.weights.dtype)
        for index, entry in entries.items():
            target, update = self.targets[index], updates[index]
            a, b = matrices(weights, entry, target)
            a.copy_(update.a[:, target.inputs])
            b.copy_(update.b[target.outputs].T)
        factors = self._on_host(len(scales), torch.float32)
        factors.copy_(torch.tensor(scales, dtype=torch.float32))
        if gains:
            factors = torch.cat([factors.to(self.factors.device, non_blocking=True), *gains])
        table = self._on_host(self.table[0].numel(), torch.int32).view(self.table[0].shape)
        table.copy_(torch.tensor([entries.get(i, Entry()) for i in range(len(scales))]))
        return Packed(weights, factors, table, entries, scales)

    def _on_host(self, size: int, dtype: torch.dtype) -> Tensor:
        return torch.empty(size, dtype=dtype, device="cpu", pin_memory=self.weights.is_cuda)

    def put(self, slot: int, packed: Packed) -> None:
        """Enqueue the copies, behind any step that still reads the slot's last adapter."""
        self.weights[slot, : len(packed.weights)].copy_(packed.weights, non_blocking=True)
        self.factors[slot, : len(packed.factors)].copy_(packed.factors, non_blocking=True)
        self.table[slot].copy_(packed.table, non_blocking=True)
        self.entries[slot], self.scales[slot] = packed.entries, packed.scales


def matrices(weights: Tensor, entry: Entry, target: Target) -> tuple[Tensor, Tensor]:
    """Views of [rank, inputs] and [rank, outputs] in one adapter's flat `weights`."""
    a = weights.narrow(0, entry.a * ALIGNMENT, entry.rank * target.depth)
    b = weights.narrow(0, entry.b * ALIGNMENT, entry.rank * target.width)
    return a.view(entry.rank, target.depth), b.view(entry.rank, target.width)
