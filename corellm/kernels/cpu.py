"""The operations that have a faster form on a CPU."""

import torch
from torch import Tensor

from corellm.kernels.reference import Kernels

_HANDFUL, _SLICE = 7, 8


def _has_few_rows(x: Tensor) -> bool:
    return x.dtype == torch.float32 and x.ndim == 2 and 1 < x.shape[0] <= 128


class CpuKernels(Kernels):
    """With few rows in `x`, BLAS repacks the whole weight for `x @ weight.T`, which takes several
    times as long as the product. It does not for `weight @ x.T`, nor for a batch of thin slices of
    the weight, which is faster still for the handful of rows that verifying drafts makes."""

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        if not _has_few_rows(x):
            return super().linear(x, weight, bias)
        x, (outputs, inputs) = x.contiguous(), weight.shape
        if len(x) <= _HANDFUL and outputs % _SLICE == 0:
            slices = weight.view(-1, _SLICE, inputs).transpose(1, 2)
            y = torch.bmm(x.expand(len(slices), -1, -1), slices).transpose(0, 1).flatten(1)
        else:
            y = (weight @ x.t()).t()
        y = y.contiguous()
        return y if bias is None else y.add_(bias)

    def add_product(self, residual: Tensor, x: Tensor, weight: Tensor) -> Tensor:
        if not _has_few_rows(x):
            return super().add_product(residual, x, weight)
        return residual.add_(self.linear(x, weight))
