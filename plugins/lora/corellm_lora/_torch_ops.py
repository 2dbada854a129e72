"""Applies adapters with plain torch: the CPU's path, and the reference for the kernels."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from corellm_lora._store import Store, matrices
from corellm_lora._targets import Target


@dataclass(frozen=True)
class Groups:
    order: Tensor | None
    """The rows that have an adapter, sorted by it. None if the spans index the rows as they are."""
    spans: list[tuple[int, slice]]
    """Each adapter's slot, and its run of rows."""


def group(store: Store, adapters: Tensor) -> Groups:
    """Gather the rows of each adapter, given each row's slot in the store."""
    slots, counts = adapters.unique_consecutive(return_counts=True)
    order = None
    if len(slots.unique()) < len(slots):
        ascending, order = adapters.sort(stable=True)
        slots, counts = ascending.unique_consecutive(return_counts=True)
        order = order[ascending < store.slots]
    runs = zip(slots.tolist(), counts.tolist(), counts.cumsum(0).tolist(), strict=True)
    return Groups(order, [(s, slice(end - n, end)) for s, n, end in runs if s < store.slots])


class Adapt:
    """Adds each row's adapter to one layer's result, in place."""

    def __init__(self, store: Store, targets: Sequence[Target]) -> None:
        self._store, self._targets = store, targets

    def __call__(self, x: Tensor, y: Tensor, groups: Groups) -> None:
        order = groups.order
        inputs, outputs = (x, y) if order is None else (x[order], y[order])
        for slot, rows in groups.spans:
            for target in self._targets:
                if target.index in self._store.entries[slot]:
                    self._add(slot, target, inputs[rows], outputs[rows, target.columns])
        if order is not None:
            y.index_copy_(0, order, outputs)

    def _add(self, slot: int, target: Target, x: Tensor, y: Tensor) -> None:
        store = self._store
        entry = store.entries[slot][target.index]
        a, b = matrices(store.weights[slot], entry, target)
        if target.is_embedding:
            ids = x - target.inputs.start
            own = ids.clamp(0, target.depth - 1)
            low = torch.where((ids == own)[:, None], a.T[own], 0)
        else:
            low = x @ a.T
        y.addmm_(low.to(y.dtype), b.to(y.dtype), alpha=store.scales[slot][target.index])
        if entry.gains:
            y.mul_(store.factors[slot, entry.gains : entry.gains + target.width])
