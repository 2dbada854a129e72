"""Paged attention in Triton: one kernel, launched over each of the lists in tiles.py.

A program takes one tile and one KV head. Its rows are the tile's tokens times that head's group
of query heads, so each key is read once for all of them. Scores are kept in base 2.
"""

import math
from dataclasses import dataclass
from functools import cache as remember

import torch
import triton
import triton.language as tl
from torch import Tensor

from corellm.kernels.batch import Batch
from corellm.kernels.tiles import MAX_SPLITS, Tiler

NARROW, WIDE, SHARED = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)
LOWEST = tl.constexpr(-1e30)  # a running maximum of -inf would turn an all-masked row into NaN


@triton.jit
def _accumulate(
    acc: tl.tensor, top: tl.tensor, total: tl.tensor, query: tl.tensor, position: tl.tensor,
    keys: tl.tensor, values: tl.tensor, table: tl.tensor, begin: int, end: int, scale: float,
    DIM: tl.constexpr, DIM_BLOCK: tl.constexpr, PAGE: tl.constexpr, KEYS: tl.constexpr,
    WINDOW: tl.constexpr, MASKED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """Fold keys `begin` to `end` into an online softmax."""
    column = tl.arange(0, DIM_BLOCK)[None, :]
    for first in range(begin, end, KEYS):
        key = first + tl.arange(0, KEYS)
        live = key < end if MASKED else tl.full([KEYS], True, tl.int1)
        line = tl.load(table + key // PAGE, live, 0) * PAGE + key % PAGE
        at = line.to(tl.int64)[:, None] * DIM + column
        wanted = live[:, None] if DIM == DIM_BLOCK else live[:, None] & (column < DIM)
        k = tl.load(keys + at, wanted, 0.0)
        scores = tl.dot(query, tl.trans(k), input_precision="ieee") * scale
        if MASKED:
            visible = live[None, :] & (key[None, :] <= position[:, None])
            if WINDOW > 0:
                visible &= key[None, :] > position[:, None] - WINDOW
            scores = tl.where(visible, scores, -float("inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        weights, fade = tl.exp2(scores - new_top[:, None]), tl.exp2(top - new_top)
        v = tl.load(values + at, wanted, 0.0)
        acc = tl.dot(weights.to(v.dtype), v, acc * fade[:, None], input_precision="ieee")
        total = total * fade + tl.sum(weights, 1)
        top = new_top
    return acc, top, total


@triton.jit(
    do_not_specialize=["cache_tokens", "table_width"],
    do_not_specialize_on_alignment=["tiles", "slots", "positions"],
)
def _attend(
    queries: tl.tensor, cache: tl.tensor, out: tl.tensor, shared_lse: tl.tensor,
    parts: tl.tensor, part_lse: tl.tensor, tiles: tl.tensor, slots: tl.tensor,
    positions: tl.tensor, block_table: tl.tensor,
    query_stride: int, cache_tokens: int, table_width: int, scale: float,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, DIM_BLOCK: tl.constexpr,
    PAGE: tl.constexpr, WINDOW: tl.constexpr, KIND: tl.constexpr,
    ROWS: tl.constexpr, KEYS: tl.constexpr,
) -> None:  # fmt: skip
    tile, kv_head = tiles + tl.program_id(0) // KV_HEADS * 3, tl.program_id(0) % KV_HEADS
    first, count = tl.load(tile), tl.load(tile + 1).to(tl.int32)
    if count == 0:
        return
    shared = tl.load(tile + 2).to(tl.int32)
    start = tl.load(positions + first).to(tl.int32)
    table = block_table + tl.load(slots + first) * table_width
    keys = cache + kv_head.to(tl.int64) * cache_tokens * DIM
    values = cache + (kv_head + KV_HEADS).to(tl.int64) * cache_tokens * DIM

    row, column = tl.arange(0, ROWS), tl.arange(0, DIM_BLOCK)[None, :]
    token, head = first + row // GROUP, kv_head * GROUP + row % GROUP
    position, live = start + row // GROUP, row // GROUP < count
    wanted = live[:, None] & (column < DIM)
    query = tl.load(queries + (token * query_stride + head * DIM)[:, None] + column, wanted, 0.0)
    line = token * (KV_HEADS * GROUP) + head  # of `out`, seen as [tokens * heads, DIM]

    acc = tl.zeros([ROWS, DIM_BLOCK], tl.float32)
    top, total = tl.full([ROWS], LOWEST, tl.float32), tl.zeros([ROWS], tl.float32)
    begin, end = 0, start + count
    if WINDOW > 0:
        begin = tl.maximum(start + 1 - WINDOW, 0) // KEYS * KEYS
    elif KIND == NARROW:
        if shared_lse is not None:  # carry on from the shared pass
            begin = shared
            resumes = live & (shared > 0) & (tl.program_id(1) == 0)
            acc = tl.load(out + line[:, None] * DIM + column, wanted & resumes[:, None], 0.0)
            acc = acc.to(tl.float32)
            top, total = tl.load(shared_lse + line, resumes, LOWEST), resumes.to(tl.float32)
    else:  # keys that every row sees need no mask
        begin = shared if KIND == SHARED else (start + 1) // KEYS * KEYS
        acc, top, total = _accumulate(
            acc, top, total, query, position, keys, values, table, 0, begin, scale,
            DIM, DIM_BLOCK, PAGE, KEYS, 0, False,
        )  # fmt: skip
    if parts is not None:
        share = tl.cdiv(tl.cdiv(end - begin, KEYS), tl.num_programs(1)) * KEYS
        begin += tl.program_id(1) * share
        end = tl.minimum(end, begin + share)
    if KIND != SHARED:
        acc, top, total = _accumulate(
            acc, top, total, query, position, keys, values, table, begin, end, scale,
            DIM, DIM_BLOCK, PAGE, KEYS, WINDOW, True,
        )  # fmt: skip

    total = tl.maximum(total, 1e-30)  # a split can be empty
    if parts is not None:
        line = line * tl.num_programs(1) + tl.program_id(1)
        tl.store(parts + line[:, None] * DIM + column, acc / total[:, None], wanted)
        tl.store(part_lse + line, top + tl.log2(total), live)
    else:
        tl.store(out + line[:, None] * DIM + column, acc / total[:, None], wanted)
        if KIND == SHARED:
            tl.store(shared_lse + line, top + tl.log2(total), live)


@triton.jit(do_not_specialize=["splits"], do_not_specialize_on_alignment=["tiles"])
def _merge_splits(
    parts: tl.tensor, part_lse: tl.tensor, out: tl.tensor, tiles: tl.tensor, splits: int,
    HEADS: tl.constexpr, DIM: tl.constexpr, DIM_BLOCK: tl.constexpr, SPLIT_BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    tile = tiles + tl.program_id(0) * 3
    first, count = tl.load(tile), tl.load(tile + 1).to(tl.int32)
    split, column = tl.arange(0, SPLIT_BLOCK), tl.arange(0, DIM_BLOCK)
    for token in range(count):
        line = (first + token) * HEADS + tl.program_id(1)
        lse = tl.load(part_lse + line * splits + split, split < splits, -float("inf"))
        at = (line * splits + split)[:, None] * DIM + column[None, :]
        part = tl.load(parts + at, (split < splits)[:, None] & (column < DIM)[None, :], 0.0)
        weights = tl.exp2(lse - tl.max(lse))
        merged = tl.sum(part * weights[:, None], 0) / tl.sum(weights)
        tl.store(out + line * DIM + column, merged, column < DIM)


@dataclass(frozen=True)
class Shape:
    rows: int
    keys: int
    warps: int
    stages: int


@remember
def shapes(device: torch.device, itemsize: int, head_dim: int, group: int) -> tuple[Shape, Shape]:
    """The narrow and the wide program. Tuned on an H100, and shrunk to fit other cases."""
    rows = max(16, triton.next_power_of_2(group))
    roomy = device.type == "cuda" and torch.cuda.get_device_capability(device)[0] in (9, 10)
    if itemsize == 4 or head_dim > 128:
        return Shape(rows, 32, 4, 2), Shape(max(rows, 32), 32, 4, 2)
    if not roomy:
        return Shape(rows, 64, 4, 2), Shape(max(rows, 64), 64, 4, 2)
    return Shape(rows, 128, 4, 2), Shape(max(rows, 128), 64, 8, 5)


def tiler(cache: Tensor, group: int, max_requests: int, max_decode_tokens: int) -> Tiler:
    _, kv_heads, _, head_dim = cache.shape
    narrow, wide = shapes(cache.device, cache.element_size(), head_dim, group)
    on_gpu = cache.is_cuda  # or else under Triton's interpreter
    units = torch.cuda.get_device_properties(cache.device).multi_processor_count if on_gpu else 4
    fill = 2 * units // kv_heads
    return Tiler(narrow.rows // group, wide.rows // group, max_requests, max_decode_tokens, fill)


def attend(query: Tensor, cache: Tensor, batch: Batch, scale: float, window: int | None) -> Tensor:
    tiles = batch.tiles
    assert tiles is not None
    tokens, heads, dim = query.shape
    _, kv_heads, cache_tokens, _ = cache.shape
    group, dim_block = heads // kv_heads, max(16, triton.next_power_of_2(dim))
    narrow, wide = shapes(cache.device, cache.element_size(), dim, group)
    out = query.new_empty(query.shape)

    def scratch(*shape: int) -> Tensor:
        return query.new_empty(tokens, heads, *shape, dtype=torch.float32)

    def launch(kind: tl.constexpr, work: Tensor, lse: Tensor | None, *parts: Tensor) -> None:
        shape = narrow if kind is NARROW else wide
        _attend[(len(work) * kv_heads, tiles.splits if parts else 1)](
            query, cache, out, lse, *(parts or (None, None)), work, batch.slots, batch.positions,
            batch.block_table, query.stride(0), cache_tokens, batch.block_table.stride(0),
            scale * math.log2(math.e), kv_heads, group, dim, dim_block, batch.block_size,
            window or 0, kind, shape.rows, shape.keys,
            num_warps=shape.warps, num_stages=shape.stages,
        )  # fmt: skip

    shared_lse = None
    if len(tiles.shared) and not window:
        shared_lse = scratch()
        launch(SHARED, tiles.shared, shared_lse)
    if len(tiles.wide):
        launch(WIDE, tiles.wide, None)
    if tiles.splits == 1:
        launch(NARROW, tiles.narrow, shared_lse)
        return out
    parts, part_lse = scratch(tiles.splits, dim), scratch(tiles.splits)
    launch(NARROW, tiles.narrow, shared_lse, parts, part_lse)
    _merge_splits[(len(tiles.narrow), heads)](
        parts, part_lse, out, tiles.narrow, tiles.splits, heads, dim, dim_block, MAX_SPLITS
    )
    return out
