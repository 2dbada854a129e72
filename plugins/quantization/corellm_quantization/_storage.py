"""What a quantized layer keeps in place of its weight."""

from collections.abc import Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from corellm.layers import LayerContext, Projection, Routes, Storage, StoredTensor
from corellm_quantization import _loading
from corellm_quantization._kernels import product_for
from corellm_quantization._kernels.base import Gain
from corellm_quantization._loading import Part

_SILU = "silu", "swish"


class PackedStorage(Storage):
    """Matrices of one layout. Each keeps its own scales, since `Packed` has some for each row."""

    def __init__(self, context: LayerContext, parts: Sequence[Part], rounds_inputs: bool) -> None:
        super().__init__(context)
        self._parts, self._dtype, columns = parts, context.dtype, parts[0].columns
        self._packed = _loading.allocate(context, parts)
        self._product = product_for(context, self._packed, rounds_inputs)
        self._width, self._is_padded = columns.width, columns.count > columns.width
        self._order = None if columns.order is None else columns.order.to(context.device)

    def stored_tensors(self) -> Iterator[StoredTensor]:
        return _loading.stored_tensors(self._packed, self._parts)

    def dequantize(self) -> Tensor:
        kept = self._product.dequantize()
        if self._order is None:
            return kept
        plain = kept.new_empty(len(kept), self._width + 1)  # The last column takes the padding.
        return plain.index_copy_(1, self._order, kept)[:, :-1].contiguous()

    def linear(self, x: Tensor) -> Tensor:
        return self.project(x, None, None, None)

    def project(
        self, x: Tensor, bias: Tensor | None, norm: Gain | None, gate: str | None
    ) -> Tensor:
        if x.ndim != 2:
            y = self.project(x.reshape(-1, x.shape[-1]), bias, norm, gate)
            return y.view(*x.shape[:-1], y.shape[1])
        if self._order is not None or not self._product.fuses_norm(len(x)):
            x, norm = self.normalize(x, norm), None
        x, gated = self._arrange(x), gate in _SILU and bias is None
        if not self._product.takes(len(x)):
            y, gated = self._product.linear(x, bias, norm), False
        else:
            y = x.new_empty(len(x), self._packed.shape[0] // (1 + gated))
            self._product.run(x, y, bias, norm, gated, adds=False)
        return y if gate is None or gated else self.gate(y, gate)

    def add_product(self, residual: Tensor, x: Tensor) -> Tensor:
        fits = residual.shape == (len(x), self._packed.shape[0]) and residual.dtype == self._dtype
        overlaps = x.untyped_storage().data_ptr() == residual.untyped_storage().data_ptr()
        if overlaps or not (fits and residual.is_contiguous()):
            return super().add_product(residual, x)
        if not self._product.takes(len(x)):
            return self._product.add_to(residual, self._arrange(x))
        self._product.run(self._arrange(x), residual, None, None, gated=False, adds=True)
        return residual

    def routed_product(self, x: Tensor, routes: Routes, gate: str | None) -> Tensor:
        gated = gate in _SILU
        y = self._product.run_routed(self._arrange(x), routes, gated)
        return y if gate is None or gated else self.gate(y, gate)

    def _arrange(self, x: Tensor) -> Tensor:
        """The kernels take addresses, so what torch would report is checked here."""
        if x.shape[1:] != (self._width,) or x.dtype != self._dtype:
            raise RuntimeError(
                f"{self._parts[0].projection.name} takes {self._width} inputs of {self._dtype}, "
                f"and got {list(x.shape)} of {x.dtype}."
            )
        if self._order is None:
            return x.contiguous()
        return (F.pad(x, (0, 1)) if self._is_padded else x).index_select(1, self._order)


class PlainStorage(Storage):
    """A matrix that is not quantized, in a fused layer that has others which are."""

    def __init__(self, context: LayerContext, part: Projection) -> None:
        super().__init__(context)
        self._part, sizes = part, (each.stop - each.start for each in (part.rows, part.columns))
        self._matrix = context.parameter(*sizes).data

    def stored_tensors(self) -> Iterator[StoredTensor]:
        part = self._part
        yield StoredTensor(
            f"{part.name}.weight", part.shape, self._matrix, (part.rows, part.columns)
        )

    def dequantize(self) -> Tensor:
        return self._matrix.clone()

    def linear(self, x: Tensor) -> Tensor:
        return F.linear(x, self._matrix)


class Joined(Storage):
    """A fused layer whose matrices have different layouts, and so need a product each."""

    def __init__(self, context: LayerContext, storages: Sequence[Storage]) -> None:
        super().__init__(context)
        self._storages = storages

    def stored_tensors(self) -> Iterator[StoredTensor]:
        for storage in self._storages:
            yield from storage.stored_tensors()

    def dequantize(self) -> Tensor:
        return torch.cat([storage.dequantize() for storage in self._storages])

    def linear(self, x: Tensor) -> Tensor:
        return torch.cat([storage.linear(x) for storage in self._storages], dim=-1)
