"""Rounds activations for the GPU's 8-bit arithmetic: FP8 by FP8, or INT8 by INT8.

Either a row has one scale, or each PIECE inputs of it have their own. One is enough for FP8, since
a float keeps its precision beside an outlier, which an integer does not.
"""

import triton
import triton.language as tl

from corellm.kit.gpu import await_inputs

PIECE = tl.constexpr(128)


@triton.jit(do_not_specialize=["scale_stride"])
def round_inputs(
    x: tl.tensor, codes: tl.tensor, scales: tl.tensor, scale_stride: int, gain: tl.tensor,
    eps: float, INPUTS: tl.constexpr, PIECES: tl.constexpr, BY_PIECE: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes one row, and with a `gain` its RMS norm first. `scales` has a column each."""
    IS_INTEGER: tl.constexpr = codes.dtype.element_ty == tl.int8
    row, piece = tl.program_id(0).to(tl.int64), tl.arange(0, PIECES)[:, None]
    at, live = piece * PIECE + tl.arange(0, PIECE)[None, :], piece < INPUTS // PIECE
    await_inputs(CHAINED)
    value = tl.load(x + row * INPUTS + at, live, 0.0).to(tl.float32)
    if gain is not None:
        inverse = tl.rsqrt(tl.sum(value * value) / INPUTS + eps)
        value *= inverse * tl.load(gain + at, live, 0.0).to(tl.float32)
    most = tl.max(tl.abs(value), 1, keep_dims=True) if BY_PIECE else tl.max(tl.abs(value))
    scale = tl.maximum(most, 1e-30) / (127 if IS_INTEGER else 448)
    code = value * (1 / scale)
    code = tl.floor(code + 0.5) if IS_INTEGER else code
    tl.store(codes + row * INPUTS + at, code.to(codes.dtype.element_ty), live)
    # A code may lose a NaN or an infinity, so the scale carries it on.
    if BY_PIECE:
        scale += tl.sum(value * 0, 1, keep_dims=True)
        tl.store(scales + piece * scale_stride + row, scale, live)
    else:
        tl.store(scales + row, scale + tl.sum(value * 0))
