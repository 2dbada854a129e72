"""How a matrix product is cut into programs, and when it is left to cuBLAS. Tuned on an H100."""

from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor


class Blocks(NamedTuple):
    """The work of one program: `rows` by `columns` of the result, `depth` inputs at a time."""

    rows: int
    columns: int
    depth: int
    warps: int
    stages: int


_SMALL_WEIGHT = 2**23  # elements; past this, cuBLAS's use of the cache wins for many rows
_THIN = Blocks(16, 16, 512, 2, 3)
_ASCENDING = (
    Blocks(64, 16, 256, 4, 4),
    Blocks(64, 32, 128, 4, 4),
    Blocks(64, 64, 128, 4, 6),
    Blocks(128, 64, 128, 8, 4),
    Blocks(128, 128, 64, 8, 6),
)


@cache
def _units(device: torch.device) -> int:
    """Multiprocessors, or 0 where they lack the shared memory that these blocks take."""
    if device.type != "cuda":  # Triton's interpreter
        return 4
    about = torch.cuda.get_device_properties(device)
    return about.multi_processor_count * (about.major in (9, 10) and torch.version.hip is None)


def fastest(rows: int, weight: Tensor, gated: bool) -> Blocks | None:
    """None where cuBLAS is faster."""
    (outputs, inputs), units = weight.shape, _units(weight.device)
    if rows == 1:
        if inputs >= 2 * outputs:
            return Blocks(1, 4, 2048, 8, 1)
        return Blocks(1, 8, 512 if outputs <= 4096 else 1024, 4, 1)
    if weight.dtype == torch.float32 or not units:
        return None

    def is_one_wave(blocks: Blocks) -> bool:
        return -(-rows // blocks.rows) * -(-outputs // blocks.columns) <= units

    is_small = weight.numel() <= _SMALL_WEIGHT
    if (rows <= 16 and not is_small) or (rows <= 32 and is_one_wave(_THIN)):
        return _THIN
    if rows <= 64:  # bound by reading the weight, so more of that is kept in flight
        blocks = next(filter(is_one_wave, _ASCENDING[:2]), _ASCENDING[2])
        return blocks._replace(stages=8) if blocks.columns == 32 else blocks
    if rows <= (256 if gated else 128) and is_small:
        return next(filter(is_one_wave, _ASCENDING), None)
    if gated and rows >= 2048 and inputs <= 1024:  # the gate's pass would add a third
        return Blocks(128, 256, 64, 8, 4)
    return None


def invariant(rows: int, weight: Tensor, gated: bool) -> Blocks:
    """Blocks that all use one matrix instruction, so that a row's result is the same in each."""
    if weight.dtype == torch.float32:
        return Blocks(32, 32, 32, 4, 2)
    return _ASCENDING[1] if rows <= 256 else Blocks(128, 128, 64, 8, 3)
