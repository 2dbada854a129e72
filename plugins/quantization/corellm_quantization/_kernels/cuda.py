"""Chooses among the Triton kernels, and launches them."""

from typing import NamedTuple

import torch
import triton
from torch import Tensor

from corellm.kit.gpu import chained, describe
from corellm.layers import Routes
from corellm_quantization._kernels import ptx
from corellm_quantization._kernels.base import Gain, Product
from corellm_quantization._kernels.blocks import (
    FEW_ROWS,
    MOST_DECODED_ROWS,
    MOST_SCALED_ROWS,
    Blocks,
    Chooser,
)
from corellm_quantization._kernels.triton_bytes import PIECE, round_inputs
from corellm_quantization._kernels.triton_codes import Form, dequantize
from corellm_quantization._kernels.triton_products import add_parts, few_rows, many_rows
from corellm_quantization._layout import Code, Packed

_CUDA = tuple(map(int, (torch.version.cuda or "0").split(".")))
_BYTES = {Code.FP8: torch.float8_e4m3fn, Code.INT8: torch.int8}


class _Call(NamedTuple):
    x: Tensor
    out: Tensor
    bias: Tensor | None
    gated: bool
    adds: bool
    routes: Routes | None = None
    x_scales: Tensor | None = None
    """With these, `x` has been rounded to 8 bits."""

    @property
    def columns(self) -> int:
        """The rows of the matrix, or of one expert's."""
        return self.out.shape[1] * (1 + self.gated)


