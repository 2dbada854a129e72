"""Turns a block of a packed matrix into weights. _layout.py has the meaning of its tensors.

In a product, the weights should go from their codes to the matrix unit without leaving registers.
Triton does that only if they are computed from constants and from loads inside the loop alone.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from corellm_quantization._layout import SPAN, Code

_INT4, _TABLE4, _INT8, _FP8 = (tl.constexpr(int(code)) for code in Code)
_SPAN = tl.constexpr(SPAN)


class Form(NamedTuple):
    """What a kernel is compiled for."""

    inputs: int
    code: int
    group: int
    width: int
    """The elements of `codes` in one row."""
    uses_ptx: bool = False
    """That needs an NVIDIA GPU, and weights of 16 bits. The rest is a `ptx.Decoder`."""
    programs: tuple[str, ...] = ()
    offset: float = 0.0
    factor: float = 1.0


@triton.jit
def _nibble(
    words: tl.tensor, table: tl.tensor, NIBBLE: tl.constexpr, FORM: tl.constexpr, TYPE: tl.constexpr
) -> tl.tensor:
    if FORM.uses_ptx:
        PROGRAM: tl.constexpr = FORM.programs[NIBBLE]
        value = tl.inline_asm_elementwise(PROGRAM, "=r,r", [words], TYPE.value, True, 2)
    else:
        code = words.to(tl.int32) >> 4 * NIBBLE & 15
        value = tl.load(table + code) if FORM.code == _TABLE4 else code.to(tl.float32)
    return value


@triton.jit
def _as_floats(
    codes: tl.tensor, table: tl.tensor, FORM: tl.constexpr, TYPE: tl.constexpr
) -> tl.tensor:
    """The codes as floats in the order of their inputs, before the form's offset and factor."""
    if FORM.code == _INT8:
        value = codes.to(tl.int8, bitcast=True).to(TYPE if FORM.uses_ptx else tl.float32)
    elif FORM.code == _FP8 and FORM.uses_ptx:
        value = tl.inline_asm_elementwise(FORM.programs[0], "=r,=r,r", [codes], TYPE.value, True, 4)
    elif FORM.code == _FP8:  # Within a float16, which every GPU has, its bits mean 1/256 of it.
        bits = codes.to(tl.int8, bitcast=True).to(tl.int16) << 7 & ~0x4000
        value = bits.to(tl.float16, bitcast=True).to(tl.float32) * 256
    else:
        words = tl.reshape(codes, [codes.numel // (_SPAN // 4), _SPAN // 4])
        even = tl.join(_nibble(words, table, 0, FORM, TYPE), _nibble(words, table, 2, FORM, TYPE))
        odd = tl.join(_nibble(words, table, 1, FORM, TYPE), _nibble(words, table, 3, FORM, TYPE))
        value = tl.permute(tl.join(even, odd), (0, 2, 3, 1))
    return value


@triton.jit
def decode(
    matrix: tl.tuple, rows: tl.tensor, step: tl.tensor, DEPTH: tl.constexpr, IS_EVEN: tl.constexpr,
    FORM: tl.constexpr, TYPE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The weights of int64 `rows` for the DEPTH inputs from `step * DEPTH` on, in any shape.

    `rows` and `step` broadcast together, and end in an axis of one. Unless the steps end where the
    inputs do, which IS_EVEN says, the weights past the end are 0.
    """
    codes, scales, zeros, factors, table, scale_table = matrix
    WORDS: tl.constexpr = DEPTH // 4 if FORM.code <= _TABLE4 else DEPTH
    RUN: tl.constexpr = min(FORM.group & -FORM.group, DEPTH)  # So many always share a scale.
    at = step * WORDS + tl.arange(0, WORDS)
    stored = tl.load(codes + rows * FORM.width + at, (at < FORM.width) | IS_EVEN, 0)
    value = _as_floats(stored, table, FORM, TYPE)
    value = tl.reshape(value, [value.numel // RUN, RUN])

    starts = step * DEPTH + tl.arange(0, DEPTH // RUN) * RUN
    at = rows * (FORM.inputs // FORM.group) + starts // FORM.group
    live = (starts < FORM.inputs) | IS_EVEN
    scale = tl.load(scales + at, live, 0)
    if scale_table is not None:
        scale = tl.load(scale_table + scale.to(tl.int32), live, 0.0)
        scale *= tl.load(factors + rows, step >= 0)  # The mask keeps this load inside the loop.
    if zeros is not None:
        zero = tl.load(zeros + at, live, 0.0) + FORM.offset
        value -= tl.reshape(zero, [at.numel, 1]).to(value.dtype)
    elif FORM.code == _INT4:
        value -= 8 + FORM.offset
    return (value * tl.reshape(scale * FORM.factor, [at.numel, 1]).to(value.dtype)).to(TYPE)


@triton.jit
def dequantize(
    out: tl.tensor, matrix: tl.tuple, outputs: int,
    FORM: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    rows, step = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[:, None], tl.program_id(0)
    own, at = tl.minimum(rows, outputs - 1).to(tl.int64), step * DEPTH + tl.arange(0, DEPTH)
    w = decode(matrix, own, step, DEPTH, FORM.inputs % DEPTH == 0, FORM, out.dtype.element_ty)
    live = (rows < outputs) & (at < FORM.inputs)
    tl.store(out + own * FORM.inputs + at, tl.reshape(w, [COLUMNS, DEPTH]), live)
