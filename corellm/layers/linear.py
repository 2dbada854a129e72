"""Layers whose weight matrix is split over the ranks."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from corellm.errors import ModelLoadError
from corellm.kernels.reference import ACTIVATIONS, Gain
from corellm.layers.context import LayerContext
from corellm.layers.norm import is_plain
from corellm.layers.stages import modules_elsewhere
from corellm.layers.storage import Storage
from corellm.layers.stored import StoredTensor

Norm = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Projection:
    """One matrix of the checkpoint, and this rank's part of it. A fused layer holds several."""

    name: str
    """Its module's name in the checkpoint, such as "model.layers.0.self_attn.q_proj".

    A matrix that is stored fused gives several projections of one name, with different `rows`.
    """
    shape: tuple[int, int]
    """The whole matrix: [outputs, inputs], or [vocabulary, hidden] for an embedding."""
    rows: slice
    columns: slice
    offset: int = 0

    @property
    def local(self) -> slice:
        """The rows of `layer.weight` that hold `matrix[rows, columns]`."""
        return slice(self.offset, self.offset + self.rows.stop - self.rows.start)


class LayerHook(Protocol):
    """How a model extension changes a layer: append one to `layer.hooks`."""

    @property
    def active(self) -> bool:
        """While no hook is active, the layer is free to use fused kernels."""

    def __call__(self, x: Tensor, y: Tensor) -> Tensor:
        """Return the new `y`, which may be changed in place.

        `y` is this rank's `x @ weight.T`, before the bias, the activation and any sum over ranks.
        For an embedding, `x` is the token ids, and `y` is zero for those of other ranks.
        """


class ShardedLayer(nn.Module):
    """A weight made of one or more of the checkpoint's matrices, stacked by rows."""

    is_routed = False
    """Whether it holds experts, of which each token takes only some."""
    takes_hooks = True

    def __init__(self, context: LayerContext, parts: Sequence[Projection], bias: bool) -> None:
        super().__init__()
        self._parts, rows = [], 0
        for part in parts:
            self._parts.append(replace(part, offset=rows))
            rows += part.rows.stop - part.rows.start
        columns = parts[0].columns
        self.weight: Any = context._matrix(rows, columns.stop - columns.start)
        self.storage: Storage | None = None
        self.bias = context.parameter(rows) if bias else None
        self.hooks: list[LayerHook] = []
        self.group = context.group
        self._kernels = context._kernels

    def use_storage(self, storage: Storage) -> None:
        """Keep the weight in a plugin's form. A WeightFormat calls this."""
        del self.weight
        self.storage, self.weight = storage, storage.weight

    def stored_tensors(self, path: str) -> Iterator[StoredTensor]:
        if self.storage is not None:
            yield from self.storage.stored_tensors()
        for part in self._named_parts(path):
            where = part.rows, part.columns
            if self.storage is None:
                weight = self.weight[part.local]
                yield StoredTensor(f"{part.name}.weight", part.shape, weight, where)
            if self.bias is not None:
                bias = self.bias[part.local]
                yield StoredTensor(f"{part.name}.bias", part.shape[:1], bias, where[:1])
        for name, tensor in self.state_dict(keep_vars=True).items():  # those that a subclass adds
            if name not in ("weight", "bias") and "." not in name:
                yield StoredTensor(f"{path}.{name}", tuple(tensor.shape), tensor)

    def _named_parts(self, path: str) -> list[Projection]:
        """In the checkpoint, a fused layer's parts are its siblings."""
        parent = path[: path.rfind(".") + 1]
        return [replace(p, name=parent + p.name if p.name else path) for p in self._parts]

    def _product(
        self,
        x: Tensor,
        bias: Tensor | None = None,
        norm: Gain | None = None,
        gate: str | None = None,
        offset: float = 0.0,
    ) -> Tensor:
        if self.storage is None:
            return self._kernels.project(x, self.weight, bias, norm, gate, offset)
        return self.storage.project(x, bias, norm, gate)

    def _logits(self, x: Tensor) -> Tensor:
        """The result in float32, which a plain weight gives without rounding it to 16 bits."""
        if self.bias is None and self.storage is None and not self._hooked():
            return self._kernels.logits(x, self.weight)
        return _project(self, x, None).float()

    def _hooked(self) -> bool:
        return bool(self.hooks) and any(hook.active for hook in self.hooks)

    def _run_hooks(self, x: Tensor, y: Tensor) -> Tensor:
        for hook in self.hooks:
            if hook.active:
                y = hook(x, y)
        return y


