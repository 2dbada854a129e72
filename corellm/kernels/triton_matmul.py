"""Matrix products in Triton, with the norm before them and the gate or residual after them.

With few rows, a product is bound by reading its weight and by its launch. These start to read
while the kernel before them still runs. For one row, a norm's scale is applied last, so that it
needs no pass of its own.
"""

import triton
import triton.language as tl
from torch import Tensor

from corellm.kernels.reference import Gain
from corellm.kernels.triton_blocks import Blocks
from corellm.kernels.triton_chain import await_inputs, chained, prefetch

_AHEAD = 2**22  # bytes of a weight to fetch before the input is ready; more delays the input


@triton.jit
def weight_rows(
    block: int, index: tl.tensor, outputs: int, COLUMNS: tl.constexpr, GATED: tl.constexpr
) -> tl.tensor:
    """A block's rows of the weight. With a gate, those of its two halves alternate."""
    row = block * COLUMNS + index
    if GATED:
        return tl.minimum(row // 2, outputs - 1) + row % 2 * outputs
    return tl.minimum(row, outputs - 1)


@triton.jit
def _read_ahead(
    weight: tl.tensor, block: int, outputs: int, inputs: int, size: int,
    COLUMNS: tl.constexpr, GATED: tl.constexpr,
) -> None:  # fmt: skip
    index = tl.arange(0, 256)  # no fewer than the threads, so that none repeats another's work
    rows = weight_rows(block, index, outputs, COLUMNS, GATED).to(tl.int64)
    prefetch(weight + rows * inputs, tl.where(index < COLUMNS, size, 0))


@triton.jit
def finish_product(
    y: tl.tensor, bias: tl.tensor, out: tl.tensor, row: tl.tensor, rows: int, block: int,
    outputs: int, ROWS: tl.constexpr, COLUMNS: tl.constexpr, GATED: tl.constexpr,
    ADDS: tl.constexpr,
) -> None:  # fmt: skip
    """Add the bias to a float32 [ROWS, COLUMNS] block, gate it, and store it in or add it to `out`.

    `row` is [ROWS, 1], and the block's columns are those that `weight_rows` gives.
    """
    if bias is not None:
        own = weight_rows(block, tl.arange(0, COLUMNS), outputs, COLUMNS, GATED)
        y += tl.load(bias + own).to(tl.float32)[None, :]
    WIDTH: tl.constexpr = COLUMNS // 2 if GATED else COLUMNS
    if GATED:
        gate, up = tl.split(tl.reshape(y, [ROWS, WIDTH, 2]))
        y = gate * tl.sigmoid(gate) * up
    column = (block * WIDTH + tl.arange(0, WIDTH))[None, :]
    at, live = out + row.to(tl.int64) * outputs + column, (row < rows) & (column < outputs)
    if ADDS:
        y += tl.load(at, live, 0.0).to(tl.float32)
    tl.store(at, y, live)


@triton.jit(do_not_specialize=["ahead"])
def _one_row(
    x: tl.tensor, weight: tl.tensor, bias: tl.tensor, out: tl.tensor,
    outputs: int, inputs: int, ahead: int, gain: tl.tensor, eps: float, OFFSET: tl.constexpr,
    COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
    GATED: tl.constexpr, ADDS: tl.constexpr, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    block, k = tl.program_id(0), tl.arange(0, DEPTH)[None, :]
    own = weight_rows(block, tl.arange(0, COLUMNS), outputs, COLUMNS, GATED)
    weights = weight + own.to(tl.int64)[:, None] * inputs + k
    w = tl.load(weights, k < inputs, 0.0, eviction_policy="evict_first")
    if CHAINED:
        _read_ahead(weight, block, outputs, inputs, ahead, COLUMNS, GATED)
    await_inputs(CHAINED)
    acc, squares = tl.zeros([COLUMNS, DEPTH], tl.float32), tl.zeros([1, DEPTH], tl.float32)
    for first in range(0, inputs, DEPTH):
        at = first + k
        following = tl.load(
            weights + first + DEPTH, at + DEPTH < inputs, 0.0, eviction_policy="evict_first"
        )
        value = tl.load(x + at, at < inputs, 0.0).to(tl.float32)
        if gain is not None:
            squares += value * value
            factor = tl.load(gain + at, at < inputs, 0.0).to(tl.float32)
            value *= factor + OFFSET if OFFSET != 0 else factor
        acc += w.to(tl.float32) * value
        w = following
    y = tl.sum(acc, 1)[None, :]
    if gain is not None:
        y *= tl.rsqrt(tl.sum(squares) / inputs + eps)
    finish_product(
        y, bias, out, tl.zeros([1, 1], tl.int32), 1, block, outputs, 1, COLUMNS, GATED, ADDS
    )


@triton.jit(do_not_specialize=["rows", "ahead"])
def _many_rows(
    x: tl.tensor, weight: tl.tensor, bias: tl.tensor, out: tl.tensor,
    outputs: int, inputs: int, ahead: int, rows: int,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, EVEN: tl.constexpr,
    GATED: tl.constexpr, ADDS: tl.constexpr, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    """Each output is one sum over the inputs, in order."""
    bands = tl.cdiv(rows, ROWS)
    blocks, program = tl.num_programs(0) // bands, tl.program_id(0)
    band, block = tl.swizzle2d(program // blocks, program % blocks, bands, blocks, 8)
    if CHAINED:
        _read_ahead(weight, block, outputs, inputs, ahead * (band == 0), COLUMNS, GATED)
    row, k = (band * ROWS + tl.arange(0, ROWS))[:, None], tl.arange(0, DEPTH)
    own = weight_rows(block, tl.arange(0, COLUMNS), outputs, COLUMNS, GATED)
    weights = weight + own.to(tl.int64)[None, :] * inputs + k[:, None]
    values = x + row.to(tl.int64) * inputs + k[None, :]
    await_inputs(CHAINED)
    acc = tl.zeros([ROWS, COLUMNS], tl.float32)
    for first in range(0, inputs, DEPTH):
        inside = tl.full([DEPTH], True, tl.int1) if EVEN else first + k < inputs
        value = tl.load(values + first, (row < rows) & inside[None, :], 0.0)
        w = tl.load(weights + first, inside[:, None], 0.0)
        acc = tl.dot(value, w, acc, input_precision="ieee")
    finish_product(acc, bias, out, row, rows, block, outputs, ROWS, COLUMNS, GATED, ADDS)


def product(
    blocks: Blocks,
    x: Tensor,
    weight: Tensor,
    out: Tensor,
    bias: Tensor | None = None,
    norm: Gain | None = None,
    gated: bool = False,
    adds: bool = False,
    offset: float = 0.0,
) -> Tensor:
    """Write `silu_gate(rms_norm(x) @ weight.T + bias)` to `out`, or add it.

    All are contiguous. Only one row may have a `norm`, to whose weight `offset` is added.
    """
    (rows, outputs), (columns, inputs), size = out.shape, weight.shape, weight.element_size()
    is_aligned = (inputs * size | weight.data_ptr()) % 16 == 0
    ahead = min(inputs * size, _AHEAD // columns // 16 * 16) * is_aligned
    grid = (-(-rows // blocks.rows) * -(-columns // blocks.columns),)
    common = x, weight, bias, out, outputs, inputs, ahead
    launch = {"num_warps": blocks.warps, "num_stages": blocks.stages, **chained(x.device)}
    if blocks.rows == 1:
        gain = (*norm, offset) if norm else (None, 0.0, 0.0)
        _one_row[grid](*common, *gain, *blocks[1:3], gated, adds, **launch)
    else:
        even = inputs % blocks.depth == 0
        _many_rows[grid](*common, rows, *blocks[:3], even, gated, adds, **launch)
    return out
