"""Products in which each pair of a token and an expert takes that expert's matrix of a stack.

The routes come from the kernel before, so these read no weight until they have waited for it.
"""

import triton
import triton.language as tl
from torch import Tensor

from corellm.kernels import gpu
from corellm.kernels.experts import Routes
from corellm.kernels.triton_chain import await_inputs, chained
from corellm.kernels.triton_matmul import finish_product, weight_rows


@triton.jit(do_not_specialize=["pairs"])
def _each_pair(
    x: tl.tensor, weight: tl.tensor, out: tl.tensor, experts: tl.tensor,
    outputs: int, inputs: int, pairs: int, share: int, count: int,
    COLUMNS: tl.constexpr, DEPTH: tl.constexpr, GATED: tl.constexpr, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    block, pair, k = tl.program_id(0), tl.program_id(1), tl.arange(0, DEPTH)[None, :]
    await_inputs(CHAINED)
    expert = tl.load(experts + pair)
    if (expert < 0) | (expert >= count):
        return
    own = weight_rows(block, tl.arange(0, COLUMNS), outputs, COLUMNS, GATED)
    weights = weight + (expert * outputs * (1 + GATED) + own)[:, None] * inputs
    acc = tl.zeros([COLUMNS, DEPTH], tl.float32)
    for first in range(0, inputs, DEPTH):
        at = first + k
        w = tl.load(weights + at, at < inputs, 0.0, eviction_policy="evict_first")
        value = tl.load(x + pair // share * inputs + at, at < inputs, 0.0)
        acc += w.to(tl.float32) * value.to(tl.float32)
    y, row = tl.sum(acc, 1)[None, :], tl.zeros([1, 1], tl.int32) + pair
    finish_product(y, None, out, row, pairs, block, outputs, 1, COLUMNS, GATED, False)


@triton.jit(do_not_specialize=["pairs", "blocks"])
def _grouped(
    x: tl.tensor, weight: tl.tensor, out: tl.tensor, order: tl.tensor, tile_experts: tl.tensor,
    outputs: int, inputs: int, pairs: int, share: int, blocks: int,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, EVEN: tl.constexpr,
    GATED: tl.constexpr, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    """An expert's tiles are neighbours, so its matrix stays in the L2 cache while they run."""
    tile, block, k = tl.program_id(0) // blocks, tl.program_id(0) % blocks, tl.arange(0, DEPTH)
    await_inputs(CHAINED)
    expert = tl.load(tile_experts + tile).to(tl.int64)
    if expert < 0:
        return
    row = tl.load(order + tile * ROWS + tl.arange(0, ROWS))[:, None]
    own = weight_rows(block, tl.arange(0, COLUMNS), outputs, COLUMNS, GATED)
    weights = weight + (expert * outputs * (1 + GATED) + own)[None, :] * inputs + k[:, None]
    values = x + (row // share).to(tl.int64) * inputs + k[None, :]
    acc = tl.zeros([ROWS, COLUMNS], tl.float32)
    for first in range(0, inputs, DEPTH):
        inside = tl.full([DEPTH], True, tl.int1) if EVEN else first + k < inputs
        value = tl.load(values + first, (row < pairs) & inside[None, :], 0.0)
        w = tl.load(weights + first, inside[:, None], 0.0)
        acc = tl.dot(value, w, acc, input_precision="ieee")
    finish_product(acc, None, out, row, pairs, block, outputs, ROWS, COLUMNS, GATED, False)


def routed_product(x: Tensor, weight: Tensor, routes: Routes, gated: bool) -> Tensor:
    pairs, height, inputs = len(routes.experts), len(weight) // routes.count, weight.shape[1]
    out = x.new_empty(pairs, height // (1 + gated))
    sizes, launch = (out.shape[1], inputs, pairs, pairs // len(x)), chained(x.device)
    if routes.tile_experts is None:
        depth = 1024 if inputs > 512 else 256
        _each_pair[-(-height // 4), pairs](
            x, weight, out, routes.experts, *sizes, routes.count, 4, depth, gated, **launch
        )
        return out
    columns, depth, stages = (128, 64, 3) if routes.tile >= 64 else (64, 128, 3)
    if routes.tile == 128 and x.itemsize == 2 and gpu.describe(x.device).is_roomy:
        columns, stages = 256, 4
    depth //= x.itemsize // 2  # float32 takes twice the shared memory
    blocks = -(-height // columns)
    _grouped[len(routes.tile_experts) * blocks,](
        x, weight, out, routes.order, routes.tile_experts, *sizes, blocks,
        routes.tile, columns, depth, inputs % depth == 0, gated,
        num_warps=8 if routes.tile == 128 else 4, num_stages=stages, **launch,
    )  # fmt: skip
    return out
