"""A forward pass's inputs: packed into one array on the host, and unpacked on the device."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from corellm.core.execution.cache_pool import CachePool
from corellm.core.execution.slots import Slots
from corellm.core.settings import Settings
from corellm.kernels.batch import Batch
from corellm.kernels.tiles import TILE_COLUMNS, SharedPrefixes, Tiler, offsets_within
from corellm.layers import Attention

_COLUMNS = 4  # for each token: its slot, a bound on its row's start, a shift, its offset in the row


class Rows(NamedTuple):
    """Row i has `counts[i]` tokens of `slots[i]`.

    It begins at min(`starts[i]`, the slot's length - 1 + `shift`). The host may not know the length
    yet, so `starts` is only an upper bound.
    """

    slots: np.ndarray
    starts: np.ndarray
    counts: np.ndarray
    shift: int = 0


NO_ROWS = Rows(*np.zeros((3, 0), np.int64))


class PassShape(NamedTuple):
    """All that a CUDA graph depends on."""

    size: int
    mixed: bool
    """Whether it has room for prompts and shared prefixes, or is for decoding alone."""
    extensions: tuple[bool, ...]
    """Which model extensions are on."""


class StepInputs:
    def __init__(
        self,
        settings: Settings,
        vocab_size: int,
        model: nn.Module,
        slots: Slots,
        cache: CachePool,
        is_draft: bool,
    ) -> None:
        self._settings, self._vocab_size = settings, vocab_size
        self._slots, self._cache = slots, cache
        self._tiler = _common_tiler(model, settings)
        # A plugin may shift a request's positions, and correct those of single prompt tokens with
        # `rotary_offsets`. A drafter gets no such inputs, so it must not get the shift either.
        self._is_shifted = not is_draft

    def tiles(self, rows: Rows) -> Sequence[np.ndarray]:
        """The lists of attention tiles for these rows, where the device's kernels use tiles."""
        if self._tiler is None:
            return []
        shared = SharedPrefixes(self._slots.host_tables[0], self._settings.block_size, rows.slots)
        return self._tiler.cut(rows.starts, rows.counts, None if self._cache.windows[0] else shared)

    def pack(self, shape: PassShape, rows: Rows, tiles: Sequence[np.ndarray]) -> np.ndarray:
        """Lay out the rows and their tiles as one array, which takes one copy to the device."""
        room = self._tiler.capacities(shape.size, shape.mixed) if self._tiler else ()
        packed = np.zeros(_COLUMNS * shape.size + TILE_COLUMNS * sum(room), np.int64)
        by_token = packed[: _COLUMNS * shape.size].reshape(_COLUMNS, -1)
        offsets = offsets_within(rows.counts)
        by_token[0] = self._slots.padding_slot
        by_token[0, : len(offsets)] = rows.slots.repeat(rows.counts)
        by_token[1, : len(offsets)] = rows.starts.repeat(rows.counts)
        by_token[2] = rows.shift - 1
        by_token[3, : len(offsets)] = offsets
        at = by_token.size
        for kind, capacity in zip(tiles, room, strict=True):
            packed[at : at + TILE_COLUMNS * capacity][: kind.size] = kind.ravel()
            at += TILE_COLUMNS * capacity
        return packed

    def unpack(
        self,
        shape: PassShape,
        packed: Tensor,
        named: Mapping[str, Tensor],
        counts: np.ndarray,
        used: Sequence[int],
    ) -> tuple[Tensor, Batch]:
        """Look up the token ids and the cache places in the slots. A graph can record this.

        Outside a graph, `used` cuts the lists of tiles to their true lengths.
        """
        state, size, block_size = self._slots, shape.size, self._settings.block_size
        slots, bounds, shifts, offsets = packed[: _COLUMNS * size].view(_COLUMNS, size)
        starts = torch.minimum(bounds, state.lengths[slots] + shifts)
        places = (starts + offsets).clamp_(0, state.tokens.shape[1] - 1)
        token_ids = state.tokens[slots, places].clamp_(0, self._vocab_size - 1)  # -1 is no draft
        tables = state.block_tables[: len(self._cache.windows)]
        blocks = tables[:, slots, places // block_size]
        cache_index = torch.add(places % block_size, blocks, alpha=block_size)
        positions = places.clamp_(max=self._settings.max_model_len - 1)
        lists = packed[_COLUMNS * size :]
        tiles = self._tiler.view(lists, size, shape.mixed, used) if self._tiler else None
        batch = Batch(positions, slots, cache_index[0], tables[0], block_size, counts, tiles, named)
        batch._position_shifts = state.position_shifts if self._is_shifted else None
        views = [*zip(cache_index, tables, strict=True)]
        if self._cache.stateful:
            batch.num_absorbed = torch.minimum(state.last_lengths[slots], starts)
            batch.num_known = state.last_lengths[slots] = state.lengths[slots]
            table = state.block_tables[len(views), :, :1]
            views.append((table[slots, 0].long(), table))
        if len(views) > 1:
            groups = [
                replace(batch, cache_index=index, block_table=table) for index, table in views
            ]
            batch._views = {layer: groups[n] for layer, n in self._cache.group_of.items()}
        return token_ids, batch


def scatter_inputs(
    by_row: Mapping[int, Mapping[str, Tensor]], counts: np.ndarray, size: int
) -> dict[str, Tensor]:
    """Join the rows' named inputs into [size, ...] tensors, with zeros for the other tokens."""
    named: dict[str, Tensor] = {}
    firsts = counts.cumsum() - counts
    for row, inputs in by_row.items():
        for name, values in inputs.items():
            if name not in named:
                named[name] = values.new_zeros(size, *values.shape[1:])
            named[name][firsts[row] :][: len(values)] = values
    return named


def _common_tiler(model: nn.Module, settings: Settings) -> Tiler | None:
    """One way to cut a step that suits every attention layer."""
    limits = settings.max_num_seqs, 1 + settings.max_drafts
    layers = [layer for layer in model.modules() if isinstance(layer, Attention) and layer.causal]
    tilers = [tiler for layer in layers if (tiler := layer._tiler(*limits))]
    if not tilers:
        return None
    narrow, wide = min(t.narrow_tokens for t in tilers), min(t.wide_tokens for t in tilers)
    fill = min(t.tiles_to_fill_device for t in tilers)
    return replace(tilers[0], narrow_tokens=narrow, wide_tokens=wide, tiles_to_fill_device=fill)
