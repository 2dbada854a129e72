"""Runs one model's forward pass over the slots, eagerly or from a CUDA graph."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from corellm.core.graphs import (
    Graphs,
    drop_cublas_workspaces,
    graph_sizes,
    padded_size,
    with_full_size,
)
from corellm.core.settings import Settings
from corellm.core.slots import Slots
from corellm.kernels.batch import Batch, upload
from corellm.kernels.tiles import SharedPrefixes, Tiler, offsets_within
from corellm.layers import Attention, CausalLM, Model, OutputHead
from corellm.plugins import ModelExtension
from corellm.plugins.discovery import blame

_COLUMNS = 4  # of a token's inputs: slot, bound on its request's start, shift, offset


class Pass(NamedTuple):
    """The result of a forward pass, by token. It is valid until the next one."""

    hidden: Tensor
    slots: Tensor
    positions: Tensor


@dataclass(frozen=True)
class _Shape:
    """All that a graph depends on."""

    size: int
    mixed: bool
    """Whether it has room for prompts and shared prefixes."""
    variant: tuple[bool, ...]
    """Which extensions are on."""


class Executor:
    def __init__(
        self,
        model: Model,
        vocab_size: int,
        slots: Slots,
        settings: Settings,
        extensions: dict[str, ModelExtension],
    ) -> None:
        self._model, self._vocab_size = model, vocab_size
        self._slots, self._settings, self._extensions = slots, settings, extensions
        self._layers = [a for a in model.modules() if isinstance(a, Attention) and a.causal]
        self._variant = (False,) * len(extensions)
        self._graphs: Graphs | None = None
        self.allocate_cache(0)
        self._tiler = self._make_tiler()
        budget = settings.max_num_batched_tokens
        self._sizes = {
            False: graph_sizes(settings.max_sampled_rows, 1),
            True: with_full_size(graph_sizes(budget, 32), budget),
        }

    @property
    def bytes_per_block(self) -> int:
        per_token = sum(2 * layer.kv_heads * layer.head_dim for layer in self._layers)
        return per_token * self._settings.block_size * self._settings.dtype.itemsize

    def allocate_cache(self, num_blocks: int) -> None:
        """Give each attention layer its KV for `num_blocks` blocks and the null block."""
        settings = self._settings
        tokens = (num_blocks + 1) * settings.block_size
        sizes = [2 * layer.kv_heads * tokens * layer.head_dim for layer in self._layers]
        pool = torch.empty(sum(sizes), device=settings.device, dtype=settings.dtype)
        for layer, cache in zip(self._layers, pool.split(sizes) if sizes else (), strict=True):
            layer._cache = layer._kernels.shape_cache(
                cache, layer.kv_heads, layer.head_dim, settings.block_size
            )

    def _make_tiler(self) -> Tiler | None:
        limits = self._settings.max_num_seqs, 1 + self._settings.max_drafts
        each = [a._kernels.tiler(a._cache, a.heads // a.kv_heads, *limits) for a in self._layers]
        tilers = [tiler for tiler in each if tiler is not None]
        if not tilers:
            return None
        narrow, wide = min(t.narrow_tokens for t in tilers), min(t.wide_tokens for t in tilers)
        return replace(tilers[0], narrow_tokens=narrow, wide_tokens=wide)

    def forward(
        self, slots: np.ndarray, starts: np.ndarray, counts: np.ndarray, shift: int = 0
    ) -> Pass:
        """Enqueue a pass over `counts[i]` tokens of each of `slots`.

        Each begins at its slot's last token plus `shift`, or at `starts[i]` if that comes first.
        """
        tokens, tiles = int(counts.sum()), self._cut(slots, starts, counts)
        mixed = any(len(kind) for kind in tiles[1:]) or tokens > self._settings.max_sampled_rows
        self._variant = self._variant_for(slots)
        padded = padded_size(self._sizes[mixed], tokens) if self._graphs else None
        shape = _Shape(padded or tokens, mixed, self._variant)
        inputs = self._pack(shape, slots, starts, counts, shift, tiles)
        if self._graphs is None or padded is None:
            used = [len(kind) for kind in tiles]
            return self._run(shape, upload(inputs, self._settings.device), counts, used)
        pinned = torch.from_numpy(inputs).pin_memory()
        self._inputs[: len(inputs)].copy_(pinned, non_blocking=True)
        self._graphs.replay(shape)
        return self.replayed(tokens)

    def replayed(self, tokens: int) -> Pass:
        """The first `tokens` rows of the buffers that every graph leaves its result in."""
        return Pass(self._hidden[:tokens], self._inputs[:tokens], self._positions[:tokens])

    def idle(self, tokens: int) -> None:
        """Fill those rows with padding, and turn every extension off."""
        self._inputs[:tokens], self._positions[:tokens] = self._slots.padding_slot, 0
        self._variant = (False,) * len(self._extensions)

    @property
    def is_extended(self) -> bool:
        """Whether the latest pass had an extension on."""
        return any(self._variant)

    @property
    def can_capture_logits(self) -> bool:
        """A model promises that only of `forward`, so its head must be our own."""
        is_ours = getattr(type(self._model), "logits", None) is CausalLM.logits
        head = getattr(self._model, "lm_head", None)
        return self._graphs is not None and is_ours and type(head) is OutputHead

    def logits(self, hidden: Tensor, slots: Tensor) -> Tensor:
        """Logits for some rows of the latest pass, which belong to `slots`."""
        self._bind(self._variant, slots)
        return self._model.logits(hidden)  # type: ignore[operator]

    def classify(self, hidden: Tensor, slots: Tensor) -> Tensor:
        """The same through a classification head."""
        self._bind(self._variant, slots)
        return self._model.classify(hidden.to(self._settings.dtype))

    def _cut(self, slots: np.ndarray, starts: np.ndarray, counts: np.ndarray) -> list[np.ndarray]:
        if self._tiler is None:
            return []
        shared = SharedPrefixes(self._slots.host_table, self._slots.block_size, slots)
        return list(self._tiler.cut(starts, counts, shared))

    def _variant_for(self, slots: np.ndarray) -> tuple[bool, ...]:
        variant = []
        for name, extension in self._extensions.items():
            with blame(name):
                variant.append(bool(extension.wants(slots.tolist())))
        return tuple(variant)

    def _bind(self, variant: tuple[bool, ...], slots: Tensor) -> None:
        for (name, extension), on in zip(self._extensions.items(), variant, strict=True):
            with blame(name):
                extension.bind(slots if on else None)

    def _pack(
        self,
        shape: _Shape,
        slots: np.ndarray,
        starts: np.ndarray,
        counts: np.ndarray,
        shift: int,
        tiles: list[np.ndarray],
    ) -> np.ndarray:
        """Lay out a pass's inputs as one array, so that they take one copy."""
        room = self._tiler.capacities(shape.size, shape.mixed) if self._tiler else ()
        inputs = np.zeros(_COLUMNS * shape.size + 3 * sum(room), np.int64)
        by_token, offsets = (
            inputs[: _COLUMNS * shape.size].reshape(_COLUMNS, -1),
            offsets_within(counts),
        )
        by_token[0] = self._slots.padding_slot
        by_token[0, : len(offsets)] = slots.repeat(counts)
        by_token[1, : len(offsets)] = starts.repeat(counts)
        by_token[2] = shift - 1
        by_token[3, : len(offsets)] = offsets
        at = by_token.size
        for kind, capacity in zip(tiles, room, strict=True):
            inputs[at : at + 3 * capacity][: kind.size] = kind.ravel()
            at += 3 * capacity
        return inputs

    def _run(
        self, shape: _Shape, inputs: Tensor, counts: np.ndarray, used: Sequence[int] = ()
    ) -> Pass:
        """Gather the tokens on the device, and run the model. This is what a graph records.

        Outside a graph, `used` cuts the lists of tiles to their true lengths.
        """
        state, size = self._slots, shape.size
        slots, bounds, shifts, offsets = inputs[: _COLUMNS * size].view(_COLUMNS, size)
        starts = torch.minimum(bounds, state.lengths[slots] + shifts)
        places = (starts + offsets).clamp_(0, state.tokens.shape[1] - 1)
        token_ids = state.tokens[slots, places].clamp_(0, self._vocab_size - 1)  # -1 is no draft
        blocks = state.block_table[slots, places // state.block_size]
        cache_index = torch.add(places % state.block_size, blocks, alpha=state.block_size)
        positions = places.clamp_(max=self._settings.max_model_len - 1)
        lists = inputs[_COLUMNS * size :]
        tiles = self._tiler.view(lists, size, shape.mixed, used) if self._tiler else None
        table = state.block_table, state.block_size
        batch = Batch(positions, slots, cache_index, *table, counts, tiles, state.pair_starts)
        self._bind(shape.variant, slots)
        return Pass(self._model(self._model.embed(token_ids), batch), slots, positions)

    def _idle_inputs(self, shape: _Shape) -> tuple[np.ndarray, np.ndarray]:
        """Inputs that are all padding, and the counts to go with them."""
        none = np.zeros(0, np.int64)
        return self._pack(shape, none, none, none, 0, self._cut(none, none, none)), none

    def _variants(self) -> list[tuple[bool, ...]]:
        return list(product((False, True), repeat=len(self._extensions)))

    def rehearse(self, size: int, mixed: bool = True) -> Pass:
        """Run `size` tokens of padding in every variant, to compile kernels and to take memory."""
        for variant in self._variants():
            self._variant, shape = variant, _Shape(size, mixed, variant)
            inputs, counts = self._idle_inputs(shape)
            result = self._run(shape, upload(inputs, self._settings.device), counts)
        return result

    def prepare(self) -> None:
        """Compile the kernels for steps of every kind, and capture the graphs."""
        for mixed, sizes in self._sizes.items():
            # Extensions and libraries may choose their kernels by size.
            for size in sizes:
                hidden = self.rehearse(size, mixed).hidden
        if not self._settings.graphs:
            return
        shapes = [
            _Shape(size, mixed, variant)
            for mixed, sizes in self._sizes.items()
            for size, variant in product(sizes, self._variants())
        ]
        shapes.sort(key=lambda shape: -shape.size)  # so that the later fit in the first's memory
        longest = max(len(self._idle_inputs(shape)[0]) for shape in shapes)
        self._inputs = hidden.new_zeros(longest, dtype=torch.int64)
        self._positions = hidden.new_zeros(shapes[0].size, dtype=torch.int64)
        self._hidden = hidden.new_zeros(shapes[0].size, *hidden.shape[1:])
        graphs = Graphs()
        torch.cuda.synchronize()
        drop_cublas_workspaces()
        for shape in shapes:
            graphs.capture(shape, partial(self._run_into_buffers, shape))
        drop_cublas_workspaces()
        self._graphs = graphs

    def _run_into_buffers(self, shape: _Shape) -> None:
        result = self._run(shape, self._inputs, np.zeros(0, np.int64))
        self._hidden[: shape.size] = result.hidden
        self._positions[: shape.size] = result.positions