class CudaProduct(Product):
    """If it is `deterministic`, every product takes one kernel with one shape of block.

    With `rounds_inputs`, a product of many rows may round its activations to the weights' type.
    """

    def __init__(
        self, packed: Packed, dtype: torch.dtype, deterministic: bool, rounds_inputs: bool
    ) -> None:
        super().__init__(packed, dtype)
        self._deterministic, self._gpu = deterministic, describe(packed.codes.device)
        self._matrix = (
            *(packed.codes, packed.scales, packed.zeros),
            *(packed.factors, packed.table, packed.scale_table),
        )
        sizes = packed.shape[1], int(packed.code), packed.group, packed.codes.shape[1]
        self._form = self._exact_form = Form(*sizes)  # That decodes in float32.
        if dtype.itemsize == 2 and self._gpu.generation > 0:
            self._form = Form(*sizes, True, *ptx.decoder(packed.code, packed.table, dtype))
        fits = packed.zeros is None and packed.group % PIECE.value == 0
        is_allowed = rounds_inputs and dtype.itemsize == 2 and not deterministic
        self._byte_type = _BYTES.get(packed.code) if fits and is_allowed else None
        # On Hopper, cuBLAS multiplies FP8 that has a scale for each 128 inputs, from CUDA 12.9 on.
        is_by_piece = self._byte_type == torch.float8_e4m3fn and packed.group == PIECE.value
        has_library = self._gpu.generation == 9 and _CUDA >= (12, 9)
        self._has_library_product = is_by_piece and has_library and packed.shape[0] % 16 == 0
        self._has_library_product &= packed.scales.shape[1] > 1

    def dequantize(self) -> Tensor:
        """It is not chained, since a chained product would read its result too early."""
        outputs, inputs = self._packed.shape
        out = self._packed.codes.new_empty(outputs, inputs, dtype=self._dtype)
        grid = -(-inputs // 512), -(-outputs // 16)
        dequantize[grid](out, self._matrix, outputs, self._exact_form, 16, 512)
        return out

    def linear(self, x: Tensor, bias: Tensor | None, norm: Gain | None) -> Tensor:
        if not (self._has_library_product and len(x)):
            return super().linear(x, bias, norm)
        # cuBLAS takes rows in fours, and wants the scales of one piece side by side.
        codes, scales = self._round(x, norm, len(x) + -len(x) % 4, by_piece=True)
        weights, own = self._packed.codes.view(codes.dtype), self._packed.scales.T.contiguous()
        y = torch._scaled_mm(codes, weights.T, scales.T, own, out_dtype=self._dtype)[: len(x)]
        return y if bias is None else y.add_(bias)

    def add_to(self, residual: Tensor, x: Tensor) -> Tensor:
        if self._has_library_product:
            return residual.add_(self.linear(x, None, None))
        return super().add_to(residual, x)

    def takes(self, rows: int) -> bool:
        if self._has_library_product:
            return 0 < rows <= MOST_SCALED_ROWS
        takes_all = self._deterministic or self._byte_type is not None
        return rows > 0 and (rows <= MOST_DECODED_ROWS or takes_all)

    def fuses_norm(self, rows: int) -> bool:
        return self._rounds(rows)

    def run(
        self,
        x: Tensor,
        out: Tensor,
        bias: Tensor | None,
        norm: Gain | None,
        gated: bool,
        adds: bool,
    ) -> None:
        call = _Call(x, out, bias, gated, adds)
        call = self._rounded(call, norm) if self._rounds(len(x)) else call
        chooser = self._chooser(call)
        self._launch(call, chooser.for_tile(64) if self._deterministic else chooser.fastest())

    def run_routed(self, x: Tensor, routes: Routes, gated: bool) -> Tensor:
        y = x.new_empty(len(routes.experts), self._packed.shape[0] // routes.count // (1 + gated))
        call = _Call(x, y, None, gated, False, routes)
        call = self._rounded(call, None) if self._rounds(routes.tile) else call
        self._launch(call, self._chooser(call).for_tile(routes.tile))
        return y

    def _rounds(self, rows: int) -> bool:
        return self._byte_type is not None and rows > FEW_ROWS

    def _rounded(self, call: _Call, norm: Gain | None) -> _Call:
        codes, scales = self._round(call.x, norm, len(call.x), self._byte_type == torch.int8)
        return call._replace(x=codes, x_scales=scales)

    def _round(
        self, x: Tensor, norm: Gain | None, rows: int, by_piece: bool
    ) -> tuple[Tensor, Tensor]:
        """Codes and scales, with room for `rows`."""
        pieces = self._form.inputs // PIECE.value
        codes, padded = (
            x.new_empty(rows, x.shape[1], dtype=self._byte_type),
            triton.next_power_of_2(pieces),
        )
        scales = x.new_empty(pieces if by_piece else 1, rows, dtype=torch.float32)
        round_inputs[len(x),](
            x, codes, scales, rows, *norm or (None, 0.0), self._form.inputs, padded, by_piece,
            num_warps=min(16, max(1, padded // 8)), **chained(x.device),
        )  # fmt: skip
        return codes, scales

    def _chooser(self, call: _Call) -> Chooser:
        return Chooser(self._packed, self._gpu, len(call.out), call.columns, call.x.itemsize)

    def _launch(self, call: _Call, cut: Blocks) -> None:
        launch = self._many_rows if cut.splits else self._few_rows
        launch(call, cut, -(-call.columns // cut.columns))

    def _few_rows(self, call: _Call, cut: Blocks, count: int) -> None:
        x, out, bias, gated, adds, routes, _ = call
        few_rows[count, len(out) if routes else 1](
            x, out, bias, self._matrix, routes and routes.experts, *out.shape, len(out) // len(x),
            routes.count if routes else 1, self._form, *cut[:3], cut.stages, cut.warps, gated, adds,
            num_warps=cut.warps, **chained(x.device),
        )  # fmt: skip

    def _many_rows(self, call: _Call, cut: Blocks, count: int) -> None:
        (x, out, bias, gated, adds, routes, x_scales), (rows, outputs) = call, call.out.shape
        experts, order = (routes.tile_experts, routes.order) if routes else (None, None)
        tiles = -(-rows // cut.rows) if experts is None else len(experts)
        parts, width, chain = None, count * cut.columns, chained(x.device)
        if cut.splits > 1:
            parts = out.new_empty(cut.splits, rows, width, dtype=torch.float32)
        many_rows[count * tiles, cut.splits](
            x, out, bias, self._matrix, experts, rows, outputs, rows // len(x), order,
            tiles, x_scales, parts, self._form, *cut[:3], cut.stages, gated, adds,
            num_warps=cut.warps, **chain,
        )  # fmt: skip
        if parts is not None:
            add_parts[-(-width // 1024), rows](
                parts, out, bias, outputs, width, cut.splits, 1024, gated, adds, **chain
            )
