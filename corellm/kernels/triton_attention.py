"""Paged attention in Triton, over the three lists of tiles.py.

The kernels for wide and shared tiles are here, and triton_decode.py has the one for narrow tiles.
On Hopper, gluon_prompts.py takes most models' wide tiles.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from corellm.kernels import gluon_prompts, gpu
from corellm.kernels.attention_shapes import Shape, shapes
from corellm.kernels.batch import Batch
from corellm.kernels.tiles import Tiler
from corellm.kernels.triton_chain import await_inputs, chained, leave
from corellm.kernels.triton_decode import attend_narrow, merge_parts
from corellm.kernels.triton_pointwise import line_strides
from corellm.kernels.triton_softmax import TILE, accumulate, begin_softmax, store_part


@triton.jit(
    do_not_specialize=["head_lines", "table_width"],
    do_not_specialize_on_alignment=["tiles", "slots", "positions"],
)
def _attend_whole(
    queries: tl.tensor, cache: tl.tensor, out: tl.tensor, parts: tl.tensor, part_lse: tl.tensor,
    slots: tl.tensor, positions: tl.tensor, block_table: tl.tensor, sinks: tl.tensor,
    query_stride: int, table_width: int, scale: float, SOFT_CAP: tl.constexpr,
    head_lines: int, BLOCK_LINES: tl.constexpr,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, DIM_BLOCK: tl.constexpr,
    PAGE: tl.constexpr, WINDOW: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr,
    tiles: tl.tensor, INVARIANT: tl.constexpr, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    """A program reads all the keys of one tile and one KV head."""
    tile, kv_head = tiles + tl.program_id(0) // KV_HEADS * TILE, tl.program_id(0) % KV_HEADS
    first, count = tl.load(tile), tl.load(tile + 1).to(tl.int32)
    if count == 0:
        leave(CHAINED)
        return
    table = block_table + tl.load(slots + first) * table_width
    start = tl.load(positions + first).to(tl.int32)
    keys = cache + kv_head.to(tl.int64) * head_lines * DIM
    values = cache + (kv_head + KV_HEADS).to(tl.int64) * head_lines * DIM
    begin = tl.maximum(start + 1 - WINDOW, 0) // KEYS * KEYS if WINDOW > 0 else 0
    await_inputs(CHAINED)

    row, column = tl.arange(0, ROWS), tl.arange(0, DIM_BLOCK)[None, :]
    token, head = first + row // GROUP, kv_head * GROUP + row % GROUP
    position, wanted = start + row // GROUP, (row // GROUP < count)[:, None] & (column < DIM)
    query = tl.load(queries + (token * query_stride + head * DIM)[:, None] + column, wanted, 0.0)
    acc, top, total = begin_softmax(sinks, head, True, ROWS, DIM_BLOCK)
    if not INVARIANT and WINDOW == 0:  # keys that every row sees need no mask
        begin = (start + 1) // KEYS * KEYS
        acc, top, total = accumulate(
            acc, top, total, query, position, keys, values, table, 0, begin, scale, SOFT_CAP,
            DIM, DIM_BLOCK, PAGE, BLOCK_LINES, KEYS, 0, False,
        )  # fmt: skip
    acc, top, total = accumulate(
        acc, top, total, query, position, keys, values, table, begin, start + count, scale,
        SOFT_CAP, DIM, DIM_BLOCK, PAGE, BLOCK_LINES, KEYS, WINDOW, True,
    )  # fmt: skip
    line = token * (KV_HEADS * GROUP) + head  # of `out`, seen as [tokens * heads, DIM]
    tl.store(out + line[:, None] * DIM + column, acc / tl.maximum(total, 1e-30)[:, None], wanted)


@triton.jit(
    do_not_specialize=["head_lines", "table_width", "num_tiles", "first_line"],
    do_not_specialize_on_alignment=["tiles", "slots", "positions"],
)
def _attend_shared(
    queries: tl.tensor, cache: tl.tensor, out: tl.tensor, parts: tl.tensor, part_lse: tl.tensor,
    slots: tl.tensor, positions: tl.tensor, block_table: tl.tensor, sinks: tl.tensor,
    query_stride: int, table_width: int, scale: float, SOFT_CAP: tl.constexpr,
    head_lines: int, BLOCK_LINES: tl.constexpr,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, DIM_BLOCK: tl.constexpr,
    PAGE: tl.constexpr, WINDOW: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr,
    tiles: tl.tensor, num_tiles: int, first_line: int, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    """The grid's second axis splits a shared tile's keys, and the results are stored as parts.

    Most of the list is usually empty, so a few programs take its tiles in turn.
    """
    index, kv_head = tl.program_id(0) // KV_HEADS, tl.program_id(0) % KV_HEADS
    split, splits = tl.program_id(1), tl.num_programs(1)
    keys = cache + kv_head.to(tl.int64) * head_lines * DIM
    values = cache + (kv_head + KV_HEADS).to(tl.int64) * head_lines * DIM
    row, column = tl.arange(0, ROWS), tl.arange(0, DIM_BLOCK)[None, :]
    head = kv_head * GROUP + row % GROUP
    count = tl.load(tiles + TILE * index + 1)
    while count > 0:
        tile = tiles + TILE * index
        first, shared = tl.load(tile), tl.load(tile + 2).to(tl.int32)
        table = block_table + tl.load(slots + first) * table_width
        share = tl.cdiv(tl.cdiv(shared, KEYS), splits) * KEYS
        token, live = first + row // GROUP, row // GROUP < count
        index += tl.num_programs(0) // KV_HEADS
        count = tl.load(tiles + TILE * index + 1, index < num_tiles, 0)
        await_inputs(CHAINED)

        at = (token * query_stride + head * DIM)[:, None] + column
        query = tl.load(queries + at, live[:, None] & (column < DIM), 0.0)
        acc, top, total = begin_softmax(None, None, None, ROWS, DIM_BLOCK)
        acc, top, total = accumulate(
            acc, top, total, query, None, keys, values, table, split * share,
            tl.minimum(shared, (split + 1) * share), scale, SOFT_CAP,
            DIM, DIM_BLOCK, PAGE, BLOCK_LINES, KEYS, 0, False,
        )  # fmt: skip
        line = first_line + (token * (KV_HEADS * GROUP) + head) * splits + split
        store_part(parts, part_lse, line, live, acc, top, total, DIM_BLOCK)
    await_inputs(CHAINED)


def tiler(
    cache: Tensor, group: int, max_requests: int, max_decode_tokens: int, invariant: bool = False
) -> Tiler:
    kv_heads, head_dim, device = cache.shape[1], cache.shape[-1], gpu.describe(cache.device)
    narrow, _, wide, _ = shapes(device, cache.element_size(), head_dim, group, invariant)
    fill = 0 if invariant else max(1, device.multiprocessors // kv_heads)
    return Tiler(narrow.rows // group, wide.rows // group, max_requests, max_decode_tokens, fill)


def attend(
    query: Tensor,
    cache: Tensor,
    batch: Batch,
    scale: float,
    window: int | None,
    soft_cap: float | None = None,
    sinks: Tensor | None = None,
    invariant: bool = False,
) -> Tensor:
    """With `invariant`, one program serves every tile, and takes a row's keys in fixed steps."""
    tiles, device = batch.tiles, gpu.describe(cache.device)
    assert tiles is not None
    if scale <= 0:  # the kernel scales a row's greatest score, and takes it to stay the greatest
        query, scale = query * scale, 1.0
    (tokens, heads, dim), kv_heads = query.shape, cache.shape[1]
    group, dim_block = heads // kv_heads, max(16, triton.next_power_of_2(dim))
    programs = shapes(device, cache.element_size(), dim, group, invariant)
    narrow = programs.for_narrow(len(tiles.narrow) * kv_heads)
    wide, shared = (s.for_rows(tiles.wide_tokens * group) for s in (programs.wide, programs.shared))
    splits = tiles.shared_splits if len(tiles.shared) and not window else 0
    own_lines = 0 if invariant else len(tiles.narrow) * kv_heads * narrow.rows
    lines, out = max(1, own_lines + tokens * heads * splits), query.new_empty(query.shape)
    parts, lse = (query.new_empty(n, dtype=torch.float32) for n in (lines * dim_block, lines))

    def launch(kernel: Any, shape: Shape, *arguments: object) -> None:
        kernel(
            query, cache, out, parts, lse, batch.slots, batch.positions, batch.block_table, sinks,
            query.stride(0), batch.block_table.stride(0), scale, soft_cap or 0,
            *line_strides(cache), kv_heads, group, dim, dim_block, batch.block_size, window or 0,
            shape.rows, shape.keys, *arguments, num_warps=shape.warps, num_stages=shape.stages,
            maxnreg=shape.registers, **chained(cache.device),
        )  # fmt: skip

    if splits:
        at_once = max(1, device.multiprocessors // (kv_heads * splits))
        kernel = _attend_shared[min(len(tiles.shared), at_once) * kv_heads, splits]
        launch(kernel, shared, tiles.shared, len(tiles.shared), own_lines)
    count, is_plain = len(tiles.wide), not (invariant or window or soft_cap) and sinks is None
    if count and is_plain and gluon_prompts.suits(query, cache, wide.rows):
        gluon_prompts.attend_prompts(query, cache, out, batch, tiles.wide, scale)
    elif count:
        shape = programs.wide if invariant else wide
        launch(_attend_whole[count * kv_heads,], shape, tiles.wide, invariant)
    if (count := len(tiles.narrow)) and invariant:
        launch(_attend_whole[count * kv_heads,], narrow, tiles.narrow, invariant)
    elif count:
        launch(attend_narrow[count * kv_heads,], narrow, tiles.narrow)
        # A program of one warp finds room beside the kernel before it, and so starts in time.
        merge_parts[(count if splits else min(count, tiles.max_parts)) * heads,](
            parts, lse, out, tiles.narrow, own_lines, splits, kv_heads, group, dim, dim_block,
            narrow.rows, num_warps=1, **chained(cache.device),
        )  # fmt: skip
    return out