def projections(
    model: nn.Module, experts: bool = False, all_stages: bool = False
) -> list[tuple[ShardedLayer, Projection]]:
    """Every checkpoint matrix that this rank has a part of, with its layer.

    `experts` adds the layers that take no hooks, such as this rank's experts. `all_stages` adds
    those of other pipeline stages, which never run here, so that every rank gets the same list.
    """
    elsewhere = modules_elsewhere(model) if all_stages else {}
    return [
        (layer, part)
        for name, own in model.named_modules()
        for path, layer in (
            elsewhere[name].named_modules(prefix=name) if name in elsewhere else [(name, own)]
        )
        if isinstance(layer, ShardedLayer) and (experts or layer.takes_hooks)
        for part in layer._named_parts(path)
    ]


def check_activation(name: str | None) -> None:
    if name not in ACTIVATIONS:
        raise ModelLoadError(
            f"Activation {name!r} is not supported. These are: {', '.join(ACTIVATIONS)}."
        )


def _by_rows(name: str, outputs: int, inputs: int, rows: slice) -> Projection:
    return Projection(name, (outputs, inputs), rows, slice(0, inputs))


def _within_one_matrix(parts: Sequence[Projection], name: str = "") -> list[Projection]:
    """The same parts, for a checkpoint that stacks them under `name`, or their layer's own."""
    total, start, stacked = sum(part.shape[0] for part in parts), 0, []
    for part in parts:
        rows = slice(start + part.rows.start, start + part.rows.stop)
        stacked.append(_by_rows(name, total, part.shape[1], rows))
        start += part.shape[0]
    return stacked


class ColumnLinear(ShardedLayer):
    """A linear layer whose outputs are split over the ranks.

    `outputs` is a size, or the names and sizes of several matrices to fuse. A matrix with several
    sizes has as many parts, which are each split. With `gated`, there are two matrices, and the
    second is multiplied by the activation of the first. With `stored_fused`, the checkpoint holds
    them as one matrix, under this layer's name.
    """

    def __init__(
        self,
        context: LayerContext,
        inputs: int,
        outputs: int | Mapping[str, int | tuple[int, ...]],
        *,
        bias: bool = False,
        activation: str | None = None,
        gated: bool = False,
        stored_fused: bool = False,
    ) -> None:
        parts = []
        for name, given in ({"": outputs} if isinstance(outputs, int) else outputs).items():
            sizes = given if isinstance(given, tuple) else (given,)
            own = [_by_rows(name, size, inputs, context.group.share(size)) for size in sizes]
            parts += _within_one_matrix(own, name)
        super().__init__(context, _within_one_matrix(parts) if stored_fused else parts, bias)
        if gated or activation is not None:
            check_activation(activation)
        self._activation, self._gated = activation, gated

    def forward(self, x: Tensor, norm: Norm | None = None) -> Tensor:
        """`activation(linear(norm(x)))`, in one call so that the kernels may be fused."""
        if self._gated or self._activation is None:
            return _project(self, x, norm, self._activation)
        return ACTIVATIONS[self._activation](_project(self, x, norm))


