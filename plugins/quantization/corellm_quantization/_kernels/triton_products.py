"""Products that decode a packed matrix as they read it.

The weights are the left operand, since that is the one that can stay in registers. With `experts`,
the matrix is a stack, and a row of the result is a pair of `corellm.layers.Routes`.
"""

import triton
import triton.language as tl

from corellm.kit.gpu import await_inputs, finish_product, weight_rows
from corellm_quantization._kernels.triton_bytes import PIECE
from corellm_quantization._kernels.triton_codes import decode


@triton.jit(do_not_specialize=["rows"])
def few_rows(
    x: tl.tensor, out: tl.tensor, bias: tl.tensor, matrix: tl.tuple, experts: tl.tensor,
    rows: int, outputs: int, share: int, count: int, FORM: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, STAGES: tl.constexpr,
    WARPS: tl.constexpr, GATED: tl.constexpr, ADDS: tl.constexpr, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    """Each warp takes a share of the inputs, so that even a small matrix occupies the GPU.

    A program takes all the rows, or with `experts` one pair.
    """
    block, row, k = tl.program_id(0), tl.program_id(1) + tl.arange(0, ROWS), tl.arange(0, DEPTH)
    own = weight_rows(block, tl.arange(0, COLUMNS), outputs, COLUMNS, GATED).to(tl.int64)
    await_inputs(CHAINED)
    if experts is not None:
        expert, rows = tl.load(experts + tl.program_id(1)), tl.program_id(1) + 1
        if (expert < 0) | (expert >= count):
            return
        own += expert * outputs * (1 + GATED)
    IS_EVEN: tl.constexpr = FORM.inputs % (WARPS * DEPTH) == 0
    values = x + (row // share * FORM.inputs)[None, None, :]
    acc = tl.zeros([WARPS, COLUMNS, ROWS], tl.float32)
    for turn in tl.range(tl.cdiv(FORM.inputs, WARPS * DEPTH), num_stages=STAGES):
        step = turn * WARPS + tl.arange(0, WARPS)[:, None, None]
        at = step * DEPTH + k[None, :, None]
        value = tl.load(values + at, (row < rows) & ((at < FORM.inputs) | IS_EVEN), 0.0)
        w = decode(matrix, own[None, :, None], step, DEPTH, IS_EVEN, FORM, value.dtype)
        acc = tl.dot(tl.reshape(w, [WARPS, COLUMNS, DEPTH]), value, acc, input_precision="ieee")
    y = tl.sum(acc, 0).T
    finish_product(y, bias, out, row[:, None], rows, block, outputs, ROWS, COLUMNS, GATED, ADDS)


@triton.jit
def _sum_decoded(
    x: tl.tensor, source: tl.tensor, live: tl.tensor, matrix: tl.tuple, own: tl.tensor,
    first: int, last: int, FORM: tl.constexpr, DEPTH: tl.constexpr, STAGES: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    IS_EVEN: tl.constexpr = FORM.inputs % DEPTH == 0
    acc = tl.zeros([own.shape[0], source.shape[1]], tl.float32)
    for step in tl.range(first, last, num_stages=STAGES):
        at = step * DEPTH + tl.arange(0, DEPTH)[:, None]
        value = tl.load(x + source * FORM.inputs + at, ((at < FORM.inputs) | IS_EVEN) & live, 0.0)
        w = decode(matrix, own, step, DEPTH, IS_EVEN, FORM, value.dtype)
        acc = tl.dot(tl.reshape(w, [own.shape[0], DEPTH]), value, acc, input_precision="ieee")
        if FORM.uses_ptx:
            # Using the sum makes Triton wait for it here. If a product ran on into the next step,
            # the assembler would overwrite the registers that it still reads its weights from.
            acc = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=f,f", [acc], tl.float32, True, 1)
    return acc


@triton.jit
def _sum_bytes(
    x: tl.tensor, x_scales: tl.tensor, scale_stride: int, source: tl.tensor, live: tl.tensor,
    matrix: tl.tuple, own: tl.tensor, first: int, last: int,
    FORM: tl.constexpr, STAGES: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The same in 8-bit arithmetic, for inputs from triton_bytes.py."""
    IS_FP8: tl.constexpr = x.dtype.element_ty != tl.int8
    GROUPS: tl.constexpr = FORM.inputs // FORM.group
    codes, scales, k = matrix[0].to(x.dtype), matrix[1] + own * GROUPS, tl.arange(0, PIECE)
    weights, values = codes + own * FORM.inputs + k[None, :], x + source * FORM.inputs + k[:, None]
    acc = tl.zeros([own.shape[0], source.shape[1]], tl.float32)
    for step in tl.range(first, last, num_stages=STAGES):
        w, value = tl.load(weights + step * PIECE), tl.load(values + step * PIECE, live, 0.0)
        if IS_FP8 and GROUPS == 1:
            acc = tl.dot(w, value, acc)
        else:
            part = tl.dot(w, value).to(tl.float32)
            if not IS_FP8:
                part *= tl.load(x_scales + step * scale_stride)
            acc += part * tl.load(scales + step * PIECE // FORM.group) if GROUPS > 1 else part
    if IS_FP8:
        acc *= tl.load(x_scales)
    return acc if GROUPS > 1 else acc * tl.load(scales)


@triton.jit(do_not_specialize=["rows", "tiles"])
def many_rows(
    x: tl.tensor, out: tl.tensor, bias: tl.tensor, matrix: tl.tuple, experts: tl.tensor,
    rows: int, outputs: int, share: int, order: tl.tensor, tiles: int,
    x_scales: tl.tensor, parts: tl.tensor, FORM: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, STAGES: tl.constexpr,
    GATED: tl.constexpr, ADDS: tl.constexpr, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    """The grid's second axis splits the inputs. If it does, the sums are left in `parts`."""
    blocks, program, split = tl.num_programs(0) // tiles, tl.program_id(0), tl.program_id(1)
    tile, block = tl.swizzle2d(program // blocks, program % blocks, tiles, blocks, 8)
    row, column = tile * ROWS + tl.arange(0, ROWS), tl.arange(0, COLUMNS)
    own = weight_rows(block, column, outputs, COLUMNS, GATED).to(tl.int64)[:, None]
    STEPS: tl.constexpr = (FORM.inputs + DEPTH - 1) // DEPTH
    first, last = split * STEPS // tl.num_programs(1), (split + 1) * STEPS // tl.num_programs(1)
    await_inputs(CHAINED)
    if experts is not None:
        expert = tl.load(experts + tile).to(tl.int64)
        if expert < 0:
            return
        row, own = tl.load(order + row), own + expert * outputs * (1 + GATED)
    # Most of an expert's tile may be empty, and is masked. Other tiles fill up with their first
    # rows, which is cheaper than a mask. Reading one row many times over would be slow.
    live = True if experts is None else (row < rows)[None, :]
    source = (row % rows // share).to(tl.int64)[None, :]
    if x_scales is None:
        y = _sum_decoded(x, source, live, matrix, own, first, last, FORM, DEPTH, STAGES).T
    else:
        y = _sum_bytes(
            x,
            x_scales + source,
            rows // share,
            source,
            live,
            matrix,
            own,
            first,
            last,
            FORM,
            STAGES,
        ).T
    if parts is None:
        finish_product(y, bias, out, row[:, None], rows, block, outputs, ROWS, COLUMNS, GATED, ADDS)
    else:
        lines = ((split * rows + row[:, None]) * blocks + block) * COLUMNS
        tl.store(parts + lines + column[None, :], y, row[:, None] < rows)


@triton.jit
def add_parts(
    parts: tl.tensor, out: tl.tensor, bias: tl.tensor, outputs: int, width: int,
    SPLITS: tl.constexpr, COLUMNS: tl.constexpr,
    GATED: tl.constexpr, ADDS: tl.constexpr, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    """Finishes a product whose sums are in `parts`, which is [SPLITS, rows, width]."""
    block, rows = tl.program_id(0), tl.num_programs(1)
    row = tl.zeros([1, 1], tl.int32) + tl.program_id(1)
    column = block * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    await_inputs(CHAINED)
    y = tl.zeros([1, COLUMNS], tl.float32)
    for split in tl.static_range(SPLITS):
        y += tl.load(parts + (split * rows + row) * width + column, column < width, 0.0)
    finish_product(y, bias, out, row, rows, block, outputs, 1, COLUMNS, GATED, ADDS)
