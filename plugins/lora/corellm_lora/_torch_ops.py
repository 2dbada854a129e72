"""Applies adapters with plain torch: the CPU's path, and the reference for the kernels."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from corellm_lora._store import Layout, Store, matrices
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


class _Views(NamedTuple):
    target: Target
    a: Tensor
    """[inputs, rank]"""
    b: Tensor
    """[rank, outputs]"""
    scale: float
    gains: Tensor | None


class Adapt:
    """Adds each row's adapter to one layer's result, in place."""

    def __init__(self, store: Store, targets: Sequence[Target]) -> None:
        self._store, self._targets = store, targets
        self._views: dict[int, tuple[Layout, list[_Views]]] = {}

    def __call__(self, x: Tensor, y: Tensor, groups: Groups) -> None:
        order = groups.order
        if order is None:
            inputs, outputs = x, y
        else:
            inputs, outputs = x.index_select(0, order), y.index_select(0, order)
        for slot, rows in groups.spans:
            own_inputs, own_outputs = inputs[rows], outputs[rows]
            for target, a, b, scale, gains in self._views_of(slot):
                low = _look_up(own_inputs, a, target) if target.is_embedding else own_inputs @ a
                result = own_outputs[:, target.columns].addmm_(low, b, alpha=scale)
                if gains is not None:
                    result.mul_(gains)
        if order is not None:
            y.index_copy_(0, order, outputs)

    def _views_of(self, slot: int) -> list[_Views]:
        """Kept from step to step, since making them takes longer than a small product does."""
        store, layout = self._store, self._store.layouts[slot]
        if slot not in self._views or self._views[slot][0] is not layout:
            views = []
            for target in self._targets:
                if entry := layout.entries.get(target.index):
                    a, b = matrices(store.weights[slot], entry, target)
                    gains = store.factors[slot, entry.gains :][: target.width]
                    scale = layout.scales[target.index]
                    views.append(_Views(target, a.T, b, scale, gains if entry.gains else None))
            self._views[slot] = layout, views
        return self._views[slot][1]


def _look_up(ids: Tensor, a: Tensor, target: Target) -> Tensor:
    """The rows of `a` for this rank's ids, and zeros for the others."""
    ids = ids - target.inputs.start
    own = ids.clamp(0, target.depth - 1)
    return torch.where((ids == own)[:, None], a[own], 0)
