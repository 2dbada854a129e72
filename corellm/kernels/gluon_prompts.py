"""Attention for wide tiles on Hopper, in Gluon, which is Triton with the scheduling left to us.

A program has three groups of four warps. One copies keys and values into a ring in shared memory.
The other two take half of a tile's rows each, and one works out a softmax while the other has the
matrix unit. In plain Triton, all the warps of a program do the same thing at the same time.
"""

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from corellm.kernels import gpu
from corellm.kernels.batch import Batch
from corellm.kernels.triton_chain import await_inputs, chained
from corellm.kernels.triton_pointwise import line_strides
from corellm.kernels.triton_softmax import LOG2_E, TILE

_ROWS = 128
_HALF = gl.constexpr(_ROWS // 2)
_RINGS = {64: (128, 5), 128: (128, 5), 256: (64, 4)}  # by head size: keys in a place, and places
# Later releases of Triton have this under the shorter name.
_load_later = getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared


@gluon.constexpr_function
def _in_lines(width: int) -> gl.BlockedLayout:
    """Each thread has 16 bytes of a line, as memory is best read."""
    return gl.BlockedLayout([1, 8], [256 // width, width // 8], [4, 1], [1, 0])


@gluon.constexpr_function
def _in_product(width: int) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, width, 16])


@gluon.jit
def _read_job(step: gl.tuple, turn: int, KV_HEADS: gl.constexpr) -> gl.tuple:
    """A job is a tile and a KV head. The longest come first, and are dealt out back and forth."""
    tiles, positions, jobs = step
    program, programs = gl.program_id(0), gl.num_programs(0)
    job = turn * programs + (program if turn % 2 == 0 else programs - 1 - program)
    first = gl.load(tiles + job // KV_HEADS * TILE, job < jobs, 0)
    count = gl.load(tiles + job // KV_HEADS * TILE + 1, job < jobs, 0).to(gl.int32)
    return first, count, gl.load(positions + first).to(gl.int32), job % KV_HEADS


@gluon.jit
def _copy(
    step: gl.tuple, ring: gl.tuple, pages: gl.tuple,
    KV_HEADS: gl.constexpr, PAGE: gl.constexpr, BLOCK_LINES: gl.constexpr,
) -> None:  # fmt: skip
    """Keys and values take the ring's places in turn. Lines past a request's end become zeros."""
    buffers, filled, emptied = ring
    cache, head_lines, block_table, table_width, slots = pages
    PLACES: gl.constexpr = buffers.shape[0]
    KEYS: gl.constexpr = buffers.shape[1]
    DIM: gl.constexpr = buffers.shape[2]
    within = gl.arange(0, KEYS, gl.SliceLayout(1, _in_lines(DIM)))
    column = gl.arange(0, DIM, gl.SliceLayout(0, _in_lines(DIM)))[None, :]
    copies, turn = 0, 0
    first, count, start, kv_head = _read_job(step, turn, KV_HEADS)
    while count > 0:
        table = block_table + gl.load(slots + first) * table_width
        for done in range(0, start + count, KEYS):
            key = (done + within).to(gl.uint32)
            live = done + within < start + count
            line = gl.load(table + key // PAGE, live, 0) * BLOCK_LINES + key % PAGE
            for kind in range(2):
                head = cache + (kv_head + kind * KV_HEADS).to(gl.int64) * head_lines * DIM + column
                place = copies % PLACES
                mbarrier.wait(emptied.index(place), copies // PLACES % 2 ^ 1)
                lines = head + line.to(gl.int64)[:, None] * DIM
                _load_later(buffers.index(place), lines, live[:, None])
                async_copy.mbarrier_arrive(filled.index(place), increment_count=False)
                copies += 1
        turn += 1
        first, count, start, kv_head = _read_job(step, turn, KV_HEADS)


@gluon.jit
def _take(ring: gl.tuple, copy: int) -> gl.shared_memory_descriptor:
    buffers, filled, _ = ring
    mbarrier.wait(filled.index(copy % buffers.shape[0]), copy // buffers.shape[0] % 2)
    hopper.fence_async_shared()
    return buffers.index(copy % buffers.shape[0])


@gluon.jit
def _give_back(ring: gl.tuple, copy: int) -> None:
    mbarrier.arrive(ring[2].index(copy % ring[0].shape[0]))


@gluon.jit
def _start_scores(query: gl.shared_memory_descriptor, ring: gl.tuple, copy: int) -> gl.tensor:
    KEYS: gl.constexpr = ring[0].shape[1]
    keys, unused = _take(ring, copy), gl.zeros([_HALF, KEYS], gl.float32, _in_product(KEYS))
    return hopper.warpgroup_mma(query, keys.permute((1, 0)), unused, use_acc=False, is_async=True)


@gluon.jit
def _weigh(
    scores: gl.tensor, top: gl.tensor, total: gl.tensor, last_seen: gl.tensor, factor: float,
    MASKED: gl.constexpr,
) -> gl.tuple:  # fmt: skip
    """As in triton_softmax.py. Every row sees the first key, so `top` is finite from then on."""
    if MASKED:
        key = gl.arange(0, scores.shape[1], gl.SliceLayout(0, scores.type.layout))
        scores = gl.where(key[None, :] <= last_seen[:, None], scores, -float("inf"))
    new_top = gl.maximum(top, gl.max(scores, 1) * factor)
    weights, fade = gl.exp2(scores * factor - new_top[:, None]), gl.exp2(top - new_top)
    return weights, fade, new_top, total * fade + gl.sum(weights, 1)


@gluon.jit
def _as_operand(weights: gl.tensor, acc: gl.tensor, TYPE: gl.constexpr) -> gl.tensor:
    return gl.convert_layout(weights.to(TYPE), gl.DotOperandLayout(0, acc.type.layout, 2))


@gluon.jit
def _by_row(values: gl.tensor, acc: gl.tensor) -> gl.tensor:
    return gl.convert_layout(values, gl.SliceLayout(1, acc.type.layout))[:, None]


@gluon.jit
def _advance(
    state: gl.tuple, query: gl.shared_memory_descriptor, ring: gl.tuple, copy: int,
    last_seen: gl.tensor, factor: float, MASKED: gl.constexpr,
) -> gl.tuple:  # fmt: skip
    """Weigh the keys of `copy`, and add up the values of the keys before them."""
    acc, earlier, top, total = state
    scoring = _start_scores(query, ring, copy)
    adding = hopper.warpgroup_mma(earlier, _take(ring, copy - 1), acc, is_async=True)
    scores = hopper.warpgroup_mma_wait(1, [scoring])
    _give_back(ring, copy)
    weights, fade, top, total = _weigh(scores, top, total, last_seen, factor, MASKED)
    acc, weights = hopper.warpgroup_mma_wait(0, [adding, weights])
    _give_back(ring, copy - 1)
    return acc * _by_row(fade, acc), _as_operand(weights, acc, query.dtype), top, total


@gluon.jit
def _attend_half(
    step: gl.tuple, ring: gl.tuple, ends: gl.tuple, query: gl.shared_memory_descriptor,
    FIRST_ROW: gl.constexpr, KV_HEADS: gl.constexpr, GROUP: gl.constexpr,
) -> None:  # fmt: skip
    queries, query_stride, out, factor = ends
    KEYS: gl.constexpr = ring[0].shape[1]
    DIM: gl.constexpr = ring[0].shape[2]
    BY_ROW: gl.constexpr = gl.SliceLayout(1, _in_product(KEYS))
    row = FIRST_ROW + gl.arange(0, _HALF, gl.SliceLayout(1, _in_lines(DIM)))[:, None]
    column = gl.arange(0, DIM, gl.SliceLayout(0, _in_lines(DIM)))[None, :]
    copies, turn = 0, 0
    first, count, start, kv_head = _read_job(step, turn, KV_HEADS)
    while count > 0:
        token, live = first + row // GROUP, row // GROUP < count
        within = (kv_head * GROUP + row % GROUP) * DIM + column
        query.store(gl.load(queries + token * query_stride + within, live, 0.0))
        hopper.fence_async_shared()
        position = start + (FIRST_ROW + gl.arange(0, _HALF, BY_ROW)) // GROUP
        steps, unmasked = gl.cdiv(start + count, KEYS), gl.maximum((start + 1) // KEYS, 1)

        scores = hopper.warpgroup_mma_wait(0, [_start_scores(query, ring, copies)])
        _give_back(ring, copies)
        top, total = (
            gl.full([_HALF], -1e30, gl.float32, BY_ROW),
            gl.zeros([_HALF], gl.float32, BY_ROW),
        )
        weights, _, top, total = _weigh(scores, top, total, position, factor, True)
        acc = gl.zeros([_HALF, DIM], gl.float32, _in_product(DIM))
        state = acc, _as_operand(weights, acc, query.dtype), top, total
        for n in range(1, unmasked):
            state = _advance(state, query, ring, copies + 2 * n, position, factor, False)
        for n in range(unmasked, steps):
            state = _advance(state, query, ring, copies + 2 * n, position - n * KEYS, factor, True)
        copies += 2 * steps
        acc = hopper.warpgroup_mma(state[1], _take(ring, copies - 1), state[0])
        _give_back(ring, copies - 1)

        query.store((acc * _by_row(1 / state[3], acc)).to(query.dtype))  # to regroup it in lines
        gl.store(out + token * (KV_HEADS * GROUP * DIM) + within, query.load(_in_lines(DIM)), live)
        turn += 1
        first, count, start, kv_head = _read_job(step, turn, KV_HEADS)


@gluon.jit(
    do_not_specialize=["head_lines", "table_width", "jobs"],
    do_not_specialize_on_alignment=["tiles", "slots", "positions"],
)
def _attend_prompts(
    queries: gl.tensor, cache: gl.tensor, out: gl.tensor, slots: gl.tensor, positions: gl.tensor,
    block_table: gl.tensor, tiles: gl.tensor, jobs: int, query_stride: int, table_width: int,
    scale: float, head_lines: int, BLOCK_LINES: gl.constexpr,
    KV_HEADS: gl.constexpr, GROUP: gl.constexpr, DIM: gl.constexpr, PAGE: gl.constexpr,
    KEYS: gl.constexpr, PLACES: gl.constexpr, CHAINED: gl.constexpr,
) -> None:  # fmt: skip
    """Each multiprocessor has one program, which takes one job after another."""
    TYPE: gl.constexpr = queries.dtype.element_ty
    SWIZZLED: gl.constexpr = gl.NVMMASharedLayout(128, 16)
    upper = gl.allocate_shared_memory(TYPE, [_HALF, DIM], SWIZZLED)
    lower = gl.allocate_shared_memory(TYPE, [_HALF, DIM], SWIZZLED)
    buffers = gl.allocate_shared_memory(TYPE, [PLACES, KEYS, DIM], SWIZZLED)
    filled = gl.allocate_shared_memory(gl.int64, [PLACES, 1], mbarrier.MBarrierLayout())
    emptied = gl.allocate_shared_memory(gl.int64, [PLACES, 1], mbarrier.MBarrierLayout())
    for place in gl.static_range(PLACES):
        mbarrier.init(filled.index(place), 128)  # each thread that copies
        mbarrier.init(emptied.index(place), 2)  # each group that multiplies
    step, ring = (tiles, positions, jobs), (buffers, filled, emptied)
    ends = queries, query_stride, out, scale * LOG2_E
    pages = cache, head_lines, block_table, table_width, slots
    await_inputs(CHAINED)
    gl.warp_specialize(
        [
            (_attend_half, (step, ring, ends, upper, gl.constexpr(0), KV_HEADS, GROUP)),
            (_attend_half, (step, ring, ends, lower, _HALF, KV_HEADS, GROUP)),
            (_copy, (step, ring, pages, KV_HEADS, PAGE, BLOCK_LINES)),
        ],
        [4, 4],
        [224, 56],  # registers for each thread; the first group gets the rest
    )


def suits(query: Tensor, cache: Tensor, rows: int) -> bool:
    """For tiles of that many rows, with no window, soft cap or sink."""
    is_half = cache.dtype == query.dtype and cache.itemsize == 2
    is_hopper = gpu.describe(cache.device).generation == 9
    return is_hopper and is_half and rows == _ROWS and query.shape[2] in _RINGS


def attend_prompts(
    query: Tensor, cache: Tensor, out: Tensor, batch: Batch, tiles: Tensor, scale: float
) -> None:
    (_, heads, dim), kv_heads, table = query.shape, cache.shape[1], batch.block_table
    jobs = len(tiles) * kv_heads
    _attend_prompts[min(jobs, gpu.describe(cache.device).multiprocessors),](
        query, cache, out, batch.slots, batch.positions, table, tiles, jobs, query.stride(0),
        table.stride(0), scale, *line_strides(cache), kv_heads, heads // kv_heads, dim,
        batch.block_size, *_RINGS[dim], num_warps=4, maxnreg=168, **chained(cache.device),
    )  # fmt: skip
