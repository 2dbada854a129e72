"""The inner loop that the attention kernels share. Scores are kept in base 2.

A program's rows are some tokens times one KV head's group of query heads, so each key is read once
for all of them. Its state is `top`, each row's greatest score so far, `total`, the sum of the row's
weights, and `acc`, the sum of its weighted values.
"""

import triton
import triton.language as tl

from corellm.kernels.tiles import TILE_COLUMNS

TILE = tl.constexpr(TILE_COLUMNS)
LOWEST = tl.constexpr(-1e30)  # a running maximum of -inf would turn an all-masked row into NaN
LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def begin_softmax(
    sinks: tl.tensor, head: tl.tensor, has_sink: tl.tensor,
    ROWS: tl.constexpr, DIM_BLOCK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """The state before any key. A sink counts as one more key, whose value is zero."""
    top, total = tl.full([ROWS], LOWEST, tl.float32), tl.zeros([ROWS], tl.float32)
    if sinks is not None:
        sink = tl.maximum(tl.load(sinks + head).to(tl.float32) * LOG2_E, LOWEST)
        top, total = tl.where(has_sink, sink, top), tl.where(has_sink, 1.0, total)
    return tl.zeros([ROWS, DIM_BLOCK], tl.float32), top, total


@triton.jit
def accumulate(
    acc: tl.tensor, top: tl.tensor, total: tl.tensor, query: tl.tensor, position: tl.tensor,
    keys: tl.tensor, values: tl.tensor, table: tl.tensor, begin: int, end: int,
    scale: float, SOFT_CAP: tl.constexpr,
    DIM: tl.constexpr, DIM_BLOCK: tl.constexpr, PAGE: tl.constexpr,
    BLOCK_LINES: tl.constexpr, KEYS: tl.constexpr,
    WINDOW: tl.constexpr, MASKED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """Fold keys `begin` to `end` into the state. The cache's type may differ from the query's."""
    if keys.dtype.element_ty.is_fp8():  # A GPU widens those to float16 much faster than to others.
        query = query.to(tl.float16)
    column = tl.arange(0, DIM_BLOCK)[None, :]
    factor = SOFT_CAP * LOG2_E if SOFT_CAP > 0 else scale * LOG2_E
    for first in range(begin, end, KEYS):
        key = first + tl.arange(0, KEYS)
        live = key < end if MASKED else tl.full([KEYS], True, tl.int1)
        line = tl.load(table + key // PAGE, live, 0) * BLOCK_LINES + key % PAGE
        at = line.to(tl.int64)[:, None] * DIM + column
        wanted = live[:, None] if DIM == DIM_BLOCK else live[:, None] & (column < DIM)
        k = tl.load(keys + at, wanted, 0.0).to(query.dtype)
        scores = tl.dot(query, tl.trans(k), input_precision="ieee")
        if SOFT_CAP > 0:  # tanh(x) is 2 * sigmoid(2 * x) - 1
            scores = 2 * tl.sigmoid(scores * (2 * scale / SOFT_CAP)) - 1
        if MASKED:
            visible = live[None, :] & (key[None, :] <= position[:, None])
            if WINDOW > 0:
                visible &= key[None, :] > position[:, None] - WINDOW
            scores = tl.where(visible, scores, -float("inf"))
        new_top = tl.maximum(top, tl.max(scores, 1) * factor)
        weights, fade = tl.exp2(scores * factor - new_top[:, None]), tl.exp2(top - new_top)
        v = tl.load(values + at, wanted, 0.0).to(query.dtype)
        acc = tl.dot(weights.to(v.dtype), v, acc * fade[:, None], input_precision="ieee")
        total = total * fade + tl.sum(weights, 1)
        top = new_top
    return acc, top, total


@triton.jit
def store_part(
    parts: tl.tensor, part_lse: tl.tensor, line: tl.tensor, live: tl.tensor,
    acc: tl.tensor, top: tl.tensor, total: tl.tensor, DIM_BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Store the result for some of the rows' keys, with the log of the weight that it has."""
    total = tl.maximum(total, 1e-30)  # a row may have seen none of these keys
    at = parts + line[:, None] * DIM_BLOCK + tl.arange(0, DIM_BLOCK)[None, :]
    tl.store(at, acc / total[:, None], live[:, None])
    tl.store(part_lse + line, top + tl.log2(total), live)
