"""Runs one model's forward pass over the slots, eagerly or from a CUDA graph."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from corellm.core.execution.cache_pool import CachePool
from corellm.core.execution.graphs import Graphs, GraphSet, graph_sizes, padded_size, with_full_size
from corellm.core.execution.inputs import NO_ROWS, PassShape, Rows, StepInputs, scatter_inputs
from corellm.core.execution.slots import Slots
from corellm.core.settings import Settings
from corellm.kernels.batch import pinned, upload
from corellm.layers import CausalLM, Embedding, Model, OutputHead
from corellm.plugins import ModelExtension
from corellm.plugins.discovery import blame


class Forward(NamedTuple):
    """The result of a forward pass, with a row for each token. The next pass may overwrite it."""

    hidden: Tensor
    slots: Tensor
    positions: Tensor
    outputs: Mapping[str, Tensor] = {}
    """What the model put in `Batch.outputs`."""

    def take(self, rows: Tensor | slice) -> "Forward":
        return Forward(self.hidden[rows], self.slots[rows], self.positions[rows])


class ModelRunner:
    def __init__(
        self,
        model: Model,
        vocab_size: int,
        cache: CachePool,
        slots: Slots,
        settings: Settings,
        extensions: dict[str, ModelExtension],
        is_draft: bool = False,
    ) -> None:
        self.model, self.cache = model, cache
        self._slots, self._settings, self._extensions = slots, settings, extensions
        self._inputs = StepInputs(settings, vocab_size, model, slots, cache, is_draft)
        self._all_off = self.extensions_on = (False,) * len(extensions)
        # Graphs cover no extension, each one alone, and all of them. Other mixes run eagerly.
        alone = [tuple(name == one for name in extensions) for one in extensions]
        self.variants = [*dict.fromkeys([self._all_off, *alone, (True,) * len(extensions)])]
        # An extension may count on its graphs being captured before its first step.
        self.capture_at_start = settings.capture_at_start or bool(extensions)
        budget = settings.max_num_batched_tokens
        self._sizes = {
            False: graph_sizes(settings.max_sampled_rows, 1),
            True: with_full_size(graph_sizes(budget, 32, per_doubling=8), budget),
        }
        self._graphs: GraphSet[PassShape] | None = None
        self.was_graph = False  # whether the latest pass was a graph's
        self._input_buffers: dict[str, Tensor] = {}  # the named inputs that mixed graphs read

    def embedding_width(self) -> int | None:
        """The width of `prompt_embeds`, or None if the model's `embed` is more than a lookup.

        If it also scales its result, nobody can tell whether a prompt's vectors are scaled too.
        """
        looked_up: list[Tensor] = []
        token_ids = torch.arange(1, 3, dtype=torch.int32, device=self._settings.device)
        self._bind_extensions(self._all_off, token_ids)
        with ExitStack() as hooks:
            for layer in self.model.modules():
                if isinstance(layer, Embedding | torch.nn.Embedding):
                    hook = layer.register_forward_hook(lambda *io: looked_up.append(io[2].clone()))
                    hooks.enter_context(hook)
            embedded = self.model.embed(token_ids)
        return embedded.shape[1] if any(embedded.equal(rows) for rows in looked_up) else None

    def declare_input(self, name: str, shape: Sequence[int], dtype: torch.dtype) -> None:
        """Have the graphs take a named input. A step with any other input runs eagerly."""
        rows = self._sizes[True][-1], *shape
        self._input_buffers[name] = torch.zeros(rows, dtype=dtype, device=self._settings.device)

    def forward(
        self,
        rows: Rows,
        inputs: Mapping[int, Mapping[str, Tensor]] = {},
        encoded: Mapping[str, Tensor] = {},
    ) -> Forward:
        """Enqueue a pass. `inputs` has the named inputs of some of the rows.

        `encoded` has more for the whole step, which are on the device already.
        """
        tokens, tiles = int(rows.counts.sum()), self._inputs.tiles(rows)
        mixed = any(map(len, tiles[1:])) or tokens > self._settings.max_sampled_rows or bool(inputs)
        self.extensions_on = on = self._wanted_extensions(rows.slots)
        size = padded_size(self._sizes[mixed], tokens) if self._graphs and not encoded else None
        named = scatter_inputs(inputs, rows.counts, size or tokens) if inputs else {}
        is_captured = on in self.variants and named.keys() <= self._input_buffers.keys()
        self.was_graph = bool(size and is_captured)
        if not (self._graphs and size and is_captured):
            shape, device = PassShape(tokens, mixed, on), self._settings.device
            packed = upload(self._inputs.pack(shape, rows, tiles), device)
            named = {name: upload(values[:tokens], device) for name, values in named.items()}
            for name, values in encoded.items():  # Each has zeros for the other's tokens.
                named[name] = named[name] + values if name in named else values
            return self._run(shape, packed, named, rows.counts, [len(kind) for kind in tiles])
        if (shape := PassShape(size, mixed, on)) not in self._graphs:
            self.rehearse(size, mixed)
            self._graphs.capture({shape: partial(self._run_into_buffers, shape)})
        packed = pinned(torch.from_numpy(self._inputs.pack(shape, rows, tiles)))
        self._packed[: len(packed)].copy_(packed, non_blocking=True)
        for name, buffer in self._input_buffers.items() if mixed else ():
            if name in named:
                buffer[:size].copy_(pinned(named[name]), non_blocking=True)
            else:
                buffer[:size].zero_()
        self._graphs[shape].replay()
        return self.replayed(tokens)

    def replayed(self, tokens: int) -> Forward:
        """The first `tokens` rows of the buffers that every graph leaves its result in."""
        hidden, _, positions, outputs = self._result
        outputs = {name: values[:tokens] for name, values in outputs.items()}
        return Forward(hidden[:tokens], self._packed[:tokens], positions[:tokens], outputs)

    def fill_with_padding(self, tokens: int) -> None:
        """Make those rows of the graphs' result padding."""
        self._packed[:tokens], self._result.positions[:tokens] = self._slots.padding_slot, 0

    @property
    def _has_plain_head(self) -> bool:
        is_ours = getattr(type(self.model), "logits", None) is CausalLM.logits
        return is_ours and type(getattr(self.model, "lm_head", None)) is OutputHead

    @property
    def can_capture_logits(self) -> bool:
        """A model promises only that its `forward` can be captured, so the head must be our own."""
        return bool(self._graphs) and self._has_plain_head

    def logits(self, hidden: Tensor, slots: Tensor) -> Tensor:
        """Logits for some rows of the latest pass. Only rank 0 is sure to get every column."""
        self._bind_extensions(self.extensions_on, slots)
        if self._has_plain_head:
            return self.model.lm_head(hidden, everywhere=False)  # type: ignore[operator]
        return self.model.logits(hidden)  # type: ignore[operator]

    def classify(self, hidden: Tensor, slots: Tensor) -> Tensor:
        """The same through a classification head."""
        self._bind_extensions(self.extensions_on, slots)
        return self.model.classify(hidden.to(self._settings.dtype))

    def _wanted_extensions(self, slots: np.ndarray) -> tuple[bool, ...]:
        wanted = []
        for name, extension in self._extensions.items():
            with blame(name):
                wanted.append(bool(extension.wants(slots.tolist())))
        return tuple(wanted)

    def _bind_extensions(self, wanted: tuple[bool, ...], slots: Tensor) -> None:
        for (name, extension), on in zip(self._extensions.items(), wanted, strict=True):
            with blame(name):
                extension.bind(slots if on else None)

    def _run(
        self,
        shape: PassShape,
        packed: Tensor,
        named: Mapping[str, Tensor],
        counts: np.ndarray = NO_ROWS.counts,
        used_tiles: Sequence[int] = (),
    ) -> Forward:
        """The work of a pass on the device. This is what a graph records."""
        token_ids, batch = self._inputs.unpack(shape, packed, named, counts, used_tiles)
        self._bind_extensions(shape.extensions, batch.slots)
        x = self.model.embed(token_ids)
        if "embeds" in named:
            x = torch.where(named["has_embeds"][:, None], named["embeds"], x)
        return Forward(self.model(x, batch), batch.slots, batch.positions, batch.outputs)

    def _padding(self, shape: PassShape) -> np.ndarray:
        return self._inputs.pack(shape, NO_ROWS, self._inputs.tiles(NO_ROWS))

    def rehearse(self, size: int, mixed: bool = True) -> Forward:
        """Run `size` tokens of padding in every variant, to compile kernels and to take memory."""
        for on in self.variants:
            self.extensions_on, shape = on, PassShape(size, mixed, on)
            result = self._run(shape, upload(self._padding(shape), self._settings.device), {})
        return result

    def compile_and_capture(self, graphs: Graphs) -> None:
        """Compile the kernels for steps of every size and kind, and capture the graphs."""
        # The largest come first, so that the others fit in their memory.
        every = sorted([(n, mixed) for mixed, sizes in self._sizes.items() for n in sizes])[::-1]
        kinds = every if self.capture_at_start else every[:1]  # `forward` captures what is missing.
        for size, mixed in kinds[::-1]:  # Libraries may choose their kernels by size.
            sample = self.rehearse(size, mixed)
        if not self._settings.graphs:
            return

        def buffer(like: Tensor) -> Tensor:
            return like.new_zeros(every[0][0], *like.shape[1:])

        longest = max(len(self._padding(PassShape(*kind, self._all_off))) for kind in every)
        self._packed = sample.slots.new_zeros(longest)
        outputs = {name: buffer(values) for name, values in sample.outputs.items()}
        self._result = Forward(buffer(sample.hidden), self._packed, buffer(sample.slots), outputs)
        self._graphs = graphs.new_set()
        shapes = [PassShape(*kind, on) for kind in kinds for on in self.variants]
        self._graphs.capture({shape: partial(self._run_into_buffers, shape) for shape in shapes})

    def compile_head(self) -> None:
        """The most rows come first, so that torch can cut every later size from their memory."""
        padding = self.rehearse(self._settings.max_sampled_rows, mixed=False)
        smaller = (128, 64, 32, 16, 1) if self.capture_at_start else ()
        for rows in (len(padding.slots), *smaller):
            self.logits(padding.hidden[:rows], padding.slots[:rows])

    def _run_into_buffers(self, shape: PassShape) -> None:
        size, buffers = shape.size, self._input_buffers if shape.mixed else {}
        result = self._run(shape, self._packed, {k: v[:size] for k, v in buffers.items()})
        self._result.hidden[:size], self._result.positions[:size] = result.hidden, result.positions
        for name, buffer in self._result.outputs.items():
            buffer[:size] = result.outputs[name]
