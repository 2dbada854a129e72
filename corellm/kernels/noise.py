"""Sampling noise as a pure function of (seed, position, token).

With no generator state, a token's draw is the same whether its position is reached in a batch,
after a preemption, or as a draft. triton_sampling.py computes the same function.
"""

import torch
from torch import Tensor

# MurmurHash3's finalizer constants, and the golden ratio, as signed 32-bit integers.
_FIRST, _SECOND, _STEP = 0x85EBCA6B - 2**32, 0xC2B2AE35 - 2**32, 0x9E3779B9 - 2**32


def _mix(x: Tensor) -> Tensor:
    x = (x ^ ((x >> 16) & 0xFFFF)) * _FIRST  # the masks make the shifts logical
    x = (x ^ ((x >> 13) & 0x7FFFF)) * _SECOND
    return x ^ ((x >> 16) & 0xFFFF)


def gumbel(seed: Tensor, position: Tensor, size: int) -> Tensor:
    """Standard Gumbel noise for tokens 0 to `size` - 1, from a seed of two int32."""
    inner = _mix(seed[0] ^ _mix(position.int() + _STEP))
    outer = _mix(seed[1] + inner)
    bits = _mix(_mix(torch.arange(size, dtype=torch.int32, device=seed.device) ^ inner) + outer)
    # Small values make the large noise, and float32 is dense there, so the tail is exact.
    uniform = (((bits & 0x7FFFFFFF).float() + 0.5) * 2.0**-31).clamp_(max=1 - 2.0**-24)
    return -torch.log(-torch.log1p(-uniform))
