"""What a device's kernels offer for one packed matrix."""

import torch
import torch.nn.functional as F
from torch import Tensor

from corellm.layers import Routes
from corellm_quantization._layout import Packed

Gain = tuple[Tensor, float]
"""An RMS norm's weight and epsilon."""


class Product:
    """This one has no kernels, so each product dequantizes the matrix in plain torch."""

    def __init__(self, packed: Packed, dtype: torch.dtype) -> None:
        self._packed, self._dtype = packed, dtype

    def dequantize(self) -> Tensor:
        return self._packed.dequantize().to(self._dtype)

    def linear(self, x: Tensor, bias: Tensor | None, norm: Gain | None) -> Tensor:
        """The product for rows that `run` does not take. It gets a `norm` only if it fuses one."""
        return F.linear(x, self.dequantize(), bias)

    def add_to(self, residual: Tensor, x: Tensor) -> Tensor:
        """The same, added to `residual` in place."""
        return residual.addmm_(x, self.dequantize().t())

    def takes(self, rows: int) -> bool:
        """Whether `run` is faster for this many rows than `linear`."""
        return False

    def fuses_norm(self, rows: int) -> bool:
        return False

    def run(
        self,
        x: Tensor,
        out: Tensor,
        bias: Tensor | None,
        norm: Gain | None,
        gated: bool,
        adds: bool,
    ) -> None:
        """Write `silu_gate(rms_norm(x) @ matrix.T + bias)` to `out`, or add it.

        All are contiguous, and have the model's type. A gated product has no bias.
        """
        raise NotImplementedError

    def run_routed(self, x: Tensor, routes: Routes, gated: bool) -> Tensor:
        """A row for each pair, where the matrix is a stack of experts."""
        height = self._packed.shape[0] // routes.count

        def run(expert: int, rows: Tensor) -> Tensor:
            own = self._packed.take(slice(expert * height, (expert + 1) * height))
            y = F.linear(rows, own.dequantize().to(self._dtype))
            return F.silu(y[:, : height // 2]) * y[:, height // 2 :] if gated else y

        return routes.by_expert(x, height // (1 + gated), run)
