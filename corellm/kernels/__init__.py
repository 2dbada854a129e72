"""Each operation once in plain torch, which is the reference, and again tuned for a device."""

import math
import platform

import torch

from corellm.kernels import native
from corellm.kernels.cpu import CpuKernels
from corellm.kernels.cpu_native import NativeKernels
from corellm.kernels.reference import Kernels


def kernels_for(device: torch.device, dtype: torch.dtype, deterministic: bool = False) -> Kernels:
    if device.type == "cuda":
        from corellm.kernels.cuda import CudaKernels, InvariantCudaKernels

        return InvariantCudaKernels() if deterministic else CudaKernels()
    if device.type != "cpu" or (library := native.library(dtype)) is None:
        return CpuKernels()
    return NativeKernels(library, dtype, math.inf if deterministic else most_native_rows(dtype))


def most_native_rows(dtype: torch.dtype) -> float:
    """Larger products are left to torch, where its libraries are faster than our kernels."""
    has_amx, has_bfloat16 = (
        getattr(torch.cpu, f"_is_{name}_supported", lambda: False)()
        for name in ("amx_tile", "avx512_bf16")
    )
    if platform.machine() != "x86_64" or (has_amx and dtype == torch.bfloat16):
        return 16  # Our kernels do not use matrix units.
    is_recent_amd = has_bfloat16 and not has_amx  # There, torch's BLAS does not use AVX-512.
    return 128 if dtype == torch.float32 and not is_recent_amd else math.inf
