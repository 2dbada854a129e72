"""The operations that have a faster form on a CPU."""

import ctypes
import os
from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

from corellm.kernels.reference import Kernels

_HANDFUL, _SLICE = 7, 8


@cache
def _pause_openmp() -> Callable[[int], object]:
    try:
        return ctypes.CDLL("libgomp.so.1", os.RTLD_NOLOAD).omp_pause_resource_all
    except (OSError, AttributeError):
        return lambda _: None


def dismiss_helper_threads() -> None:
    """End the OpenMP threads that torch has started for the calling thread, until it needs more.

    With more of them than cores, even idle ones, those of an engine sleep after every kernel.
    """
    _pause_openmp()(1)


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
