"""Rounds activations for the GPU's 8-bit arithmetic: FP8 by FP8, or INT8 by INT8.

A row of FP8 has one scale, since a float keeps its precision beside an outlier. An integer does
not, so in INT8 each PIECE inputs of a row have their own.
"""

import triton
import triton.language as tl

from corellm.kit.gpu import await_inputs

PIECE = tl.constexpr(128)


@triton.jit
def round_inputs(
    x: tl.tensor, codes: tl.tensor, scales: tl.tensor, gain: tl.tensor, eps: float,
    INPUTS: tl.constexpr, PIECES: tl.constexpr, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes one row, and with a `gain` its RMS norm first."""
    row, piece = tl.program_id(0).to(tl.int64), tl.arange(0, PIECES)[:, None]
    at, live = piece * PIECE + tl.arange(0, PIECE)[None, :], piece < INPUTS // PIECE
    await_inputs(CHAINED)
    value = tl.load(x + row * INPUTS + at, live, 0.0).to(tl.float32)
    if gain is not None:
        inverse = tl.rsqrt(tl.sum(value * value) / INPUTS + eps)
        value *= inverse * tl.load(gain + at, live, 0.0).to(tl.float32)
    if codes.dtype.element_ty == tl.int8:
        scale = tl.maximum(tl.max(tl.abs(value), 1, keep_dims=True), 1e-30) / 127
        tl.store(codes + row * INPUTS + at, tl.floor(value / scale + 0.5).to(tl.int8), live)
        scale += tl.sum(value * 0, 1, keep_dims=True)  # An integer cannot carry a NaN on.
        tl.store(scales + row * (INPUTS // PIECE) + piece, scale, live)
    else:
        whole = tl.maximum(tl.max(tl.abs(value)), 1e-30) / 448
        tl.store(codes + row * INPUTS + at, (value * (1 / whole)).to(tl.float8e4nv), live)
        tl.store(scales + row, whole + tl.sum(value * 0))
