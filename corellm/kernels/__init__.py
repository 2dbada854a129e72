"""Each operation once in plain torch, which is the reference, and again tuned for a device."""

import torch

from corellm.kernels.cpu import CpuKernels
from corellm.kernels.reference import Kernels


def kernels_for(device: torch.device) -> Kernels:
    if device.type != "cuda":
        return CpuKernels()
    from corellm.kernels.cuda import CudaKernels

    return CudaKernels()
