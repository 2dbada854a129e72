"""The operations that have a faster form on a CPU."""

import torch
from torch import Tensor

from corellm.kernels.reference import Kernels


def _has_few_rows(x: Tensor) -> bool:
    return x.dtype == torch.float32 and 1 < x.shape[0] <= 128


class CpuKernels(Kernels):
    """With few rows in `x`, BLAS repacks the whole weight for `x @ weight.T`, which takes several
    times as long as the product. For `weight @ x.T` it does not."""

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        if not _has_few_rows(x):
            return super().linear(x, weight, bias)
        y = (weight @ x.contiguous().t()).t().contiguous()
        return y if bias is None else y.add_(bias)

    def add_product(self, residual: Tensor, x: Tensor, weight: Tensor) -> Tensor:
        if not _has_few_rows(x):
            return super().add_product(residual, x, weight)
        return residual.add_(self.linear(x, weight))
