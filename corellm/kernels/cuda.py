"""The operations that have a faster form on a CUDA device."""

import torch
from torch import Tensor

from corellm.kernels import triton_attention, triton_packed, triton_pointwise, triton_sampling
from corellm.kernels.reference import Kernels


class CudaKernels(Kernels):
    tiler = staticmethod(triton_attention.tiler)  # type: ignore[assignment]
    attend = staticmethod(triton_attention.attend)  # type: ignore[assignment]
    attend_packed = staticmethod(triton_packed.attend_packed)  # type: ignore[assignment]
    rms_norm = staticmethod(triton_pointwise.rms_norm)  # type: ignore[assignment]
    rotate_and_cache = staticmethod(triton_pointwise.rotate_and_cache)  # type: ignore[assignment]
    sample = staticmethod(triton_sampling.sample)  # type: ignore[assignment]

    def logits(self, x: Tensor, weight: Tensor) -> Tensor:
        if x.dtype == torch.float32 or not x.is_cuda:
            return super().logits(x, weight)
        return torch.mm(x, weight.t(), out_dtype=torch.float32)

    def gate(self, x: Tensor, activation: str) -> Tensor:
        if activation in ("silu", "swish"):
            return triton_pointwise.silu_gate(x)
        return super().gate(x, activation)