class QKVLinear(ShardedLayer):
    """The query, key and value projections, fused, and split over the ranks by head.

    With `stored_fused`, the checkpoint holds them as one matrix, under this layer's name. With
    `query_dim`, a query head has that many outputs in place of `head_dim`. With fewer `names`,
    the last projections are left out.
    """

    def __init__(
        self,
        context: LayerContext,
        inputs: int,
        heads: int,
        kv_heads: int,
        head_dim: int,
        *,
        bias: bool = False,
        names: tuple[str, ...] = ("q_proj", "k_proj", "v_proj"),
        stored_fused: bool = False,
        query_dim: int | None = None,
    ) -> None:
        check_heads(heads, kv_heads, context.group.size)
        parts, dims = [], (query_dim or head_dim, head_dim, head_dim)
        for name, total, dim in zip(names, (heads, kv_heads, kv_heads), dims, strict=False):
            # Where ranks outnumber KV heads, neighbouring ranks hold copies of the same one.
            first = context.group.rank * total // context.group.size
            last = first + max(1, total // context.group.size)
            parts.append(_by_rows(name, total * dim, inputs, slice(first * dim, last * dim)))
        super().__init__(context, _within_one_matrix(parts) if stored_fused else parts, bias)

    def forward(self, x: Tensor, norm: Norm | None = None) -> Tensor:
        """`linear(norm(x))`: this rank's query heads, then its key heads, then its value heads."""
        return _project(self, x, norm)


def _project(layer: ShardedLayer, x: Tensor, norm: Norm | None, gate: str | None = None) -> Tensor:
    is_hooked = layer._hooked()
    if is_plain(norm) and not is_hooked and (layer.storage is None or not norm._offset):
        return layer._product(x, layer.bias, (norm.weight, norm.eps), gate, norm._offset)
    x = x if norm is None else norm(x)
    if not is_hooked:
        return layer._product(x, layer.bias, None, gate)
    y = layer._run_hooks(x, layer._product(x))
    y = y if layer.bias is None else y.add_(layer.bias)
    return y if gate is None else layer._kernels.gate(y, gate)


def check_heads(heads: int, kv_heads: int, ranks: int) -> None:
    def fits(size: int) -> bool:
        return heads % size == 0 and (kv_heads % size == 0 or size % kv_heads == 0)

    if heads % kv_heads:
        raise ModelLoadError(f"{heads} attention heads do not group into {kv_heads} KV heads.")
    if not fits(ranks):
        sizes = ", ".join(str(size) for size in range(1, heads + 1) if fits(size))
        raise ValueError(
            f"tensor_parallel_size={ranks} does not fit {heads} attention heads and {kv_heads} "
            f"KV heads. Use one of: {sizes}."
        )


class RowLinear(ShardedLayer):
    """A linear layer whose inputs are split over the ranks, as a ColumnLinear leaves them."""

    def __init__(
        self, context: LayerContext, inputs: int, outputs: int, *, bias: bool = False
    ) -> None:
        part = Projection("", (outputs, inputs), slice(0, outputs), context.group.share(inputs))
        super().__init__(context, [part], bias)

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        """`residual + linear(x)`. The result may be `residual` itself, overwritten."""
        if residual is None or self.group.size > 1 or self._hooked():
            y = self.group.sum(self._run_hooks(x, self._product(x)))
            y = y if residual is None else y.add_(residual)
        elif self.storage is None:
            y = self._kernels.add_product(residual, x, self.weight)
        else:
            y = self.storage.add_product(residual, x)
        return y if self.bias is None else y.add_(self.bias)


class Embedding(ShardedLayer):
    """A table whose rows are split over the ranks."""

    def __init__(self, context: LayerContext, size: int, hidden: int) -> None:
        super().__init__(context, [_by_rows("", size, hidden, context.group.share(size))], False)

    def forward(self, ids: Tensor) -> Tensor:
        if self.group.size == 1:
            return self._run_hooks(ids, F.embedding(ids, self.weight))
        local = ids - self._parts[0].rows.start
        clamped = local.clamp(0, len(self.weight) - 1)
        y = torch.where((local == clamped)[:, None], F.embedding(clamped, self.weight), 0)
        return self.group.sum(self._run_hooks(ids, y))


class OutputHead(ShardedLayer):
    """Hidden states to float32 logits. With `tied_to`, it shares that embedding's weight."""

    soft_cap: float | None = None
    """If set, each logit becomes `soft_cap * tanh(logit / soft_cap)`."""

    def __init__(
        self,
        context: LayerContext,
        hidden: int,
        vocab_size: int,
        *,
        bias: bool = False,
        tied_to: Embedding | None = None,
    ) -> None:
        part = _by_rows("", vocab_size, hidden, context.group.share(vocab_size))
        super().__init__(context, [part], bias)
        if tied_to is not None:
            self.weight = tied_to.weight

    def forward(self, x: Tensor, everywhere: bool = True) -> Tensor:
        """Unless `everywhere`, only rank 0 gets all the columns."""
        y = self._logits(x)
        if x.dtype == torch.float16:  # sampling would take an overflow for the best token
            y.nan_to_num_(torch.nan, torch.nan, torch.nan)
        if self.soft_cap:
            y.div_(self.soft_cap).tanh_().mul_(self.soft_cap)
        return self.group.concatenate(y, self._parts[0].shape[0], everywhere)
