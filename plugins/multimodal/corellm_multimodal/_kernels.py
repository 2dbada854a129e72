"""Triton kernels for the steps between the image encoder's matrix products."""

import triton
import triton.language as tl
from torch import Tensor


@triton.jit(do_not_specialize=["patches"])
def _turn_heads(
    qkv: tl.tensor, turns: tl.tensor, patches: int,
    HEADS: tl.constexpr, HALF: tl.constexpr, HEAD_BLOCK: tl.constexpr, HALF_BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    patch, pair = tl.program_id(0).to(tl.int64), tl.arange(0, HALF_BLOCK)[None, :]
    head = tl.arange(0, HEAD_BLOCK)[:, None]
    live = (head < 2 * HEADS) & (pair < HALF)  # The keys' heads follow the queries'.
    at = qkv + (patch * 3 * HEADS + head) * 2 * HALF + pair
    own = turns + patch % patches * 2 * HALF + pair + head * 0
    cos, sin = tl.load(own, live), tl.load(own + HALF, live)
    low, high = tl.load(at, live).to(tl.float32), tl.load(at + HALF, live).to(tl.float32)
    tl.store(at, low * cos - high * sin, live)
    tl.store(at + HALF, high * cos + low * sin, live)


def turn(qkv: Tensor, turns: Tensor) -> None:
    frames, patches, _, heads, dim = qkv.shape
    blocks = triton.next_power_of_2(2 * heads), triton.next_power_of_2(dim // 2)
    _turn_heads[frames * patches,](qkv, turns, patches, heads, dim // 2, *blocks)
